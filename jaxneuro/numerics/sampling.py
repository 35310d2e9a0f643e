"""Random draws that compile and run quickly."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

_LARGEST_SUMMED = 60.0  # exp(−mean) must stay well within float32.
_TERMS_PER_PASS = 8

Entries = Float[Array, "*shape"]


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
    large = ~(means <= _LARGEST_SUMMED)
    uniforms = draw(jax.random.uniform, key, means.shape, means.dtype)
    counts = _summed_quantile(uniforms, jnp.where(large, 0, means))
    return jnp.where(large, _expanded_quantile(uniforms, means), counts)


def _summed_quantile(levels: Entries, means: Entries) -> Entries:
    """Take the probability of 0, 1, 2, … from each level, and count how many fit."""

    def take_terms(carry: tuple) -> tuple:
        count, mass, left, fitted = carry
        for _ in range(_TERMS_PER_PASS):
            left -= mass
            # Rounding can leave the total mass just short of the level, so stop in the far tail.
            fitted += (left >= 0) & ((count < means) | (mass > jnp.finfo(mass.dtype).eps / 8))
            count += 1
            mass *= means * (1 / count)
        return count, mass, left, fitted

    start = (jnp.zeros((), means.dtype), jnp.exp(-means), levels, jnp.zeros_like(means))
    return jax.lax.while_loop(lambda carry: carry[3].max() == carry[0], take_terms, start)[3]


def _expanded_quantile(levels: Entries, means: Entries) -> Entries:
    """The Cornish-Fisher series. Above a mean of 60, its distribution is within 1.1e-6 of exact."""
    normal = math.sqrt(2) * jax.lax.erf_inv(2 * levels - (1 - jnp.finfo(levels.dtype).eps))
    square, root = normal**2, jnp.sqrt(means)
    skew = (2 + square) * (1 / 6 - normal / (72 * root))
    rest = (-8 / 405 + square * (7 / 810 + square / 270)) / means
    return jnp.where(jnp.isinf(means), jnp.nan, jnp.floor(means + (root * normal + skew + rest)))
