"""`jn.resample`: bring behaviour or a stimulus from its own clock onto the bins."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Float

from jaxneuro.data.checks import refuse_entries
from jaxneuro.data.padding import as_array
from jaxneuro.data.signals import Signal, is_signal, signal_of
from jaxneuro.data.times import as_seconds

if TYPE_CHECKING:
    from jaxneuro.data.trials import Trials


def resample(
    values: Any,
    times: Any = None,
    like: "Trials | None" = None,
    *,
    method: Literal["linear", "hold"] = "linear",
    max_gap: float | None = None,
) -> Float[np.ndarray, "trial time feature"]:
    """A signal's mean over each bin, for `like.with_inputs` or a design. Nothing aliases.

    A bin takes the mean over its known part, and is NaN if that is less than half of it. The
    signal is known for one sampling period beyond its ends, and not next to a NaN or in a gap.

    Args:
        values: `(sample,)` or `(sample, feature)`. Pass an angle as its sine and cosine. An NWB
            time series, a pynapple `Tsd` or `TsdFrame` and a Neo signal bring their own times, as
            in `jn.resample(series, data)`.
        times: Of the samples, in seconds on the recording's clock.
        like: The data whose bins to fill.
        method: Join the samples by straight lines, or hold each until the next, as a frame is.
        max_gap: Samples more than these seconds apart are not joined. By default, five periods.
    """
    if like is None and hasattr(times, "known_labels"):
        times, like = None, times
    if like is None or (times is None and not is_signal(values)):
        raise ValueError("Give resample(values, times, data), or resample(series, data).")
    if method not in ("linear", "hold"):
        raise ValueError(f'method must be "linear" or "hold", not {method!r}.')
    signal = signal_of(values) if times is None else Signal(values, as_seconds("times", times))
    max_gap = None if max_gap is None else as_seconds("max_gap", max_gap).item()
    return _resampled(signal, like, method, max_gap)


def on_bins(values: Any, like: "Trials", period: float | None = None) -> Any:
    """Resample values that carry their own times, as angles if they have a period."""
    if not is_signal(values):
        return values
    signal, inside = signal_of(values), np.asarray(like.in_trial)
    rows = as_array("values", signal.values).reshape(len(signal.times), -1)
    if len(rows) == inside.sum() and _is_binned(signal.times, like):
        binned = np.zeros((*inside.shape, rows.shape[1]))
        binned[inside] = rows
        return binned
    if period is None:
        return _resampled(signal._replace(values=rows), like)
    angles = 2 * np.pi / period * rows
    both = _resampled(signal._replace(values=np.hstack([np.sin(angles), np.cos(angles)])), like)
    return np.arctan2(*np.split(both, 2, -1)) * period / (2 * np.pi)


def _is_binned(times: np.ndarray, like: "Trials") -> bool:
    """Whether samples lie at the bins' centres, or the bins have no clock to resample on."""
    if like.labels is None or not (like.labels.recordings.any() or like.labels.start_times.any()):
        return True
    centres = _left_edges(like)[np.asarray(like.in_trial)] + like.bin_width / 2
    return np.allclose(times, centres, rtol=0, atol=like.bin_width / 100)


def _left_edges(like: "Trials") -> Float[np.ndarray, "trial time"]:
    (labels := like.known_labels()).check_one_recording(like.num_bins * like.bin_width)
    return labels.start_times[:, None] + like.bin_width * np.arange(like.num_bins)


def _resampled(
    signal: Signal, like: "Trials", method: str = "linear", max_gap: float | None = None
) -> Float[np.ndarray, "trial time feature"]:
    left, times = _left_edges(like), signal.times.ravel()
    values = as_array("values", signal.values).astype(float)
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
    if signal.epochs is not None:
        joined[1:-1] &= np.diff(signal.epochs) == 0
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
