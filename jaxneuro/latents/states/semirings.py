"""Three arithmetics in which the one recursion of `markov` sums or maximises over paths."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxneuro.numerics.densities import safe_log

# Finite, so that impossible paths give zero gradients rather than NaN.
LOG_ZERO = -1e30


class Semiring(NamedTuple):
    """How to hold probabilities, and how to combine them."""

    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]
    from_log: Callable[[Array], Array]
    to_log: Callable[[Array], Array]
    multiply: Callable[[Array, Array], Array]
    divide: Callable[[Array, Array], Array]
    total: Callable[..., Array]

    def normalize(self, values: Array) -> Array:
        return self.divide(values, self.total(values, axis=-1, keepdims=True))

    def matmul(self, left: Array, right: Array) -> Array:
        # Inside a loop, a small product runs faster fused with its neighbours than in a library.
        if self is SCALED and len(right) > 24:
            return left @ right
        return self.total(self.multiply(left[:, :, None], right[None]), axis=1)


def _same(values: Array) -> Array:
    return values


def _log(values: Array) -> Array:
    return safe_log(values, LOG_ZERO)


SCALED = Semiring(_same, _same, jnp.exp, _log, jnp.multiply, jnp.divide, jnp.sum)
"""Plain probabilities: fast, but one below 1e-38 is lost in float32."""

LOG = Semiring(_log, jnp.exp, _same, _same, jnp.add, jnp.subtract, jax.nn.logsumexp)
"""Log probabilities: exact at any size, at the cost of an exponential for each pair of states."""

MAX = LOG._replace(total=jnp.max)
"""Log probabilities of the best path rather than of all paths."""
