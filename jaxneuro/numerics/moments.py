"""Averages over bins."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxneuro.numerics.densities import safe_divide


def weighted_mean(
    values: Float[Array, "trial time *rest"], weights: Shaped[Array, "trial time ..."]
) -> Float[Array, "*rest"]:
    """The mean over bins, or 0 without weight. `weights` lines up with the leading axes."""
    weights = jnp.expand_dims(weights, range(weights.ndim, values.ndim)).astype(values.dtype)

    def mean(terms: Array) -> Array:
        return safe_divide((terms * weights).sum((0, 1)), weights.sum((0, 1)), 0)

    # The second pass removes the first's rounding, so that a constant centres to exactly 0.
    rough = mean(values)
    return rough + mean(values - rough[None, None])


def repeats_earlier(correlation: Float[Array, "column column"]) -> Bool[Array, " column"]:
    """Which columns are a copy of one to their left."""
    return jnp.tril(correlation > 1 - 1e-4, -1).any(1)
