"""Line up covariates with the bins of the counts."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.data.checks import refuse_entries
from jaxneuro.data.padding import as_array, is_list_of_trials, stack_like
from jaxneuro.numerics.tracing import array_module, as_float, float_dtype, is_traced

type Origin = tuple[float, ...]
"""What was subtracted from each column of inputs, in float64. Empty if nothing was."""

_MOST_ROUNDING = 1e-5  # Of a column's range.
_SCREENED_BINS = 256


def aligned_inputs(
    inputs: Any,
    shape: tuple[int, ...],
    lengths: Int[Array, " trial"],
    mask: Bool[Array, "*trial_time neuron"] | None,
    origin: Origin | None = None,
) -> tuple[Float[Array, "trial time feature"], Origin]:
    """Checked inputs, less their origin, which by default is chosen here.

    Padding becomes 0. NaN at a wholly missing bin becomes the column's mean.
    """
    num_trials, num_bins, _ = shape
    if is_list_of_trials(inputs):
        inputs = stack_like("inputs", inputs, lengths, num_bins)
    inputs = _with_three_axes(as_array("inputs", inputs), num_trials, num_bins)

    xp = array_module(inputs, lengths, mask)
    in_trial = xp.arange(num_bins)[None, :, None] < xp.asarray(lengths)[:, None, None]
    if origin is None:
        origin = () if is_traced(inputs, lengths) else _origin_of(inputs, np.asarray(lengths))
    if origin:
        if len(origin) != inputs.shape[-1]:
            raise ValueError(
                f"Got {inputs.shape[-1]} channels. Give {len(origin)}, as in training."
            )
        inputs = inputs - np.array(origin)[None, None]
    if (
        xp is np
        and in_trial.all()
        and np.isfinite([inputs.min(initial=0), inputs.max(initial=0)]).all()
    ):
        return as_float(inputs), origin
    finite, seen = xp.isfinite(inputs), in_trial
    if has_gaps := mask is not None and mask.ndim == 3:
        seen = seen & xp.asarray(mask).any(-1, keepdims=True)
    if not is_traced(inputs, seen):
        hint = "Fill it in, or mark that bin as missing with observed=."
        refuse_entries("inputs", inputs, seen & ~finite, hint, ("trial", "bin", "feature"))
    given = seen | (in_trial & finite)
    inputs = xp.where(given, inputs, 0)
    if has_gaps:
        sums, counts = (each.sum((0, 1), dtype=float, keepdims=True) for each in (inputs, given))
        inputs = xp.where(in_trial & ~given, sums / xp.maximum(counts, 1), inputs)
    return as_float(inputs), origin


def _origin_of(inputs: np.ndarray, lengths: np.ndarray) -> Origin:
    """The middle of each column that lies too far from zero for JAX's precision, or else 0."""
    in_trial = np.arange(inputs.shape[1]) < lengths[:, None]
    eps = np.finfo(float_dtype()).eps
    own_eps = np.finfo(inputs.dtype).eps if inputs.dtype.kind == "f" else 0

    def middles_and_ranges(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.where(np.isfinite(rows), rows.astype(float), np.nan)
        low, high = (each.reduce(rows, initial=np.nan) for each in (np.fmin, np.fmax))
        return (low + high) / 2, high - low

    # A few bins clear most columns, which spares a pass over all of them.
    bins = np.flatnonzero(in_trial)[:: in_trial.size // _SCREENED_BINS + 1]
    middles, ranges = middles_and_ranges(inputs[np.divmod(bins, inputs.shape[1])])
    suspects = np.flatnonzero(~(eps * abs(middles) <= _MOST_ROUNDING * ranges))
    middles, ranges = middles_and_ranges(inputs[..., suspects][in_trial])
    # A constant has no range of its own, but may be one value of an input that has.
    ranges = np.where(ranges <= 4 * own_eps * abs(middles), 1e3, ranges)
    origin = np.zeros(inputs.shape[-1])
    origin[suspects] = np.where(eps * abs(middles) > _MOST_ROUNDING * ranges, middles, 0)
    return tuple(origin.tolist()) if origin.any() else ()


def _with_three_axes(inputs: Any, num_trials: int, num_bins: int) -> Any:
    leading = (num_trials, num_bins)
    if inputs.shape == leading and num_trials == num_bins > 1:
        raise ValueError(
            f"inputs has shape {leading}, which could be (trial, time) or (time, feature). "
            "Give it all three axes: (trial, time, feature)."
        )
    if inputs.shape == leading:
        return inputs[..., None]
    if inputs.ndim == 3 and inputs.shape[:2] == leading:
        return inputs
    if inputs.ndim in (1, 2) and len(inputs) == num_bins:
        shared = inputs[None, :, None] if inputs.ndim == 1 else inputs[None]
        return array_module(inputs).broadcast_to(shared, (*leading, shared.shape[-1]))
    raise ValueError(
        f"inputs has shape {inputs.shape}, but counts has {num_trials} trials of {num_bins} bins. "
        f"Give it shape ({num_trials}, {num_bins}, feature) or ({num_bins}, feature)."
    )
