"""Which prior falls on which rows of the weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxneuro.models.glm.priors import (
    Distribution,
    GroupLasso,
    Lasso,
    Prior,
    Ridge,
    StandardRidge,
    WeakRidge,
)
from jaxneuro.regression.objective import SmoothPrior
from jaxneuro.regression.sparsity import Sparsity

type Priors = dict[str, list[Prior | WeakRidge]]


class Group(NamedTuple):
    """Consecutive rows of the weights, in equal blocks."""

    name: str
    start: int
    stop: int
    block_size: int


class PlacedPriors(SmoothPrior):
    """Each prior, with the range of rows that it covers. Their log densities add.

    Weights come in a fit's `units`, and each density is that of weights in the data's own.
    """

    priors: list[Prior]
    ranges: tuple[tuple[int, int], ...] = eqx.field(static=True)
    groups: tuple[Group, ...] = eqx.field(static=True)
    num_neurons: int = eqx.field(static=True)
    units: Float[Array, "neuron feature"] | None

    @property
    def blocks(self) -> Int[np.ndarray, " feature"]:
        """For each row, the first row of its block."""
        rows = [
            np.arange(group.stop - group.start) // group.block_size * group.block_size + group.start
            for group in self.groups
        ]
        return np.concatenate(rows)

    @property
    def is_separable(self) -> bool:
        return all(isinstance(prior, Ridge | Lasso) for prior in self.priors)

    def _placed(self) -> list[tuple[Prior, slice]]:
        return [(prior, slice(*rows)) for prior, rows in zip(self.priors, self.ranges, strict=True)]

    def __call__(self, weights: Float[Array, " feature"], neuron: Int[Array, ""]) -> Array:
        def term(prior: Prior, rows: slice) -> Array:
            rest = self.blocks[rows], neuron, self.num_neurons
            if self.units is None:
                return prior.log_density(weights[rows], *rest)
            units = self.units[neuron, rows]
            if isinstance(prior, StandardRidge):
                return prior.log_density(weights[rows], *rest) - jnp.log(units).sum()
            return prior.log_density(weights[rows] * units, *rest)

        return jnp.stack([term(*placed) for placed in self._placed()]).sum()

    def start(self) -> Float[Array, "neuron feature"]:
        weights = jnp.zeros((len(self.blocks), self.num_neurons))
        for prior, rows in self._placed():
            weights = weights.at[rows].add(prior.start((len(weights[rows]), self.num_neurons)))
        return weights.T if self.units is None else weights.T / self.units

    def sparsity(self, num_coefficients: int) -> Sparsity | None:
        lassos = [(prior, rows) for prior, rows in self._placed() if isinstance(prior, Lasso)]
        if not lassos:
            return None
        strengths = jnp.zeros((2, self.num_neurons, num_coefficients))
        for prior, rows in lassos:
            added = prior.strengths(self.blocks[rows], self.num_neurons).T
            added *= 1 if self.units is None else self.units[:, rows]
            strengths = strengths.at[int(isinstance(prior, GroupLasso)), :, rows].add(added)
        blocks = np.r_[self.blocks, len(self.blocks) : num_coefficients]
        return Sparsity(strengths[0], strengths[1], jnp.tile(blocks, (self.num_neurons, 1)))


def as_priors(prior: Any) -> Priors:
    """Lists of priors by group name, where "" names all the weights."""

    def listed(given: Any) -> list[Prior | WeakRidge]:
        if given is None:
            return []
        if isinstance(given, list | tuple):
            return [one for item in given for one in listed(item)]
        if isinstance(given, Prior | WeakRidge):
            return [given]
        if hasattr(given, "log_prob"):
            return [Distribution(given)]
        raise TypeError(
            f"prior holds {given!r}. Give a prior such as jn.Ridge(1.0), a TensorFlow Probability "
            "distribution, a list of them, or a dict of those by group."
        )

    by_group = prior if isinstance(prior, Mapping) else {"": prior}
    return {name: listed(given) for name, given in by_group.items()}


def with_rows(
    priors: Priors, groups: tuple[Group, ...]
) -> list[tuple[Prior | WeakRidge, tuple[int, int]]]:
    """Each prior, and the range of rows that it covers."""
    ranges = {group.name: (group.start, group.stop) for group in groups}
    for name in priors.keys() - ranges.keys() - {""}:
        raise ValueError(f"prior names the group {name!r}, but the groups are {list(ranges)}.")
    if not groups:
        return []
    ranges[""] = (0, groups[-1].stop)
    return [(prior, ranges[name]) for name, listed in priors.items() for prior in listed]


def place(
    priors: Priors, groups: tuple[Group, ...], num_neurons: int, sizes: Any, units: Any
) -> PlacedPriors | None:
    """`sizes`, of the features, are needed only by a `WeakRidge`."""
    if not (placed := with_rows(priors, groups)):
        return None
    sized = [
        prior.for_sizes(sizes[slice(*rows)]) if isinstance(prior, WeakRidge) else prior
        for prior, rows in placed
    ]
    return PlacedPriors(sized, tuple(rows for _, rows in placed), groups, num_neurons, units)
