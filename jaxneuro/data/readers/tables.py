"""Spike times from CSV, TSV and plain text."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import naming_file
from jaxneuro.data.readers.cells import labels_of, numbers_of, read_frame, sampled_numbers
from jaxneuro.data.readers.clocks import ticks_per_second, timed_spikes
from jaxneuro.data.readers.columns import Columns
from jaxneuro.data.readers.text import read_text
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.trains import spikes


@naming_file
def read_table(
    path: Path,
    *,
    time_unit: str | None = None,
    sample_rate: float | None = None,
    time_column: Any = None,
    unit_column: Any = None,
    wide: bool = False,
    trial_window: tuple[float, float] | None = None,
    decimal: str | None = None,
) -> Spikes:
    """One row for each spike, or with `wide` one column for each unit."""
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    text = read_text(path, decimal)
    columns = Columns(text.names, sampled_numbers(text))
    clock = time_unit, sample_rate
    one_line = len(text.sample) == 1 and not any(text.names) and len(text.names) > 2
    if wide or one_line:
        frame = read_frame(text, [], decimal)
        kept = [n for n, name in enumerate(text.names) if name or not any(text.names)]
        trains = [numbers_of(frame[n], text, decimal).dropna().to_numpy() for n in kept]
        if not wide:
            return timed_spikes("", *clock, np.concatenate(trains))
        return timed_spikes("", *clock, trains, [text.names[n] or n for n in kept])

    time = columns.time(time_column)
    of_units = columns.units(unit_column, time)
    frame = read_frame(text, [n for n in range(len(text.names)) if n != time], decimal)
    times = numbers_of(frame[time], text, decimal).to_numpy()
    if unit_column is None:
        _refuse_shared_ids(frame, columns, of_units)
    units = [labels_of(frame, of_units, "unit")] if of_units else []
    of_trials = [n for n in columns.trials() if n not in of_units]
    if trial_window is not None and not of_trials:
        raise ValueError("trial_window= needs a column named trial.")
    if trial_window is not None:
        seconds = times / (ticks_per_second(text.names[time], *clock) or 1)
        return _by_trial(seconds, units, labels_of(frame, of_trials, "trial"), trial_window)
    if of_trials and _overlap(frame, of_trials, times):
        raise ValueError(
            f"Times restart in each {text.names[of_trials[0]]}. Give trial_window=(start, stop), "
            "the seconds for which each was recorded."
        )
    return timed_spikes(text.names[time], *clock, times, *units)


def _refuse_shared_ids(frame: Any, columns: Columns, of_units: list[int]) -> None:
    """Sorters that number units within each channel would have different neurons merged."""
    for site in set(columns.sites()) - set(of_units):
        if frame.groupby(of_units, observed=True)[site].nunique().max() > 1:
            both = [columns.names[n] for n in (site, *of_units)]
            raise ValueError(
                f"One {both[1]} appears with several values of {both[0]}. Give unit_column={both} "
                f"if those are different neurons, or unit_column={both[1]!r} if not."
            )


def _overlap(frame: Any, of_trials: list[int], times: np.ndarray) -> bool:
    spans = frame.assign(time=times).groupby(of_trials, observed=True)["time"].agg(["min", "max"])
    starts, stops = spans.sort_values("min").to_numpy().T
    return bool((starts[1:] < stops[:-1]).any())


def _by_trial(seconds: np.ndarray, units: list, trials: np.ndarray, window: Any) -> Spikes:
    """Trials laid on one clock, far enough apart that no spike strays into another."""
    names, ranks = np.unique(trials, return_inverse=True)
    if names.dtype.kind == "i" and np.ptp(names) < 2 * len(names):  # Some had no spike, so no row.
        names, ranks = np.arange(names[0], names[-1] + 1), trials - names[0]
    if not ((seconds >= window[0]) & (seconds <= window[1])).mean() > 0.1:
        raise ValueError(
            f"Hardly any time lies within trial_window={window}. Give that in seconds, and "
            "time_unit= or sample_rate= if the times are not."
        )
    spacing = np.ceil(np.ptp([*window, *seconds[np.isfinite(seconds)]]) + 1)
    zeros = spacing * np.arange(len(names))
    spans = np.add.outer(zeros, window)
    table = {"start_time": spans[:, 0], "stop_time": spans[:, 1], "trial": names, "zero": zeros}
    return spikes(seconds + zeros[ranks], *units, tables={"trials": table}, obs_intervals=spans)
