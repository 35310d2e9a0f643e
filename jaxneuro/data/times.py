"""The one conversion of times to float64 seconds.

Objects of quantities, Neo and pynapple are known by their attributes, so none is imported.
"""

import re
from datetime import timedelta
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxneuro.data.padding import as_array

PYNAPPLE_GAP = 1e-6
"""pynapple ends an interval this early if the next one starts there."""

TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60}
_SPELLINGS = {
    "s": r"s|secs?|seconds?",
    "ms": r"ms|msecs?|milli(s|secs?|seconds?)?",
    "us": r"[uµμ](s|secs?)|micro(s|secs?|seconds?)?",
    "ns": r"ns|nsecs?|nano(s|secs?|seconds?)?",
    "min": r"mins?|minutes?",
    "hours": r"h|hrs?|hours?",
    "samples": r"samples?|frames?|ticks?|idx|index|indices",
}
_PLAIN = {float, int, np.float64, np.int64}


def as_seconds(name: str, values: Any) -> Float[np.ndarray, "..."]:
    """A float64 copy. Numbers that carry no unit are seconds already."""
    if is_pynapple(values):
        return np.array(values.t, float)
    if hasattr(values, "rescale"):
        if not _is_time_quantity(values):
            raise ValueError(f"{name} is in {values.dimensionality}, which is not a unit of time.")
        magnitudes, unit = as_seconds(name, values.magnitude), float(values.units.rescale("s"))
        # 9 / 1000 is 0.009, and 9 × 0.001 is not.
        return magnitudes * unit if unit >= 1 else magnitudes / round(1 / unit, 3)
    if isinstance(values, timedelta):
        return np.array(values / timedelta(seconds=1))
    if _kind(values) == "m":
        return np.asarray(np.asarray(values) / np.timedelta64(1, "s"))
    if _is_collection(values) and not {*map(type, values)} <= _PLAIN:
        values = [np.nan if each is None else as_seconds(name, each) for each in values]
    array = as_array(name, values)
    if array.dtype == np.float32:  # Its 0.06 is 0.0599999987, which is a bin earlier.
        array = array.astype(str)
    return array.astype(np.float64)


def as_time(name: str, value: Any) -> float:
    seconds = as_seconds(name, value)
    if seconds.size != 1 or not np.isfinite(seconds):
        raise ValueError(f"{name} must be one finite time in seconds, but is {value}.")
    return seconds.item()


def has_time_unit(values: Any) -> bool:
    """Whether the values, or the first or last of a list of them, say that they are times."""
    if _is_collection(values) and len(values):
        items = np.asarray(values) if hasattr(values, "iloc") else values
        return has_time_unit(items[0]) or has_time_unit(items[-1])
    is_stamps = is_pynapple(values) and not hasattr(values, "d")
    is_duration = isinstance(values, timedelta) or _kind(values) == "m"
    return is_stamps or is_duration or _is_time_quantity(values)


def seconds_if_timed(name: str, values: Any) -> Any:
    """For an argument that need not be a time, or may be traced."""
    return as_seconds(name, values) if has_time_unit(values) else values


def is_pynapple(values: Any) -> bool:
    """Whether this is a `Ts`, or a series with values."""
    return hasattr(values, "nap_class") and hasattr(values, "t")


def unit_named_by(word: str) -> str | None:
    return next((u for u, form in _SPELLINGS.items() if re.fullmatch(form, word.lower())), None)


def rounding_error(times: Any) -> Any:
    """How far from each time another may lie and still be the same instant.

    That is a few roundings at its own size, or at the size of a day for a clock that was reset.
    Both are far below the sample period of any recording.
    """
    return np.maximum(4 * np.spacing(np.abs(times)), 1e-10)


def _is_time_quantity(values: Any) -> bool:
    return hasattr(values, "rescale") and str(values.units.simplified.dimensionality) == "s"


def _is_collection(values: Any) -> bool:
    return isinstance(values, list | tuple) or (_kind(values) == "O" and np.ndim(values) > 0)


def _kind(values: Any) -> str | None:
    return getattr(getattr(values, "dtype", None), "kind", None)
