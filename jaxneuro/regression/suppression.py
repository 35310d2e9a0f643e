"""The expected effect of a neuron's own unknown spikes, where its filter is negative."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxneuro.regression.history import History

_REFRACTORY_LAGS = 8


class Suppression(NamedTuple):
    """What an unknown count in one of the last few bins does to its own neuron.

    A filter value h scales the rate by E[exp(h × count)] = exp(mean × (exp(h) − 1)). The features
    supply h × mean, which for a refractory neuron is far too low, and this adds the rest. Positive
    values stay linear, since a bursty filter would otherwise inflate a hidden neuron's rate.

    Attributes:
        known: The exposed share of each earlier bin, which is that times `observed`.
    """

    basis: Float[Array, "lag function"]
    mean_counts: Float[Array, " neuron"]
    observed: Float[Array, " neuron"]
    known: Float[Array, "lag bin #neuron"]

    def predictor(self, weights: Float[Array, "neuron function"]) -> Float[Array, "bin neuron"]:
        values = jnp.minimum(self.basis @ weights.T, 0)
        rest = (jnp.expm1(values) - values) * self.mean_counts[None]
        spared = rest * self.observed[None]
        if self.known.shape[-1] == 1:
            return rest.sum(0)[None] - self.known[..., 0].T @ spared
        return rest.sum(0)[None] - sum(
            each * row[None] for each, row in zip(self.known, spared, strict=True)
        )

    def derivatives(
        self, weights: Float[Array, "neuron function"]
    ) -> Float[Array, "bin own neuron"]:
        """Of `predictor`, in the weights."""
        rest = jnp.expm1(jnp.minimum(self.basis @ weights.T, 0)) * self.mean_counts[None]
        unknown = 1 - self.known * self.observed[None, None]
        return jnp.einsum("lbn,lf->bfn", unknown * rest[:, None], self.basis)


class Refractory(eqx.Module):
    """The first rows of the own-history basis, for `Suppression`."""

    basis: Float[Array, "lag function"]
    mean_counts: Float[Array, " neuron"]
    places: Int[Array, " bin"]

    @classmethod
    def of(cls, history: History | None) -> "Refractory | None":
        if history is None or history.own_basis is None:
            return None
        return cls(history.own_basis[:_REFRACTORY_LAGS], history.mean_counts, history.places)

    def known(
        self, exposure: Float[Array, "bin #neuron"], first: Array | int, size: int
    ) -> Float[Array, "lag size #neuron"]:
        bins, lags = first + jnp.arange(size)[None], 1 + jnp.arange(len(self.basis))[:, None]
        earlier = jnp.take(exposure, bins - lags, 0, mode="clip")
        return jnp.where((lags <= jnp.take(self.places, bins, mode="clip"))[..., None], earlier, 0)
