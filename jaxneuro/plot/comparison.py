"""The figure of a comparison: test spikes, what each model inferred from them, and the scores."""

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from jaxneuro.plot.fits import scores
from jaxneuro.plot.panels import Timeline
from jaxneuro.plot.style import LITERAL

if TYPE_CHECKING:
    from jaxneuro.evaluation.comparison import Comparison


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
    scores(comparison, ax=panels[-1])
    headings.append("Prediction of the held-out spikes")

    for index, (axes, heading) in enumerate(zip(panels, headings, strict=True)):
        axes.set_title(f"({chr(ord('a') + index)})  {heading}", loc="left", size=9, **LITERAL)
    for axes in [*panels, *(child for panel in panels for child in panel.child_axes)]:
        _style(axes)
    figure.align_ylabels(panels[:-1])
    if title:
        figure.suptitle(textwrap.fill(title, 70), size=10, weight="bold", **LITERAL)
    return figure


def _style(axes: Any) -> None:
    axes.tick_params(labelsize=8)
    for side in {"top", "right"} & set(axes.spines):
        axes.spines[side].set_visible(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(8)
