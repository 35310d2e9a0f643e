"""Spikes, and what a model infers from them, over time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jaxneuro.data.times import as_seconds
from jaxneuro.data.trials import Trials
from jaxneuro.plot import style
from jaxneuro.plot.style import INK, MISSING

_MOST_BINS = 2000
_MOST_IN_LEGEND = 12


def raster(
    data: Trials,
    *,
    trial: int = 0,
    window: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One trial's spikes, spread evenly within their bins. Unrecorded time is shaded.

    Args:
        window: Seconds from the event, or else the trial's start. By default, up to 2,000 bins.
    """
    ax, bins = style.axes_or_new(ax), _bins_of(data, trial, window)
    counts = np.asarray(data.counts)[trial, bins].astype(int)
    time, neuron = np.nonzero(counts)
    sizes = counts[time, neuron]
    ranks = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    seconds = (
        np.repeat(bins[time], sizes) + (ranks + 0.5) / np.repeat(sizes, sizes)
    ) * data.bin_width + _origin(data, trial)
    rows = np.repeat(neuron, sizes)
    ax.vlines(seconds, rows - 0.4, rows + 0.4, INK, linewidth=0.7, rasterized=len(rows) > 20_000)
    if (missing := ~np.asarray(data.observed)[trial, bins]).any():
        _shade(ax, np.ma.masked_equal(missing.T, False), [MISSING], data, trial, bins)
    limits = _edges(data, trial, bins), (-0.5, data.num_neurons - 0.5)
    ax.set(xlim=limits[0], ylim=limits[1], xlabel=style.time_label(data), ylabel="Unit")
    if data.unit_ids is not None:
        rows = np.unique(MaxNLocator(10, integer=True).tick_values(0, data.num_neurons)).astype(int)
        rows = rows[(rows >= 0) & (rows < data.num_neurons)]
        ax.set_yticks(rows, [str(name) for name in data.unit_ids[rows]], **style.LITERAL)
    return ax


