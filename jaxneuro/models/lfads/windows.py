"""The stretches of data that the network sees: whole trials, or windows of longer ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.data.dealing import shuffled_rounds
from jaxneuro.data.overlap import TICKS_PER_BIN, covered_bins
from jaxneuro.data.trials import Trials
from jaxneuro.numerics.sampling import draw

_VALIDATE_EVERY = 10
_MOST_VALIDATION_BINS = 8000


class Batch(NamedTuple):
    """Time-major. `exposure` is 0 at missing entries and at padding."""

    counts: Float[Array, "time batch neuron"]
    exposure: Float[Array, "time batch neuron"]
    inputs: Float[Array, "time batch feature"]
    in_trial: Bool[Array, "time batch"]


def windows_of(
    data: Trials, trials: Int[Array, " batch"], starts: Int[Array, " batch"], length: int
) -> Batch:
    bins = starts[None] + jnp.arange(length)[:, None]
    in_trial = bins < data.lengths[trials][None]

    def taken(values: Array) -> Array:
        return jnp.where(in_trial[..., None], values.at[trials[None], bins].get(mode="clip"), 0)

    counts = taken(data.counts)
    exposure = jnp.broadcast_to(in_trial[..., None], counts.shape).astype(counts.dtype)
    if data.partial_exposure is not None:
        exposure *= taken(data.partial_exposure)
    if data.mask is not None:
        exposure *= data.mask[None, None] if data.mask.ndim == 1 else taken(data.mask)
    return Batch(
        counts, exposure, counts[..., :0] if data.inputs is None else taken(data.inputs), in_trial
    )


class Tiling(NamedTuple):
    """Trials are tiled by windows, and one tile in ten that hold data is kept for validation.

    Attributes:
        trains: By trial and tile. A lone tile has to serve both for training and for validation.
        withheld: The bins that training never sees: those tiles, and their copies in other trials.
        validation: Flat positions of tiles, and −1 in spare places.
    """

    trains: Bool[Array, "trial tile"]
    withheld: Bool[Array, "trial time"]
    validation: Int[Array, " batch"]

    def validation_batch(self, data: Trials, length: int) -> Batch:
        trials, tiles = jnp.divmod(self.validation, self.trains.shape[1])
        starts = jnp.where(self.validation < 0, data.num_bins, tiles * length)
        return windows_of(data, trials, starts, length)

    def training_batch(
        self, data: Trials, length: int, size: int, step: Array, key: PRNGKeyArray
    ) -> Batch:
        """Tiles, shuffled for each epoch and, in long trials, shifted at random."""
        trains = self.trains.ravel()
        per_epoch = jnp.maximum(trains.sum() // size, 1)
        epoch_key = jax.random.fold_in(key, step // per_epoch)
        # Drawn by rank, so that adding empty trials changes nothing.
        draws = draw(jax.random.uniform, epoch_key, (len(trains), 2), jnp.float32)
        draws = draws[trains.cumsum() - 1].T
        order = jnp.argsort(jnp.where(trains, draws[0], 2))
        chosen = order[(step % per_epoch * size + jnp.arange(size)) % trains.sum()]
        trials, tiles = jnp.divmod(chosen, self.trains.shape[1])
        starts = ((draws[1, chosen] - 0.5) * length).astype(int) + tiles * length
        starts = jnp.clip(starts, 0, jnp.maximum(data.lengths[trials] - length, 0))
        batch = windows_of(data, trials, starts, length)
        if data.num_bins <= length and data.overlap_starts is None:
            return batch
        bins = starts[None] + jnp.arange(length)[:, None]
        allowed = ~self.withheld[trials[None], bins][..., None]
        return batch._replace(counts=batch.counts * allowed, exposure=batch.exposure * allowed)


def tiling_of(data: Trials, length: int) -> Tiling:
    seen = jnp.pad(data.observed.any(-1), ((0, 0), (0, -data.num_bins % length)))
    filled = seen.reshape(len(data), -1, length).any(-1)
    validation = _validation_tiles(filled.ravel(), max(_MOST_VALIDATION_BINS // length, 1))
    chosen = jnp.isin(jnp.arange(filled.size), validation) & (filled.sum() > 1)
    withheld = chosen.reshape(filled.shape).repeat(length, 1)
    if data.overlap_starts is not None:
        trials, tiles = jnp.divmod(validation, filled.shape[1])
        lengths = jnp.minimum(data.lengths[trials] - tiles * length, length) * (validation >= 0)
        starts = data.overlap_starts[trials] + TICKS_PER_BIN * length * tiles
        withheld |= covered_bins(data.overlap_starts, seen.shape[1], starts, lengths)
    trains = (seen & ~withheld).reshape(len(data), -1, length).any(-1)
    return Tiling(jnp.where(trains.any(), trains, filled), withheld, validation)


def _validation_tiles(filled: Bool[Array, " tile"], most: int) -> Int[Array, " batch"]:
    """The test set of `jn.split` among the filled tiles, thinned evenly if it would pass `most`."""
    period, num_filled = _VALIDATE_EVERY, filled.sum()
    numbers = shuffled_rounds(max(len(filled), period) // period * period, period)
    tested = np.flatnonzero(numbers % period == period - 1)
    places, num_rounds = jnp.arange(min(len(tested), most)), jnp.maximum(num_filled // period, 1)
    distinct = jnp.minimum(num_rounds, most)
    ranks = jnp.asarray(tested)[places % distinct * num_rounds // distinct]
    ranks = jnp.where(num_filled < period, ranks * num_filled // period, ranks)
    tiles = jnp.searchsorted(filled.cumsum(), ranks + 1, method="compare_all")
    return jnp.where(places < distinct, tiles, -1)


def overlapping_starts(num_bins: int, length: int) -> Int[np.ndarray, " window"]:
    """Windows that overlap by about half, and end with the trial."""
    number = 1 + max(-(-2 * (num_bins - length) // length), 0)
    return np.linspace(0, max(num_bins - length, 0), number).round().astype(int)


def merged(
    windows: Float[Array, "trial window length column"],
    starts: Int[np.ndarray, " window"],
    num_bins: int,
) -> Float[Array, "trial time column"]:
    """Cross-fade, so that each bin comes mostly from the window in whose middle it lies."""
    num_trials, _, length, num_columns = windows.shape
    if len(starts) == 1:
        return windows[:, 0]
    bins = starts[:, None] + np.arange(length)
    taper = np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2
    shares = taper / np.bincount(bins.ravel(), np.tile(taper, len(starts)))[bins]
    weighted = windows * jnp.asarray(shares, windows.dtype)[None, ..., None]
    return jnp.zeros((num_trials, num_bins, num_columns)).at[:, bins].add(weighted)
