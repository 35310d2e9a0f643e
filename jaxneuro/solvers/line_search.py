"""Whether a step went uphill, and how to shorten one that did not."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

BACKTRACK = 0.3
SHORTEST_STEP = 1e-9


def rounding(value: Float[Array, "*lane"], num_terms: ArrayLike) -> Float[Array, "*lane"]:
    """About the error of an objective that sums this many terms, each of about a nat."""
    return jnp.finfo(value.dtype).eps * (abs(value) + num_terms)


def resolution(value: Float[Array, "*lane"], num_terms: ArrayLike) -> Float[Array, "*lane"]:
    """The least change in that objective which is surely more than rounding."""
    return 16 * rounding(value, num_terms)


def has_risen(change: Array, integrated: Array, resolution: Array) -> Bool[Array, "*lane"]:
    """From the `change` in value or, if that is too small to tell, the `integrated` gradient."""
    rose = (change > resolution) | (change > -resolution) & (integrated >= 0)
    return rose & jnp.isfinite(integrated)


def scaled(change: PyTree, length: Float[Array, ""]) -> PyTree:
    return jax.tree.map(lambda leaf: length * leaf, change)


def backtrack(
    accepts: Callable[[Float[Array, "*lane"]], Bool[Array, "*lane"]],
    lengths: Float[Array, "*lane"],
) -> Float[Array, "*lane"]:
    """Shorten each of these step lengths until it is accepted. One that never is becomes 0."""

    def shorten(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        lengths, done = carry
        done |= accepts(lengths)
        lengths = jnp.where(done, lengths, BACKTRACK * lengths)
        hopeless = ~(lengths > SHORTEST_STEP)
        return jnp.where(hopeless, 0, lengths), done | hopeless

    return jax.lax.while_loop(lambda carry: ~carry[1].all(), shorten, (lengths, lengths == 0))[0]
