"""Averages over the posterior of a trained LFADS, window by window."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.models.lfads.params import LFADSParams
from jaxneuro.models.lfads.recurrence import dot
from jaxneuro.models.lfads.windows import Batch, merged, overlapping_starts, windows_of
from jaxneuro.numerics.densities import safe_sqrt

_BINS_AT_ONCE = 2**14


class LFADSPosterior(eqx.Module):
    """Means and standard deviations over posterior samples. Rates are in spikes per second.

    In a trial that is longer than the fit's window, the initial state is the first window's.
    """

    factors: Float[Array, "trial time factor"]
    factors_std: Float[Array, "trial time factor"]
    rates: Float[Array, "trial time neuron"]
    rates_std: Float[Array, "trial time neuron"]
    inferred_inputs: Float[Array, "trial time inferred"]
    inferred_inputs_std: Float[Array, "trial time inferred"]
    initial_state: Float[Array, "trial generator"]
    initial_state_std: Float[Array, "trial generator"]

    @property
    def mean(self) -> Float[Array, "trial time factor"]:
        """The factors, under the name that every model with latents uses."""
        return self.factors


def posterior_of(
    params: LFADSParams, data: Trials, key: PRNGKeyArray, num_samples: int
) -> LFADSPosterior:
    length = min(params.window, data.num_bins)
    starts = overlapping_starts(data.num_bins, length)
    num_windows = len(data) * len(starts)
    num_batches = -(-num_windows * length // _BINS_AT_ONCE)
    batches = jnp.arange(num_batches * -(-num_windows // num_batches)).reshape(num_batches, -1)

    def of_batch(windows: Array) -> list[Array]:
        trials, positions = jnp.divmod(windows % num_windows, len(starts))
        return _averages(
            params,
            windows_of(data, trials, jnp.asarray(starts)[positions], length),
            key,
            num_samples,
        )

    *series, initial_mean, initial_std = (
        jax.lax.collapse(each, 0, 2)[:num_windows].reshape(len(data), len(starts), *each.shape[2:])
        for each in jax.lax.map(of_batch, batches)
    )
    fields = [merged(each, starts, data.num_bins) for each in series]
    return LFADSPosterior(*fields, *(each[:, 0] for each in (initial_mean, initial_std)))


def _averages(
    params: LFADSParams, batch: Batch, key: PRNGKeyArray, num_samples: int
) -> list[Array]:
    """The fields of the posterior, with windows first."""
    network, (length, size) = params.network, batch.in_trial.shape
    encoding = network.encode(params.features(batch), batch.in_trial)
    generator, num_inferred = len(network.initial_mean), network.num_inferred

    def draw(index: Array) -> tuple[Array, ...]:
        # Opposite pairs cancel most of the sampling error. All windows share the draws, so that
        # a trial's result does not depend on which others come with it.
        noise = jax.random.normal(
            jax.random.fold_in(key, index // 2), (generator + length * num_inferred,), jnp.float32
        )
        noise = jnp.where(index % 2 == 0, noise, -noise).astype(float)
        input_noise = noise[generator:].reshape(length, 1, num_inferred).repeat(size, 1)
        rollout = network.decode(
            encoding, params.driving(batch), noise[None, :generator], input_noise
        )
        factors = dot(rollout.states, network.factor_weights)
        return factors, params.expected(factors, batch) / params.bin_width, rollout.inferred

    def add_draw(sums: tuple, index: Array) -> tuple:
        """Welford's running mean and sum of squares."""
        values = draw(index)
        means = jax.tree.map(lambda mean, new: mean + (new - mean) / (index + 1), sums[0], values)
        squares = jax.tree.map(
            lambda total, old, mean, new: total + (new - old) * (new - mean),
            sums[1],
            sums[0],
            means,
            values,
        )
        return (means, squares), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, jnp.array(0)))
    (means, squares), _ = jax.lax.scan(add_draw, (zeros, zeros), jnp.arange(num_samples))
    series = [
        each.swapaxes(0, 1)
        for mean, total in zip(means, squares, strict=True)
        for each in (mean, safe_sqrt(total / num_samples))
    ]
    return [*series, encoding.initial_state.mean, jnp.sqrt(encoding.initial_state.variance)]
