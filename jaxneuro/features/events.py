"""Put the times of events onto the bins of trials."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxneuro.data.intervals import ALWAYS, Times
from jaxneuro.data.labels import Labels
from jaxneuro.data.padding import is_nested
from jaxneuro.data.times import as_seconds, is_pynapple, rounding_error
from jaxneuro.data.trials import Trials
from jaxneuro.data.windows import Windows
from jaxneuro.numerics.tracing import is_traced
from jaxneuro.spike_times.binning import count_spikes


def event_counts(times: Any, data: Trials) -> Float[np.ndarray, "trial time"]:
    """The number of events in each bin, counted as spikes are. NaN is no event.

    Times may count from each trial's event or be on the recording's clock. Only one of those
    readings puts them inside the trials.
    """
    if data.labels is None or is_traced(times):
        raise ValueError(
            "Event times cannot be binned inside a JAX transformation. "
            "Give the number of events in each bin, with per_bin=True."
        )
    labels, by_trial = (
        data.labels,
        is_nested(times) or (not is_pynapple(times) and np.ndim(times) == 2),
    )
    rows = [_sorted(row, data.num_bins) for row in (times if by_trial else [times])]
    if by_trial and len(rows) != len(data):
        raise ValueError(
            f"There are {len(rows)} rows of event times for {len(data)} trials. Give a row "
            "for each trial, or one flat array. For events in each bin, add per_bin=True."
        )
    counts = _counted(rows, labels.start_times, data)
    relative = not labels.on_one_clock
    if labels.aligned:
        own = _counted(rows, labels.offsets, data)
        placed = own.sum() if by_trial else own.sum(1).max()
        distinct = counts.sum() if by_trial else _num_inside(rows[0], labels, data)
        if relative := bool(placed and placed >= distinct):
            counts = own
    if not by_trial and not relative:
        labels.check_one_recording(data.num_bins * data.bin_width)
    elif not by_trial and len(rows[0]) == len(data) > 1:
        raise ValueError(
            "These times count from within a trial, so each event would fall in all trials. "
            "Give a row of times for each trial, such as times[:, None]."
        )
    return counts


def _counted(rows: list[Times], starts: Times, data: Trials) -> Float[np.ndarray, "trial time"]:
    """One row of events serves all trials."""
    error = float(rounding_error(abs(starts).max() + data.num_bins * data.bin_width))
    counts = [
        count_spikes(
            [row],
            [ALWAYS],
            Windows(own, np.full(len(own), data.num_bins), {}),
            data.bin_width,
            error,
        )
        for row, own in zip(rows, np.split(starts, len(rows)), strict=True)
    ]
    return np.concatenate(counts)[..., 0].astype(float)


def _num_inside(events: Times, labels: Labels, data: Trials) -> int:
    """Between the first trial's start and the last one's end, on the recording's clock."""
    end = labels.start_times.max() + data.num_bins * data.bin_width
    return int(np.diff(np.searchsorted(events, [labels.start_times.min(), end]))[0])


def _sorted(times: Any, num_bins: int) -> Times:
    times = np.sort(as_seconds("times", times), axis=None)
    if times.size >= num_bins and np.count_nonzero(times == 0) > 1:
        raise ValueError(
            "The values look like events in each bin, not times in seconds. Add per_bin=True."
        )
    return times[np.isfinite(times)]
