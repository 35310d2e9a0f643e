"""Small matrices stacked on their last axis, so that each operation vectorises across the stack.

On a CPU this is several times faster than a library call for each matrix.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxneuro.numerics.tracing import full_precision

type Matrices = Float[Array, "latent latent lane"]
type Vectors = Float[Array, "latent lane"]


def identity_like(matrices: Matrices) -> Float[Array, "latent latent 1"]:
    return jnp.eye(len(matrices), dtype=matrices.dtype)[..., None]


def transposed(matrices: Matrices) -> Matrices:
    return matrices.swapaxes(0, 1)


def diagonal(matrices: Matrices) -> Vectors:
    return matrices[np.diag_indices(len(matrices))]


def total(terms: Array) -> Array:
    """The sum over the first axis, written out: XLA's own reduction is six times slower here."""
    return sum(terms[1:], start=terms[0])


def product(left: Matrices, right: Matrices) -> Matrices:
    if left.shape[-1] == 1:  # One matrix for all lanes.
        return mixed(left[..., 0], right)
    terms = [left[:, k, None] * right[None, k] for k in range(len(right))]
    return sum(terms[1:], start=terms[0])


def applied(matrices: Matrices, vectors: Vectors) -> Vectors:
    return product(matrices, vectors[:, None])[:, 0]


def summed_product(left: Matrices, right: Matrices) -> Float[Array, "latent latent"]:
    """The sum over the stack of leftᵀ @ right."""
    return jnp.einsum("kil,kjl->kij", left, right).sum(0)


def mixed(matrix: Float[Array, "out in"], stack: Float[Array, "in *lane"]) -> Array:
    """One matrix times each vector or matrix of a stack."""
    return jnp.tensordot(matrix, stack, 1)


def mixed_columns(matrix: Float[Array, "latent latent"], matrices: Matrices) -> Matrices:
    """Each matrix of a stack times matrixᵀ."""
    return jnp.broadcast_to(matrix, (len(matrices), *matrix.shape)) @ matrices


def summed_outer(left: Float[Array, "left *lane"], right: Float[Array, "right *lane"]) -> Array:
    """The sum over a stack of the outer products of its vectors."""
    return jnp.einsum("il,jl->ij", jax.lax.collapse(left, 1), jax.lax.collapse(right, 1))


@jax.custom_jvp
def inverse_and_log_determinant(matrices: Matrices) -> tuple[Matrices, Float[Array, " lane"]]:
    """Of positive definite matrices, by sweeping out one pivot at a time."""
    index = jnp.arange(len(matrices))

    def pivot(swept: Matrices, k: Array | int) -> tuple[Vectors, Array]:
        row = swept[k]
        return jnp.where((index == k)[:, None], -1, row), row[k]

    def sweep(k: Array, carry: tuple) -> tuple:
        # The pivot row rides in the carry. Fused into the update, it would not be vectorised.
        swept, row, scaled, log_determinant = carry
        others = (index != k).astype(swept.dtype)
        swept = swept * jnp.outer(others, others)[..., None] - row[:, None] * scaled[None]
        row, value = pivot(swept, k + 1)
        log_determinant += jnp.log(jnp.where(k + 1 < len(index), value, 1))
        return swept, row, row / value[None], log_determinant

    row, value = pivot(matrices, 0)
    start = (matrices, row, row / value[None], jnp.log(value))
    swept, _, _, log_determinant = jax.lax.fori_loop(0, len(index), sweep, start)
    return -swept, log_determinant


@inverse_and_log_determinant.defjvp
@full_precision
def _inverse_tangents(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple:
    inverse, log_determinant = inverse_and_log_determinant(*primals)
    left = product(inverse, tangents[0])
    return (inverse, log_determinant), (-product(left, inverse), jnp.trace(left))


def packed(symmetric: Matrices) -> Float[Array, "triangle lane"]:
    """The lower triangles."""
    return symmetric[np.tril_indices(len(symmetric))]


def unpacked(triangles: Array, axis: int = 0) -> Array:
    """The symmetric matrices of which this axis holds the lower triangles."""
    index = np.arange(math.isqrt(2 * triangles.shape[axis]))
    row, column = np.maximum.outer(index, index), np.minimum.outer(index, index)
    return jnp.take(triangles, row * (row + 1) // 2 + column, axis, mode="clip")


def packed_diagonal(triangles: Float[Array, "triangle *lane"]) -> Float[Array, "latent *lane"]:
    index = np.arange(math.isqrt(2 * len(triangles)))
    return jnp.take(triangles, index * (index + 3) // 2, 0, mode="clip")


def packed_applied(
    triangles: Float[Array, "triangle time #lane"], vectors: Float[Array, "latent time lane"]
) -> Float[Array, "latent time lane"]:
    """Each symmetric matrix times its vector."""
    if triangles.shape[-1] < vectors.shape[-1]:
        return jnp.einsum("ijt,jtl->itl", unpacked(triangles[..., 0]), vectors)
    flat = applied(unpacked(jax.lax.collapse(triangles, 1)), jax.lax.collapse(vectors, 1))
    return flat.reshape(vectors.shape)


def quadratic_forms(rows: Float[Array, "row latent"]) -> Float[Array, "row triangle"]:
    """What takes the lower triangle of a symmetric matrix M to each row's `row @ M @ row`."""
    left, right = np.tril_indices(rows.shape[1])
    return rows[:, left] * rows[:, right] * (2.0 - (left == right)).astype(rows.dtype)[None]


def packed_outer(vectors: Float[Array, "latent *lane"]) -> Float[Array, "triangle *lane"]:
    """The lower triangle of each vector's outer product."""
    left, right = np.tril_indices(len(vectors))
    return vectors[left] * vectors[right]
