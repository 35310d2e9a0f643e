"""Linear algebra that several models share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.numerics.tracing import full_precision


def sum_of_outer_products(
    left: Float[Array, "*bin left"], right: Float[Array, "*bin right"]
) -> Float[Array, "left right"]:
    """leftᵀ right, in the one form that XLA multiplies without first transposing a copy."""
    rows = [values.reshape(-1, values.shape[-1]) for values in (left, right)]
    return jax.lax.dot_general(rows[0], rows[1], (((0,), (0,)), ((), ())))


def symmetric(matrices: Float[Array, "*batch size size"]) -> Float[Array, "*batch size size"]:
    return (matrices + matrices.mT) / 2


def definite_inverse(
    matrices: Float[Array, "*batch size size"],
) -> Float[Array, "*batch size size"]:
    """Of positive definite matrices. With no pivots, it takes half the kernels of `inv`."""
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrices), True), identity)


def restricted(
    curvature: Float[Array, "size size *stack"], free: Float[Array, "size *stack"]
) -> Array:
    """Uncouple the coordinates that may not change. With no gradient, they take no step."""
    identity = jnp.eye(len(free)).reshape(len(free), len(free), *[1] * (free.ndim - 1))
    return jnp.where(free[:, None] * free[None] == 1, curvature, identity)


def column_signs(matrix: Float[Array, "neuron latent"]) -> Float[Array, " latent"]:
    """The signs that make each column's largest entry positive."""
    largest = jnp.take_along_axis(matrix, abs(matrix).argmax(0)[None], 0)[0]
    return jnp.where(largest < 0, -1, 1)


@jax.custom_jvp
def inverse_and_log_determinant(matrix: Float[Array, "size size"]) -> tuple[Array, Array]:
    """Of a matrix whose determinant is positive. Derivatives need no further factorisation."""
    factors, pivots = jax.scipy.linalg.lu_factor(matrix)
    inverse = jax.scipy.linalg.lu_solve((factors, pivots), jnp.eye(len(matrix), dtype=matrix.dtype))
    return inverse, jnp.log(abs(jnp.diagonal(factors))).sum()


@inverse_and_log_determinant.defjvp
@full_precision
def _inverse_tangents(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    inverse, log_determinant = inverse_and_log_determinant(*primals)
    changes = (-inverse @ tangents[0] @ inverse, (inverse.T * tangents[0]).sum())
    return (inverse, log_determinant), changes
