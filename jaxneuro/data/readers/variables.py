"""The named arrays of MATLAB and NumPy files. Nothing is unpickled."""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import listed, optional_module

MAX_BYTES = 8e9
type Variables = dict[str, Any]
GRID = np.full((2, 2), None)
"""Stands for cells within cells, or in rows and columns, which are named but never read."""


def load_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path.name} is truncated, is not a .npy file, or holds Python objects, which are "
            f"never unpickled ({error})."
        ) from error


def load_variables(path: Path) -> Variables:
    """Arrays, and lists of them for cell arrays. The fields of structs get dotted names."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {path.stem: load_array(path)}
    size = path.stat().st_size
    if suffix == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise ValueError(f"It is larger than the limit of {MAX_BYTES / 1e9:g} GB.")
    read = _read_npz if suffix == ".npz" else optional_module("pymatreader").read_mat
    try:
        # The reader warns of classes that it cannot rebuild, which hold nothing that we need.
        with warnings.catch_warnings(action="ignore"):
            variables = dict(_flattened(read(path)))
        return variables | dict.fromkeys(_hdf5_grids(path) if suffix == ".mat" else (), GRID)
    except Exception as error:  # Damage shows as any of a dozen types, by where it falls.
        raise ValueError(f"It is truncated, damaged or not a {suffix} file: {error}") from error


def choose(variables: Variables, option: str, name: str | None, *tests: Callable) -> str:
    """The variable that the user named, or the only one to pass the first test that any passes."""
    if name is not None and name not in variables:
        raise ValueError(f"{option} is {name!r}, but the variables are {outline(variables)}.")
    if name is not None:
        return name
    passing = ([name for name, value in variables.items() if test(name, value)] for test in tests)
    found = next(filter(None, passing), [])
    if len(found) != 1:
        among = {name: variables[name] for name in found} or variables
        raise ValueError(f"Which variable holds the spikes? Give {option}=, of {outline(among)}.")
    return found[0]


def outline(variables: Variables) -> str:
    def size(value: Any) -> str:
        if value is GRID:
            return "a grid of cells"
        return f"{len(value)} cells" if isinstance(value, list) else "×".join(map(str, value.shape))

    return (
        listed([f"{name} ({size(value) or 1})" for name, value in variables.items()], 20) or "none"
    )


def holds_counts(value: Any) -> bool:
    """Whole numbers that are neither a list of times nor a table of times and units."""
    if isinstance(value, list):
        return all(holds_counts(cell) for cell in value)
    if value.dtype.kind not in "biuf" or not value.ndim or (value < 0).any():
        return False
    if value.dtype.kind == "f" and (value % 1 > 0).any():
        return False
    if value.ndim > 2 or (value.ndim == 2 and min(value.shape) > 2):
        return padded_trains(value) is None
    return value.size >= 20 and len(np.unique(value)) <= min(value.size / 10, 30)


def padded_trains(matrix: np.ndarray) -> list[np.ndarray] | None:
    """The rows or the columns, if only those rise and then end in NaN or zeros."""

    def trains_of(lines: np.ndarray) -> list[np.ndarray] | None:
        trains = []
        for line in lines:
            trains.append(np.trim_zeros(np.nan_to_num(line.astype(float)), "b"))
            if (np.diff(trains[-1]) <= 0).any():
                return None
        sizes = [len(train) for train in trains]
        return trains if max(sizes) >= 5 and min(sizes) < lines.shape[1] else None

    if matrix.ndim != 2 or not matrix.size:
        return None
    found = [trains for lines in (matrix, matrix.T) if (trains := trains_of(lines))]
    return found[0] if len(found) == 1 else None


def _hdf5_grids(path: Path) -> list[str]:
    """Version 7.3's cells and structs in rows and columns, which pymatreader makes one list of."""
    h5py = optional_module("h5py")

    def within(group: Any, prefix: str) -> Iterator[str]:
        for name, item in group.items():
            if isinstance(item, h5py.Group):
                yield from () if name.startswith("#") else within(item, f"{prefix}{name}.")
            elif item.dtype == object and item.size > max(item.shape, default=1):
                yield prefix + name

    if not h5py.is_hdf5(path):
        return []
    with h5py.File(path, "r") as file:
        return list(within(file, ""))


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return dict(archive)


def _flattened(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif name.startswith("__"):
            continue
        elif isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
            cells = [_numeric(cell) for cell in value]
            if cells and all(cell is not None for cell in cells):
                yield prefix + name, cells
            elif cells and all(isinstance(cell, str) for cell in value):
                yield prefix + name, np.array(value)
            elif any(isinstance(cell, list) for cell in value):
                yield prefix + name, GRID
        elif (array := _numeric(value)) is not None:
            yield prefix + name, array


def _numeric(value: Any) -> np.ndarray | None:
    value = (
        value.toarray() if hasattr(value, "toarray") else np.empty(0) if value is None else value
    )
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic | int | float) else None
    return array if array is not None and array.dtype.kind in "biuf" else None
