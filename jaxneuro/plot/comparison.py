"""The figure of a comparison: test spikes, what each model inferred from them, and the scores."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxneuro.plot.panels import BLUE, INK, LITERAL, Timeline

if TYPE_CHECKING:
    from jaxneuro.evaluation.comparison import Comparison, Row


def comparison_figure(comparison: "Comparison", title: str = "") -> Figure:
    """A raster above each model's states or latents, on one time axis, and then the scores."""
    rows, test = comparison.rows, comparison.test
    inferred = [(row, row.inferred) for row in rows if row.inferred is not None]
    raster_inches = float(np.clip(0.05 * test.num_neurons, 0.8, 2.8))
    inches = [raster_inches, *[0.8] * len(inferred), 0.24 * len(rows)]
    figure = Figure((7.2, sum(inches) + 0.3 * len(inches) + 1.3), dpi=200, layout="constrained")
    panels = list(figure.subplots(len(inches), height_ratios=inches))

    timeline = Timeline(test)
    timeline.draw_raster(panels[0], comparison.scored)
    headings = ["Test spikes, with held-out ones in orange"]
    for axes, (row, values) in zip(panels[1:], inferred, strict=False):
        discrete = row.shows == "probabilities"
        (timeline.draw_states if discrete else timeline.draw_latents)(axes, values)
        what = "states" if discrete else "latents"
        headings.append(f"{row.name}: {what} inferred without the held-out spikes")
    timeline.label(panels[-2])
    _draw_scores(panels[-1], rows)
    headings.append("Prediction of the held-out spikes")

    for index, (axes, heading) in enumerate(zip(panels, headings, strict=True)):
        axes.set_title(f"({chr(ord('a') + index)})  {heading}", loc="left", size=9, **LITERAL)
    for axes in [*panels, *(child for panel in panels for child in panel.child_axes)]:
        _style(axes)
    figure.align_ylabels(panels[:-1])
    if title:
        figure.suptitle(textwrap.fill(title, 70), size=10, weight="bold", **LITERAL)
    return figure


def _draw_scores(axes: Axes, rows: Sequence["Row"]) -> None:
    scores = np.nan_to_num([row.bits_per_spike for row in rows])
    axes.barh(range(len(rows)), scores, height=0.65, color=BLUE)
    for position, (row, score) in enumerate(zip(rows, scores, strict=True)):
        text = f"{score:z.3f}".replace("-", "−") if np.isfinite(row.bits_per_spike) else "no score"
        text += "" if row.status == "converged" else f" ({row.status})"
        axes.annotate(
            text, (max(score, 0), position), (4, 0), textcoords="offset points", va="center", size=8
        )
    axes.axvline(0, color=INK, linewidth=0.8)
    span = max(np.ptp([0, *scores]), 0.01)
    left = min(scores.min(), 0) - 0.02 * span
    axes.set(xlim=(left, left + 1.25 * span), ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(
        range(len(rows)),
        ["constant rate" if row.is_baseline else row.name for row in rows],
        **LITERAL,
    )
    axes.set_xlabel("Bits per spike, over each unit's mean test rate")


def _style(axes: Any) -> None:
    axes.tick_params(labelsize=8)
    for side in {"top", "right"} & set(axes.spines):
        axes.spines[side].set_visible(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(8)
