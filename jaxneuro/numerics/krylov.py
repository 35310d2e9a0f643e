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

type Vector = Float[Array, " size"]
type Operator = Callable[[Vector], Vector]
_MOST_ITERATIONS = 1000
_MOST_BYTES, _LEAST_MEMORY = 2**32, 10


class _Krylov(NamedTuple):
    """`images` are orthonormal, and are the operator applied to `directions`."""

    solution: Vector
    residual: Vector
    following: Vector
    directions: Float[Array, "memory size"]
    images: Float[Array, "memory size"]
    num_done: Int[Array, ""]


def solve(
    operator: Operator, target: Vector, memory: int = 60, tolerance: Array | float = 0.0
) -> tuple[Vector, Bool[Array, ""]]:
    """The solution, differentiably, and whether it was found.

    Args:
        memory: Twice this many vectors are held, or fewer if they would pass 4 GB.
        tolerance: On the residual, relative to the target. 0 is what rounding allows.
    """
    tolerance = jnp.maximum(tolerance, float(jnp.finfo(target.dtype).eps) ** 0.6)
    memory = min(memory, max(_MOST_BYTES // (2 * target.nbytes), _LEAST_MEMORY))
    iterate = partial(_iterate, memory=memory, tolerance=tolerance)
    solution, residual = jax.lax.custom_linear_solve(
        operator, target, iterate, iterate, has_aux=True
    )
    return solution, residual <= jnp.minimum(100 * tolerance, 0.01)


@full_precision
def _iterate(
    operator: Operator, target: Vector, memory: int, tolerance: Array
) -> tuple[Vector, Array]:
    """The solution, and its residual relative to the target."""
    eps, scale = float(jnp.finfo(target.dtype).eps), abs(target).max()
    unit, norm = safe_divide(target, scale, 0.0), jnp.linalg.norm
    size = jnp.maximum(norm(unit), 1)

    def improve(search: _Krylov) -> _Krylov:
        slot, num_held = search.num_done % memory, jnp.minimum(search.num_done, memory - 1)

        def remove(age: Array, pair: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            row = (slot - num_held + age) % memory
            direction, image = pair
            overlap = search.images[row] @ image
            direction -= overlap * search.directions[row]
            return direction, image - overlap * search.images[row]

        image = operator(search.following)
        whole, pair = norm(image), jax.lax.fori_loop(0, num_held, remove, (search.following, image))
        # Where most of it cancelled, once is not orthogonal enough in floating point.
        again = jnp.where(norm(pair[1]) < 0.1 * whole, num_held, 0)
        direction, image = jax.lax.fori_loop(0, again, remove, pair)
        # An image that is all rounding error would make a singular system look solved.
        exhausted = ~(norm(image) > 30 * eps * jnp.maximum(whole, norm(direction)))
        direction, image = (jnp.where(exhausted, 0, v / norm(image)) for v in (direction, image))
        length = image @ search.residual
        residual = search.residual - length * image
        # If the residual barely changed, it has no new direction to offer.
        following = jnp.where(norm(residual) < 0.9 * norm(search.residual), residual, image)
        return _Krylov(
            search.solution + length * direction,
            residual,
            following,
            search.directions.at[slot].set(direction),
            search.images.at[slot].set(image),
            jnp.where(exhausted, _MOST_ITERATIONS, search.num_done + 1),
        )

    def unfinished(search: _Krylov) -> Array:
        return (norm(search.residual) > tolerance * size) & (search.num_done < _MOST_ITERATIONS)

    empty = jnp.zeros((memory, len(target)), target.dtype)
    start = _Krylov(empty[0], unit, unit, empty, empty, jnp.array(0))
    found = jax.lax.while_loop(unfinished, improve, start)
    return found.solution * scale, norm(found.residual) / size
