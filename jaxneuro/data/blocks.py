"""Make new trials out of parts of old ones."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxneuro.data.intervals import overlap, union
from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import array_module, is_traced, to_device

_SLACK = 0.01  # In bins. Neighbouring trials overlap by a hair where their times were rounded.


def known_lengths(data: Trials) -> Int[np.ndarray, " trial"]:
    """Each trial's length, or the most that it can be where lengths are traced."""
    if data.ragged_lengths is None or is_traced(data.ragged_lengths):
        return np.full(data.num_trials, data.num_bins)
    return np.asarray(data.ragged_lengths, np.int64)


def cut_into_blocks(data: Trials, num_blocks: Int[np.ndarray, " trial"]) -> Trials:
    """Cut each trial into this many blocks, equal to within a bin. Each block is a new trial."""
    edges = [
        np.arange(number + 1) * length // max(number, 1)
        for length, number in zip(known_lengths(data), num_blocks, strict=True)
    ]
    sources = np.repeat(np.arange(data.num_trials), num_blocks)
    starts = np.concatenate([edge[:-1] for edge in edges])
    lengths = np.concatenate([np.diff(edge) for edge in edges])
    blocks = _stretches(data, sources, starts, lengths, lengths.max())
    if lengths.min() == lengths.max() and not is_traced(data.ragged_lengths):
        return replace(blocks, ragged_lengths=None)
    return blocks


def take_padded(data: Trials, rows: Int[np.ndarray, " kept"], num_trials: int) -> Trials:
    """These trials, then as many trials of length 0 as make up `num_trials`."""
    spare = (0, num_trials - len(rows))
    sources, lengths = np.pad(rows, spare, "edge"), np.pad(known_lengths(data)[rows], spare)
    return _stretches(data, sources, np.zeros_like(sources), lengths, data.num_bins)


def _stretches(
    data: Trials,
    sources: Int[np.ndarray, " stretch"],
    starts: Int[np.ndarray, " stretch"],
    lengths: Int[np.ndarray, " stretch"],
    num_bins: int,
) -> Trials:
    """Ragged trials, each of them `lengths` bins of trial `sources` from bin `starts`."""
    xp = array_module(data)
    if data.ragged_lengths is not None:
        lengths = xp.clip(xp.asarray(data.ragged_lengths)[sources] - starts, 0, lengths)
    bins = np.minimum(starts[:, None] + np.arange(num_bins), data.num_bins - 1)
    in_trial = np.arange(num_bins)[None] < lengths[:, None]

    def gather(values: Any, padding: float | bool) -> Any:
        if np.ndim(values) != 3:
            return values
        taken = xp.asarray(values)[sources[:, None], bins]
        if xp is not np:
            return xp.where(in_trial[..., None], taken, padding)
        taken[~in_trial] = padding
        return jax.device_put(taken)

    labels = data.labels
    if labels is not None:
        labels = labels.take_trials(sources)
        labels = replace(labels, start_times=labels.start_times + starts * data.bin_width)
    return replace(
        data,
        counts=gather(data.counts, 0),
        inputs=gather(data.inputs, 0),
        mask=gather(data.mask, False),
        ragged_lengths=to_device(lengths, np.int32),
        partial_exposure=gather(data.partial_exposure, 1),
        labels=labels,
    )


def keep_entries(data: Trials, kept: Bool[np.ndarray, "#trial time 1"]) -> Trials:
    """The same trials, with all other bins missing."""
    xp = array_module(data, observed := data.observed)
    mask = xp.asarray(observed) & kept
    counts = to_device(xp.where(mask, data.counts, 0), data.counts.dtype)
    return replace(data, counts=counts, mask=to_device(mask, bool))


def repeated_bins(data: Trials) -> Bool[np.ndarray, "trial time"]:
    """The bins that lie in a trial that began earlier, as far as the labels tell."""
    if data.labels is None or not data.labels.on_one_clock or is_traced(data.ragged_lengths):
        return np.zeros(data.shape[:2], bool)
    order, lengths = np.argsort(data.labels.start_times, kind="stable"), known_lengths(data)
    starts = data.labels.start_times[order]
    stops = np.where(lengths[order] > 0, starts + data.bin_width * lengths[order], -np.inf)
    excess = np.zeros(len(data))
    excess[order[1:]] = (np.maximum.accumulate(stops)[:-1] - starts[1:]) / data.bin_width
    return np.arange(data.num_bins) < np.minimum(excess - _SLACK, lengths)[:, None]


def shared_bins(
    data: Trials, chosen: Bool[np.ndarray, " trial"]
) -> Bool[np.ndarray, "trial time"] | None:
    """The bins of other trials that overlap a chosen one in time. None if no two trials do."""
    if data.labels is None or not repeated_bins(data).any():
        return None
    starts, lengths, width = data.labels.start_times, known_lengths(data), data.bin_width
    covered = union(np.column_stack([starts, starts + width * lengths])[chosen])
    edges = starts[:, None] + width * np.arange(data.num_bins + 1)
    shared = overlap(covered, edges) > _SLACK * width
    return shared & (np.arange(data.num_bins) < (lengths * ~chosen)[:, None])
