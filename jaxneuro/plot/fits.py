"""Fitted parameters, and how fits went."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxneuro.features.curves import Curve
from jaxneuro.fitting.restarts import ranking_objectives
from jaxneuro.plot import style
from jaxneuro.plot.style import BLUE, INK, LITERAL, ORANGE, RULE
from jaxneuro.solvers.result import Fit

if TYPE_CHECKING:
    from jaxneuro.evaluation.comparison import Comparison


def filters(
    curve: Curve,
    *,
    neuron: int = 0,
    xlabel: str = "Lag (s)",
    ylabel: str = "Change in log rate",
    ax: Axes | None = None,
) -> Axes:
    """A filter with its band, in a colour for each channel. For a tuning curve, give the labels."""
    ax, neuron = style.axes_or_new(ax), style.one_neuron(neuron, curve.values.shape[-1])

    def channels(values: Any) -> np.ndarray:
        return np.asarray(values)[..., neuron].reshape(len(curve.points), -1).T

    values, entries = channels(curve.values), {}
    ax.axhline(0, color=RULE, linewidth=0.6)
    for channel, colour in enumerate(style.colours(len(values))):
        (entries[f"Channel {channel}"],) = ax.plot(curve.points, values[channel], color=colour)
        if curve.lower is not None:
            band = channels(curve.lower)[channel], channels(curve.upper)[channel]
            ax.fill_between(curve.points, *band, color=colour, alpha=0.25, linewidth=0)
    if 1 < len(entries) <= 8:
        style.legend(ax, entries)
    ax.set_xlabel(xlabel, **LITERAL)
    ax.set_ylabel(ylabel, **LITERAL)
    return ax


def eigenvalues(params: Any, *, ax: Axes | None = None) -> Axes:
    """A PLDS's eigenvalues in continuous time, so in units that no bin width changes.

    Stable modes lie left of the line, and oscillations are mirrored pairs.
    """
    ax, modes = style.axes_or_new(ax), params.modes
    turning = np.where(np.imag(modes.eigenvalues) < 0, -1, 1) * np.asarray(modes.frequencies)
    ax.axhline(0, color=RULE, linewidth=0.6)
    ax.axvline(0, color=INK, linewidth=0.8)
    ax.plot(-1 / np.asarray(modes.decay_times), turning, "o", color=BLUE)
    ax.set(xlabel="Growth rate (1/s)", ylabel="Frequency (Hz)")
    return ax


def traces(fits: Fit, *, ax: Axes | None = None) -> Axes:
    """How far each restart is below the best final objective. Crosses end unconverged ones."""
    ax, paths = style.axes_or_new(ax), np.atleast_2d(np.asarray(fits.trace, float))
    winner = int(ranking_objectives(fits).argmax())
    steps, converged = np.atleast_1d(fits.num_steps), np.atleast_1d(fits.converged)
    for lane, path in enumerate(paths):
        look: Any = {"c": ORANGE, "zorder": 3} if lane == winner else {"c": BLUE, "alpha": 0.5}
        gaps, end = paths[winner, -1] - path[: steps[lane] + 1], "o" if converged[lane] else "x"
        ax.plot(gaps, marker=end, markevery=[len(gaps) - 1], markersize=4, linewidth=1, **look)
    ax.set_yscale("symlog", linthresh=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Step", ylabel="Below the best objective (nats)")
    ax.set_ylim(max(2 * ax.dataLim.ymax, 1), -0.3)
    return ax


def scores(comparison: "Comparison", *, ax: Axes | None = None) -> Axes:
    """Each model's co-smoothing score, from `jn.compare`."""
    ax, rows = style.axes_or_new(ax), comparison.rows
    values = np.nan_to_num([row.bits_per_spike for row in rows])
    ax.barh(range(len(rows)), values, height=0.65, color=BLUE)
    for position, (row, score) in enumerate(zip(rows, values, strict=True)):
        text = f"{score:z.3f}".replace("-", "−") if np.isfinite(row.bits_per_spike) else "no score"
        text += "" if row.status == "converged" else f" ({row.status})"
        place = max(score, 0), position
        ax.annotate(text, place, (4, 0), textcoords="offset points", va="center", size=8)
    ax.axvline(0, color=INK, linewidth=0.8)
    span = max(np.ptp([0, *values]), 0.01)
    left = min(values.min(), 0) - 0.02 * span
    ax.set(xlim=(left, left + 1.25 * span), ylim=(len(rows) - 0.5, -0.5))
    names = ["constant rate" if row.is_baseline else row.name for row in rows]
    ax.set_yticks(range(len(rows)), names, **LITERAL)
    ax.set_xlabel("Bits per spike, over each unit's mean test rate")
    return ax
