"""Where a GPFA fit begins: factor analysis, rotated so that each latent has its own timescale."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxneuro.models.gpfa.observations import Observations
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.numerics.densities import safe_divide
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.numerics.moments import dominant_timescales, repeats_earlier
from jaxneuro.numerics.sampling import draw

_LAG = 2
_FACTOR_STEPS = 10
_JITTER = 0.03
_CLEAR_CORRELATION = 0.1


class Training(NamedTuple):
    """The training data in standard units, where a fit works, so that its own do not matter.

    Attributes:
        level, scale: Each neuron's mean and standard deviation. One that never varies has the
            others' typical scale.
        floor: The least noise variance.
        loaded: False for a neuron whose loadings are held at zero, because it is constant or
            repeats an earlier one. A latent would otherwise be spent on predicting the copy.
    """

    observations: Observations
    level: Float[Array, " neuron"]
    scale: Float[Array, " neuron"]
    floor: Float[Array, " neuron"]
    loaded: Bool[Array, " neuron"]

    @property
    def log_jacobian(self) -> Float[Array, ""]:
        """What a log-likelihood gains in the data's own units."""
        return -self.observations.num_entries @ jnp.log(self.scale)

    def standardized(self, params: GPFAParams) -> GPFAParams:
        gain = 1 / self.scale
        loadings, offset = params.loadings * gain[:, None], (params.offset - self.level) * gain
        noise = params.noise * gain * gain
        return GPFAParams(loadings, offset, noise, params.timescales, bin_width=params.bin_width)

    def in_own_units(self, params: GPFAParams) -> GPFAParams:
        return replace(
            params,
            loadings=params.loadings * self.scale[:, None],
            offset=self.level + params.offset * self.scale,
            noise=params.noise * self.scale**2,
        )


def training_of(observations: Observations, variance_floor: Array) -> Training:
    variance, level = observations.variance, observations.mean
    varies = variance > (2 * jnp.finfo(level.dtype).eps * level) ** 2
    typical = safe_divide(jnp.where(varies, variance, 0).sum(), varies.sum(), 1.0)
    scale = jnp.sqrt(jnp.where(varies, variance, typical))
    gain = 1 / scale
    standard = observations._replace(
        centered=observations.centered * gain[None, None],
        mean=jnp.zeros_like(level),
        variance=variance * gain * gain,
    )
    training = Training(
        standard, level, scale, jnp.broadcast_to(variance_floor, level.shape), varies
    )
    return training._replace(loaded=varies & ~repeats_earlier(_correlation(training, 0)))


def starting_params(
    training: Training, num_latents: int, bin_width: float, key: PRNGKeyArray
) -> GPFAParams:
    same, lagged = _correlation(training, 0), _correlation(training, _LAG)
    # Distinct eigenvalues keep the start differentiable.
    spread = jnp.diag(1e-3 * jnp.linspace(0, 1, len(same)))
    values, vectors = jnp.linalg.eigh(same + lagged + spread)
    loadings = (
        vectors[:, -num_latents:] * jnp.sqrt(jnp.maximum(values[-num_latents:] - 1, 0.1) / 2)[None]
    )

    def regression(loadings: Array, noise: Array, prior: float) -> tuple[Array, Array]:
        scaled = loadings / noise[:, None]
        covariance = jnp.linalg.inv(prior * jnp.eye(num_latents) + scaled.T @ loadings)
        return scaled @ covariance, covariance

    def factor_step(_: int, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, covariance = regression(*factors, 1.0)
        cross = same @ weights
        loadings = cross @ jnp.linalg.inv(covariance + weights.T @ cross)
        return loadings, jnp.maximum(1 - (loadings * cross).sum(1), 0.1)

    start = (loadings, jnp.maximum(1 - (loadings**2).sum(1), 0.3))
    loadings, noise = jax.lax.fori_loop(0, _FACTOR_STEPS, factor_step, start)
    weights, _ = regression(loadings, noise, 0.01)
    correlations, rotation = jnp.linalg.eigh(
        weights.T @ lagged @ weights + spread[:num_latents, :num_latents]
    )
    projection = weights @ rotation * training.loaded[:, None]
    observations = training.observations
    # One lag shows little of a latent that noise swamps, and then all lags must be pooled.
    timescales = jnp.where(
        correlations > _CLEAR_CORRELATION,
        _LAG / jnp.sqrt(-2 * jnp.log(jnp.clip(correlations, _CLEAR_CORRELATION, 0.95))),
        dominant_timescales(observations.centered @ projection, observations.in_trial),
    )

    # Drawn in float32, so that one key gives one start in any precision.
    draws = draw(jax.random.normal, key, (num_latents + 1, num_latents), jnp.float32)
    loadings = loadings @ (rotation + 3 * _JITTER * draws[1:])
    variance = jnp.where(training.loaded, noise, training.observations.variance)
    return GPFAParams(
        loadings * training.loaded[:, None],
        training.observations.mean,
        jnp.maximum(variance, training.floor),
        timescales * jnp.exp(10 * _JITTER * draws[0]) * bin_width,
        bin_width=bin_width,
    )


def _correlation(training: Training, lag: int) -> Float[Array, "neuron neuron"]:
    """Symmetrised, and shrunk towards zero where entries are missing."""
    observations = training.observations
    later = observations.centered[:, lag:]
    products = sum_of_outer_products(observations.centered[:, : later.shape[1]], later)
    squares = (observations.centered**2).sum((0, 1))
    weights = training.loaded * jax.lax.rsqrt(jnp.where(training.loaded, squares, 1))
    return (products + products.T) / 2 * weights[:, None] * weights[None]
