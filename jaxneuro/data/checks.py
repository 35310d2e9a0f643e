"""Host-side checks whose messages name the argument, the place and the mend."""

import importlib
import math
import numbers
import os
import warnings
from pathlib import Path
from typing import Any

import equinox
import numpy as np
from jaxtyping import Bool, Int

from jaxneuro.data.times import as_seconds, has_time_unit
from jaxneuro.numerics.tracing import is_traced

MAX_ENTRIES = 2**31  # 8.6 GB in float32.
MAX_SIDE = 20_000  # Of a square matrix: states, features, lags or pairs of units.
MAX_STEPS = 10**7  # A fit's trace holds a number for each.
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], *equinox.__path__))
ENTRY_AXES = ("trial", "bin", "neuron")


def refuse_entries(
    name: str,
    values: np.ndarray,
    bad: Bool[np.ndarray, "..."],
    hint: str,
    axes: tuple[str, ...] = ENTRY_AXES,
) -> None:
    """Raise if any entry is bad, naming the first."""
    if not bad.any():
        return
    index = np.unravel_index(bad.argmax(), bad.shape)
    place = ", ".join(f"{axis} {position}" for axis, position in zip(axes, index, strict=True))
    others = np.count_nonzero(bad) - 1
    more = f" (and at {others} more)" if others else ""
    value = np.broadcast_to(values, bad.shape)[index]
    raise ValueError(f"{name} is {value} at {place}{more}. {hint}")


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into the library."""
    warnings.warn(message, skip_file_prefixes=_LIBRARIES)


def listed(values: Any, limit: int = 10) -> str:
    """The first few values, for a message."""
    return ", ".join(map(str, values[:limit])) + (", ..." if len(values) > limit else "")


def check_size(name: str, size: Any, at_least: int = 1, at_most: int = 10**6) -> None:
    if not isinstance(size, numbers.Integral) or size < at_least:
        raise ValueError(f"{name} must be a whole number of at least {at_least}, but is {size!r}.")
    if int(size) > at_most:
        raise ValueError(f"{name} is {int(size):,}, above the limit of {at_most:,}.")


def check_entries(what: str, shape: tuple[int, ...], hint: str) -> None:
    """Refuse an array before the attempt to make it ends in a bare memory error."""
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(
            f"{what} would hold {' × '.join(f'{size:,}' for size in shape)} numbers, above the "
            f"limit of {MAX_ENTRIES:,}. {hint}"
        )


def check_at_least(name: str, values: Any, lowest: float, *, strictly: bool = False) -> None:
    """Raise if a concrete hyperparameter is too low or not finite."""
    if is_traced(values):
        return
    host = np.asarray(values)
    valid = np.isfinite(host) & (host > lowest if strictly else host >= lowest)
    if not valid.all():
        bound = "above" if strictly else "at least"
        raise ValueError(f"{name} must be finite and {bound} {lowest:g}, but is {host}.")


def checked_bin_width(bin_width: float) -> float:
    """The bin width as a Python float, so that it can be static."""
    # A float32 0.02 must equal 0.02, not 0.019999999552965164, or the two would not match.
    has_unit = has_time_unit(bin_width) or hasattr(bin_width, "rescale")
    given = as_seconds("bin_width", bin_width) if has_unit else np.asarray(bin_width)
    width = float(str(given[()])) if given.ndim == 0 and given.dtype.kind in "iuf" else math.nan
    if not (math.isfinite(width) and width > 0):
        raise ValueError(f"bin_width must be a positive number of seconds, but is {bin_width}.")
    return width


def positions_of(
    name: str, selection: Any, size: int, noun: str = "neuron"
) -> Int[np.ndarray, " selected"]:
    """Column positions from positions, a slice or a boolean mask. They must be distinct."""
    if isinstance(selection, slice):
        selection = np.arange(size)[selection]
    positions = np.atleast_1d(np.asarray(selection))
    if positions.dtype == bool:
        if positions.shape != (size,):
            raise ValueError(
                f"{name} is a mask of shape {positions.shape}, but there are {size} {noun}s."
            )
        positions = np.flatnonzero(positions)
    if positions.size == 0:
        raise ValueError(f"{name} selects no {noun}s. Give at least one column position.")
    example = ", such as np.isin(data.unit_ids, ids)" if noun == "neuron" else ""
    hint = f"Give column positions or a boolean mask{example}."
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        raise ValueError(f"{name} is not a list of whole numbers. {hint}")
    outside = positions[(positions < 0) | (positions >= size)]
    if outside.size:
        raise ValueError(
            f"{name} has {outside[0]}, which is out of range for {size} {noun}s. {hint}"
        )
    values, repeats = np.unique(positions, return_counts=True)
    if (repeats > 1).any():
        raise ValueError(f"{name} has {values[repeats > 1][0]} repeated. List each {noun} once.")
    return positions


def optional_module(name: str) -> Any:
    """A library of the io extra. They are slow to import, so each waits for its first use."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"This needs {name}, from the io extra: pip install 'jaxneuro[io]'"
        ) from error
