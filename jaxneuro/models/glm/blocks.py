"""Divide a GLM's bins into blocks whose residuals are taken to be independent."""

import math

import jax.numpy as jnp

from jaxneuro.data.trials import Trials
from jaxneuro.regression.uncertainty import Blocks

_ENOUGH_TRIALS = 10  # Of equal length. With this many, no trial is cut.
_MOST_PARTS = 50  # More would hardly sharpen a t test, and would be shorter.
_MOST_RUNS = 100


def blocks_of(data: Trials, duration: float | None, join_trials: bool) -> Blocks:
    """Whole trials or, if a few hold most of the bins, equal parts of them.

    Only observed bins count, so padding and empty trials change nothing. `join_trials` joins very
    many into runs, since what a neuron does in one trial may last for the next few.
    """
    if duration is not None:
        return _of_duration(data, duration)
    used = (data.exposure_factors()[0] > 0).any(-1)
    sizes = used.sum(1, dtype=float)
    total = jnp.maximum(sizes.sum(), 1)
    enough = total**2 > (_ENOUGH_TRIALS - 1e-3) * (sizes**2).sum()
    wanted = jnp.minimum(jnp.sqrt(total), _MOST_PARTS)
    parts = jnp.where(enough, sizes > 0, jnp.ceil(sizes / total * wanted - 1e-4)).astype(int)
    parts = jnp.maximum(parts, sizes > 0)
    shares = (used.cumsum(1) - 0.5) / jnp.maximum(sizes, 1)[:, None]
    of_bin = (parts.cumsum() - parts)[:, None] + (shares.clip(0) * parts[:, None]).astype(int)
    cells = jnp.arange(data.num_trials + _MOST_PARTS)
    trials = jnp.searchsorted(parts.cumsum(), cells, "right")
    if not join_trials:
        return Blocks(of_bin.ravel(), cells, trials, len(cells), data.num_trials)
    runs = cells * _MOST_RUNS // jnp.maximum(parts.sum(), _MOST_RUNS)
    return Blocks(of_bin.ravel(), runs, trials, min(len(cells), _MOST_RUNS), data.num_trials)


def _of_duration(data: Trials, duration: float) -> Blocks:
    if not isinstance(duration, int | float) or not duration >= data.bin_width:
        raise ValueError(
            f"block_duration is {duration!r}. Give a plain number of seconds, no less than one bin "
            f"of {data.bin_width:g} s."
        )
    length = round(min(duration / data.bin_width, data.num_bins))
    per_trial = math.ceil(data.num_bins / length)
    trial, time = jnp.indices(data.shape[:2]).reshape(2, -1)
    cells = jnp.arange(data.num_trials * per_trial)
    of_bin = trial * per_trial + time // length
    return Blocks(of_bin, cells, cells // per_trial, len(cells), data.num_trials)
