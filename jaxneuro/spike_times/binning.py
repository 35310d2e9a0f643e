"""Count spikes in windows, and measure how much of each bin was recorded.

A time within rounding error of an edge is on it, and so belongs to the later bin. Adding that
error to every spike once lets plain comparisons give the counts of integer arithmetic.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, UInt

from jaxneuro.data.intervals import Intervals, Times, contains, overlap
from jaxneuro.data.windows import Windows
from jaxneuro.numerics.tracing import float_dtype

MAX_BYTES = 8e9


def count_spikes(
    trains: Sequence[Times],
    recorded: Sequence[Intervals],
    windows: Windows,
    bin_width: float,
    error: float,
) -> UInt[np.ndarray, "trial time neuron"]:
    """Count each unit's sorted spikes in its recorded time, in the smallest type that will do."""
    starts, lengths = windows.starts, windows.lengths.astype(np.int64)
    num_bins = lengths.max()
    counts = np.zeros((len(starts) * num_bins, len(trains)), np.uint8)
    for unit, (times, intervals) in enumerate(zip(trains, recorded, strict=True)):
        times = times + error
        times = times[contains(intervals, times)]
        # Windows may overlap, so each takes its own run of the spikes.
        first, last = np.searchsorted(times, [starts, starts + lengths * bin_width])
        sizes = last - first
        trial = np.repeat(np.arange(len(starts)), sizes)
        spike = np.arange(len(trial)) + (last - np.cumsum(sizes))[trial]
        bins = ((times[spike] - starts[trial]) / bin_width).astype(np.int64)
        bins = trial * num_bins + np.minimum(bins, lengths[trial] - 1)
        bins, totals = np.unique(bins, return_counts=True)
        needed = np.min_scalar_type(totals.max(initial=0))
        counts = counts.astype(np.promote_types(counts.dtype, needed), copy=False)
        counts[bins, unit] = totals
    return counts.reshape(len(starts), num_bins, len(trains))


def recorded_fraction(
    recorded: Sequence[Intervals], windows: Windows, bin_width: float, error: float
) -> Float[np.ndarray, "trial time #neuron"]:
    """The exposure of each bin: exactly 0 or 1 where only rounding says otherwise."""
    edges = windows.starts[:, None] + bin_width * np.arange(windows.lengths.max() + 1)
    groups = _units_by_intervals(recorded)
    exposure = np.empty((len(groups), *edges[:, 1:].shape), float_dtype())
    group_of_unit = np.empty(len(recorded), int)
    for group, units in enumerate(groups):
        seconds = overlap(recorded[units[0]], edges)
        seconds[seconds < 2 * error] = 0
        seconds[seconds > bin_width - 2 * error] = bin_width
        exposure[group] = seconds / bin_width
        group_of_unit[units] = group
    return np.moveaxis(exposure if len(groups) == 1 else exposure[group_of_unit], 0, -1)


def pulled_inside(times: Times, intervals: Intervals, error: float) -> Times:
    """Move spikes on the closing edge of an interval just inside it, where they can be counted."""
    margin = 4 * error
    stops = np.append(intervals[:, 1], np.inf)
    next_stop = stops[np.searchsorted(stops, times - error)]
    return np.minimum(times, next_stop - margin)


def refuse_oversized(
    windows: Windows, recorded: Sequence[Intervals], bin_width: float, max_bytes: float
) -> None:
    """Raise before anything large is allocated."""
    num_trials, num_bins = len(windows.starts), windows.lengths.max()
    # Floats are held on the host and on the device; exposure by unit adds working copies.
    floats = 2 if len(_units_by_intervals(recorded)) == 1 else 6
    bytes_per_bin = 48 + len(recorded) * (4 + floats * float_dtype().itemsize)
    needed = num_trials * num_bins * bytes_per_bin
    if not needed <= max_bytes:
        raise ValueError(
            f"{num_trials} trials × {num_bins:,.0f} bins × {len(recorded)} units would need about "
            f"{needed / 1e9:,.3g} GB, above the limit of {max_bytes / 1e9:g} GB. A trial lasts up "
            f"to {num_bins * bin_width:,.0f} s: if that is wrong, the times are not in seconds "
            "(give time_unit= or sample_rate=). Otherwise use a larger bin_width, a shorter span "
            "with start= and stop=, or a larger max_bytes=."
        )


def _units_by_intervals(recorded: Sequence[Intervals]) -> list[list[int]]:
    """Group the units that were recorded at the same times, as nearly all are."""
    groups: dict[Any, list[int]] = {}
    for unit, intervals in enumerate(recorded):
        groups.setdefault(intervals.tobytes(), []).append(unit)
    return list(groups.values())
