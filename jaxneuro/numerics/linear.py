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