def states(
    path: Any,
    data: Trials,
    *,
    trial: int = 0,
    window: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A raster over each bin's state, from `most_likely_states` or from a posterior."""
    path = style.by_bin("path", getattr(path, "probabilities", path), data)
    if path.ndim == 3:
        number, path = path.shape[-1], path.argmax(-1)
    else:
        number = int(path[np.asarray(data.in_trial)].max()) + 1
    ax, bins, colours = style.axes_or_new(ax), _bins_of(data, trial, window), style.colours(number)
    _shade(ax, path[trial, bins][None], colours, data, trial, bins, alpha=0.25)
    patches = {f"State {state}": Patch(color=c, alpha=0.25) for state, c in enumerate(colours)}
    style.legend(ax, patches, loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
    return raster(data, trial=trial, window=window, ax=ax)


def trajectories(
    latents: Any,
    data: Trials,
    *,
    by: Any = None,
    dimensions: Sequence[int] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Each trial's path, thin, and each condition's mean, thick and with a dot at its start.

    Args:
        latents: `(trial, time, latent)`, or a posterior.
        by: Each trial's condition, or the name of a column of `data.trial_info`.
        dimensions: Two latents to draw against each other, or one to draw against time.
    """
    latents = style.by_bin("latents", _mean_of(latents), data)
    latents = np.atleast_3d(latents)
    chosen, size = np.atleast_1d(dimensions), latents.shape[-1]
    if len(chosen) not in (1, 2) or chosen.max() >= size:
        raise ValueError(f"dimensions is {dimensions}. Give one or two of the {size} latents.")
    paths, labels = latents[..., chosen], [f"Latent {number} (a.u.)" for number in chosen]
    if len(chosen) == 1:
        paths = np.dstack([np.broadcast_to(_centres(data), data.shape[:2]), paths])
        labels = [style.time_label(data), *labels]
    paths = np.ma.array(paths, mask=~np.asarray(data.in_trial)[..., None].repeat(2, -1))
    ax, conditions = style.axes_or_new(ax), _conditions(by, data)
    for members, colour in conditions.values():
        alpha = np.clip(3 / np.sqrt(len(data)), 0.1, 0.6)
        ax.add_collection(
            LineCollection(
                list(paths[members].filled(np.nan)), colors=colour, linewidths=0.5, alpha=alpha
            )
        )
        ax.plot(*paths[members].mean(0).T, "-o", color=colour, linewidth=2, markevery=[0], zorder=3)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    _legend(ax, conditions, {})
    return ax


def psth(
    data: Trials, expected: Any = None, *, neuron: int = 0, by: Any = None, ax: Axes | None = None
) -> Axes:
    """One neuron's trial-averaged rate, with its standard error, against `model.predict`'s.

    Args:
        by: Each trial's condition, or the name of a column of `data.trial_info`.
    """
    neuron = style.one_neuron(neuron, data.num_neurons)
    counts, exposure = (np.asarray(each[..., neuron]) for each in (data.counts, data.exposure))
    ax, conditions, time = style.axes_or_new(ax), _conditions(by, data), _centres(data)
    for members, colour in conditions.values():
        seconds = np.ma.masked_equal(exposure[members].sum(0) * data.bin_width, 0)
        rate = counts[members].sum(0) / seconds
        residuals = counts[members] - (rate * data.bin_width).filled(0) * exposure[members]
        error = np.sqrt((residuals**2).sum(0)) / seconds
        ax.fill_between(time, rate - error, rate + error, step="mid", color=colour, alpha=0.2, lw=0)
        ax.step(time, rate, where="mid", color=colour, linewidth=0.5)
        if expected is not None:
            predicted = style.expected_counts(expected, data, neuron)[members]
            ax.plot(time, predicted.sum(0) / seconds, color=colour, linewidth=2)
    keys = {"PSTH ± s.e.": Patch(color=INK, alpha=0.2), "Model": Line2D([], [], color=INK, lw=2)}
    _legend(ax, conditions, {} if expected is None else keys)
    ax.set(xlabel=style.time_label(data), ylabel="Rate (spikes/s)", ylim=(0, None))
    style.name_unit(ax, data, neuron)
    return ax


def _mean_of(latents: Any) -> Any:
    if hasattr(latents, "shape"):
        return latents
    if not hasattr(latents, "mean"):
        raise ValueError("latents must be one (trial, time, latent) array, or a posterior.")
    return latents.mean


def _origin(data: Trials, trial: int) -> float:
    return 0.0 if data.labels is None else data.labels.offsets[trial]


def _centres(data: Trials, trial: int | None = None) -> np.ndarray:
    """Of one trial's bins, or of the bins that all trials share."""
    if (
        trial is None
        and data.labels is not None
        and np.ptp(data.labels.offsets) > data.bin_width / 2
    ):
        raise ValueError(
            "The trials start at different times from their events. Take a data.window."
        )
    return _origin(data, trial or 0) + (np.arange(data.num_bins) + 0.5) * data.bin_width


def _edges(data: Trials, trial: int, bins: np.ndarray) -> np.ndarray:
    return _origin(data, trial) + data.bin_width * np.array([bins[0], bins[-1] + 1])


def _bins_of(data: Trials, trial: int, window: tuple[float, float] | None) -> np.ndarray:
    if not -len(data) <= trial < len(data):
        raise ValueError(f"trial is {trial}, but data has {len(data)} trials.")
    time = _centres(data, trial)[: int(np.asarray(data.lengths)[trial])]
    start, stop = (-np.inf, np.inf) if window is None else as_seconds("window", window).ravel()
    if not (bins := np.flatnonzero((time >= start) & (time <= stop))).size:
        raise ValueError(
            f"window is {window}, but the trial lasts {len(time) * data.bin_width:g} s from "
            f"{_origin(data, trial):g} s."
        )
    return bins[:_MOST_BINS] if window is None else bins


def _shade(
    ax: Axes,
    classes: Any,
    colours: Sequence,
    data: Trials,
    trial: int,
    bins: np.ndarray,
    alpha: float = 1,
) -> None:
    left, right = _edges(data, trial, bins)
    extent, limits = (left, right, -0.5, data.num_neurons - 0.5), (-0.5, len(colours) - 0.5)
    options: Any = {"aspect": "auto", "origin": "lower", "interpolation": "nearest", "clim": limits}
    ax.imshow(classes, ListedColormap(list(colours)), alpha=alpha, extent=extent, **options)


def _conditions(by: Any, data: Trials) -> dict[str, tuple[np.ndarray, Any]]:
    """By name, each condition's trials and its colour."""
    title = f"{by} " if isinstance(by, str) else ""
    if title and by not in (data.trial_info or {}):
        raise ValueError(f"by is {by!r}, but trial_info has {list(data.trial_info or {})}.")
    labels = (data.trial_info or {})[by] if title else np.zeros(len(data)) if by is None else by
    if np.shape(labels) != (len(data),):
        raise ValueError(f"by has shape {np.shape(labels)}. Give one label for each trial.")
    if (labels := np.asarray(labels)).dtype == object:  # Text with None or NaN cannot be sorted.
        labels = labels.astype(str)
    names, index = np.unique(labels, return_inverse=True)
    colours = style.colours(len(names))
    return {f"{title}{name}": (index == n, colours[n]) for n, name in enumerate(names)}


def _legend(ax: Axes, conditions: dict[str, tuple], more: dict[str, Any]) -> None:
    entries = {name: Line2D([], [], color=colour, lw=2) for name, (_, colour) in conditions.items()}
    if entries := (entries if 1 < len(entries) <= _MOST_IN_LEGEND else {}) | more:
        style.legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1))
