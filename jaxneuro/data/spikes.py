"""`Spikes`: the spike times of a recording, and their way to `Trials`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Shaped

from jaxneuro.data import binning
from jaxneuro.data.arrays import trials
from jaxneuro.data.checks import checked_bin_width, warn
from jaxneuro.data.intervals import (
    Intervals,
    Times,
    as_seconds,
    complement,
    rounding_error,
    touches,
    union,
)
from jaxneuro.data.labels import Table
from jaxneuro.data.quality import MAX_UNITS, Summary, summary_of
from jaxneuro.data.trials import Trials
from jaxneuro.data.windows import Windows, trial_windows

_ALWAYS = np.array([[-np.inf, np.inf]])


@dataclass(frozen=True, eq=False, repr=False)
class Spikes:
    """Spike times on the host. Build one with `jn.spikes` or `jn.read_spikes`.

    Attributes:
        times: One sorted float64 array of seconds for each unit.
        unit_ids: Each unit's name.
        unit_info: Named columns with one row for each unit.
        tables: Interval tables by name, `trials` and `epochs` among them.
        obs_intervals: When each unit was recorded, or None if that is not stated.
        invalid_times: When no unit is to be trusted.
    """

    times: tuple[Times, ...]
    unit_ids: Shaped[np.ndarray, " unit"]
    unit_info: Table
    tables: dict[str, Table]
    obs_intervals: tuple[Intervals, ...] | None
    invalid_times: Intervals

    @property
    def num_units(self) -> int:
        return len(self.times)

    @property
    def num_spikes(self) -> int:
        return sum(map(len, self.times))

    def bin(
        self,
        bin_width: float,
        *,
        table: Any = None,
        align: Any = None,
        window: tuple[float, float] | None = None,
        start: float | None = None,
        stop: float | None = None,
        max_bytes: float = binning.MAX_BYTES,
    ) -> Trials:
        """Count spikes in bins `[left, right)`: by trial, or in one span if there are no trials.

        Time that was not recorded is missing, and a partly recorded bin has fractional exposure.
        Trials drop a final partial bin; one span keeps it.

        Args:
            bin_width: In seconds.
            table: The name of an interval table, `(start, stop)` pairs, or columns that include
                `start_time` and `stop_time`. Each row is a trial.
            align: A column of the table, or event times.
            window: Seconds from each event, or else from each row's start, such as `(-0.2, 0.5)`.
            start: Where the span starts. Without `table`, `align` or `window`, the span is binned
                as one trial; with them, what lies outside it is missing.
            stop: Where the span stops.
            max_bytes: Refuse a result that is estimated to need more memory than this.
        """
        bin_width = checked_bin_width(bin_width)
        start, stop = _checked_time("start", start), _checked_time("stop", stop)
        by_trial = any(choice is not None for choice in (table, align, window))
        if not by_trial and start is None and stop is None:
            by_trial = "trials" in self.tables
            if not by_trial and (named := [name for name in self.tables if name != "epochs"]):
                warn(
                    "The recording has no trials table, so it is binned whole. To bin by trial, "
                    f"pass table= one of {named}."
                )

        stated, error = self._stated_intervals(), self._error(start, stop)
        span = self._span(stated, start, stop, bin_width, error)
        recorded = self._recorded(stated, span)
        if start is None and stop is None:
            binning.refuse_implausible(self.num_spikes, max(np.diff(own).sum() for own in recorded))

        trains = self.times
        if by_trial:
            windows = trial_windows(self.tables, bin_width, table, align, window)
        else:
            windows = Windows(span[:, 0], np.ceil((np.diff(span[0]) - 2 * error) / bin_width), {})
            # Only the recording's own ends are closed: spans that meet must not share a spike.
            closed = self.obs_intervals or (stated,) * self.num_units
            pairs = zip(trains, closed, strict=True)
            trains = tuple(binning.pulled_inside(times, own, error) for times, own in pairs)
        binning.refuse_oversized(windows, recorded, bin_width, max_bytes)

        exposure = binning.recorded_fraction(recorded, windows, bin_width, error)
        if not exposure.any():
            raise ValueError(
                f"Nothing was recorded in the bins asked for, which start at {windows.starts.min()}"
                f" s. Give times in seconds on the clock of {self!r}."
            )
        return trials(
            binning.count_spikes(trains, recorded, windows, bin_width, error),
            bin_width=bin_width,
            lengths=windows.lengths,
            observed=exposure > 0,
            exposure=exposure,
            unit_ids=self.unit_ids,
            unit_info=self.unit_info,
            trial_info=windows.info,
            start_times=windows.starts,
        )

    def summary(self) -> Summary:
        """Each unit's rate, drift, refractory violations and coincidences. Nothing is removed.

        `drift` is the rate's coefficient of variation over tenths of the recorded time, beyond
        Poisson noise. `refractory_violations` is the share of intervals under 1.5 ms.
        `coincidence` is how many times chance the unit fires within 0.5 ms of its `partner`.
        """
        if self.num_units > MAX_UNITS:
            raise ValueError(
                f"summary compares every pair of units, and {self.num_units:,} is above its limit "
                f"of {MAX_UNITS:,}. Summarise one probe at a time."
            )
        stated, error = self._stated_intervals(), self._error()
        recorded = self._recorded(stated, self._span(stated, None, None, 1e-3, error))
        return summary_of(self.unit_ids, self.times, recorded)

    def _error(self, start: float | None = None, stop: float | None = None) -> float:
        return float(rounding_error(np.nanmax(np.abs([*self._extent(), start or 0, stop or 0]))))

    def _recorded(self, stated: Intervals, span: Intervals) -> list[Intervals]:
        observed = self.obs_intervals or (_stretched(stated, span),) * self.num_units
        excluded = np.concatenate([complement(span), self.invalid_times])
        return [complement(union(np.vstack([complement(own), excluded]))) for own in observed]

    def _extent(self) -> tuple[float, float]:
        """The first and last spike, or NaN if there are none."""
        ends = [time for times in self.times if len(times) for time in times[[0, -1]]]
        return min(ends, default=np.nan), max(ends, default=np.nan)

    def _stated_intervals(self) -> Intervals:
        """When anything was recorded: the observed intervals, else epochs that cover the spikes."""
        if self.obs_intervals is not None:
            return union(np.concatenate(self.obs_intervals))
        if "epochs" in self.tables:
            rows = self.tables["epochs"]
            epochs = union(np.column_stack([rows["start_time"], rows["stop_time"]]))
            # Spikes between epochs show that the recording ran on.
            for intervals in (epochs, np.column_stack([epochs[:1, 0], epochs[-1:, 1]])):
                if len(epochs) and all(touches(intervals, times).all() for times in self.times):
                    return intervals
        return _ALWAYS

    def _span(
        self,
        stated: Intervals,
        start: float | None,
        stop: float | None,
        bin_width: float,
        error: float,
    ) -> Intervals:
        """Each end as asked for, else as stated, else the edge of the outermost spike's bin."""

        def left_edge(time: float, origin: float) -> float:
            return origin + bin_width * np.floor((time + error - origin) / bin_width)

        first, last = self._extent()
        start = stated[0, 0] if start is None else start
        stop = stated[-1, 1] if stop is None else stop
        if np.isinf(start):
            start = left_edge(first, bin_width * np.round(first / bin_width))
        if np.isinf(stop):
            stop = left_edge(last, start) + bin_width
        if np.isnan(stop - start):
            raise ValueError("There are no spikes to tell the span from. Give start= and stop=.")
        if stop - start <= 2 * error:
            raise ValueError(
                f"The span from start={start} to stop={stop} s is empty. Give a start before the "
                f"stop, on the clock of {self!r}."
            )
        return np.array([[start, stop]])

    def __repr__(self) -> str:
        parts = [f"{self.num_units} units", f"{self.num_spikes:,} spikes"]
        if self.num_spikes:
            parts.append("{:.3f} to {:.3f} s".format(*self._extent()))
        parts += [f"{name}: {len(rows['start_time'])}" for name, rows in self.tables.items()]
        return f"Spikes({', '.join(parts)})"


def _checked_time(name: str, time: float | None) -> float | None:
    if time is None:
        return None
    seconds = as_seconds(name, time)
    if seconds.ndim or not np.isfinite(seconds):
        raise ValueError(f"{name} must be one finite time in seconds, but is {time}.")
    return float(seconds)


def _stretched(intervals: Intervals, span: Intervals) -> Intervals:
    """The intervals with their outer ends moved out to the span's. Gaps stay."""
    edges = intervals.ravel()
    ends = min(edges[0], span[0, 0]), max(edges[-1], span[0, 1])
    return np.concatenate([ends[:1], edges[1:-1], ends[1:]]).reshape(-1, 2)
