"""Spike times from CSV, TSV and plain text, through pandas."""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jaxneuro.data.checks import naming_file, optional_module
from jaxneuro.data.readers.clocks import timed_spikes
from jaxneuro.data.readers.columns import Columns
from jaxneuro.data.readers.text import Text, read_text
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.trains import spikes

_MISSING = ["", "nan", "NaN", "NA", "N/A", "#N/A"]
_SUMMARY = re.compile(r"(grand |sub)?(total|sum|mean|average|count)s?:?", re.IGNORECASE)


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
    columns = Columns(text.names, _sampled_numbers(text))
    clock = time_unit, sample_rate
    one_line = len(text.sample) == 1 and not any(text.names) and len(text.names) > 2
    if wide or one_line:
        frame = _frame(text, [], decimal)
        kept = [n for n, name in enumerate(text.names) if name or not any(text.names)]
        trains = [_numbers(frame[n], text, decimal).dropna().to_numpy() for n in kept]
        if not wide:
            return timed_spikes("", *clock, np.concatenate(trains))
        return timed_spikes("", *clock, trains, [text.names[n] or n for n in kept])

    time = columns.time(time_column)
    of_units = columns.units(unit_column, time)
    frame = _frame(text, [n for n in range(len(text.names)) if n != time], decimal)
    times = _numbers(frame[time], text, decimal).to_numpy()
    if unit_column is None:
        _refuse_shared_ids(frame, columns, of_units)
    units = [_labels(frame, of_units, "unit")] if of_units else []
    result = timed_spikes(text.names[time], *clock, times, *units)
    of_trials = [n for n in columns.trials() if n not in of_units]
    if trial_window is not None:
        if not of_trials:
            raise ValueError("trial_window= needs a column named trial.")
        seconds = timed_spikes(text.names[time], *clock, times, np.zeros(len(times))).times[0]
        ranks = np.argsort(np.argsort(times))
        return _by_trial(seconds[ranks], units, _labels(frame, of_trials, "trial"), trial_window)
    if of_trials and _overlap(frame, of_trials, times):
        raise ValueError(
            f"Times restart in each {text.names[of_trials[0]]}. Give trial_window=(start, stop), "
            "the seconds for which each was recorded."
        )
    return result


def _sampled_numbers(text: Text) -> np.ndarray:
    width = len(text.names)
    cells = [cell.replace(",", ".") for row in text.sample for cell in (row + [""] * width)[:width]]
    numbers = optional_module("pandas").to_numeric(cells, errors="coerce")
    return np.reshape(numbers, (-1, width)).astype(float)


def _frame(text: Text, labels: list[int], decimal: str | None) -> Any:
    """The rows that hold anything, indexed by line number."""
    width, start = len(text.names), text.num_skipped
    frame = optional_module("pandas").read_csv(
        io.StringIO("\n" * start + text.contents.split("\n", start)[-1]),
        sep=text.delimiter or r"\s+",
        names=range(max([width, *map(len, text.sample)])),
        skiprows=start,
        dtype=str if decimal == "," else dict.fromkeys(labels, str),
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
    )
    frame.index += start + 1
    if (spare := frame.iloc[:, width:].notna().any(axis=1)).any():
        raise ValueError(f"Line {spare.idxmax()} has more than the {width} cells of the others.")
    return frame.dropna(how="all")


def _numbers(cells: Any, text: Text, decimal: str | None) -> Any:
    """A column as floats. pandas has read a plain one already."""
    if cells.dtype.kind in "iuf":
        return cells.astype(float)
    written = cells.astype("string").str.strip().str.replace("−", "-").fillna("")
    commas = written[written.str.contains(",")]
    grouped = commas.str.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?").all() and len(commas)
    if grouped and decimal is None and not commas.str.contains(r"\.|,.*,").any():
        if text.delimiter != ";":
            _refuse(commas, 'could have a decimal comma or thousands. Give decimal="," or "."')
    elif grouped:
        decimal = decimal or "."
    plain = written.str.replace(",", "" if grouped and decimal == "." else ".")
    if decimal == ",":
        plain = written.str.replace(r"\.(?=\d{3}\b)", "", regex=True).str.replace(",", ".")
    numbers = optional_module("pandas").to_numeric(plain, errors="coerce").astype(float)
    if (bad := numbers.isna() & ~written.isin(_MISSING)).any():
        _refuse(written[bad], "is not a number")
    return numbers


def _refuse(cells: Any, fault: str) -> NoReturn:
    raise ValueError(f"On line {cells.index[0]}, {cells.iloc[0][:40]!r} {fault}.")


def _labels(frame: Any, positions: list[int], kind: str) -> np.ndarray:
    """Whole numbers where the column has nothing else, and otherwise text as it was written."""
    if (blank := frame[positions].isna().any(axis=1)).any():
        raise ValueError(f"On line {blank.idxmax()}, the {kind} is missing.")
    codes, distinct = optional_module("pandas").MultiIndex.from_frame(frame[positions]).factorize()
    names = ["/".join(part.strip() for part in parts) for parts in distinct]
    if summing := [code for code, name in enumerate(names) if _SUMMARY.fullmatch(name)]:
        _refuse(
            frame[positions[0]][np.isin(codes, summing)], f"is a summary, not a {kind}. Delete it"
        )
    if all(re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.0*)?|-?\d\.\d*e\+\d+", name) for name in names):
        return np.array(names, float).astype(np.int64)[codes]
    return np.array(names)[codes]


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
    zeros = np.ceil(np.ptp([*window, np.nanmin(seconds), np.nanmax(seconds)]) + 1) * np.arange(
        len(names)
    )
    table = {"start_time": zeros + window[0], "stop_time": zeros + window[1], "trial": names}
    recorded = spikes(seconds + zeros[ranks], *units, tables={"trials": table | {"zero": zeros}})
    return replace(
        recorded,
        obs_intervals=(np.column_stack([zeros + window[0], zeros + window[1]]),)
        * recorded.num_units,
    )
