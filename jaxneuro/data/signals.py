"""Values that carry their own times: series of pynapple, NWB and Neo, and pynapple's counts."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxneuro.data.checks import optional_module
from jaxneuro.data.intervals import Intervals, Times
from jaxneuro.data.labels import Table
from jaxneuro.data.padding import as_array
from jaxneuro.data.times import PYNAPPLE_GAP, as_seconds, is_pynapple, rounding_error
from jaxneuro.data.windows import interval_table, pairs_of

if TYPE_CHECKING:
    from jaxneuro.data.trials import Trials

_JITTER = 0.1  # Of a bin, as in the frames of a microscope.


class Signal(NamedTuple):
    """`epochs` has a number for each sample, which changes across time that was not recorded."""

    values: Float[np.ndarray, "sample ..."]
    times: Times
    epochs: Int[np.ndarray, " sample"] | None = None


def is_signal(values: Any) -> bool:
    is_neo = hasattr(values, "times") and hasattr(values, "rescale") and np.ndim(values) == 2
    return (
        is_neo
        or hasattr(values, "neurodata_type")
        or (is_pynapple(values) and hasattr(values, "d"))
    )


def signal_of(series: Any) -> Signal:
    if is_pynapple(series):
        return Signal(np.asarray(series.d), np.asarray(series.t), _epochs_of(series))
    if hasattr(series, "rescale"):
        return Signal(series.magnitude, as_seconds("times", series.times))
    # A container such as Position may stand for its only series.
    found = [each for each in series.all_children() if hasattr(each, "get_timestamps")]
    found = [series] if hasattr(series, "get_timestamps") else found
    if len(found) != 1:
        raise ValueError(f"{series.name} holds the series {[s.name for s in found]}. Give one.")
    return Signal(found[0].get_data_in_units(), as_seconds("times", found[0].get_timestamps()[:]))


class Bins(NamedTuple):
    """How the rows of a pynapple series fall into trials, and its labels."""

    bin_width: float
    first_rows: Int[np.ndarray, " trial"]
    start_times: Times
    exposure: Float[np.ndarray, "row 1"]
    unit_ids: Any
    unit_info: Table
    trial_info: Table

    def by_trial(self, values: Any) -> Any:
        """A list by trial, if `values` has a row for each bin."""
        if np.ndim(values) not in (1, 2) or len(values) != len(self.exposure):
            return values
        return np.split(np.asarray(values), self.first_rows[1:])


def bins_of(series: Any, bin_width: float | None) -> Bins:
    """Its times are the centres of bins, and each epoch is a trial. So is each part of one."""
    times, rows = np.asarray(series.t), interval_table("time_support", series.time_support)
    if not len(times):
        raise ValueError("counts has no bins.")
    epochs = np.searchsorted(series.time_support.start, times, "right") - 1
    same, steps = np.diff(epochs) == 0, np.diff(times)
    usual = np.median(steps[same] if same.any() else 2 * (times - rows["start_time"][epochs]))
    joined = same & (steps < 1.5 * usual)
    width = steps[joined].mean() if joined.any() else usual
    # pynapple rounds times to nanoseconds, and a far clock rounds them more.
    error = max(1e-9, rounding_error(times).max()) / 2
    width = bin_width or next(w for n in range(17) if abs((w := round(width, n)) - width) <= error)
    uneven = steps[joined] if joined.any() else 2 * (times - rows["start_time"][epochs])
    if not width > 0 or (abs(uneven - width) > _JITTER * width).any():
        raise ValueError(
            f"The bins of counts are from {uneven.min():g} to {uneven.max():g} s long, not "
            f"{width:g} s each. Count in bins of one width, and leave out bin_width=."
        )
    first_rows = np.flatnonzero(np.append(True, ~joined))
    lefts, own = times - width / 2, epochs[first_rows]
    # `count` starts at each epoch's start, and keeps a last bin if half of it lies inside.
    counted = np.zeros(len(rows["start_time"]), bool)
    counted[own[abs(lefts[first_rows] - rows["start_time"][own]) <= 4 * error]] = True
    inside = rows["stop_time"][epochs] - lefts
    exposure = np.where(counted[epochs] & (inside < width - 2 * PYNAPPLE_GAP), inside / width, 1)
    info = {name: np.asarray(c) for name, c in getattr(series, "metadata", {}).items()}
    ids = list(series.columns) if hasattr(series, "columns") else None
    by_trial = {name: column[own] for name, column in rows.items()}
    return Bins(float(width), first_rows, lefts[first_rows], exposure[:, None], ids, info, by_trial)


def to_pynapple(data: "Trials", values: Any) -> Any:
    nap, labels = optional_module("pynapple"), data.known_labels()
    if not labels.on_one_clock or data.overlap_starts is not None:
        raise ValueError(
            "pynapple needs trials that follow each other on one clock, and these overlap or have "
            "no start_times. Convert one at a time, as data[0].to_pynapple(values[:1])."
        )
    labels.check_one_recording(data.num_bins * data.bin_width)
    if values is None:
        values = data.counts if data.mask is None else np.where(data.observed, data.counts, np.nan)
    values, lengths = as_array("values", values), np.asarray(data.lengths)
    if values.shape[:2] != data.shape[:2]:
        raise ValueError(f"values has shape {values.shape}. Give it {data.shape[:2]} and columns.")
    order = np.argsort(labels.start_times)
    order = order[lengths[order] > 0]
    inside, starts = np.asarray(data.in_trial)[order], labels.start_times[order]
    stops = starts + lengths[order] * data.bin_width
    stops[:-1] = np.minimum(stops[:-1], starts[1:] - PYNAPPLE_GAP)
    free = [n for n in labels.trial_info if not hasattr(nap.IntervalSet(0, 1), str(n))]
    info = {str(n): labels.trial_info[n][order] for n in free if labels.trial_info[n].ndim == 1}
    support = nap.IntervalSet(starts, stops, metadata=info)
    centres = starts[:, None] + data.bin_width * (np.arange(data.num_bins) + 0.5)
    arguments = {"t": centres[inside], "d": values[order][inside], "time_support": support}
    if values.ndim != 3:
        return (nap.Tsd if values.ndim == 2 else nap.TsdTensor)(**arguments)
    by_unit = values.shape[-1] == data.num_neurons
    return nap.TsdFrame(**arguments, columns=labels.unit_ids if by_unit else None)


def _epochs_of(series: Any) -> Int[np.ndarray, " sample"]:
    """Touching intervals are one stretch of recorded time."""
    support: Intervals = pairs_of(interval_table("time_support", series.time_support))
    gaps = support[1:, 0][support[1:, 0] > support[:-1, 1]]
    return np.searchsorted(gaps, series.t, "right")
