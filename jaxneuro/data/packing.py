"""Check arrays of counts, and pack their masks in the most compact form."""

from typing import Any, Literal

import numpy as np

from jaxneuro.data.checks import refuse_entries, warn
from jaxneuro.data.padding import as_array, is_list_of_trials, stack_like, stack_trials
from jaxneuro.numerics.tracing import array_module, as_float, float_dtype, is_traced, to_device

type ExposurePattern = Literal["steady", "ends", "any"]
_LONG_TRIAL = 10


def packed(
    counts: Any, lengths: Any, observed: Any, exposure: Any, real_valued: bool
) -> dict[str, Any]:
    """The fields of `Trials` that hold them."""
    counts, given_shape, lengths = _counts_and_lengths(counts, lengths)
    num_bins = counts.shape[1]
    in_trial = array_module(lengths).arange(num_bins)[None, :, None] < lengths[:, None, None]

    mask = np.ones((1, 1, 1), bool)
    if observed is not None:
        mask = as_mask(against_counts("observed", observed, given_shape, lengths))
    if not is_traced(counts) and counts.dtype.kind == "f" and np.isnan(counts.min()):
        mask = mask & ~np.isnan(counts)
    if exposure is not None:
        exposure = against_counts("exposure", exposure, given_shape, lengths)
    counts = _zero_filled(counts, mask, in_trial)
    if not is_traced(counts):
        _check_counts(counts, real_valued)
    if real_valued and not is_traced(counts, mask, in_trial):
        _check_resolved(counts, np.broadcast_to(mask & in_trial, counts.shape))
    if exposure is not None:
        exposure, mask = _checked_exposure(exposure, counts, mask, in_trial)

    ragged = is_traced(lengths) or (lengths < num_bins).any()
    return {
        "counts": as_float(counts),
        "mask": _compact_mask(mask, in_trial, counts.shape),
        "ragged_lengths": to_device(lengths, np.int32) if ragged else None,
        "partial_exposure": None if exposure is None else as_float(exposure),
        "exposure_pattern": _exposure_pattern(exposure, mask, lengths),
    }


def _three_axes(values: Any) -> Any:
    if values.ndim == 1:
        values = values[:, None]
    return values[None] if values.ndim == 2 else values


def _counts_and_lengths(counts: Any, lengths: Any) -> tuple[Any, tuple[int, ...], Any]:
    """Counts with three axes, the shape that the user gave them, and each trial's length."""
    available = None
    if is_list_of_trials(counts):
        counts, available = stack_trials("counts", counts)
    counts = as_array("counts", counts)
    given_shape = counts.shape
    if counts.size == 0:
        raise ValueError(
            f"counts is empty, with shape {given_shape}: it has no trials, no bins or no neurons. "
            "Give at least one of each."
        )
    if counts.ndim not in (1, 2, 3):
        raise ValueError(
            f"counts has shape {given_shape}. "
            "Give (time,), (time, neuron) or (trial, time, neuron)."
        )
    counts = _three_axes(counts)
    num_trials, num_bins, num_neurons = counts.shape
    few_bins = num_neurons > max(5 * num_trials * num_bins, 50)
    if few_bins and (len(given_shape) == 2 or num_trials > 1):
        hint = "Time comes first: pass counts.T. If the shape is right, pass counts[None]."
        warn(
            f"counts has {num_neurons} neurons and only {num_bins} bins, so it looks transposed. "
            + (hint if num_trials == 1 else "Give each trial as (time, neuron).")
        )
    if available is None:
        available = np.full(num_trials, num_bins)
    if lengths is None:
        return counts, given_shape, available

    lengths = as_array("lengths", lengths).reshape(-1)
    if len(lengths) != num_trials:
        raise ValueError(f"lengths has {len(lengths)} entries, but counts has {num_trials} trials.")
    if not is_traced(lengths):
        valid = (lengths >= 0) & (lengths <= available) & (lengths == np.floor(lengths))
        hint = "Give a whole number of bins, no more than counts has in that trial."
        refuse_entries("lengths", lengths, ~valid, hint, ("trial",))
        if not lengths.any():
            raise ValueError("lengths is 0 in every trial. At least one trial needs a bin.")
    return counts, given_shape, lengths.astype(np.int32)


