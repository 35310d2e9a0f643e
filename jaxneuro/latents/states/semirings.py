"""Three arithmetics in which the one recursion of `markov` sums or maximises over paths."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.numerics.densities import safe_log

# Finite, so that impossible paths give zero gradients rather than NaN.
LOG_ZERO = -1e30
_FEW = 16


class Semiring(NamedTuple):
    """How to hold probabilities, and how to combine them."""

    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]
    from_log: Callable[[Array], Array]
    to_log: Callable[[Array], Array]
    multiply: Callable[[Array, Array], Array]
    divide: Callable[[Array, Array], Array]
    add: Callable[[Array, Array], Array]
    reduce: Callable[..., Array]

    def total(self, values: Array, axis: int, keepdims: bool = False) -> Array:
        """A few terms are written out, so that they fuse with their neighbours."""
        if values.shape[axis] > _FEW or self is LOG:
            return self.reduce(values, axis=axis, keepdims=keepdims)
        terms = (jax.lax.index_in_dim(values, i, axis, keepdims) for i in range(values.shape[axis]))
        return functools.reduce(self.add, terms)

    def carried(self, messages: Float[Array, "origin state lane"], matrix: Array) -> Array:
        """Each message times the matrix."""
        if self is SCALED and len(matrix) > _FEW:
            return matrix.T @ messages
        return self.total(self.multiply(messages[:, :, None], matrix[None, ..., None]), axis=1)


def _same(values: Array) -> Array:
    return values


def _log(values: Array) -> Array:
    return safe_log(values, LOG_ZERO)


SCALED = Semiring(_same, _same, jnp.exp, _log, jnp.multiply, jnp.divide, jnp.add, jnp.sum)
"""Plain probabilities: fast, but one below 1e-38 is lost in float32."""

LOG = Semiring(_log, jnp.exp, _same, _same, jnp.add, jnp.subtract, jnp.logaddexp, jax.nn.logsumexp)
"""Log probabilities: exact at any size, at the cost of an exponential for each pair of states."""

MAX = LOG._replace(add=jnp.maximum, reduce=jnp.max)
"""Log probabilities of the best path rather than of all paths."""
