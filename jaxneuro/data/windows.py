"""Choose the stretches of a recording that become trials."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxneuro.data.checks import listed, warn
from jaxneuro.data.intervals import as_seconds, rounding_error
from jaxneuro.data.labels import Table, as_column, as_table, take_rows


class Windows(NamedTuple):
    """Where each trial starts, how many bins it has, and its labels."""

    starts: Float[np.ndarray, " trial"]
    lengths: Float[np.ndarray, " trial"]  # Whole numbers, but absurd ones would overflow an int.
    info: Table


def interval_table(name: str, intervals: Any) -> Table:
    """A table with float64 `start_time` and `stop_time`, from such columns or from pairs."""
    if hasattr(intervals, "start") and hasattr(intervals, "tot_length"):  # pynapple's IntervalSet.
        times = {"start_time": intervals.start, "stop_time": intervals.end}
        intervals = times | dict(intervals.metadata.items())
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
    table = as_table(name, intervals, np.size(intervals["start_time"]))
    return table | {key: as_seconds(key, table[key]) for key in ("start_time", "stop_time")}


def trial_windows(
    tables: Mapping[str, Table], bin_width: float, table: Any, align: Any, window: Any
) -> Windows:
    """One window for each usable row or event. A final partial bin is dropped."""
    if align is not None and window is None:
        raise ValueError("align needs window=(before, after) in seconds, such as (-0.2, 0.5).")
    bare_events = table is None and align is not None and not isinstance(align, str)
    rows = {} if bare_events else _rows(tables, "trials" if table is None else table)

    if window is None:
        starts, stops = rows["start_time"], rows["stop_time"]
        lengths = _whole_bins(starts, stops, bin_width)
        faults = _row_faults(rows) | {"are shorter than one bin": ~(lengths >= 1)}
    else:
        before, length = _window_in_bins(window, bin_width)
        events = _events(rows, "start_time" if align is None else align)
        starts, lengths = events + before, np.full(len(events), length)
        faults = {"have no finite event time": ~np.isfinite(events)}
        if rows:
            faults |= _event_faults(rows, events)
        if align is not None:
            rows = rows | {"align_time": events}
    keep = _usable(faults, len(starts))
    return Windows(starts[keep], lengths[keep], take_rows(rows, keep))


def _rows(tables: Mapping[str, Table], table: Any) -> Table:
    if not isinstance(table, str):
        return interval_table("table", table)
    if table not in tables:
        raise ValueError(
            f"The recording has no interval table {table!r}. Pass table= one of {list(tables)} "
            "or (start, stop) pairs, or pass align= event times."
        )
    return tables[table]


def _whole_bins(starts: Any, stops: Any, bin_width: float) -> Any:
    with np.errstate(invalid="ignore"):
        error = rounding_error(np.maximum(np.abs(starts), np.abs(stops)))
        return np.floor((stops - starts + error) / bin_width)


def _window_in_bins(window: Any, bin_width: float) -> tuple[float, float]:
    """The window's start and its length, which no event's rounding can change."""
    edges = as_seconds("window", window)
    if edges.shape != (2,) or not (length := _whole_bins(edges[0], edges[1], bin_width)) >= 1:
        raise ValueError(
            f"window is {window}. Give (before, after) in seconds from the event, such as "
            f"(-0.2, 0.5), at least one bin of {bin_width:g} s long."
        )
    return edges[0], length


def _events(rows: Table, align: Any) -> Float[np.ndarray, " trial"]:
    if isinstance(align, str):
        if align not in rows:
            raise ValueError(f"align is {align!r}, but the table's columns are {list(rows)}.")
        align = rows[align]
    events = np.atleast_1d(as_seconds("align", align))
    if events.ndim != 1:
        raise ValueError(f"align has shape {events.shape}. Give one time for each trial.")
    return as_column("align", events, len(rows["start_time"])) if rows else events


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


def _usable(faults: dict[str, Bool[np.ndarray, " row"]], num_rows: int) -> Bool[np.ndarray, " row"]:
    """The rows with no fault. The others are named, each under its first fault."""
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
