"""Put the times of events onto the bins of trials."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxneuro.data.padding import as_array
from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import is_traced


def event_counts(times: Any, data: Trials) -> Float[np.ndarray, "trial time"]:
    """The number of events in each bin. NaN is no event, and an edge belongs to the later bin."""
    if data.labels is None or is_traced(times):
        raise ValueError(
            "Event times cannot be binned inside a JAX transformation. "
            "Give the number of events in each bin, with per_bin=True."
        )
    counts = np.zeros(data.shape[:2])
    for trial, events in enumerate(_sorted_by_trial(times, data)):
        start = data.labels.start_times[trial]
        start -= 4 * np.spacing(abs(start) + data.num_bins * data.bin_width)  # Rounding at edges.
        first, last = np.searchsorted(events, [start, start + data.num_bins * data.bin_width])
        bins = ((events[first:last] - start) / data.bin_width).astype(int)
        counts[trial] = np.bincount(bins, minlength=data.num_bins)[: data.num_bins]
    return counts


def _sorted_by_trial(times: Any, data: Trials) -> list[Float[np.ndarray, " event"]]:
    if isinstance(times, float | int) or len(times) == 0 or np.ndim(times[0]) == 0:
        on_one_clock = data.labels is None or data.labels.on_one_clock
        if np.size(times) == data.num_trials > 1 and not on_one_clock:
            raise ValueError(
                "All trials start at the same time, so each of these events would fall in all of "
                "them. Give a row of times for each trial, such as times[:, None]."
            )
        return [_sorted(times, data.num_bins)] * data.num_trials
    if len(times) != data.num_trials:
        raise ValueError(
            f"There are {len(times)} rows of event times for {data.num_trials} trials. Give a row "
            "for each trial, or one flat array. For events in each bin, add per_bin=True."
        )
    return [_sorted(row, data.num_bins) for row in times]


def _sorted(times: Any, num_bins: int) -> Float[np.ndarray, " event"]:
    times = np.sort(as_array("times", times).astype(float), axis=None)
    if times.size >= num_bins and np.count_nonzero(times == 0) > 1:
        raise ValueError(
            "The values look like events in each bin, not times in seconds. Add per_bin=True."
        )
    return times
