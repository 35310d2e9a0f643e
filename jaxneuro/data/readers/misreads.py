"""Tables that would parse as spikes, but hold something else or were cut short."""

import itertools
import re
from typing import Any

import numpy as np

from jaxneuro.data.readers.columns import Columns
from jaxneuro.data.readers.text import Text
from jaxneuro.data.readers.variables import holds_counts

_FEWEST_ROWS = 5
"""Fewer set no pattern that a last line could break."""


def refuse_bins(columns: Columns, time: int, units: list[int], times: np.ndarray) -> None:
    """Columns named for a unit each, or `times` that tick evenly beside a changing number."""
    found = [] if units else columns.of_one_unit_each()
    for position in columns.readings([time, *units, *(columns.sources() if units else ())]):
        # A short example may well have round times, and counts that are never zero are rare.
        fewest = 8 if (columns.numbers[:, position] == 0).any() else 20
        found += [position] * (len(times) >= fewest and _tick_evenly(times))
    if found:
        name = columns.names[found[-1]] or found[-1]
        raise ValueError(
            f"Its rows seem to be bins, with counts or rates in column {name!r}. Counts belong in "
            "jn.trials. If each row is one spike, give both time_column= and unit_column=."
        )


def _tick_evenly(times: np.ndarray) -> bool:
    """Allowing for rounding, dropped frames, and a clock that restarts in each trial."""
    steps = np.diff(times)
    onward = steps[steps >= 0]
    if 2 * len(onward) <= len(steps):
        return False
    return bool(np.mean(abs(onward - np.median(onward)) < 0.1 * np.median(onward)) >= 0.9)


def refuse_unless_times(train: np.ndarray) -> None:
    """One unit's numbers, if they are counts or a total or an id heads them."""
    if holds_counts(train):
        raise ValueError("A few whole numbers repeat, as counts do. Counts belong in jn.trials.")
    is_headed = len(train) >= 20 and train[0] > train[1] and train[0].is_integer()
    if is_headed and (np.diff(train[1:]) >= 0).all():
        raise ValueError(f"{train[0]:g} is out of order, like a count or an id. Delete or move it.")


def refuse_unless_wide(columns: Columns) -> None:
    clocks = [name for name in columns.names if re.fullmatch(r"(?i)\D*time\D*", name)]
    num_rows, width = columns.numbers.shape
    if len(clocks) == 1 < width:
        raise ValueError(
            f"Only {clocks[0]!r} is named as times, so the columns are not a unit each. Leave out "
            "wide=, or pass binned counts to jn.trials."
        )
    rows = (row[row > 0] for row in columns.numbers[:, 1:])  # Past any id, and short of padding.
    if 1 < num_rows < width > 8 and all((np.diff(row) >= 0).all() for row in rows):
        raise ValueError("Each row rises, as one unit's times do. Pass the rows to jn.spikes.")


def refuse_restarts(columns: Columns, rows: Any, times: np.ndarray, known: list[int]) -> None:
    """One unit's `times`, if they step back only where a column changes, and not by chance."""
    if not (back := np.diff(times) < 0).any():
        return
    for position in set(range(len(columns.names))) - {*known, *columns.sources()}:
        changes = np.diff(rows[position].factorize()[0]) != 0
        if changes[back].all() and changes.mean() ** back.sum() < 0.05:
            raise ValueError(
                f"Times restart where column {columns.names[position] or position!r} changes. "
                "Name it trial and give trial_window=, or give time_column= if they share a clock."
            )


def refuse_cut_line(text: Text, frame: Any, time: int | None, labels: list[int]) -> None:
    """A last line with no newline that breaks the pattern of the others. Wide has no `time`."""
    if len(text.tail) <= _FEWEST_ROWS:
        return
    *above, last = text.tail
    end = len(last) - 1
    if time is not None and all(len(row) > len(last) for row in above):
        is_cut = end <= max([time, *labels])
    elif end in labels:
        is_cut = _is_cut_label(frame[end])
    else:
        rows = [row for row in above if len(row) > end and row[end]]
        own = [row for row in rows if all(row[n] == last[n] for n in labels if n < end)]
        is_time = end == time or (time is None and last[end] != "0")  # Zeros pad wide tables.
        is_cut = is_time and any(
            _is_cut_time(last[end], [row[end] for row in each], bool(own)) for each in (rows, own)
        )
    if is_cut:
        raise ValueError(
            f"Line {frame.index[-1]}, the last, seems to be cut short at {last[end]!r}. Delete "
            "it, or end it with a newline if it is whole."
        )


def _is_cut_time(cell: str, above: list[str], continues: bool) -> bool:
    """Short of the decimals that all others have, or of the time that it should follow."""
    if len(above) < _FEWEST_ROWS or not cell or cell.isalpha():
        return False
    *decimals, own = (len(re.sub(r"^[^.,]*", "", each)) for each in (*above, cell))
    # Times that drop their last zeros may agree in length by chance, but not for long.
    is_fixed = len(above) >= 50 or any(each.endswith("0") for each in above)
    if is_fixed and own < min(decimals) == max(decimals):
        return True
    plain = [each.replace(",", ".") for each in (*above, cell)]
    if not continues or not all(re.fullmatch(r"\d*\.?\d+|\d+\.", each) for each in plain):
        return False
    *earlier, time = map(float, plain)
    is_stump = len(cell) < len(above[-1]) and (above[-1].startswith(cell) or cell.isdecimal())
    return is_stump and time < earlier[-1] and all(a <= b for a, b in itertools.pairwise(earlier))


def _is_cut_label(cells: Any) -> bool:
    """The start of another label, and either new or out of place in rows grouped by label."""
    codes, names = cells.cat.codes.to_numpy(), cells.cat.categories.str.strip()
    sizes = np.bincount(codes[codes >= 0])
    if codes[-1] < 0 or np.median(sizes) < 3:
        return False
    longer = names.str.startswith(names[codes[-1]]) & (names != names[codes[-1]])
    is_grouped = np.count_nonzero(np.diff(codes)) == len(names)
    return bool(longer.any() if sizes[codes[-1]] == 1 else is_grouped and longer[codes[-2]])
