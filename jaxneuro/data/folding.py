"""Fold unequal trials into short rows, so that a fit spends little on padding.

Each trial takes as many consecutive rows as it needs. Whatever treats bins one by one can take the
rows for trials. Whatever passes messages in time follows their `links`.
"""

from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxneuro.data.blocks import known_lengths, stretches
from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import is_divided, is_traced, to_device, to_host

_LEAST_BINS = 2**13
_ROW_LENGTHS = np.array([8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512])


class Links(eqx.Module):
    """How each row lies in its trial.

    Attributes:
        continues: Whether it is of the same trial as the row before.
        places: Where in that trial it begins.
        num_linked: The rows after this many are whole trials.
    """

    continues: Bool[Array, " row"]
    places: Int[Array, " row"]
    num_linked: int = eqx.field(static=True)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class Folded(Trials):
    """Rows, as a fit's steps see them."""

    links: Links | None = None  # type: ignore[misc]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple]:
        leaves, static = super().tree_flatten_with_keys()
        return [*leaves, (jax.tree_util.GetAttrKey("links"), self.links)], static

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: Any) -> "Folded":
        *own, links = leaves
        return cls(**vars(Trials.tree_unflatten(static, own)), links=links)


def folded(data: Trials, *, row_cost: float = 8, step_cost: float = 8) -> Trials:
    """The rows, or the data as they are if padding is under half of them, or is not yet known.

    The costs are those of linking two rows, and of a step along all rows, in bins' worth.
    """
    lengths, size = known_lengths(data), data.num_trials * data.num_bins
    if size < max(_LEAST_BINS, 2 * lengths.sum()) or is_divided(data.counts):
        return data
    trials = np.arange(len(lengths))
    return _rows(data, trials, 0 * trials, lengths, row_cost, step_cost)


def folded_around_gaps(
    data: Trials, *, row_cost: float, step_cost: float, most_cost: float
) -> Trials:
    """Rows that leave out the bins in which nothing is observed, and so need no mask by entry.

    Data with other missing entries, or whose rows would cost over `most_cost`, stay as they are.
    """
    if is_traced(data.mask, data.ragged_lengths) or is_divided(data.counts):
        return data
    mask = to_host(data.mask)
    bins, neurons = mask.any(-1), mask.any((0, 1))
    if mask.sum() != bins.sum() * neurons.sum():
        return data
    trials, edges = np.nonzero(np.diff(bins, prepend=False, append=False))
    runs = trials[::2], edges[::2], edges[1::2] - edges[::2]
    if _costs(runs[2], row_cost, step_cost).min() > most_cost:
        return data
    rows = _rows(replace(data, mask=None), *runs, row_cost, step_cost)
    return replace(rows, mask=to_device(neurons, bool))


def _rounded_up(table: Int[np.ndarray, "field row"]) -> Int[np.ndarray, "field more"]:
    """With a few empty rows, so that like data sets share their compiled programs."""
    size = table.shape[1]
    return np.pad(table, ((0, 0), (0, -size % 2 ** max(size.bit_length() - 4, 0))))


def _costs(lengths: np.ndarray, row_cost: float, step_cost: float) -> np.ndarray:
    num_rows = (-(-lengths[None] // _ROW_LENGTHS[:, None])).sum(1)
    return num_rows * (_ROW_LENGTHS + row_cost) + step_cost * _ROW_LENGTHS


def _rows(
    data: Trials,
    trials: Int[np.ndarray, " run"],
    starts: Int[np.ndarray, " run"],
    lengths: Int[np.ndarray, " run"],
    row_cost: float,
    step_cost: float,
) -> Folded:
    width = _ROW_LENGTHS[_costs(lengths, row_cost, step_cost).argmin()]
    numbers = -(-lengths // width)
    runs = np.repeat(np.arange(len(lengths)), numbers)
    within = width * (np.arange(len(runs)) - (numbers.cumsum() - numbers)[runs])
    sources = trials[runs]
    fields = [sources, starts[runs] + within, np.minimum(lengths[runs] - within, width)]
    table = np.stack([*fields, np.diff(sources, prepend=-1) == 0])
    linked = np.bincount(sources)[sources] > 1
    parts = [_rounded_up(table[:, chosen]) for chosen in (linked, ~linked)]
    sources, places, sizes, continues = np.hstack(parts)
    bare = replace(data, labels=None, overlap_starts=None)
    rows = stretches(bare, sources, places, sizes, int(width))
    links = Links(to_device(continues, bool), to_device(places, np.int32), parts[0].shape[1])
    return Folded(**vars(rows), links=links)
