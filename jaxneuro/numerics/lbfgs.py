"""Limited-memory BFGS directions, for maximising."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.numerics.densities import safe_divide
from jaxneuro.numerics.tracing import select


class Memory(NamedTuple):
    """Recent steps, newest first, and how far the gradient fell over each. Unused rows are zero."""

    steps: Float[Array, "memory coordinate"]
    falls: Float[Array, "memory coordinate"]


def empty_memory(length: int, size: int) -> Memory:
    return Memory(jnp.zeros((length, size)), jnp.zeros((length, size)))


def remember(memory: Memory, step: Array, fall: Array) -> Memory:
    """Add a step, unless it met no curvature: that would make the next direction go downhill."""
    pushed = jax.tree.map(lambda new, old: jnp.vstack([new, old[:-1]]), Memory(step, fall), memory)
    return select((step * fall).sum() > jnp.finfo(step.dtype).tiny ** 0.4, pushed, memory)


def has_risen(change: Array, integrated: Array, resolution: Array) -> Bool[Array, ""]:
    """Whether a step went uphill, given the `change` in value and the `integrated` slope.

    The slope decides where two values are within `resolution`, too close to tell apart.
    """
    rose = (change > resolution) | (change > -resolution) & (integrated >= 0)
    return rose & jnp.isfinite(integrated)


def ascent_direction(
    memory: Memory, gradient: Float[Array, " coordinate"], precondition: Callable[[Array], Array]
) -> Float[Array, " coordinate"]:
    """The inverse Hessian times the gradient, starting from a rescaled guess at that inverse."""
    products = (memory.steps * memory.falls).sum(-1)
    pairs = (memory.steps, memory.falls, safe_divide(jnp.ones_like(products), products, 0.0))

    def remove(residual: Array, pair: tuple) -> tuple[Array, Array]:
        step, fall, inverse = pair
        share = inverse * (step * residual).sum()
        return residual - share * fall, share

    def restore(direction: Array, pair: tuple) -> tuple[Array, None]:
        step, fall, inverse, share = pair
        return direction + (share - inverse * (fall * direction).sum()) * step, None

    residual, shares = jax.lax.scan(remove, gradient, pairs)
    guess, of_fall = jax.vmap(precondition)(jnp.stack([residual, memory.falls[0]]))
    scale = safe_divide(products[0], (memory.falls[0] * of_fall).sum(), 1.0)
    return jax.lax.scan(restore, scale * guess, (*pairs, shares), reverse=True)[0]
