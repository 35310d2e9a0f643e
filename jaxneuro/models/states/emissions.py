"""Poisson counts given a discrete state: one matrix product each for the E-step and the M-step."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.data.trials import Trials
from jaxneuro.models.gamma_poisson import constant_log_likelihood, spikes_and_seconds
from jaxneuro.numerics.densities import positive


class Baseline(NamedTuple):
    """A constant-rate fit, against which states are measured.

    It holds the bulk of the log-likelihood, log y! included, so that each step computes only a
    small difference: that is cheaper, and more precise in float32.
    """

    rates: Float[Array, " neuron"]
    log_likelihood: Float[Array, ""]
    silent: Bool[Array, " neuron"]


def baseline_of(data: Trials) -> Baseline:
    spikes, seconds = jax.lax.stop_gradient(spikes_and_seconds(data))
    rates = (spikes + 0.5) / (seconds + data.bin_width)
    return Baseline(rates, constant_log_likelihood(rates, data), spikes == 0)


def with_gains(data: Trials, gains: Float[Array, "#trial #time neuron"]) -> Trials:
    """A gain on every state's rate acts as more exposure."""
    exposure = gains if data.partial_exposure is None else gains * data.partial_exposure
    return replace(data, partial_exposure=jnp.broadcast_to(exposure, data.shape))


def log_likelihood_ratios(
    rates: Float[Array, "state neuron"], data: Trials, baseline: Baseline
) -> Float[Array, "trial time state"]:
    """log p(counts | state) − log p(counts | baseline) in each bin. Zero where nothing is seen."""
    entries, neurons = data.exposure_factors()
    reference = baseline.rates[None]
    excess = (rates - reference) * neurons[None] * data.bin_width
    expected = (
        entries * excess.sum(-1)[None, None] if entries.shape[-1] == 1 else entries @ excess.T
    )
    # Near 1 the ratio's rounding error, times the total count, would shift the objective.
    change = (rates - reference) / reference
    near = jnp.log1p(jnp.maximum(change, -0.5))
    log_ratios = jnp.where(change > -0.5, near, jnp.log(positive(rates / reference)))
    return data.counts @ log_ratios.T - expected


def spikes_and_seconds_by_state(
    probabilities: Float[Array, "trial time state"], data: Trials
) -> tuple[Float[Array, "state neuron"], Float[Array, "state neuron"]]:
    """Each neuron's expected spikes and observed time in each state."""
    entries, neurons = data.exposure_factors()
    # With the transpose made first, XLA takes two thirds of the time over these products.
    by_state = jax.lax.optimization_barrier(jax.lax.collapse(probabilities, 0, 2).T)
    spikes = by_state @ jax.lax.collapse(data.counts, 0, 2)
    entries = jax.lax.collapse(entries, 0, 2)
    bins = by_state @ entries
    return spikes, bins * neurons[None] * data.bin_width
