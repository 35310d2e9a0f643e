"""Choose the stretches of a recording that become trials."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxneuro.data.checks import listed, warn
from jaxneuro.data.labels import Table, as_table, take_rows
from jaxneuro.data.padding import is_ragged
from jaxneuro.data.times import PYNAPPLE_GAP, as_seconds, rounding_error


class Windows(NamedTuple):
    """Where each trial starts, how many bins it has, and its labels."""

    starts: Float[np.ndarray, " trial"]
    lengths: Float[np.ndarray, " trial"]  # Whole numbers, but absurd ones would overflow an int.
    info: Table
    offset: float = 0.0  # Of the first bin, from the event or the row's start.
    aligned: bool = False


def is_interval_table(intervals: Any) -> bool:
    """Whether this has named columns, as a dict, an `IntervalSet` or a `neo.Epoch` has."""
    return any(
        hasattr(intervals, mark) for mark in ("items", "tot_length", "durations", "colnames")
    )


def interval_table(name: str, intervals: Any) -> Table:
    """A table with float64 `start_time` and `stop_time`, from such columns or from pairs."""
    if hasattr(intervals, "tot_length"):
        starts, stops = np.array(intervals.start), np.array(intervals.end)
        touching = np.flatnonzero(abs(starts[1:] - stops[:-1] - PYNAPPLE_GAP) < PYNAPPLE_GAP / 2)
        stops[touching] = starts[touching + 1]
        intervals = {"start_time": starts, "stop_time": stops} | dict(intervals.metadata.items())
    elif hasattr(intervals, "durations"):
        starts = as_seconds(name, intervals.times)
        columns = {
            "start_time": starts,
            "stop_time": starts + as_seconds(name, intervals.durations),
        }
        labels = {"label": intervals.labels} if len(intervals.labels) else {}
        intervals = columns | labels | intervals.array_annotations
    elif hasattr(intervals, "colnames"):  # pynwb's TimeIntervals.
        intervals = {column: intervals[column][:] for column in intervals.colnames}
    if not hasattr(intervals, "items"):
        pairs = as_seconds(name, intervals)
        if pairs.size and (pairs.ndim not in (1, 2) or pairs.shape[-1] != 2):
            raise ValueError(f"{name} has shape {pairs.shape}. Give (start, stop) pairs.")
        starts, stops = pairs.reshape(-1, 2).T
        return {"start_time": starts, "stop_time": stops}
    if "start_time" not in intervals or "stop_time" not in intervals:
        raise ValueError(
            f"{name} needs the columns start_time and stop_time, but has {list(intervals)}."
        )
    times = {key: as_seconds(key, intervals[key]) for key in ("start_time", "stop_time")}
    return as_table(name, dict(intervals.items()) | times, times["start_time"].size)


def pairs_of(table: Table) -> Float[np.ndarray, "row 2"]:
    return np.column_stack([table["start_time"], table["stop_time"]])


def trial_windows(
    tables: Mapping[str, Table],
    zeros: Float[np.ndarray, " trial"] | None,
    bin_width: float,
    table: Any,
    align: Any,
    window: Any,
) -> Windows:
    """One window for each usable row or event. A final partial bin is dropped.

    `zeros` places trials that had their own clocks.
    """
    if align is not None and window is None:
        raise ValueError("align needs window=(before, after) in seconds, such as (-0.2, 0.5).")
    if isinstance(align, str | None) or table is not None:
        rows = _rows(tables, "trials" if table is None else table)
    else:
        rows = {}
    if window is None:
        starts, stops = rows["start_time"], rows["stop_time"]
        lengths = _whole_bins(starts, stops + PYNAPPLE_GAP, bin_width)
        keep = _usable(_row_faults(rows) | {"are shorter than one bin": ~(lengths >= 1)})
        return Windows(starts[keep], lengths[keep], take_rows(rows, keep))

    before, length = _window_in_bins(window, bin_width)
    if align is None:
        events = rows["start_time"]
    else:
        events, rows = _events(rows, align, tables.get("trials"), zeros)
    faults = {"have no finite event time": ~np.isfinite(events)}
    if "start_time" in rows:
        faults |= _event_faults(rows, events)
    keep, aligned = _usable(faults), align is not None
    info = take_rows(rows | {"align_time": events} if aligned else rows, keep)
    return Windows(events[keep] + before, np.full(keep.sum(), length), info, before, aligned)


def offered_tables(tables: Mapping[str, Table]) -> list[str]:
    return [name for name in tables if name != "invalid_times"]


def _rows(tables: Mapping[str, Table], table: Any) -> Table:
    if not isinstance(table, str):
        return interval_table("table", table)
    if table not in (offered := offered_tables(tables)):
        raise ValueError(
            f"The recording has no interval table {table!r}. Pass table= one of {offered} "
            "or (start, stop) pairs, or pass align= event times."
        )
    return tables[table]


def _whole_bins(starts: Any, stops: Any, bin_width: float) -> Any:
    with np.errstate(invalid="ignore"):
        error = rounding_error(np.maximum(np.abs(starts), np.abs(stops)))
        return np.floor((stops - starts + error) / bin_width)


def _window_in_bins(window: Any, bin_width: float) -> tuple[float, float]:
    """The window's start and its length, which no event's rounding can change."""
    edges = as_seconds("window", window).ravel()
    if edges.shape != (2,) or not (length := _whole_bins(edges[0], edges[1], bin_width)) >= 1:
        raise ValueError(
            f"window is {window}. Give (before, after) in seconds from the event, such as "
            f"(-0.2, 0.5), at least one bin of {bin_width:g} s long."
        )
    return edges[0], length


def _events(
    rows: Table, align: Any, trials: Table | None, zeros: np.ndarray | None
) -> tuple[Float[np.ndarray, " event"], Table]:
    """Event times on the recording's clock, and a row for each."""
    labels = {"label": np.array(align.labels)} if len(getattr(align, "labels", ())) else {}
    if isinstance(align, str):
        if align not in rows:
            raise ValueError(f"align is {align!r}, but the table's columns are {list(rows)}.")
        align = rows[align]
    if is_ragged(align):  # Any number of events in each row, such as licks.
        by_row = [as_seconds("align", row).ravel() for row in align]
        by_row = [row if row.size else np.array([np.nan]) for row in by_row]
        events = np.concatenate(by_row)
        size, owners = len(by_row), np.repeat(np.arange(len(by_row)), [*map(len, by_row)])
    else:
        events = np.atleast_1d(as_seconds("align", align))
        if events.size != len(events):
            raise ValueError(f"align has shape {events.shape}. Give one time for each trial.")
        events, size, owners = events.ravel(), len(events), np.arange(len(events))
    if trials is not None and (rows is trials or not rows):
        if zeros is not None and events.size == 1:  # The same moment of every trial.
            size, owners, events = len(zeros), np.arange(len(zeros)), np.resize(events, len(zeros))
        one_each = size == (num_trials := len(trials["start_time"]))
        if (one_each or zeros is not None) and _count_within_trials(events, owners, trials, zeros):
            if zeros is None or not one_each:
                raise ValueError(
                    f"align has {size} times, and hardly any is later than the first trial. To "
                    f"count from within trials, give one for each of the {num_trials} (NaN for "
                    "none), and add their start_time if they share a clock."
                )
            events, rows = events + zeros[owners], trials
    if rows and size != len(rows["start_time"]):
        raise ValueError(f"align needs {len(rows['start_time'])} entries, but has {size}.")
    return events, take_rows(rows, owners) | labels


