"""Priors on a GLM's weights. All but the default are in the user's own units. The bias is free.

A strength is one number, one for each weight, one for each neuron, or `(weight, neuron)`. A block
is a named feature group, one source's coupling filter, or the own-history filter.
"""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxneuro.data.checks import check_at_least, check_size
from jaxneuro.models.checks import check_broadcasts
from jaxneuro.numerics.densities import safe_log
from jaxneuro.numerics.tracing import as_float

type Weights = Float[Array, " weight"]
type Blocks = Int[np.ndarray, " weight"]


class Prior(eqx.Module):
    """A prior on some of each neuron's weights."""

    @abc.abstractmethod
    def log_density(
        self, weights: Weights, blocks: Blocks, neuron: Array, num_neurons: int
    ) -> Array:
        """One neuron's log density, constants included, less any term that has a kink."""

    def start(self, shape: tuple[int, ...]) -> Float[Array, "weight neuron"]:
        """Weights at which the density is positive."""
        return jnp.zeros(shape)


class Ridge(Prior):
    """−½ precision ‖w‖²: each weight is Normal(0, 1 / precision)."""

    precision: Float[Array, "*#weight_neuron"] = eqx.field(converter=as_float, default=1.0)

    def __check_init__(self) -> None:
        check_at_least("precision", self.precision, 0)

    def log_density(
        self, weights: Weights, blocks: Blocks, neuron: Array, num_neurons: int
    ) -> Array:
        precision = spread("precision", self.precision, len(weights), num_neurons)[:, neuron]
        return (safe_log(precision / (2 * math.pi), 0) - precision * weights**2).sum() / 2


class StandardRidge(Ridge):
    """A ridge on weights as a fit holds them, which for real values is in standard units."""


class WeakRidge(eqx.Module):
    """The default: a ridge that follows each feature's own size, so that units do not matter.

    The size is that of the feature's large departures from its mean, √(Σ x⁴ / Σ x²): about 1 for a
    rare event, and 1.7 standard deviations for a Gaussian. Predictions extrapolate an input by as
    much as its training range, and no further.

    Args:
        deviation: The prior standard deviation of what such a departure adds to the linear
            predictor. For real values it is in standard deviations of the neuron.
    """

    deviation: Float[Array, ""] = eqx.field(converter=as_float, default=2.0)

    def __check_init__(self) -> None:
        check_at_least("deviation", self.deviation, 0, strictly=True)

    def for_sizes(self, sizes: Float[Array, "weight #neuron"]) -> Ridge:
        return StandardRidge((sizes / self.deviation) ** 2)


class Smooth(Prior):
    """−½ precision ‖differences of w‖², between neighbours within a block. It is improper.

    Args:
        order: 1 penalises slope, and 2 curvature.
        cyclic: Whether a block's last weight neighbours its first.
    """

    precision: Float[Array, "*#weight_neuron"] = eqx.field(converter=as_float, default=1.0)
    order: int = eqx.field(static=True, default=1)
    cyclic: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_at_least("precision", self.precision, 0)
        check_size("order", self.order)

    def log_density(
        self, weights: Weights, blocks: Blocks, neuron: Array, num_neurons: int
    ) -> Array:
        precision = spread("precision", self.precision, len(weights), num_neurons)[:, neuron]
        first, stop = (np.searchsorted(blocks, blocks, side) for side in ("left", "right"))
        position = np.arange(len(blocks))
        following = np.where(position + 1 < stop, position + 1, first)
        for _ in range(self.order):
            weights = weights[following] - weights
        inside = self.cyclic | (position + self.order < stop)
        return -(precision * weights**2 * inside).sum() / 2


class Lasso(Prior):
    """−strength ‖w‖₁, which sets weak weights to exactly zero."""

    strength: Float[Array, "*#weight_neuron"] = eqx.field(converter=as_float, default=1.0)

    def __check_init__(self) -> None:
        check_at_least("strength", self.strength, 0)

    def strengths(self, blocks: Blocks, num_neurons: int) -> Float[Array, "weight neuron"]:
        return spread("strength", self.strength, len(blocks), num_neurons)

    def log_density(
        self, weights: Weights, blocks: Blocks, neuron: Array, num_neurons: int
    ) -> Array:
        return safe_log(self.strengths(blocks, num_neurons)[:, neuron] / 2, 0).sum()


class GroupLasso(Lasso):
    """−strength Σ ‖block‖₂, which sets weak blocks to exactly zero.

    Where `strength` varies within a block, the block has its mean.
    """

    def strengths(self, blocks: Blocks, num_neurons: int) -> Float[Array, "weight neuron"]:
        strengths = super().strengths(blocks, num_neurons)
        sums = jnp.zeros((blocks[-1] + 1, num_neurons)).at[blocks].add(strengths)
        return sums[blocks] / np.bincount(blocks)[blocks, None]

    def log_density(
        self, weights: Weights, blocks: Blocks, neuron: Array, num_neurons: int
    ) -> Array:
        # In d dimensions, exp(−s ‖w‖) integrates to 2 π^(d/2) Γ(d) / (Γ(d/2) s^d).
        sizes = np.bincount(blocks)[blocks]
        logs = [
            math.log(2 * math.pi ** (d / 2)) + math.lgamma(d) - math.lgamma(d / 2) for d in sizes
        ]
        scales = jnp.asarray(np.exp(-np.array(logs) / sizes), weights.dtype)
        return safe_log(self.strengths(blocks, num_neurons)[:, neuron] * scales, 0).sum()


class Distribution(Prior):
    """A smooth TensorFlow Probability distribution.

    One over scalars broadcasts against `(weight, neuron)`. One over vectors covers a neuron's
    weights, and may have a batch axis of neurons.
    """

    distribution: Any

    @jax.numpy_rank_promotion("allow")  # TensorFlow Probability relies on it.
    def log_density(
        self, weights: Weights, blocks: Blocks, neuron: Array, num_neurons: int
    ) -> Array:
        distribution = self.distribution
        values = weights.astype(distribution.dtype)
        if len(distribution.event_shape):
            terms = jnp.atleast_2d(distribution.log_prob(values))
        else:
            terms = distribution.log_prob(values[:, None])
        check_broadcasts("The prior's batch", terms, (len(terms), num_neurons), "(weight, neuron)")
        return jnp.broadcast_to(terms.sum(0), num_neurons)[neuron].astype(weights.dtype)

    @jax.numpy_rank_promotion("allow")
    def start(self, shape: tuple[int, ...]) -> Float[Array, "weight neuron"]:
        distribution, zeros = self.distribution, jnp.zeros(shape, self.distribution.dtype)
        if len(distribution.event_shape):
            return zeros
        try:
            return jnp.where(jnp.isfinite(distribution.log_prob(zeros)), 0, distribution.mean())
        except NotImplementedError:
            return zeros


def spread(
    name: str, values: Array, num_weights: int, num_neurons: int
) -> Float[Array, "weight neuron"]:
    """A strength for each weight of each neuron."""
    if values.shape == (num_weights,) and num_weights > 1:
        if num_weights == num_neurons:
            raise ValueError(
                f"{name} has {num_weights} values, and there are as many weights as neurons. "
                f"Give {name}[:, None] for one by weight, or {name}[None] for one by neuron."
            )
        values = values[:, None]
    check_broadcasts(name, values, (num_weights, num_neurons), "(weight, neuron)")
    return jnp.broadcast_to(values, (num_weights, num_neurons))
