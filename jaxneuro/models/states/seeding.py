"""Starting rates for discrete states: greedy k-means++ under the Poisson likelihood."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.models.states.emissions import Baseline
from jaxneuro.numerics.densities import positive

_NUM_WINDOWS = 1024
_NUM_CANDIDATES = 4
_SPIKES_PER_WINDOW = 30


def seed_rates(
    data: Trials, baseline: Baseline, num_states: int, longest_window: int, key: PRNGKeyArray
) -> tuple[Float[Array, "state neuron"], Float[Array, " state"]]:
    """Rates that spread over the data, and the share of the data that each explains best.

    Each round proposes a few badly explained windows, moves each proposal to the mean of the
    windows that prefer it, and keeps the one that explains the most.
    """
    window_key, round_key = jax.random.split(key)
    spikes, seconds = _sample_windows(data, baseline, longest_window, window_key)
    expected = seconds * baseline.rates[None]

    def gains_of(members: Float[Array, "seed window"]) -> Float[Array, "seed neuron"]:
        # Half a spike of shrinkage towards the baseline keeps every rate positive.
        return (members @ spikes + 0.5) / (members @ expected + 0.5)

    def scores_of(gains: Float[Array, "seed neuron"]) -> Float[Array, "seed window"]:
        return jnp.log(gains) @ spikes.T - (gains - 1) @ expected.T

    perfect = (spikes * jnp.log(positive(spikes) / positive(expected)) - spikes + expected).sum(-1)

    def add_seed(best: Array, inputs: tuple[Array, Array]) -> tuple:
        is_first, key = inputs
        misfit = jnp.maximum(perfect - best, 0) + 1e-3
        chances = (misfit**2).astype(jnp.float32)  # One key then gives one draw in any precision.
        windows = jax.random.choice(key, _NUM_WINDOWS, (_NUM_CANDIDATES,), p=chances)
        proposals = jax.nn.one_hot(windows, _NUM_WINDOWS, dtype=best.dtype)
        members = jnp.maximum(proposals, scores_of(gains_of(proposals)) > best[None])
        gains = gains_of(members)
        scores = scores_of(gains)
        winner = jnp.maximum(scores, best[None]).sum(-1).argmax()
        # The first seed only has the baseline to beat, and then takes its place.
        best = jnp.where(is_first, scores[winner], jnp.maximum(best, scores[winner]))
        return best, (gains[winner], scores[winner])

    rounds = (jnp.arange(num_states) == 0, jax.random.split(round_key, num_states))
    _, (gains, scores) = jax.lax.scan(add_seed, jnp.zeros_like(perfect), rounds)
    shares = jax.nn.softmax(scores, axis=0).mean(-1)
    return gains * baseline.rates[None], shares


def window_length(data: Trials, baseline: Baseline, longest_window: int) -> Float[Array, ""]:
    """The number of bins that hold enough spikes to tell states apart."""
    spikes_per_bin = jnp.where(baseline.silent, 0, baseline.rates).sum() * data.bin_width
    return jnp.minimum(_SPIKES_PER_WINDOW / spikes_per_bin, longest_window)


def _sample_windows(
    data: Trials, baseline: Baseline, longest_window: int, key: PRNGKeyArray
) -> tuple[Float[Array, "window neuron"], Float[Array, "window neuron"]]:
    """Spikes and observed seconds in short windows, spread evenly over the observed bins.

    The number of windows is fixed, so neither the cost nor the draw depends on size or padding.
    """
    entries, neurons = data.exposure_factors()
    offset = jax.random.uniform(key, dtype=jnp.float32)
    seen = entries.max(-1).ravel() > 0
    num_seen = seen.sum()
    flat = ((jnp.arange(_NUM_WINDOWS) + offset) / _NUM_WINDOWS * num_seen).astype(int)
    flat = jnp.minimum(flat, num_seen - 1)
    if data.ragged_lengths is not None or (data.mask is not None and data.mask.ndim == 3):
        flat = jnp.searchsorted(jnp.cumsum(seen), flat + 1)
    trials, first_bins = jnp.divmod(flat, data.num_bins)

    lags = jnp.arange(longest_window)[None]
    bins = first_bins[:, None] + lags
    length = window_length(data, baseline, longest_window)
    used = ((lags < length) & (bins < data.num_bins))[..., None]
    index = (trials[:, None], jnp.minimum(bins, data.num_bins - 1))
    # A silent unit says nothing about the states, so it must not sway the draw.
    scale = jnp.where(baseline.silent, 0, neurons * data.bin_width)[None]
    return (data.counts[index] * used).sum(1), (entries[index] * used).sum(1) * scale
