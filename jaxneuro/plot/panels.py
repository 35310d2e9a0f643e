"""Rasters, state probabilities and latents, drawn over the first trials laid end to end."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Shaped
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize, PowerNorm
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from jaxneuro.data.trials import Trials
from jaxneuro.plot.style import BLUE, INK, LITERAL, MISSING, ORANGE, RULE, time_label

MAX_BINS, MAX_TRIALS, MAX_NAMED_UNITS, MAX_LATENTS = 300, 8, 16, 4


class Timeline:
    """As much of the first trials as stays legible."""

    def __init__(self, data: Trials) -> None:
        trials, bins = np.nonzero(np.asarray(data.in_trial))
        length = min(MAX_BINS, MAX_TRIALS * data.num_bins)
        self.data, self.trials, self.bins = data, trials[:length], bins[:length]
        self.ends = np.unique(self.trials, return_counts=True)[1].cumsum() * data.bin_width

    def draw_raster(self, axes: Axes, highlighted: Trials) -> None:
        """Counts, by rising rate, with the units and entries that `highlighted` observes on top."""
        counts, observed = self._joined(self.data.counts), self._joined(self.data.observed)
        marked = self._joined(highlighted.observed)
        order = np.lexsort((counts.sum(0), marked.any(0)))
        # One burst must not fade every other spike to white.
        darkest = max(2, round(np.percentile(counts[counts > 0], 95))) if counts.any() else 2
        scale = PowerNorm(0.5, 0, darkest)
        axes.set_facecolor(MISSING)
        for colour, shown in ((ORANGE, marked), (INK, observed & ~marked)):
            image = self._image(axes, np.ma.array(counts, mask=~shown)[:, order], colour, scale)
        ticks = MaxNLocator(4, integer=True)
        beyond = "max" if counts.max() > darkest else "neither"
        _colour_bar(axes, image, "Spikes per bin", ticks=ticks, extend=beyond)

        ids = self.data.unit_ids
        named = ids is not None and len(ids) <= MAX_NAMED_UNITS
        if ids is not None and named:
            axes.set_yticks(1 + np.arange(len(ids)), [str(id_) for id_ in ids[order]], **LITERAL)
        axes.set_ylabel("Unit" if named else "Units, by rate")

    def draw_states(self, axes: Axes, probabilities: Float[ArrayLike, "trial time state"]) -> None:
        image = self._image(axes, self._joined(probabilities), BLUE, Normalize(0, 1))
        _colour_bar(axes, image, "Probability", ticks=[0, 1])
        axes.set_ylabel("State")

    def draw_latents(self, axes: Axes, latents: Float[ArrayLike, "trial time latent"]) -> None:
        """The latents that vary most, one above another on one scale."""
        values = self._joined(latents)
        largest = np.argsort(-values.std(0))[:MAX_LATENTS]
        values = values[:, largest] - values[:, largest].mean(0)
        levels = -np.arange(len(largest))
        stacked = levels + values / (np.ptp(values) or 1)
        centres = (np.arange(len(values)) + 0.5) * self.data.bin_width
        for trial in np.unique(self.trials):
            within = self.trials == trial
            axes.plot(centres[within], stacked[within], color=BLUE, linewidth=0.9)
        axes.set_yticks(levels, [str(latent + 1) for latent in largest])
        axes.set_ylabel("Latent")
        self._mark_trials(axes)

    def label(self, axes: Axes) -> None:
        """Number the time axis of the lowest panel."""
        axes.tick_params(labelbottom=True)
        joined = f", {len(self.ends)} trials end to end" if len(self.ends) > 1 else ""
        axes.set_xlabel(time_label(self.data) + joined)
        if (labels := self.data.labels) is not None and labels.aligned:
            # Each trial has its own axis, marked at round times from its event.
            own = labels.offsets[self.trials] + self.bins * self.data.bin_width
            marks = MaxNLocator(max(8 // len(self.ends), 2)).tick_values(own.min(), own.max())
            ticks = np.flatnonzero((abs(own[:, None] - marks) < self.data.bin_width / 2).any(1))
            nearest = marks[abs(own[ticks, None] - marks).argmin(1)]
            places = ticks * self.data.bin_width + nearest - own[ticks]
            axes.set_xticks(places, [f"{mark:zg}".replace("-", "−") for mark in nearest.round(9)])

    def _joined(self, values: Any) -> Shaped[np.ndarray, "time column"]:
        return np.asarray(values)[self.trials, self.bins]

    def _image(self, axes: Axes, values: np.ndarray, colour: str, scale: Normalize) -> AxesImage:
        image = axes.imshow(
            values.T,
            cmap=LinearSegmentedColormap.from_list(colour, ["white", colour]),
            norm=scale,
            origin="lower",
            extent=(0, self.ends[-1], 0.5, values.shape[1] + 0.5),
            aspect="auto",
            interpolation="nearest" if values.shape[1] <= MAX_BINS else "antialiased",
        )
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        self._mark_trials(axes)
        return image

    def _mark_trials(self, axes: Axes) -> None:
        for end in self.ends[:-1]:
            axes.axvline(end, color=RULE, linewidth=0.6)
        axes.set_xlim(0, self.ends[-1])
        axes.tick_params(labelbottom=False)


def _colour_bar(axes: Axes, image: AxesImage, label: str, **options: Any) -> None:
    bar = axes.figure.colorbar(image, axes.inset_axes((1.015, 0, 0.015, 1)), label=label, **options)
    bar.ax.spines["outline"].set_linewidth(0.5)
