"""Spike times from CSV, TSV and plain text."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import naming_file
from jaxneuro.data.readers.cells import labels_of, numbers_of, read_frame, sampled_numbers
from jaxneuro.data.readers.clocks import ticks_per_second, timed_spikes
from jaxneuro.data.readers.columns import Columns
from jaxneuro.data.readers.text import Text, read_text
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
    text = read_text(path, decimal, wide)
    columns = Columns(text.names, sampled_numbers(text))
    clock = time_unit, sample_rate
    if wide:
        return _read_wide(text, decimal, *clock)
    if len(text.sample) == 1 and not any(text.names) and len(text.names) > 2:
        frame = read_frame(text, [], decimal)
        line = [numbers_of(frame[n], text, decimal).dropna() for n in frame]
        return timed_spikes("", *clock, np.concatenate(line))

    time = columns.time(time_column)
    of_units = columns.units(unit_column, time)
    frame = read_frame(text, [n for n in range(len(text.names)) if n != time], decimal)
    times = numbers_of(frame[time], text, decimal).to_numpy()
    if unit_column is None:
        _refuse_shared_ids(frame, columns, of_units)
        if not of_units and (restarts := (np.diff(times) < 0) & (np.diff(frame.index) > 1)).any():
            raise ValueError(
                f"Times start again after a break, on line {frame.index[1:][restarts][0]}. Add a "
                "column of units or trials, or give unit_column=False if all are one unit's."
            )
    units = [labels_of(frame, of_units, "unit")] if of_units else []
    of_trials = [n for n in columns.trials() if n not in of_units]
    of_trials = [n for n in of_trials if frame[n].nunique() > 1] or of_trials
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


def _read_wide(
    text: Text, decimal: str | None, time_unit: str | None, sample_rate: float | None
) -> Spikes:
    if text.delimiter is None and len({*map(len, text.sample)}) > 1:
        raise ValueError("Spaces do not show which columns a short row fills. Save it as CSV.")
    frame = read_frame(text, [], decimal)
    kept = [n for n, name in enumerate(text.names) if name or not any(text.names)]
    # Short columns are padded with blanks, NaN or zeros.
    trains = [np.trim_zeros(numbers_of(frame[n], text, decimal).dropna().values, "b") for n in kept]
    names = [text.names[n] or str(n) for n in kept]
    ids = [*map(int, names)] if all(re.fullmatch(r"0|[1-9]\d*", n) for n in names) else names
    # Only an ending that all share gives the unit of time: "MS_1" is a neuron.
    endings = {"".join(re.findall(r"[(\[_ ]([a-zµμ]+)[)\]]?$", name)) for name in names}
    ending = endings.pop() if len(endings) == 1 else ""
    return timed_spikes(ending, time_unit, sample_rate, trains, ids)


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
