"""Poisson draws that are fast at the small means of binned spikes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.numerics.tracing import in_any_lane

_LARGEST_INVERTED = 60.0  # exp(−mean) must stay well within float32.
_TERMS_PER_PASS = 8


def sample_poisson(key: PRNGKeyArray, means: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Invert the distribution function: one uniform an entry, where JAX draws one per spike."""
    means = jax.lax.stop_gradient(means)
    large = ~(means <= _LARGEST_INVERTED)
    small_means = jnp.where(large, 0, means)
    small_key, large_key = jax.random.split(key)

    def add_terms(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        counts, mass, left = carry
        for _ in range(_TERMS_PER_PASS):
            onward = unresolved(counts, mass, left)
            left = jnp.where(onward, left - mass, left)
            counts += onward
            mass = jnp.where(onward, mass * small_means / jnp.maximum(counts, 1), mass)
        return counts, mass, left

    def unresolved(counts: Array, mass: Array, left: Array) -> Array:
        # Rounding can leave the total mass just short of the draw, so stop in the far tail.
        return (left >= mass) & ((counts < small_means) | (mass > jnp.finfo(mass.dtype).eps / 8))

    uniforms = jax.random.uniform(small_key, means.shape, means.dtype)
    start = (jnp.zeros_like(means), jnp.exp(-small_means), uniforms)
    counts = jax.lax.while_loop(lambda carry: unresolved(*carry).any(), add_terms, start)[0]

    def with_large() -> Array:
        drawn = jax.random.poisson(large_key, means).astype(means.dtype)
        return jnp.where(large, jnp.where(jnp.isfinite(means), drawn, jnp.nan), counts)

    return jax.lax.cond(in_any_lane(large.any()), with_large, lambda: counts)
