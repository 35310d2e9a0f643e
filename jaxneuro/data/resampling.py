"""`jn.resample`: bring behaviour or a stimulus from its own clock onto the bins."""

from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from jaxneuro.data.checks import refuse_entries
from jaxneuro.data.foreign import in_seconds
from jaxneuro.data.padding import as_array
from jaxneuro.data.trials import Trials


def resample(
    values: Any,
    times: Any,
    like: Trials,
    *,
    method: Literal["linear", "hold"] = "linear",
    max_gap: float | None = None,
) -> Float[np.ndarray, "trial time feature"]:
    """A signal's mean over each bin, for `like.with_inputs` or a design. Nothing aliases.

    A bin takes the mean over its known part, and is NaN if that is less than half of it. The
    signal is known for one sampling period beyond its ends, and not next to a NaN or in a gap.

    Args:
        values: `(sample,)` or `(sample, feature)`. Pass an angle as its sine and cosine.
        times: Of the samples, in seconds on the spikes' clock.
        like: The data whose bins to fill.
        method: Join the samples by straight lines, or hold each until the next, as a frame is.
        max_gap: Samples more than these seconds apart are not joined. By default, five periods.
    """
    if (left := like.times) is None:
        raise ValueError("like has lost its times in a JAX transformation. Resample before that.")
    if method not in ("linear", "hold"):
        raise ValueError(f'method must be "linear" or "hold", not {method!r}.')
    times, values = in_seconds(times).ravel(), as_array("values", values).astype(float)
    if values.ndim not in (1, 2) or len(values) != len(times) or len(times) < 2:
        raise ValueError(
            f"values has shape {values.shape}, and times has {len(times)} entries. Give a row of "
            "values for each time, and at least two."
        )
    rising = np.append(True, np.diff(times) >= 0) & np.isfinite(times)
    refuse_entries("times", times, ~rising, "Give finite times in order.", ("sample",))
    if times[0] == times[-1]:
        raise ValueError(f"times are all {times[0]:g}. Give at least two different ones.")
    period = np.median(np.diff(np.unique(times)))
    # Milliseconds would cover every bin, with the first thousandth of the signal.
    span = np.ptp(left) + like.bin_width
    if max_gap is None and period > 0.9 and np.ptp(times) > 300 * span:
        raise ValueError(
            f"times spans {np.ptp(times):g} in steps of {period:g}, but the bins span {span:g} s. "
            "Give seconds, not milliseconds or samples. If these are seconds, give max_gap=."
        )
    times = np.concatenate(
        [[times[0] - period * (method == "linear")], times, [times[-1] + period]]
    )
    values = np.pad(values.reshape(len(values), -1), ((1, 1), (0, 0)), "edge")
    first, last = values[:-1], values[1:] if method == "linear" else values[:-1]
    joined = np.diff(times) <= (5 * period if max_gap is None else max_gap)
    known = np.isfinite(first + last) & joined[:, None]

    edges = np.hstack([left, left[:, -1:] + like.bin_width])
    total = _integrals(times, np.where(known, first, 0), np.where(known, last, 0), edges)
    seconds = _integrals(times, 1.0 * known, 1.0 * known, edges)
    enough = seconds > 0.499 * like.bin_width
    if not enough[np.asarray(like.in_trial)].any():
        raise ValueError(
            f"times runs from {times[1]:g} to {times[-2]:g}, and covers none of the bins, from "
            f"{edges.min():g} to {edges.max():g} s. Give seconds on the spikes' clock."
        )
    return np.where(enough, total / np.where(enough, seconds, 1), np.nan)


def _integrals(
    times: np.ndarray, first: np.ndarray, last: np.ndarray, edges: np.ndarray
) -> Float[np.ndarray, "trial time feature"]:
    """Between edges, of straight pieces that run from `first` to `last` between the times."""
    widths = np.diff(times)[:, None]
    before = np.cumsum(areas := widths * (first + last) / 2, 0) - areas
    piece = np.clip(np.searchsorted(times, edges, "right") - 1, 0, len(widths) - 1)
    into = np.clip((edges - times[piece])[..., None], 0, widths[piece])
    rise = (last - first)[piece] * into / np.maximum(widths[piece], 1e-300)
    return np.diff(before[piece] + into * (first[piece] + rise / 2), axis=1)
