"""Turn what users pass, ragged lists and masked arrays included, into plain arrays."""

from typing import Any

import numpy as np

from jaxneuro.numerics.tracing import array_module, is_traced, to_host


def as_array(name: str, values: Any, masked_as: float = np.nan) -> Any:
    """A numeric array, on the host unless it is traced."""
    if is_traced(values):
        return array_module(values).asarray(values)
    if np.ma.isMaskedArray(values):
        values = np.where(np.ma.getmaskarray(values), masked_as, values.data)
    try:
        array = to_host(values)
        return array if array.dtype.kind in "biuf" else array.astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None


def is_nested(values: Any) -> bool:
    """Whether this is a list, a Series or an object array with arrays in it."""
    is_object = getattr(values, "dtype", None) == np.dtype(object) and np.ndim(values) > 0
    return (is_object or isinstance(values, list | tuple)) and any(map(_has_length, values))


def is_ragged(values: Any) -> bool:
    """Whether its entries are arrays that NumPy would not stack."""
    if not is_nested(values):
        return False
    sizes = {len(entry) if _has_length(entry) else None for entry in values}
    return len(sizes) > 1 or not isinstance(values, list | tuple)


def _has_length(entry: Any) -> bool:
    sized = hasattr(entry, "__len__") and not isinstance(entry, str | bytes)
    return sized and getattr(entry, "ndim", 1) > 0


def is_list_of_trials(values: Any) -> bool:
    """Whether this is one array for each trial, as opposed to one matrix as nested lists."""
    if not isinstance(values, list | tuple) or not values or np.ndim(values[0]) == 0:
        return False
    if np.ndim(values[0]) == 2 or not isinstance(values[0], list | tuple):
        return True
    return len({np.shape(trial) for trial in values}) > 1


def stack_trials(
    name: str, trials: Any, num_bins: int | None = None, masked_as: float = np.nan
) -> tuple[Any, np.ndarray]:
    """Pad `(time, column)` arrays with zeros into one array, and return their lengths too."""
    arrays = [as_array(f"{name}[{index}]", trial, masked_as) for index, trial in enumerate(trials)]
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    for index, array in enumerate(arrays):
        if array.ndim != 2 or array.shape[1] != arrays[0].shape[1]:
            raise ValueError(
                f"{name} has shape {array.shape} in trial {index} and {arrays[0].shape} in trial "
                "0. Each trial needs time as its first axis, and the same columns."
            )
    lengths = np.array([len(array) for array in arrays])
    longest = max(int(lengths.max()), num_bins or 0)
    xp = array_module(arrays)
    return xp.stack([xp.pad(a, ((0, longest - len(a)), (0, 0))) for a in arrays]), lengths


def stack_like(
    name: str, trials: Any, lengths: Any, num_bins: int, masked_as: float = np.nan
) -> Any:
    """Stack one array for each trial of the counts, checking that the lengths agree."""
    if len(trials) != len(lengths):
        raise ValueError(f"{name} has {len(trials)} trials, but counts has {len(lengths)}.")
    stacked, own_lengths = stack_trials(name, trials, num_bins, masked_as)
    if not is_traced(lengths):
        lengths = np.asarray(lengths)
        for trial in np.flatnonzero((own_lengths != lengths) & (own_lengths != num_bins)):
            raise ValueError(
                f"{name} has {own_lengths[trial]} bins in trial {trial}, "
                f"but counts has {lengths[trial]}."
            )
    return stacked
