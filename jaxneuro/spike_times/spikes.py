"""`Spikes`: the spike times of a recording, and their way to `Trials`."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Shaped

from jaxneuro.data.arrays import trials
from jaxneuro.data.checks import checked_bin_width, warn
from jaxneuro.data.intervals import ALWAYS, Intervals, Times, complement, num_within, union
from jaxneuro.data.labels import Table
from jaxneuro.data.times import as_time, rounding_error
from jaxneuro.data.trials import Trials
from jaxneuro.data.windows import Windows, offered_tables, pairs_of, trial_windows
from jaxneuro.spike_times import binning
from jaxneuro.spike_times.quality import MAX_UNITS, Summary, summary_of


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
        invalid_by_unit: The same for each unit, where a file's tags name single probes.
        trial_zeros: Where trials that had their own clocks have their zeros, or None.
        dropped: By reason, how many spikes of the source are left out or will not be counted.
    """

    times: tuple[Times, ...]
    unit_ids: Shaped[np.ndarray, " unit"]
    unit_info: Table
    tables: dict[str, Table]
    obs_intervals: tuple[Intervals, ...] | None
    invalid_times: Intervals
    invalid_by_unit: tuple[Intervals, ...] | None = None
    trial_zeros: Times | None = None
    dropped: dict[str, int] = field(default_factory=dict)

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
        Trials drop a final partial bin; one span keeps it. Every time is in seconds, unless it is
        a quantity, or an object of Neo or pynapple.

        Args:
            bin_width: The length of a bin.
            table: The name of an interval table, `(start, stop)` pairs, or columns that include
                `start_time` and `stop_time`. Each row is a trial.
            align: A column of the table, or event times. Time 0 of the result is the event. Where
                trials had their own clocks, times on those serve too.
            window: Seconds from each event, or else from each row's start, such as `(-0.2, 0.5)`.
            start: Where the span starts. Without `table`, `align` or `window`, the span is binned
                as one trial; with them, what lies outside it is missing.
            stop: Where the span stops.
            max_bytes: Refuse a result that is estimated to need more memory than this.
        """
        bin_width = checked_bin_width(bin_width)
        start = None if start is None else as_time("start", start)
        stop = None if stop is None else as_time("stop", stop)
        by_trial = any(choice is not None for choice in (table, align, window))
        if not by_trial and start is None and stop is None:
            by_trial = "trials" in self.tables
            named = [name for name in offered_tables(self.tables) if name != "epochs"]
            if not by_trial and named:
                warn(
                    "The recording has no trials table, so it is binned whole. To bin by trial, "
                    f"pass table= one of {named}."
                )

        stated, error = self._stated_intervals(), self._error(start, stop)
        span = self._span(stated, start, stop, bin_width, error)
        recorded = self._recorded(stated, span)
        trains = self.times
        if by_trial:
            windows = trial_windows(self.tables, self.trial_zeros, bin_width, table, align, window)
        else:
            windows = Windows(span[:, 0], np.ceil((np.diff(span[0]) - 2 * error) / bin_width), {})
            # Only the recording's own ends are closed: spans that meet must not share a spike.
            closed = self.obs_intervals or (stated,) * self.num_units
            pairs = zip(trains, closed, strict=True)
            trains = tuple(binning.pulled_inside(times, own, error) for times, own in pairs)
        binning.refuse_oversized(windows, recorded, bin_width, max_bytes)

        exposure = binning.recorded_fraction(recorded, windows, bin_width, error)
        unbounded = start is None and stop is None
        if (share := exposure.any((1, 2)).mean()) <= 0.05 * unbounded:
            raise ValueError(
                f"Nothing was recorded in {1 - share:.0%} of the trials, which start from "
                f"{windows.starts.min()} to {windows.starts.max()} s. Give times on the clock of "
                f"{self!r}, or choose a part of it with start= and stop=."
            )
        data = trials(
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
        labels = replace(
            data.known_labels(),
            offsets=np.full(len(data), windows.offset),
            recordings=np.full(len(data), self._fingerprint()),
            aligned=windows.aligned,
        )
        return replace(data, labels=labels)

    def summary(self) -> Summary:
        """Each unit's rate, drift, refractory violations and coincidences. Nothing is removed.

        `drift` is the rate's coefficient of variation over tenths of the recorded time, beyond
        Poisson noise. `refractory_violations` is the share of intervals under 1.5 ms.
        `coincidence` is how many times chance the unit fires within 0.5 ms of its `partner`.
        Both are NaN if the times are rounded too coarsely to show such intervals.
        """
        if self.num_units > MAX_UNITS:
            raise ValueError(
                f"summary compares every pair of units, and {self.num_units:,} is above its limit "
                f"of {MAX_UNITS:,}. Summarise one probe at a time."
            )
        stated, error = self._stated_intervals(), self._error()
        recorded = self._recorded(stated, self._span(stated, None, None, 1e-3, error))
        return summary_of(self.unit_ids, self.times, recorded)

    def _fingerprint(self) -> int:
        """Tells joined trials of one recording, which may overlap, from those of another."""
        return 1 + zlib.crc32(np.concatenate([times[-3:] for times in self.times]))

    def _error(self, start: float | None = None, stop: float | None = None) -> float:
        return float(rounding_error(np.nanmax(np.abs([*self._extent(), start or 0, stop or 0]))))

    def _recorded(self, stated: Intervals, span: Intervals) -> list[Intervals]:
        observed = self.obs_intervals or (_stretched(stated, span),) * self.num_units
        excluded = np.concatenate([complement(span), self.invalid_times])
        pairs = zip(observed, self.invalid_by_unit or (excluded,) * self.num_units, strict=True)
        return [complement(union(np.vstack([complement(a), b, excluded]))) for a, b in pairs]

    def _extent(self) -> tuple[float, float]:
        """The first and last spike, or NaN if there are none."""
        ends = [time for times in self.times if len(times) for time in times[[0, -1]]]
        return min(ends, default=np.nan), max(ends, default=np.nan)

    def _stated_intervals(self) -> Intervals:
        """When anything was recorded: the observed intervals, else epochs that cover the spikes."""
        if self.obs_intervals is not None:
            return union(np.concatenate(self.obs_intervals))
        if "epochs" in self.tables:
            epochs = union(pairs_of(self.tables["epochs"]))
            # Spikes between epochs show that the recording ran on.
            for intervals in (epochs, np.column_stack([epochs[:1, 0], epochs[-1:, 1]])):
                if len(epochs) and all(num_within(intervals, t) == len(t) for t in self.times):
                    return intervals
        return ALWAYS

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
        parts += [f"left out: {number:,} {reason}" for reason, number in self.dropped.items()]
        return f"Spikes({', '.join(parts)})"


def _stretched(intervals: Intervals, span: Intervals) -> Intervals:
    """The intervals with their outer ends moved out to the span's. Gaps stay."""
    edges = intervals.ravel()
    ends = min(edges[0], span[0, 0]), max(edges[-1], span[0, 1])
    return np.concatenate([ends[:1], edges[1:-1], ends[1:]]).reshape(-1, 2)
