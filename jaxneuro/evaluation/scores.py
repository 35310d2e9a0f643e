"""Bits per spike, as the Neural Latents Benchmark defines it (Pei et al., 2021).

With counts y, exposure e, predictions λ and each neuron's mean count m = Σy / Σe,

    bits per spike = Σ [y log(λ / m) − e (λ − m)] / (Σy · ln 2).
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxneuro.data.arrays import trials
from jaxneuro.data.checks import refuse_entries
from jaxneuro.data.padding import as_array, is_list_of_trials, stack_like
from jaxneuro.data.trials import Trials
from jaxneuro.likelihoods.gaussian import Units
from jaxneuro.numerics.moments import weighted_mean
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import as_float, is_traced, to_host

ZERO_STAND_IN = 1e-9
"""What the benchmark puts in place of an expected count of exactly 0."""


def bits_per_spike(
    expected_counts: Any, counts_or_trials: Any, *, per_neuron: bool = False
) -> Float[Array, "*neuron"]:
    """The Poisson log-likelihood gained over each neuron's mean count, in bits per spike.

    Args:
        expected_counts: For a fully exposed bin, as `model.predict` gives them, in the shape of
            the counts. Values at missing entries and at padding are ignored.
        counts_or_trials: `Trials`, or any counts that `jn.trials` takes. NaN is missing.
        per_neuron: Score each neuron by itself. One with no scored spike gets NaN.
    """
    data = as_trials(counts_or_trials)
    check_scorable(data, needs_spikes=not per_neuron)
    return _bits_per_spike(checked_predictions(expected_counts, data), data, per_neuron)


@compiled
def mean_r_squared(expected: Float[Array, "trial time neuron"], data: Trials) -> Float[Array, ""]:
    """Of real values. Each neuron that varies counts once, whatever its units."""
    units, exposure = Units.of(data.counts, data.exposure), data.exposure
    errors = jnp.where(exposure > 0, data.counts - expected, 0) / units.scale[None, None]
    return (1 - weighted_mean(errors**2, exposure)).mean(where=units.varies)


def check_scorable(data: Trials, *, needs_spikes: bool = True, name: str = "The data") -> None:
    """Raise if bits per spike would mean nothing on these data."""
    if data.real_valued:
        raise ValueError(
            f"{name} are real-valued, but bits per spike scores spike counts. "
            "Build them without real_valued=True, or use jn.cross_validate, which gives R²."
        )
    if needs_spikes and not is_traced(data.counts) and not to_host(data.counts).any():
        raise ValueError(
            f"{name} have no spikes to score, so bits per spike is undefined. "
            "Score more trials, or neurons that fire."
        )


def as_trials(counts: Any) -> Trials:
    if isinstance(counts, Trials):
        return counts
    data = trials(counts)
    if not is_traced(counts):
        return data
    # `trials` cannot see which traced counts are NaN, so the mask has to be traced as well.
    return trials(data.counts, lengths=data.ragged_lengths, observed=~jnp.isnan(data.counts))


def checked_predictions(expected: Any, data: Trials) -> Float[Array, "trial time neuron"]:
    name = "expected_counts"
    if is_list_of_trials(expected):
        expected = stack_like(name, expected, data.lengths, data.num_bins)
    expected = as_array(name, expected)
    with_three_axes = {1: (1, *expected.shape, 1), 2: (1, *expected.shape)}
    if with_three_axes.get(expected.ndim, expected.shape) != data.shape:
        raise ValueError(
            f"{name} has shape {expected.shape}, but the counts have shape {data.shape}, read as "
            "(trial, time, neuron). Give one prediction for each count."
        )
    expected = expected.reshape(data.shape)
    if not is_traced(expected):
        invalid = ~np.isfinite(expected) | (expected < 0)
        if invalid.any() and not is_traced(exposure := data.exposure):
            hint = "Give finite expected counts that are not negative, not their logarithms."
            refuse_entries(name, expected, invalid & (to_host(exposure) > 0), hint)
    return as_float(expected)


@compiled
def _bits_per_spike(
    expected: Float[Array, "trial time neuron"], data: Trials, per_neuron: bool
) -> Float[Array, "*neuron"]:
    exposure = data.exposure
    scored = exposure > 0
    counts = jnp.where(scored, data.counts, 0)
    spikes, bins = counts.sum((0, 1)), exposure.sum((0, 1))
    mean = nonzero(spikes / jnp.where(bins > 0, bins, 1))[None, None]
    # Hidden predictions go before the logarithm: masking a NaN later leaves a NaN gradient.
    expected = nonzero(jnp.where(scored, expected, 1))

    # Each entry's difference is summed, since two float32 totals would cancel to rounding error.
    gain = counts * jnp.log(expected / mean) - exposure * (expected - mean)
    nats = gain.sum((0, 1))
    if not per_neuron:
        nats, spikes = nats.sum(), spikes.sum()
    return jnp.where(spikes > 0, nats / jnp.where(spikes > 0, spikes, 1), jnp.nan) / math.log(2)


def nonzero(expected: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(expected == 0, ZERO_STAND_IN, expected)
