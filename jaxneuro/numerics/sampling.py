"""Random draws that compile and run quickly."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.numerics.tracing import in_any_lane

_LARGEST_SUMMED = 60.0  # exp(−mean) must stay well within float32.
_TERMS_PER_PASS = 20

type Entries = Float[Array, "*shape"]


def draw(
    sampler: Callable[..., Array], key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any = float
) -> Array:
    """The same as `sampler(key, shape, dtype)`, which compiles more slowly with each axis."""
    return sampler(key, (math.prod(shape),), dtype).reshape(shape)


def sample_poisson(key: PRNGKeyArray, means: Entries) -> Entries:
    """Invert the distribution function: one uniform an entry, where JAX draws one per spike.

    A mean that is not finite gives NaN.
    """
    means = jax.lax.stop_gradient(means)
    levels = draw(jax.random.uniform, key, means.shape, means.dtype)
    counts = _take_terms(_first_term(levels, means), means).counts

    def in_general() -> Entries:
        large = ~(means <= _LARGEST_SUMMED)
        small = jnp.where(large, 0, means)
        summed = jax.lax.while_loop(
            lambda term: term.counts.max() == term.index,
            lambda term: _take_terms(term, small),
            _first_term(levels, small),
        )
        return jnp.where(large, _expanded_quantile(levels, means), summed.counts)

    # One pass settles nearly all binned spikes, and needs no memory for a loop.
    settled = ((counts < _TERMS_PER_PASS) & (means <= _LARGEST_SUMMED)).all()
    return jax.lax.cond(in_any_lane(~settled), in_general, lambda: counts)


class _PartialSum(NamedTuple):
    """The probabilities of 0, 1, 2, … are taken from each level, and `counts` is how many fit."""

    index: Float[Array, ""]  # type: ignore[assignment]
    probability: Entries
    left: Entries
    counts: Entries


def _first_term(levels: Entries, means: Entries) -> _PartialSum:
    return _PartialSum(jnp.zeros((), means.dtype), jnp.exp(-means), levels, jnp.zeros_like(means))


def _take_terms(term: _PartialSum, means: Entries) -> _PartialSum:
    index, probability, left, counts = term
    for _ in range(_TERMS_PER_PASS):
        left -= probability
        # Rounding can leave the total just short of the level, so stop in the far tail.
        counts += (left >= 0) & ((index < means) | (probability > jnp.finfo(left.dtype).eps / 8))
        index += 1
        probability *= means * (1 / index)
    return _PartialSum(index, probability, left, counts)


def _expanded_quantile(levels: Entries, means: Entries) -> Entries:
    """The Cornish-Fisher series. Above a mean of 60, its distribution is within 1.1e-6 of exact."""
    normal = math.sqrt(2) * jax.lax.erf_inv(2 * levels - (1 - jnp.finfo(levels.dtype).eps))
    square, root = normal**2, jnp.sqrt(means)
    skew = (2 + square) * (1 / 6 - normal / (72 * root))
    rest = (-8 / 405 + square * (7 / 810 + square / 270)) / means
    return jnp.where(jnp.isinf(means), jnp.nan, jnp.floor(means + (root * normal + skew + rest)))
