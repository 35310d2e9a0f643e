"""Make new trials out of parts of old ones."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxneuro.data.overlap import TICKS_PER_BIN
from jaxneuro.numerics.tracing import array_module, is_traced, on_host, to_device, to_host

if TYPE_CHECKING:
    from jaxneuro.data.trials import Trials


def known_lengths(data: "Trials") -> Int[np.ndarray, " trial"]:
    """Each trial's length, or the most that it can be where lengths are traced."""
    if data.ragged_lengths is None or is_traced(data.ragged_lengths):
        return np.full(data.num_trials, data.num_bins)
    return to_host(data.ragged_lengths).astype(np.int64)


def cut_into_blocks(data: "Trials", num_blocks: Int[np.ndarray, " trial"]) -> "Trials":
    """Cut each trial into this many blocks, equal to within a bin. Each block is a new trial."""
    edges = [
        np.arange(number + 1) * length // max(number, 1)
        for length, number in zip(known_lengths(data), num_blocks, strict=True)
    ]
    sources = np.repeat(np.arange(data.num_trials), num_blocks)
    starts = np.concatenate([edge[:-1] for edge in edges])
    lengths = np.concatenate([np.diff(edge) for edge in edges])
    blocks = stretches(data, sources, starts, lengths, lengths.max())
    if lengths.min() == lengths.max() and not is_traced(data.ragged_lengths):
        return replace(blocks, ragged_lengths=None)
    return blocks


def take_padded(data: "Trials", rows: Int[np.ndarray, " kept"], num_trials: int) -> "Trials":
    """These trials, then as many trials of length 0 as make up `num_trials`."""
    xp, spare = array_module(rows), (0, num_trials - len(rows))
    sources = xp.pad(rows, spare, "edge")
    lengths = xp.pad(xp.asarray(known_lengths(data))[rows], spare)
    return stretches(data, sources, np.zeros(num_trials, int), lengths, data.num_bins)


def stretches(
    data: "Trials",
    sources: Int[np.ndarray, " stretch"],
    starts: Int[np.ndarray, " stretch"],
    lengths: Int[np.ndarray, " stretch"],
    num_bins: int,
) -> "Trials":
    """Ragged trials, each of them `lengths` bins of trial `sources` from bin `starts`."""
    xp = array_module(data, sources)
    if data.ragged_lengths is not None:
        lengths = xp.clip(xp.asarray(on_host(data.ragged_lengths))[sources] - starts, 0, lengths)
    bins = np.minimum(starts[:, None] + np.arange(num_bins), data.num_bins - 1)
    in_trial = np.arange(num_bins)[None] < lengths[:, None]

    def gather(values: Any, padding: float | bool) -> Any:
        if np.ndim(values) != 3:
            return values
        taken = xp.asarray(on_host(values))[sources[:, None], bins]
        if xp is not np:
            return xp.where(in_trial[..., None], taken, padding)
        taken[~in_trial] = padding
        return jax.device_put(taken)

    labels, ticks = None if is_traced(sources) else data.labels, data.overlap_starts
    if ticks is not None:
        ticks = to_device(xp.asarray(on_host(ticks))[sources] + TICKS_PER_BIN * starts, np.int32)
    if labels is not None:
        labels = labels.take_trials(sources)
        later = labels.later_by(starts * data.bin_width)
        # With no event to count from, each stretch is a trial with its own start.
        labels = later if labels.aligned else replace(later, offsets=labels.offsets)
    return replace(
        data,
        counts=gather(data.counts, 0),
        inputs=gather(data.inputs, 0),
        mask=gather(data.mask, False),
        ragged_lengths=to_device(lengths, np.int32),
        partial_exposure=gather(data.partial_exposure, 1),
        overlap_starts=ticks,
        labels=labels,
    )


def keep_entries(data: "Trials", kept: Bool[np.ndarray, "#trial time 1"]) -> "Trials":
    """The same trials, with all other bins missing."""
    xp = array_module(data, kept, observed := data.observed)
    mask = xp.asarray(on_host(observed)) & kept
    counts = to_device(xp.where(mask, on_host(data.counts), 0), data.counts.dtype)
    return replace(data, counts=counts, mask=to_device(mask, bool))
