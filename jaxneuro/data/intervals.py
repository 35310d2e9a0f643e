"""Sets of times as sorted, disjoint `[start, stop)` intervals."""

import numpy as np
from jaxtyping import Bool, Float

from jaxneuro.data.times import rounding_error

type Times = Float[np.ndarray, " time"]
type Intervals = Float[np.ndarray, "interval 2"]
ALWAYS = np.array([[-np.inf, np.inf]])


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


def num_within(intervals: Intervals, times: Times) -> int:
    """How many sorted times lie in the intervals or, to rounding, on their ends."""
    edges = intervals + rounding_error(np.nan_to_num(intervals, posinf=0, neginf=0)) * [-1, 1]
    return int(np.diff(np.maximum.accumulate(np.searchsorted(times, edges.ravel())))[::2].sum())


def overlap(
    intervals: Intervals, edges: Float[np.ndarray, "trial edge"]
) -> Float[np.ndarray, "trial edge-1"]:
    """The seconds that finite intervals cover between each edge and the next."""
    if not len(intervals):
        return np.zeros_like(edges[:, 1:])
    totals = np.concatenate([[0], np.cumsum(intervals[:, 1] - intervals[:, 0])])
    return np.diff(np.interp(edges, intervals.ravel(), np.repeat(totals, 2)[1:-1]))
