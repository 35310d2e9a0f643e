"""Line up covariates with the bins of the counts."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.data.checks import refuse_entries
from jaxneuro.data.padding import as_array, is_list_of_trials, stack_like
from jaxneuro.numerics.tracing import array_module, as_float, is_traced


def aligned_inputs(
    inputs: Any,
    shape: tuple[int, ...],
    lengths: Int[Array, " trial"],
    mask: Bool[Array, "*trial_time neuron"] | None,
) -> Float[Array, "trial time feature"] | None:
    """Checked inputs, with zeros at padding and in place of NaN at wholly missing bins."""
    if inputs is None:
        return None
    num_trials, num_bins, _ = shape
    if is_list_of_trials(inputs):
        inputs = stack_like("inputs", inputs, lengths, num_bins)
    inputs = _with_three_axes(as_array("inputs", inputs), num_trials, num_bins)

    xp = array_module(inputs, lengths, mask)
    in_trial = xp.arange(num_bins)[None, :, None] < xp.asarray(lengths)[:, None, None]
    if (
        xp is np
        and in_trial.all()
        and np.isfinite([inputs.min(initial=0), inputs.max(initial=0)]).all()
    ):
        return as_float(inputs)
    finite = xp.isfinite(inputs)
    seen = in_trial
    if mask is not None and mask.ndim == 3:
        seen = seen & xp.asarray(mask).any(-1, keepdims=True)
    if not is_traced(inputs, seen):
        mend = "Fill it in, or mark that bin as missing with observed=."
        refuse_entries("inputs", inputs, seen & ~finite, mend, ("trial", "bin", "feature"))
    return as_float(xp.where(seen | (in_trial & finite), inputs, 0))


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
