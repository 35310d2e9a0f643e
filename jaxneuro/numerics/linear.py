"""Linear algebra that several models share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.numerics.tracing import full_precision

_UNTHREADED_SIZE = 30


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


def inverse_factor(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The inverse of the Cholesky factor, by blocks that are too small for LAPACK to thread.

    After one threaded call, OpenBLAS spins for a tenth of a second on the cores that XLA needs.
    """
    size, block = len(matrix), _UNTHREADED_SIZE
    padded = jax.scipy.linalg.block_diag(matrix, jnp.eye(-size % block, dtype=matrix.dtype))
    index, identity = jnp.arange(len(padded)), jnp.eye(block, dtype=matrix.dtype)

    # Left of the block, each row holds the result so far, and right of it, the Schur complement.
    def eliminate(work: Array, k: Array) -> tuple[Array, Array]:
        rows = jax.lax.dynamic_slice_in_dim(work, k * block, block)
        root = jnp.linalg.cholesky(jax.lax.dynamic_slice_in_dim(rows, k * block, block, 1))
        rows = jax.lax.dynamic_update_slice_in_dim(rows, identity, k * block, 1)
        rows = jax.scipy.linalg.solve_triangular(root, identity, lower=True) @ rows
        work = work * (index // block != k)[None] - (rows * (index // block > k)[None]).T @ rows
        return work, rows

    _, rows = jax.lax.scan(eliminate, padded, jnp.arange(len(padded) // block))
    return jnp.tril(rows.reshape(padded.shape))[:size, :size]
