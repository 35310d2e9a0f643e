"""The named arrays of MATLAB and NumPy files. Each is read only when asked for, never unpickled."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxneuro.data.checks import listed, optional_module
from jaxneuro.io.readers.names import role_of

MAX_ENTRIES = 2e9
type Place = tuple[int, ...]
type Cells = dict[Place, np.ndarray]


class Array(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Any]
    is_text: bool = False


@dataclass(eq=False)
class Variable:
    """An array for each place in the cell and struct arrays above it. A plain one has one."""

    name: str
    arrays: dict[Place, Array]

    def __post_init__(self) -> None:
        self.parent, _, self.field = self.name.rpartition(".")
        self.sizes = [math.prod(array.shape) for array in self.arrays.values()]
        self.length, first = sum(self.sizes), next(iter(self.arrays.values()))
        self.size = 0 if first.is_text else max(self.sizes)
        self.is_vector = len(self.sizes) == 1 and self.length == max(first.shape, default=1)
        self.outline = (
            f"{len(self.sizes)} cells" if self.sizes[1:] else "×".join(map(str, first.shape))
        )

    def read(self) -> Cells:
        if self.length > MAX_ENTRIES:
            raise ValueError(f"{self} is above the limit of {MAX_ENTRIES:,.0f} numbers.")
        # An empty cell may stand where others hold more cells.
        depth = max(map(len, self.arrays))
        kept = {p: a for p, a in self.arrays.items() if len(p) == depth or 0 not in a.shape}
        with _damage():
            cells = {(*p, *[0] * (depth - len(p))): array.load() for p, array in kept.items()}
        return {
            p: cell.toarray() if hasattr(cell, "toarray") else cell for p, cell in cells.items()
        }

    def vector(self) -> np.ndarray:
        """All its entries. MATLAB holds even labels as floats, and these become integers."""
        values = np.concatenate([cell.ravel() for cell in self.read().values()])
        return (
            values.astype(int) if values.dtype.kind == "f" and (values % 1 == 0).all() else values
        )

    def __str__(self) -> str:
        return f"{self.name} ({self.length if self.is_vector else self.outline})"


@contextmanager
def opened_variables(path: Path, name: str | None, *more: Any) -> Iterator[dict[str, Variable]]:
    """By dotted name. Version 5 loads a struct whole, so it opens only those that may be needed."""
    from scipy.io import matlab

    found: dict[str, dict[Place, Array]] = {}
    with ExitStack() as stack:
        with _damage():
            if path.suffix.lower() == ".npy":
                leaves = _leaves(load_array(path), path.stem)
            elif path.suffix.lower() == ".npz":
                leaves = _archived(stack.enter_context(np.lib.npyio.NpzFile(path.open("rb"), True)))
            elif matlab.matfile_version(path, appendmat=False)[0] == 2:
                leaves = _leaves(stack.enter_context(optional_module("h5py").File(path, "r")), "")
            else:
                leaves = _version_5(path, [] if name is None else [name, *more])
            for key, place, array in leaves:
                found.setdefault(key, {})[place] = array
        yield {key: Variable(key, arrays) for key, arrays in found.items()}


def choose(variables: dict[str, Variable], option: str, name: Any, *tests: Callable) -> str:
    """The variable that the user named, or the only one to pass the first test that any passes."""
    passing = ([key for key, value in variables.items() if test(value)] for test in tests)
    found = next(filter(None, passing), []) if name is None else [name] * (name in variables)
    if len(found) != 1:
        outline = listed([variables[key] for key in found or variables], 20) or "none"
        problem = "Which variable holds the spikes?" if name is None else f"There is no {name!r}."
        raise ValueError(f"{problem} Give {option}=, of {outline}.")
    return found[0]


def places_of(cells: Cells) -> np.ndarray:
    """Each cell's index, from 0, along the axes that have more than one entry."""
    places = np.array(list(cells), int).reshape(len(cells), -1)
    return places[:, np.ptp(places, axis=0) > 0]


def load_array(path: Path) -> np.ndarray:
    with _damage(f"{path.name} holds Python objects, which are never unpickled, or"):
        return np.asarray(np.lib.format.open_memmap(path, "r"))


@contextmanager
def _damage(subject: str = "It") -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of classes, which hold nothing for us.
            yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Damage shows as any of a dozen types, by where it falls.
        raise ValueError(
            f"{subject} is truncated, damaged or in another format: {error}"
        ) from error


def _archived(archive: Any) -> Iterator[tuple[str, Place, Array]]:
    for key in archive:
        with archive.zip.open(f"{key}.npy") as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        yield key, (), Array(shape, partial(archive.get, key), dtype.kind not in "biuf")


def _version_5(path: Path, names: list) -> Iterator[tuple[str, Place, Array]]:
    from scipy.io import loadmat, whosmat

    def load(key: str) -> Any:
        return loadmat(path, appendmat=False, variable_names=[key], spmatrix=False)[key]

    listing = whosmat(path, appendmat=False)
    nested = [key for key, _, kind in listing if kind in ("cell", "struct")]
    if names or any(role_of(key) == "spikes" for key in nested):
        wanted = {str(name).partition(".")[0] for name in names}
        roles = ("unit",) if names else ("unit", "spikes")
        nested = [key for key in nested if key in wanted or role_of(key) in roles]
    for key, shape, kind in listing:
        if key in nested:
            yield from _leaves(load(key), key)
        elif not key.startswith("__"):
            yield key, (), Array(shape, partial(load, key), kind in ("char", "cell", "struct"))


def _leaves(value: Any, name: str, place: Place = ()) -> Iterator[tuple[str, Place, Array]]:
    """Of SciPy's arrays or, for version 7.3, of h5py's, whose axes are reversed."""
    from scipy.sparse import csc_array

    attrs, in_hdf5 = getattr(value, "attrs", {}), hasattr(value, "attrs")

    def load() -> Any:
        return value[()].T if in_hdf5 else value

    if "MATLAB_sparse" in attrs:
        shape = int(attrs["MATLAB_sparse"]), len(value["jc"]) - 1
        parts = [value.get(key, np.zeros(0, int)) for key in ("data", "ir", "jc")]
        yield name, place, Array(shape, lambda: csc_array(tuple(p[()] for p in parts), shape))
    elif "MATLAB_empty" in attrs or value is None:
        yield name, place, Array((0,), partial(np.empty, 0))
    elif not hasattr(value, "dtype") or (value.dtype.names and not in_hdf5):
        for field in [key for key in value if key[0] != "#"] if in_hdf5 else value.dtype.names:
            yield from _leaves(value[field], f"{name}.{field}".lstrip("."), place)
    elif value.dtype == object:
        cells = np.asarray(load())
        for index, cell in np.ndenumerate(cells.ravel() if cells.size in cells.shape else cells):
            yield from _leaves(value.file[cell] if in_hdf5 else cell, name, place + index)
    elif attrs.get("MATLAB_class") == b"char":
        yield name, place, Array((1,), lambda: np.array(["".join(map(chr, load().flat))]), True)
    else:
        shape = value.shape[::-1] if in_hdf5 else value.shape
        yield name, place, Array(shape, load, value.dtype.kind not in "biuf")
