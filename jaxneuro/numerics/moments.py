"""Summaries over bins."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped, UInt32

from jaxneuro.numerics.densities import safe_divide
from jaxneuro.numerics.programs import compiled

_TIMESCALES = 2 ** np.arange(0, 12, 0.25)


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


def dominant_timescales(
    series: Float[Array, "trial time column"], in_trial: Bool[Array, "trial time"]
) -> Float[Array, " column"]:
    """In bins, the τ for which exp(−lag² / 2τ²) best matches each centred column's covariance.

    Lag 0 is left out and all others count. The spikes of a sparse unit show slow structure only in
    the sum over many lags.
    """
    num_bins = in_trial.shape[1]
    rows = jnp.moveaxis(jnp.dstack([jax.lax.stop_gradient(series), in_trial]), -1, 0)
    spectra = jnp.fft.rfft(rows, size := 2 ** (2 * num_bins - 1).bit_length())
    sums = jnp.fft.irfft((spectra.real**2 + spectra.imag**2).sum(1), size)[:, 1:num_bins]
    candidates = jnp.asarray(_TIMESCALES, series.dtype)
    lags = jnp.arange(1, num_bins, dtype=series.dtype)
    kernels = jnp.exp(-((lags[:, None] / candidates[None]) ** 2) / 2)
    matches = sums[:-1] @ kernels / jnp.sqrt(abs(sums[-1:] @ kernels**2) + 1)
    visible = candidates <= in_trial.sum(1).max()
    return candidates[jnp.where(visible[None], matches, -jnp.inf).argmax(1)]


def repeats_earlier(correlation: Float[Array, "column column"]) -> Bool[Array, " column"]:
    """Which columns are a copy of one to their left."""
    return jnp.tril(correlation > 1 - 1e-4, -1).any(1)


@compiled
def fingerprints(counts: Float[Array, "trial time neuron"]) -> UInt32[Array, " neuron"]:
    """A hash of each column, 0 for a silent one. Integer sums are exact in any order."""
    rows = jax.lax.stop_gradient(counts).reshape(-1, counts.shape[-1]).astype(jnp.float32)
    bits = jax.lax.bitcast_convert_type(rows, jnp.uint32)
    weights = jnp.arange(1, len(rows) + 1, dtype=jnp.uint32) * np.uint32(2654435761)
    weights = (weights ^ (weights >> 15)) * np.uint32(2246822519) | 1
    return ((bits ^ (bits >> 16)) * weights[:, None]).sum(0, dtype=jnp.uint32)
