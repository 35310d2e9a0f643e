"""What LFADS is trained on, and what it is judged by. Both score only what was hidden."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.models.lfads.params import LFADSParams
from jaxneuro.models.lfads.recurrence import dot
from jaxneuro.models.lfads.windows import Batch
from jaxneuro.numerics.sampling import draw

_LEVELS = 256
_NUM_FOLDS = 4


class Corruption(NamedTuple):
    """The probabilities with which training hides things."""

    dropout: Float[Array, ""]
    coordinated_dropout: Float[Array, ""]
    neuron_dropout: Float[Array, ""]


class Terms(NamedTuple):
    """Of the ELBO, summed over a batch. The likelihood is over that of the mean rates."""

    likelihood: Float[Array, ""]
    baseline: Float[Array, ""]
    initial_divergence: Float[Array, ""]
    input_divergence: Float[Array, ""]


def training_terms(
    params: LFADSParams, batch: Batch, chances: Corruption, key: PRNGKeyArray
) -> Terms:
    network, (num_bins, size, num_neurons) = params.network, batch.counts.shape
    width, generator = 2 * len(network.forward_encoder.recurrent), len(network.initial_mean)
    uniform_key, normal_key = jax.random.split(key)
    by_entry, by_neuron, by_trial, *of_dropout = _uniforms(
        uniform_key,
        batch.counts.shape,
        (1, size, num_neurons),
        (1, size, 1),
        (size, width),
        (num_bins, size, width),
        (num_bins, size, generator),
    )
    dropout, coordinated = (jnp.round(chance * _LEVELS) / _LEVELS for chance in chances[:2])
    kept = [(draws > dropout) / (1 - dropout) for draws in of_dropout]
    # Each trial loses its own share of neurons, so that any share is familiar afterwards.
    lost = 2 * jnp.round(chances.neuron_dropout * _LEVELS) / _LEVELS
    visible = (by_entry > coordinated) & (by_neuron > lost * by_trial)
    hidden_share = 1 - (1 - coordinated) * (1 - lost / 2)
    weights = jnp.where(hidden_share > 0, ~visible / jnp.maximum(hidden_share, 1 / _LEVELS), 1)

    shape = (size, generator + num_bins * network.num_inferred)
    noise = draw(jax.random.normal, normal_key, shape, jnp.float32).astype(float)
    input_noise = noise[:, generator:].reshape(size, num_bins, network.num_inferred).swapaxes(0, 1)
    encoding = network.encode(params.features(batch, visible), batch.in_trial, (kept[0], kept[1]))
    rollout = network.decode(encoding, params.driving(batch), noise[:, :generator], input_noise)
    log_gains = params.log_gains(dot(rollout.states * kept[2], network.factor_weights), batch)
    # Dropout's noise raises the mean of exp. Left in, that would leave rates too low without it.
    readout = dot(network.factor_weights, network.readout.weights) * params.scales.spread[None]
    shares = (batch.in_trial / batch.in_trial.sum()).reshape(1, -1)
    variance = dot(shares, rollout.states.reshape(-1, generator) ** 2) * dropout / (1 - dropout)
    log_gains -= dot(variance, readout**2)[None] / 2

    entries = batch.counts, batch.exposure, params.scales.mean_counts[None, None]
    ratios = params.likelihood.log_ratio(
        *entries, params.predictor(log_gains), params.log_dispersion
    )
    of_inputs = jnp.zeros(())
    if network.controller is not None:
        divergences = rollout.of_inferred.divergence_from(
            network.controller.prior(rollout.inferred)
        )
        of_inputs = jnp.where(batch.in_trial[..., None], divergences, 0).sum()
    of_initial = encoding.initial_state.divergence_from(network.initial_prior).sum()
    constant = params.likelihood.constant(*entries)
    return Terms((weights * ratios).sum(), constant.sum(), of_initial, of_inputs)


def held_out_log_likelihood(params: LFADSParams, batch: Batch) -> Float[Array, ""]:
    """Each quarter of the neurons predicted from the rest, with no noise and no dropout."""
    network, (num_bins, size, num_neurons) = params.network, batch.counts.shape
    # Too few neurons have no quarters, and then it is every fourth bin of each.
    shifts = (
        jnp.arange(size)[None, :, None]
        if num_neurons >= _NUM_FOLDS
        else jnp.arange(num_bins)[:, None, None]
    )
    folds = (jnp.arange(num_neurons)[None, None] + shifts) % _NUM_FOLDS
    noise = (
        jnp.zeros((size, len(network.initial_mean))),
        jnp.zeros((num_bins, size, network.num_inferred)),
    )

    def of_fold(fold: Array) -> Array:
        encoding = network.encode(params.features(batch, folds != fold), batch.in_trial)
        rollout = network.decode(encoding, params.driving(batch), *noise)
        expected = params.expected(dot(rollout.states, network.factor_weights), batch)
        return jnp.where(folds == fold, params.log_prob(batch, expected), 0).sum()

    return jax.lax.map(of_fold, jnp.arange(_NUM_FOLDS)).sum()


def _uniforms(key: PRNGKeyArray, *shapes: tuple[int, ...]) -> list[Array]:
    """In steps of 1/256, so that each hashed word gives four. Hashing is slow on a CPU."""
    sizes = [math.prod(shape) for shape in shapes]
    words = jax.random.bits(key, (-(-sum(sizes) // 4),), jnp.uint32)
    draws = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()
    parts = jnp.split(draws, list(itertools.accumulate(sizes)))
    return [
        (part.reshape(shape).astype(float) + 0.5) / _LEVELS
        for part, shape in zip(parts, shapes, strict=False)
    ]
