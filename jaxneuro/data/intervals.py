"""Times in float64 seconds, and sets of them as sorted, disjoint `[start, stop)` intervals."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxneuro.data.padding import as_array

type Times = Float[np.ndarray, " time"]
type Intervals = Float[np.ndarray, "interval 2"]


def as_seconds(name: str, values: Any) -> Float[np.ndarray, "..."]:
    """A float64 copy. A float32 0.06 becomes 0.06, not 0.0599999987, which is a bin earlier."""
    array = as_array(name, values)
    if array.dtype == np.float32:
        array = array.astype(str)
    return array.astype(np.float64)


def rounding_error(times: Any) -> Any:
    """How far from each time another may lie and still be the same instant.

    That is a few roundings at its own size, or at the size of a day for a clock that was reset.
    Both are far below the sample period of any recording.
    """
    return np.maximum(4 * np.spacing(np.abs(times)), 1e-10)


def union(intervals: Intervals) -> Intervals:
    """Sort and join intervals that overlap or touch. Empty, reversed and NaN ones are left out."""
    intervals = intervals[intervals[:, 1] > intervals[:, 0]]
    starts, stops = intervals[np.argsort(intervals[:, 0])].T
    stops = np.maximum.accumulate(stops)
    opens = np.ones(len(starts), bool)
    opens[1:] = starts[1:] > stops[:-1] + rounding_error(starts[1:])
    return np.column_stack([starts[opens], stops[np.roll(opens, -1)]])


def complement(intervals: Intervals) -> Intervals:
    """The time before, between and after the intervals."""
    gaps = np.concatenate([[-np.inf], intervals.ravel(), [np.inf]]).reshape(-1, 2)
    return gaps[gaps[:, 1] > gaps[:, 0]]


def contains(intervals: Intervals, times: Times) -> Bool[np.ndarray, " time"]:
    """Whether each time lies in an interval."""
    return np.searchsorted(intervals.ravel(), times, "right") % 2 == 1


def touches(intervals: Intervals, times: Times) -> Bool[np.ndarray, " time"]:
    """Whether each time lies in an interval or, to rounding, on either of its ends."""
    error = rounding_error(times)
    return contains(intervals, times + error) | contains(intervals, times - error)


def overlap(
    intervals: Intervals, edges: Float[np.ndarray, "trial edge"]
) -> Float[np.ndarray, "trial edge-1"]:
    """The seconds that finite intervals cover between each edge and the next."""
    if not len(intervals):
        return np.zeros_like(edges[:, 1:])
    totals = np.concatenate([[0], np.cumsum(intervals[:, 1] - intervals[:, 0])])
    return np.diff(np.interp(edges, intervals.ravel(), np.repeat(totals, 2)[1:-1]))
