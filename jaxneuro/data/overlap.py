"""Trials that overlap in time, such as windows around close events.

Their starts are whole ticks of a clock that skips the time between trials. That is exact in 32
bits, so it passes through `jit`, where labels do not.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.tracing import array_module, is_traced, to_device

if TYPE_CHECKING:
    from jaxneuro.data.trials import Trials

TICKS_PER_BIN = 64
MAX_BINS = 2**31 // TICKS_PER_BIN // 2
_SLACK = 1  # Neighbouring trials overlap by a tick where their times were rounded.


def starts_if_overlapping(
    starts: Float[np.ndarray, " trial"], lengths: Any, num_bins: int
) -> Int[Array, " trial"] | None:
    """Each trial's first tick, from its start in bins. None if no two trials overlap."""
    lengths = np.full(len(starts), num_bins) if is_traced(lengths) else np.asarray(lengths)
    order = np.argsort(starts, kind="stable")
    starts, lengths = starts[order] - starts[order[0]], lengths[order]
    gaps = starts - np.append(0, np.maximum.accumulate(starts + lengths)[:-1])
    if not ((gaps * TICKS_PER_BIN < -_SLACK) & (lengths > 0)).any():
        return None
    starts = starts - gaps.clip(0).cumsum()
    if (span := starts[-1] + num_bins) > MAX_BINS:
        raise ValueError(
            f"The trials overlap and cover {span:,.0f} bins, above the limit of {MAX_BINS:,}. "
            "Use wider bins, or bin the recording whole."
        )
    return to_device(np.round(starts * TICKS_PER_BIN)[order.argsort()], np.int32)


def covered_bins(
    trial_starts: Int[Array, " trial"],
    num_bins: int,
    starts: Int[Array, " stretch"],
    lengths: Int[Array, " stretch"],
) -> Bool[Array, "trial time"]:
    """The bins that lie, even partly, in stretches of `lengths` bins from the ticks `starts`."""
    xp = array_module(trial_starts, starts, lengths)
    starts, lengths = xp.asarray(starts), xp.asarray(lengths)
    order = xp.argsort(starts)
    stops = xp.where(lengths > 0, starts + TICKS_PER_BIN * lengths, 0)
    reach = xp.pad(xp.maximum.accumulate(stops[order]), (1, 0))
    edges = xp.asarray(trial_starts)[:, None] + TICKS_PER_BIN * xp.arange(num_bins)[None]
    return reach[xp.searchsorted(starts[order], edges + TICKS_PER_BIN - _SLACK)] > edges + _SLACK


def repeated_bins(
    starts: Int[Array, " trial"], lengths: Int[Array, " trial"], num_bins: int
) -> Bool[np.ndarray, "trial time"]:
    """The bins that lie in a trial that began earlier."""
    order = np.argsort(np.asarray(starts), kind="stable")
    firsts, sizes = np.asarray(starts)[order], np.asarray(lengths)[order]
    reach = np.pad(np.maximum.accumulate(firsts + TICKS_PER_BIN * sizes)[:-1], (1, 0))
    repeated = np.minimum((reach - firsts - _SLACK) / TICKS_PER_BIN, sizes)
    return np.arange(num_bins) < repeated[order.argsort(), None]


def noting_overlap(data: "Trials") -> "Trials":
    """The same trials, with any overlap that their labels show."""
    if data.labels is None or not data.labels.on_one_clock:
        return data
    starts = (data.labels.start_times - data.labels.start_times.min()) / data.bin_width
    ranks = np.unique(data.labels.recordings, return_inverse=True)[1]
    starts += ranks * np.ceil(starts.max() + data.num_bins)
    return replace(data, overlap_starts=starts_if_overlapping(starts, data.lengths, data.num_bins))
