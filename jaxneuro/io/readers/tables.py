"""Spike times from CSV, TSV and plain text."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import optional_module
from jaxneuro.io.readers.columns import WHOLE, Columns
from jaxneuro.io.readers.names import role_of, sample_rate_named_by
from jaxneuro.io.readers.text import Text
from jaxneuro.spike_times.plausibility import ticks_evenly
from jaxneuro.spike_times.source import Source


def read_table(
    path: Path,
    *,
    time_column: Any = None,
    unit_column: Any = None,
    trial_column: Any = None,
    wide: bool | None = None,
    decimal: str | None = None,
) -> Source:
    """One row for each spike, or with `wide` one column for each unit."""
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    text = Text(path, decimal, wide)
    if wide:
        return _wide(text)
    if len(text.sample) == 1 and not any(text.names) and len(text.names) > 2:  # A list on one line.
        return Source([text.numbers(text.frame().stack().droplevel(1))], sample_rate=None)
    width = len(text.names)
    cells = optional_module("pandas").DataFrame(
        [(row + [""] * width)[:width] for row in text.sample]
    )
    flat = cells.stack().replace({"True": "1", "False": "0"})
    sample = text.numbers(flat, strictly=False).reshape(-1, width)
    columns = Columns(text.names, sample, time=time_column, unit=unit_column, trial=trial_column)
    # As numbers, the ids 007 and 7, or 1.1 and 1.10, would be one.
    labels = columns.units + columns.trials + columns.having("site", "group")
    frame = text.frame([n for n in labels if not cells[n].str.fullmatch(r"0|[1-9]\d*").all()])
    source = columns.source(frame, times := text.numbers(frame[columns.time]))
    if wide is None:
        _refuse_bins(columns, source.times[0])
    if not columns.units and (breaks := np.diff(frame.index, prepend=frame.index[:1]) > 1).any():
        source.groupings[""] = [breaks.cumsum()]
    is_headed = len(times) > 20 and not labels and times[0].is_integer() and times[0] > times[1]
    if is_headed and (times[2:] >= times[1:-1]).all():
        raise ValueError(f"{times[0]:g} is out of order, like a count or an id. Delete or move it.")
    return source


def _refuse_bins(columns: Columns, first_train: np.ndarray) -> None:
    """Counts by name, or a number that changes beside times that tick evenly."""
    # "neuron" may as well head one neuron's counts, and "neuron3" surely does.
    numbered = [n for n in columns.having("unit") if columns.names[n][-1].isdigit()]
    doubtful = [n for n in columns.having("unit") if columns.names[n].lower() in ("neuron", "cell")]
    falls = (np.diff(np.nan_to_num(columns.sample), axis=0) < 0).any(axis=0)
    changing = [n for n in columns.having(None, "spikes") + doubtful if falls[n]]
    ticking = ticks_evenly(columns.sample[:, columns.time]) or ticks_evenly(first_train)
    for n in columns.having("count") + numbered + changing * ticking:
        raise ValueError(
            f"Its rows may be bins, with counts or rates in column {columns.names[n] or n!r}. "
            "Counts belong in jn.trials. If each row is one spike, give wide=False."
        )


def _wide(text: Text) -> Source:
    if text.delimiter is None and len({*map(len, text.sample)}) > 1:
        raise ValueError("Spaces do not show which columns a short row fills. Save it as CSV.")
    frame, header, top = text.frame(), text.names, text.sample[0]
    kept = [
        n for n, name in enumerate(header) if role_of(name) != "row" and (name or not any(header))
    ]
    names = [header[n] or str(n) for n in kept]
    matrix = np.column_stack([text.numbers(frame[n]) for n in kept])
    numbered = not any(header) and all(map(str.isdecimal, top)) and 1 < len({*top}) == len(top)
    if numbered and ((np.diff(matrix[0]) == 1).all() or (matrix % 1 > 0).any()):
        names, matrix = top, matrix[1:]  # Those are ids, since they are unlike the times.
    if [role_of(name) for name in names if not name[-1].isdigit()].count("time") == 1 < len(names):
        raise ValueError("Its columns are not a unit each, since one is the time. Leave out wide=.")
    if 1 < len(matrix) < len(names) > 8 and all(
        (np.diff(r[r > 0]) >= 0).all() for r in matrix[:, 1:]
    ):
        raise ValueError("Each row rises, as one unit's times do. Pass the rows to jn.spikes.")
    padding = np.isnan(matrix) | (matrix == 0) | (matrix == -1)
    trains = [
        t[: len(np.trim_zeros(~pad, "b"))] for t, pad in zip(matrix.T, padding.T, strict=True)
    ]
    ids = [int(float(name)) for name in names] if all(map(WHOLE.fullmatch, names)) else names
    # Only an ending that all share gives the unit of time: "MS_1" is a neuron.
    endings = {"".join(re.findall(r"[(\[_ ]([a-zμ]+)[)\]]?$", name)) for name in names}
    return Source(trains, ids, sample_rate_named_by(endings.pop() if len(endings) == 1 else ""))
