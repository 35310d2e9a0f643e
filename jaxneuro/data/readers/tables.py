"""Spike times from CSV, TSV and plain text."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import naming_file
from jaxneuro.data.readers.cells import labels_of, numbers_of, read_frame, sampled_numbers
from jaxneuro.data.readers.clocks import ticks_per_second, timed_spikes
from jaxneuro.data.readers.columns import Columns, names_row_numbers, names_times
from jaxneuro.data.readers.misreads import (
    refuse_bins,
    refuse_cut_line,
    refuse_restarts,
    refuse_unless_times,
    refuse_unless_wide,
)
from jaxneuro.data.readers.text import Text, read_text
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.trains import spikes, trains_by_id

_NUM_CHECKED = 100_000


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
    text = read_text(path, decimal, wide)
    columns = Columns(text.names, sampled_numbers(text))
    clock = time_unit, sample_rate
    if wide:
        refuse_unless_wide(columns)
        return _read_wide(text, decimal, *clock)
    if len(text.sample) == 1 and not any(text.names) and len(text.names) > 2:
        frame = read_frame(text, [], decimal)
        line = [numbers_of(frame[n], text, decimal).dropna() for n in frame]
        refuse_unless_times(times := np.concatenate(line))
        return timed_spikes("", *clock, times)

    time = columns.time(time_column)
    may_be_bins = time_column is None or unit_column is None
    if may_be_bins:
        stated = [] if unit_column is None else columns.units(unit_column, time)
        refuse_bins(columns, time, stated, columns.numbers[:, time])
    of_units = columns.units(unit_column, time)
    labels = {*of_units, *columns.trials(), *columns.sources()} - {time}
    frame = read_frame(text, list(labels), decimal)
    refuse_cut_line(text, frame, time, list({*of_units, *columns.trials()} - {time}))
    times = numbers_of(frame[time], text, decimal).to_numpy()
    if unit_column is None:
        _refuse_shared_ids(frame, columns, of_units)
        if not of_units and (restarts := (np.diff(times) < 0) & (np.diff(frame.index) > 1)).any():
            raise ValueError(
                f"Times start again after a break, on line {frame.index[1:][restarts][0]}. Add a "
                "column of units or trials, or give unit_column=False if all are one unit's."
            )
    units = labels_of(frame, of_units, "unit") if of_units else None
    if not units and time_column is None and not names_times(text.names[time]):
        refuse_unless_times(times)
    if (
        units and may_be_bins and not np.ptp(np.bincount(units[1]))
    ):  # Each unit may have a row in each bin.
        refuse_bins(columns, time, of_units, times[units[1] == 0])
    of_trials = [n for n in columns.trials() if n not in of_units]
    of_trials = [n for n in of_trials if frame[n].nunique() > 1] or of_trials
    if trial_window is not None and not of_trials:
        raise ValueError("trial_window= needs a column named trial.")
    if trial_window is not None:
        seconds = times / (ticks_per_second(text.names[time], *clock) or 1)
        return _by_trial(seconds, units, *labels_of(frame, of_trials, "trial"), trial_window)
    if of_trials and _overlap(frame, of_trials, times):
        raise ValueError(
            f"Times restart in each {text.names[of_trials[0]]}. Give trial_window=(start, stop), "
            "the seconds for which each was recorded."
        )
    if time_column is None and unit_column is not False:
        own = (
            np.flatnonzero(units[1] == units[1][0])[:_NUM_CHECKED] if units else slice(_NUM_CHECKED)
        )
        refuse_restarts(columns, frame.iloc[own], times[own], [time, *of_trials])
    return timed_spikes(text.names[time], *clock, trains_by_id(times, *units) if units else times)


def _read_wide(
    text: Text, decimal: str | None, time_unit: str | None, sample_rate: float | None
) -> Spikes:
    if text.delimiter is None and len({*map(len, text.sample)}) > 1:
        raise ValueError("Spaces do not show which columns a short row fills. Save it as CSV.")
    frame = read_frame(text, [], decimal)
    refuse_cut_line(text, frame, None, [])
    kept = [n for n, name in enumerate(text.names) if name or not any(text.names)]
    kept = [n for n in kept if not names_row_numbers(text.names[n])]
    trains = [_unpadded(numbers_of(frame[n], text, decimal).dropna().to_numpy()) for n in kept]
    for train in trains:
        refuse_unless_times(train)
    names = [text.names[n] or str(n) for n in kept]
    ids = [*map(int, names)] if all(re.fullmatch(r"0|[1-9]\d*", n) for n in names) else names
    # Only an ending that all share gives the unit of time: "MS_1" is a neuron.
    endings = {"".join(re.findall(r"[(\[_ ]([a-zµμ]+)[)\]]?$", name)) for name in names}
    ending = endings.pop() if len(endings) == 1 else ""
    return timed_spikes(ending, time_unit, sample_rate, trains, ids)


def _unpadded(train: np.ndarray) -> np.ndarray:
    return train[: len(np.trim_zeros((train != 0) & (train != -1), "b"))]


def _refuse_shared_ids(frame: Any, columns: Columns, of_units: list[int]) -> None:
    """Sorters that number units within each channel would have different neurons merged."""
    for site in set(columns.sources()) - set(of_units) if of_units else ():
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


def _by_trial(
    seconds: np.ndarray, units: Any, names: np.ndarray, ranks: np.ndarray, window: Any
) -> Spikes:
    """Trials laid on one clock, far enough apart that no spike strays into another."""
    if names.dtype.kind == "i" and np.ptp(names) < 2 * len(names):  # Some had no spike, so no row.
        names, ranks = np.arange(names[0], names[-1] + 1), (names - names[0])[ranks]
    if not ((seconds >= window[0]) & (seconds <= window[1])).mean() > 0.1:
        raise ValueError(
            f"Hardly any time lies within trial_window={window}. Give that in seconds, and "
            "time_unit= or sample_rate= if the times are not."
        )
    spacing = np.ceil(np.ptp(np.append(window, seconds[np.isfinite(seconds)])) + 1)
    zeros = spacing * np.arange(len(names))
    spans = np.add.outer(zeros, window)
    table = {"start_time": spans[:, 0], "stop_time": spans[:, 1], "trial": names, "zero": zeros}
    times = seconds + zeros[ranks]
    trains = trains_by_id(times, *units) if units else times
    return spikes(trains, tables={"trials": table}, obs_intervals=spans)
