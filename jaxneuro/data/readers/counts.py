"""`jn.read_counts`: binned counts from NumPy and MATLAB files."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.arrays import trials
from jaxneuro.data.checks import naming_file
from jaxneuro.data.readers.clocks import words_of
from jaxneuro.data.readers.variables import (
    Variables,
    choose,
    holds_counts,
    load_variables,
    padded_trains,
)
from jaxneuro.data.trials import Trials

SUFFIXES = (".npy", ".npz", ".mat")
_AXES = ("trial", "time", "neuron")
_SYNONYMS = {"unit": "neuron", "bin": "time"}


def read_counts(
    path: str | PathLike[str], *, bin_width: float, axes: Any = None, variable: str | None = None
) -> Trials:
    """Binned counts from a .npy, .npz or .mat file.

    Args:
        bin_width: In seconds.
        axes: The order of the array's axes, such as "neuron,time,trial", or of each cell's in a
            cell array of trials. It may be left out only for a matrix with at least 500 bins,
            and ten times as many as neurons.
        variable: The array's name, if several could be the counts.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist.")
    return counts_in(path, None, bin_width, axes=axes, variable=variable)


@naming_file
def counts_in(
    path: Path,
    loaded: Variables | None,
    bin_width: float,
    *,
    axes: Any = None,
    variable: str | None = None,
) -> Trials:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"Counts are read from {', '.join(SUFFIXES)} files.")
    variables = loaded or load_variables(path)
    name = choose(
        variables,
        "variable",
        variable,
        lambda name, value: holds_counts(value) and _num_axes(value) > 1,
        lambda name, value: _is_numeric(value) and value.size > 1,
    )
    counts = variables[name]
    if not isinstance(counts, list) and not _is_numeric(counts):
        raise ValueError(f"{name} is not an array of numbers, or a list of cells that are.")
    if not isinstance(counts, list):
        if _are_times(counts):
            raise ValueError(f"{name} only rises, as times do. Pass spike times to jn.spikes.")
        return trials(_oriented(counts, axes), bin_width=bin_width)
    if not all(cell.ndim == 2 for cell in counts):
        raise ValueError(f"The cells of {name} are not matrices. Read times with jn.read_spikes.")
    return trials([_oriented(cell, axes or "?")[0] for cell in counts], bin_width=bin_width)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _num_axes(value: Any) -> int:
    return (value[0] if isinstance(value, list) else value).ndim


def _are_times(values: np.ndarray) -> bool:
    if values.size == max(values.shape, default=0) >= 20:
        flat = values.ravel()
        return bool((flat[1:] >= flat[:-1]).all() and 2 * len(np.unique(flat)) > len(flat))
    return padded_trains(values) is not None


def _oriented(counts: np.ndarray, axes: Any) -> np.ndarray:
    """`(trial, time, neuron)`."""
    shape = counts.shape
    if axes is None and (len(shape) == 1 or shape[1:] == (1,)):
        axes = _AXES[1 : 1 + len(shape)]
    elif axes is None and len(shape) == 2 and max(shape) >= max(10 * min(shape), 500):
        axes = "time,neuron" if shape[0] > shape[1] else "neuron,time"
    words = [word.removesuffix("s") for word in words_of(str(axes or ""))]
    names = [_SYNONYMS.get(word, word) for word in words]
    if len(names) != len(shape) or len({*names} & {*_AXES}) != len(shape) or "time" not in names:
        example = "trial,time,neuron" if len(shape) == 3 else "time,neuron"
        raise ValueError(
            f"The counts have shape {shape}, and their orientation is ambiguous. Name the axes in "
            f'order, such as axes="{example}" or axes="{",".join(example.split(",")[::-1])}".'
        )
    names += [axis for axis in _AXES if axis not in names]
    return np.expand_dims(counts, tuple(range(len(shape), 3))).transpose([*map(names.index, _AXES)])
