"""Limited-memory BFGS for maximising, with one evaluation a step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.densities import safe_divide
from jaxneuro.numerics.tracing import select
from jaxneuro.solvers.line_search import BACKTRACK, has_risen

type Vector = Float[Array, " coordinate"]
_PATIENCE = 20


class Memory(NamedTuple):
    """Recent steps, newest first, and how far the gradient fell over each. Unused rows are zero."""

    steps: Float[Array, "memory coordinate"]
    differences: Float[Array, "memory coordinate"]


def empty_memory(length: int, size: int) -> Memory:
    return Memory(jnp.zeros((length, size)), jnp.zeros((length, size)))


def remember(memory: Memory, step: Array, difference: Array) -> Memory:
    """Add a step, unless it met no curvature: that would make the next direction go downhill."""
    pushed = jax.tree.map(
        lambda new, old: jnp.vstack([new, old[:-1]]), Memory(step, difference), memory
    )
    return select((step * difference).sum() > jnp.finfo(step.dtype).tiny ** 0.4, pushed, memory)


def ascent_direction(
    memory: Memory, gradient: Float[Array, " coordinate"], precondition: Callable[[Array], Array]
) -> Float[Array, " coordinate"]:
    """The inverse Hessian times the gradient, starting from a rescaled guess at that inverse."""
    products = (memory.steps * memory.differences).sum(-1)
    pairs = (memory.steps, memory.differences, safe_divide(jnp.ones_like(products), products, 0.0))

    def remove(residual: Array, pair: tuple) -> tuple[Array, Array]:
        step, difference, inverse = pair
        share = inverse * (step * residual).sum()
        return residual - share * difference, share

    def restore(direction: Array, pair: tuple) -> tuple[Array, None]:
        step, difference, inverse, share = pair
        return direction + (share - inverse * (difference * direction).sum()) * step, None

    residual, shares = jax.lax.scan(remove, gradient, pairs)
    guess, preconditioned = jax.vmap(precondition)(jnp.stack([residual, memory.differences[0]]))
    scale = safe_divide(products[0], (memory.differences[0] * preconditioned).sum(), 1.0)
    return jax.lax.scan(restore, scale * guess, (*pairs, shares), reverse=True)[0]


class Search(NamedTuple):
    """The best point so far. The next try is `length` times `direction` from it.

    `least_remaining` and `last_progress` are `remaining` and `value` as of the last clear progress.
    """

    point: Any
    value: Float[Array, ""]
    gradient: Vector
    direction: Vector
    length: Float[Array, ""]
    memory: Memory
    remaining: Float[Array, ""]
    least_remaining: Float[Array, ""]
    last_progress: Float[Array, ""]
    num_idle: Int[Array, ""]

    @property
    def step(self) -> Vector:
        return self.length * self.direction


def start_search(point: Any, size: int, memory_length: int) -> Search:
    """A search whose first try is this very point."""
    zeros, inf = jnp.zeros(size), jnp.array(jnp.inf, float)
    memory = empty_memory(memory_length, size)
    return Search(
        point, zeros[0], zeros, zeros, zeros[0], memory, inf, inf, -inf, jnp.array(0, jnp.int32)
    )


def after_trying(
    search: Search,
    tried: Any,
    value: Float[Array, ""],
    gradient: Vector,
    *,
    precondition: Callable[[Vector], Vector],
    longest_length: Callable[[Vector], Array],
    resolution: Float[Array, ""],
    least_gain: Float[Array, ""],
) -> tuple[Search, Bool[Array, ""]]:
    """Move to the point tried if it is better, or else shorten the step. Also say which.

    `resolution` is that of values, and `least_gain` the far smaller one that gradients resolve.
    """
    change, integrated = value - search.value, (search.gradient + gradient) @ search.step / 2
    # A second look at the best point replaces the first, whose value may have been rounded up.
    change = jnp.where((search.length == 0) & jnp.isfinite(change), 0, change)
    moved = jnp.isinf(search.remaining) | has_risen(change, integrated, resolution)
    memory = remember(search.memory, search.step, jnp.where(moved, search.gradient - gradient, 0))
    direction = ascent_direction(memory, gradient, precondition)
    onward = (tried, value, gradient, direction, jnp.minimum(longest_length(direction), 1))
    back = (*search[:4], BACKTRACK * search.length)
    point, value, gradient, direction, length = select(moved, onward, back)

    remaining = direction @ gradient / 2
    progressed = (remaining < 0.7 * search.least_remaining) | (
        value > search.last_progress + resolution
    )
    busy = (length * remaining > resolution) | (moved & (integrated > least_gain))
    num_idle = jnp.where(progressed | busy, 0, search.num_idle + 1)
    record = select(progressed, (remaining, value), (search.least_remaining, search.last_progress))
    remaining = jnp.where(num_idle >= _PATIENCE, 0, remaining)  # Only rounding is left.
    return Search(
        point, value, gradient, direction, length, memory, remaining, *record, num_idle
    ), moved
