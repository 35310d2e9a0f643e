"""Solve a linear system without its matrix.

This is GMRES in its "conjugate residual" form, which applies the operator at one place in the
program. JAX's own does so at several, and each is another compiled copy of a model's step.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.densities import safe_divide
from jaxneuro.numerics.tracing import full_precision

Vector = Float[Array, " size"]
_MOST_ITERATIONS = 1000


class _Search(NamedTuple):
    """`images` are orthonormal, and are the operator applied to `directions`."""

    solution: Vector
    residual: Vector
    following: Vector
    directions: Float[Array, "memory size"]
    images: Float[Array, "memory size"]
    num_done: Int[Array, ""]


def solve(
    operator: Callable[[Vector], Vector], target: Vector, memory: int = 60
) -> tuple[Vector, Bool[Array, ""]]:
    """The solution, differentiably, and whether it was found. Holds 2 × `memory` vectors."""
    iterate = partial(_iterate, memory=memory)
    solution, shortfall = jax.lax.custom_linear_solve(
        operator, target, iterate, iterate, has_aux=True
    )
    return solution, shortfall <= 100


@full_precision
def _iterate(
    operator: Callable[[Vector], Vector], target: Vector, memory: int
) -> tuple[Vector, Array]:
    """The solution, and its residual as a multiple of the tolerance."""
    eps, scale = float(jnp.finfo(target.dtype).eps), abs(target).max()
    unit, tolerance, norm = safe_divide(target, scale, 0.0), eps**0.6, jnp.linalg.norm

    def improve(search: _Search) -> _Search:
        slot = search.num_done % memory
        directions, images = search.directions.at[slot].set(0), search.images.at[slot].set(0)
        direction, image = search.following, operator(search.following)
        whole = norm(image)
        for _ in range(2):  # Once is not orthogonal enough in floating point.
            overlaps = images @ image
            direction, image = direction - overlaps @ directions, image - overlaps @ images
        # An image that is all rounding error would make a singular system look solved.
        exhausted = ~(norm(image) > 30 * eps * jnp.maximum(whole, norm(direction)))
        direction, image = (jnp.where(exhausted, 0, v / norm(image)) for v in (direction, image))
        length = image @ search.residual
        residual = search.residual - length * image
        # If the residual barely changed, it has no new direction to offer.
        following = jnp.where(norm(residual) < 0.9 * norm(search.residual), residual, image)
        return _Search(
            search.solution + length * direction,
            residual,
            following,
            directions.at[slot].set(direction),
            images.at[slot].set(image),
            jnp.where(exhausted, _MOST_ITERATIONS, search.num_done + 1),
        )

    def unfinished(search: _Search) -> Array:
        return (norm(search.residual) > tolerance) & (search.num_done < _MOST_ITERATIONS)

    empty = jnp.zeros((memory, len(target)), target.dtype)
    start = _Search(empty[0], unit, unit, empty, empty, jnp.array(0))
    found = jax.lax.while_loop(unfinished, improve, start)
    return found.solution * scale, norm(found.residual) / (tolerance * jnp.maximum(norm(unit), 1))
