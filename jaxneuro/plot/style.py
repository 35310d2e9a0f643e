"""What all the figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from jaxneuro.data.checks import positions_of
from jaxneuro.data.trials import Trials

INK, ORANGE, BLUE, RULE, MISSING = "#111111", "#c44e00", "#0868a6", "#888888", "#dde6dd"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties under which a `$` or `_` in a user's name is only a character."""

_PALETTE = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(5, 3.2), layout="constrained")[1]
    for side in {"top", "right"} & set(ax.spines):
        ax.spines[side].set_visible(False)
    return ax


def colours(number: int) -> Sequence[Any]:
    few = number <= len(_PALETTE)
    return _PALETTE[:number] if few else list(colormaps["turbo"](np.linspace(0.05, 0.95, number)))


def legend(ax: Axes, entries: dict[Any, Any], **options: Any) -> None:
    """Of artists by name. Names stay text, even with a `$` or a leading `_`."""
    blanks = [" "] * len(entries)
    drawn = ax.legend(entries.values(), blanks, frameon=False, fontsize="small", **options)
    for text, name in zip(drawn.get_texts(), entries, strict=True):
        text.set(text=str(name), **LITERAL)


def one_neuron(neuron: int, num_neurons: int) -> int:
    return int(positions_of("neuron", neuron, num_neurons).item())


def time_label(data: Trials) -> str:
    return "Time from event (s)" if data.labels is not None and data.labels.aligned else "Time (s)"


def name_unit(ax: Axes, data: Trials, neuron: int) -> None:
    name = neuron if data.unit_ids is None else data.unit_ids[neuron]
    ax.set_title(f"Unit {name}", size="medium", **LITERAL)


def expected_counts(expected: Any, data: Trials, neuron: int) -> np.ndarray:
    """One neuron's, scaled by each bin's exposure. Unobserved bins may hold anything."""
    if np.shape(expected) != data.shape:
        raise ValueError(f"expected has shape {np.shape(expected)}, but data has {data.shape}.")
    exposure = np.asarray(data.exposure[..., neuron])
    return np.where(exposure > 0, np.asarray(expected)[..., neuron], 0) * exposure


def by_bin(name: str, values: Any, data: Trials) -> np.ndarray:
    values = np.asarray(values)
    if values.shape[:2] != data.shape[:2]:
        raise ValueError(
            f"{name} has shape {values.shape}, but data has {len(data)} trials of "
            f"{data.num_bins} bins."
        )
    return values
