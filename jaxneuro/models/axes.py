"""Latents in a form that can be plotted and compared: along orthonormal axes of the neurons."""

import abc
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.data.trials import Trials
from jaxneuro.models.protocol import Model, checked
from jaxneuro.numerics.densities import safe_divide
from jaxneuro.numerics.linear import column_signs, sum_of_outer_products
from jaxneuro.numerics.moments import weighted_mean
from jaxneuro.numerics.programs import compiled

type Loadings = Float[Array, "neuron latent"]
type Latents = Float[Array, "trial time latent"]


class LinearReadoutModel(Model):
    """A model whose continuous latents reach the neurons through a matrix of loadings."""

    @abc.abstractmethod
    def _loadings(self, params: Any) -> tuple[Loadings, Float[Array, "latent latent"] | None]:
        """The loadings, and the latents' covariance if the parameters state one."""

    @abc.abstractmethod
    def _is_batch(self, params: Any) -> bool:
        """Whether they have an axis of restarts."""

    def _mean_latents(self, params: Any, data: Trials) -> Latents:
        return self.infer(params, data).mean

    def orthonormal_loadings(
        self, params: Any, data: Trials | None = None
    ) -> tuple[Loadings, Float[Array, " latent"]]:
        """Orthonormal directions of activity, and the shared variance along each, largest first.

        Only LFADS needs `data`, since it takes the variance from the factors that it infers.
        """
        self.check_params(params)
        if self._is_batch(params):
            raise ValueError("params holds a batch of fits. Take one with jn.best.")
        loadings, covariance = self._loadings(params)
        if covariance is None and data is None:
            raise ValueError(f"{type(self).__name__} needs data, to infer how its latents vary.")
        if covariance is None:
            covariance = _covariance(self._mean_latents(params, data), data)  # type: ignore[arg-type]
        return _principal_axes(loadings, covariance)

    @checked
    def trajectories(self, params: Any, data: Trials) -> Latents:
        """The posterior mean along `orthonormal_loadings`. The first few matter the most."""
        mean, (loadings, covariance) = self._mean_latents(params, data), self._loadings(params)
        covariance = _covariance(mean, data) if covariance is None else covariance
        return mean @ (loadings.T @ _principal_axes(loadings, covariance)[0])

    @checked
    def variance_explained(self, params: Any, data: Trials) -> Float[Array, " latent"]:
        """Each of those trajectories' share of all the variance that the latents explain."""
        variances = jnp.diagonal(_covariance(self.trajectories(params, data), data))
        return safe_divide(variances, variances.sum(), 0.0)


@compiled
def _covariance(latents: Latents, data: Trials) -> Float[Array, "latent latent"]:
    centered = latents - weighted_mean(latents, data.in_trial)[None, None]
    centered = jnp.where(data.in_trial[..., None], centered, 0)
    return sum_of_outer_products(centered, centered) / data.in_trial.sum()


@compiled
def _principal_axes(loadings: Loadings, covariance: Array) -> tuple[Loadings, Array]:
    """The eigenvectors of loadings @ covariance @ loadingsᵀ, found within the loadings' span."""
    span, coordinates = jnp.linalg.qr(loadings)
    variances, rotation = jnp.linalg.eigh(coordinates @ covariance @ coordinates.T)
    axes = span @ rotation[:, ::-1]
    return axes * column_signs(axes)[None], jnp.maximum(variances[::-1], 0)