def against_counts(name: str, values: Any, given_shape: tuple[int, ...], lengths: Any) -> Any:
    """Give `values` three axes that broadcast against the counts, without expanding any."""
    if len(given_shape) == 3 and is_list_of_trials(values):
        values = stack_like(name, values, lengths, given_shape[1], masked_as=0)
    values = as_array(name, values, masked_as=0)
    padded = (1,) * (len(given_shape) - values.ndim) + values.shape
    if len(padded) != len(given_shape) or any(
        size not in (1, full) for size, full in zip(padded, given_shape, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {values.shape}, which does not broadcast against counts of shape "
            f"{given_shape}. For one value in each bin, add a last axis: {name}[..., None]."
        )
    return _three_axes(values.reshape(padded))


def as_mask(observed: Any) -> Any:
    if observed.dtype != bool and not is_traced(observed):
        hint = "Give True or False; a partly observed bin belongs in exposure=."
        refuse_entries("observed", observed, (observed != 0) & (observed != 1), hint)
    return observed.astype(bool, copy=False)


def _zero_filled(counts: Any, mask: Any, in_trial: Any) -> Any:
    """Erase hidden values now: masking a NaN later would still leave a NaN gradient."""
    for keep in (mask, in_trial):
        if is_traced(keep) or not keep.all():
            counts = array_module(counts, keep).where(keep, counts, counts.dtype.type(0))
    return counts


def _check_counts(counts: np.ndarray, real_valued: bool) -> None:
    if counts.dtype.kind == "f":
        refuse_entries("counts", counts, np.isinf(counts), "Use NaN for a missing entry.")
    if real_valued:
        return
    hint = "Spike counts are whole and not negative. For other signals, pass real_valued=True."
    if counts.min() < 0:
        refuse_entries("counts", counts, counts < 0, hint)
    if counts.dtype.kind == "f":
        refuse_entries("counts", counts, counts != np.floor(counts), hint)


def _check_resolved(values: np.ndarray, seen: np.ndarray) -> None:
    """Refuse real values that JAX's precision would flatten, or whose squares it cannot hold."""
    precision, values = np.finfo(float_dtype()), values.astype(np.result_type(values, np.float32))
    low = values.min((0, 1), where=seen, initial=np.inf).astype(float)
    high = values.max((0, 1), where=seen, initial=-np.inf).astype(float)
    span, size = high - low, np.maximum(abs(low), abs(high))
    varies = span > 4 * np.finfo(values.dtype).eps * size
    lost = (span < 30 * precision.eps * size) | (span < precision.tiny**0.42)
    for neuron in np.flatnonzero(varies & (lost | (span > precision.max**0.4))):
        raise ValueError(
            f"counts runs from {low[neuron]:.12g} to {high[neuron]:.12g} in neuron {neuron}, which "
            f"{precision.dtype} cannot resolve. Subtract each mean and rescale to about 1."
        )


def _checked_exposure(exposure: Any, counts: Any, mask: Any, in_trial: Any) -> tuple[Any, Any]:
    """Exposure in its compact form, or None if it is all 1, and the mask with its zeros added."""
    xp = array_module(exposure, mask, in_trial)
    if xp is not np and not is_traced(exposure) and not exposure.all():
        mask = mask & (exposure != 0)
    needed = mask & in_trial
    if exposure.shape[-1] == 1:
        needed = needed.any(-1, keepdims=True)
    exposure = xp.where(needed, exposure, 1)
    if xp is not np:
        return exposure, mask

    hint = "Give the observed fraction of the bin, from 0 to 1."
    is_fraction = (exposure >= 0) & (exposure <= 1.001)  # Leave room for the caller's rounding.
    refuse_entries("exposure", exposure, ~is_fraction, hint)
    if not exposure.all():
        if not is_traced(counts):
            hint = "Its exposure is 0, so it can hold no spike. To hide it, use observed=."
            refuse_entries("counts", counts, (exposure == 0) & (counts != 0), hint)
        mask = mask & (exposure > 0)
        needed = needed & (exposure > 0)
        exposure = np.where(needed, exposure, 1)
    if (exposure == 1).all():
        return None, mask
    shared = exposure.min(-1, keepdims=True, where=needed, initial=exposure.max())
    return (shared if (exposure == shared).all(where=needed) else exposure), mask


def _exposure_pattern(exposure: Any, mask: Any, lengths: Any) -> ExposurePattern:
    if exposure is None or is_traced(exposure, mask, lengths):
        return "any"
    left = lengths[:, None, None] - np.arange(exposure.shape[1])[None, :, None]
    partial = exposure < 1
    if not (partial & ((left != 1) | (lengths < _LONG_TRIAL)[:, None, None])).any():
        return "ends"
    needed = (left > 0) & (mask if exposure.shape[-1] > 1 else mask.any(-1, keepdims=True))
    return "steady" if (exposure == exposure.min((0, 1))).all(where=needed) else "any"


def _compact_mask(mask: Any, in_trial: Any, shape: tuple[int, ...]) -> Any:
    """The cheapest of the three kinds of mask: none, whole neurons, or per entry."""
    if not is_traced(mask):
        relevant = np.ones((1, 1, 1), bool) if is_traced(in_trial) else in_trial
        if mask.shape[:2] != (1, 1):
            always = (mask | ~relevant).all((0, 1), keepdims=True)
            if (always == (mask & relevant).any((0, 1), keepdims=True)).all():
                mask = always
        if mask.all():
            return None
    xp = array_module(mask, in_trial)
    if mask.shape[:2] == (1, 1):
        return to_device(array_module(mask).broadcast_to(mask[0, 0], shape[2:]), bool)
    return to_device(xp.broadcast_to(mask & in_trial, shape), bool)