def _count_within_trials(
    events: np.ndarray, owners: np.ndarray, trials: Table, zeros: np.ndarray | None
) -> bool:
    """Whether the events of later trials would mostly fall in the first, or before it."""
    later = events[(owners > 0) & np.isfinite(events)]
    end = trials["stop_time"][0] if zeros is None else (trials["stop_time"] - zeros).max()
    overlap = (trials["start_time"][1:] < end).all() and zeros is None
    return bool(later.size and np.median(later) <= end and not overlap)


def _row_faults(rows: Table) -> dict[str, Bool[np.ndarray, " row"]]:
    starts, stops = rows["start_time"], rows["stop_time"]
    return {
        "have no finite start or stop time": ~(np.isfinite(starts) & np.isfinite(stops)),
        "are empty or reversed": stops <= starts,
    }


def _event_faults(
    rows: Table, events: Float[np.ndarray, " row"]
) -> dict[str, Bool[np.ndarray, " row"]]:
    """What is wrong with some rows. What holds for every row is how the table was meant."""
    # A table of instants has no usable stop times, and needs none.
    faults = {reason: bad for reason, bad in _row_faults(rows).items() if not bad.all()}
    timed, error = np.isfinite(events), rounding_error(events)
    outside = (events + error < rows["start_time"]) | (events - error > rows["stop_time"])
    at_start = events == rows["start_time"]
    if outside.any() and outside[timed].all():
        warn(
            f"All {outside.sum()} events lie outside their rows, and are kept. Check that they "
            "are times on the recording's clock, not delays."
        )
        return faults
    if at_start.any() and not at_start[timed].all():
        warn(
            f"In {at_start.sum()} of {len(events)} rows the event equals start_time, which may "
            f"stand for no event (rows {listed(np.flatnonzero(at_start))}). They are kept; compare "
            "align_time with start_time in trial_info to leave them out."
        )
    return faults | {"have their event outside their row": outside}


def _usable(faults: dict[str, Bool[np.ndarray, " row"]]) -> Bool[np.ndarray, " row"]:
    """The rows with no fault. The others are named, each under its first fault."""
    num_rows = len(next(iter(faults.values())))
    keep, reasons = np.ones(num_rows, bool), []
    for reason, bad in faults.items():
        if (rows := np.flatnonzero(bad & keep)).size:
            reasons.append(f"{len(rows)} {reason} (rows {listed(rows)})")
        keep &= ~bad
    if not keep.any():
        raise ValueError(
            f"There are no trials to bin: {'; '.join(reasons) or 'none were given'}. "
            "Choose others with table= or align=, or bin one span with start= and stop=."
        )
    if reasons:
        warn(f"Dropped {num_rows - keep.sum()} of {num_rows} trials: {'; '.join(reasons)}.")
    return keep
