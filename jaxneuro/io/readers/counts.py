"""Binned counts from NumPy and MATLAB files."""

from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.arrays import trials
from jaxneuro.data.checks import checked_bin_width
from jaxneuro.data.trials import Trials
from jaxneuro.io.readers.names import says, words_of
from jaxneuro.io.readers.variables import Cells, choose, opened_variables, places_of

_AXES = ("trial", "time", "neuron")
_SYNONYMS = {"unit": "neuron", "bin": "time"}


class BinnedCountsError(ValueError):
    """The file holds counts, where spike times were expected."""

    def __init__(self, name: str, cells: Cells | None = None) -> None:
        super().__init__(f"{name} holds binned counts. Read them with jn.read_counts.")
        self.cells = cells


def counts_in(path: Path, variable: str | None) -> Cells:
    tests = (
        lambda v: says("spikes?|counts?", v.field) and v.size > 1 and holds_counts(v.read()),
        lambda v: v.size > 1 and not v.is_vector and holds_counts(v.read()),
        lambda v: v.size > 1,
    )
    with opened_variables(path, variable) as variables:
        return variables[choose(variables, "variable", variable, *tests)].read()


def counts_of(cells: Cells, bin_width: Any, axes: Any) -> Trials:
    """Several cells are trials, and `trial_info` has the place of each."""
    first, bin_width = next(iter(cells.values())), checked_bin_width(bin_width)
    if any(cell.dtype.kind not in "biuf" for cell in cells.values()):
        raise ValueError("The variable is not an array of numbers, or cells that are.")
    flat = first.ravel() if first.size == max(first.shape, default=0) >= 20 else None
    if padded_trains(first) or (flat is not None and (flat[1:] > flat[:-1]).mean() > 0.9):
        raise ValueError("The variable only rises, as times do. Read those with jn.read_spikes.")
    if len(cells) == 1:
        return trials(_oriented(first, axes, bin_width), bin_width=bin_width)
    if "trial" in axis_names(axes):
        raise ValueError("Each cell is a trial, so axes= names only the axes within a cell.")
    filled = {place: cell for place, cell in cells.items() if cell.size}
    arrays = [_oriented(cell, axes or "?", bin_width)[0] for cell in filled.values()]
    blank = np.zeros((0, arrays[0].shape[1]))
    ordered = dict.fromkeys(cells, blank) | dict(zip(filled, arrays, strict=True))
    info = {f"index_{n}": column for n, column in enumerate(places_of(cells).T)}
    return trials(list(ordered.values()), bin_width=bin_width, trial_info=info)


def axis_names(axes: Any) -> list[str]:
    words = [word.removesuffix("s") for word in words_of(str(axes or ""))]
    return [_SYNONYMS.get(word, word) for word in words]


def holds_counts(cells: Cells) -> bool:
    """Whole numbers that are neither lists of times nor a table of times and units."""
    values = max(cells.values(), key=np.size)
    if values.dtype.kind not in "biuf" or (values < 0).any() or (values % 1 > 0).any():
        return False
    if sorted((0, 0, *values.shape))[-2] > 4 or np.squeeze(values).ndim > 2:
        return padded_trains(values) is None
    return values.size >= 20 and len(np.unique(values)) <= min(values.size / 10, 100)


def padded_trains(matrix: np.ndarray) -> list[np.ndarray] | None:
    """The rows or the columns, if only those rise and then end in NaN or zeros."""
    found = []
    for lines in (matrix, matrix.T) if matrix.ndim == 2 and min(matrix.shape) > 1 else ():
        trains = (np.trim_zeros(np.nan_to_num(line.astype(float)), "b") for line in lines)
        rising = list(takewhile(lambda train: (np.diff(train) > 0).all(), trains))
        sizes = [len(train) for train in rising]
        if len(rising) == len(lines) and max(sizes) >= 5 and min(sizes) < lines.shape[1]:
            found.append(rising)
    return found[0] if len(found) == 1 else None


def _oriented(counts: np.ndarray, axes: Any, bin_width: float) -> np.ndarray:
    """`(trial, time, neuron)`."""
    names = axis_names(axes)
    counts = counts if len(names) == counts.ndim else np.squeeze(counts)
    shape, longest = counts.shape, max(counts.shape, default=0)
    if axes is None and len(shape) == 1:
        names = ["time"]
    elif (
        axes is None and len(shape) == 2 and longest >= max(50 * min(shape), 500, 59.9 / bin_width)
    ):
        names = ["time", "neuron"] if shape[0] == longest else ["neuron", "time"]
    if len(names) != len(shape) or len({*names} & {*_AXES}) != len(shape) or "time" not in names:
        examples = (
            ("trial,time,neuron", "neuron,time,trial")
            if len(shape) == 3
            else ("neuron,time", "trial,time")
        )
        raise ValueError(
            f"The counts have shape {shape}, and their orientation is ambiguous. Name the axes in "
            'order, such as axes="{}" or axes="{}".'.format(*examples)
        )
    names += [axis for axis in _AXES if axis not in names]
    return np.expand_dims(counts, tuple(range(len(shape), 3))).transpose([*map(names.index, _AXES)])
