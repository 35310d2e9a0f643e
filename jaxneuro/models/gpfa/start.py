"""Where a GPFA fit begins: factor analysis, rotated so that each latent has its own timescale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxneuro.models.gpfa.observations import GaussianData
from jaxneuro.numerics.linear import definite_inverse
from jaxneuro.numerics.moments import dominant_timescales
from jaxneuro.numerics.sampling import draw

_LAG = 2
_FACTOR_STEPS = 10
_JITTER = 0.03
_CLEAR_CORRELATION = 0.1


class Factors(NamedTuple):
    """In standard units, with timescales in bins."""

    loadings: Float[Array, "neuron latent"]
    noise: Float[Array, " neuron"]
    timescales: Float[Array, " latent"]


def starting_factors(
    observations: GaussianData, loaded: Bool[Array, " neuron"], num_latents: int, key: PRNGKeyArray
) -> Factors:
    same, lagged = observations.correlation(0, loaded), observations.correlation(_LAG, loaded)
    # Distinct eigenvalues keep the start differentiable.
    spread = jnp.diag(1e-3 * jnp.linspace(0, 1, len(same)))
    values, vectors = jnp.linalg.eigh(same + lagged + spread)
    loadings = (
        vectors[:, -num_latents:] * jnp.sqrt(jnp.maximum(values[-num_latents:] - 1, 0.1) / 2)[None]
    )

    def regression(loadings: Array, noise: Array, prior: float) -> tuple[Array, Array]:
        scaled = loadings / noise[:, None]
        covariance = definite_inverse(prior * jnp.eye(num_latents) + scaled.T @ loadings)
        return scaled @ covariance, covariance

    def factor_step(_: int, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, covariance = regression(*factors, 1.0)
        cross = same @ weights
        loadings = cross @ definite_inverse(covariance + weights.T @ cross)
        return loadings, jnp.maximum(1 - (loadings * cross).sum(1), 0.1)

    start = (loadings, jnp.maximum(1 - (loadings**2).sum(1), 0.3))
    loadings, noise = jax.lax.fori_loop(0, _FACTOR_STEPS, factor_step, start)
    weights, _ = regression(loadings, noise, 0.01)
    correlations, rotation = jnp.linalg.eigh(
        weights.T @ lagged @ weights + spread[:num_latents, :num_latents]
    )
    projection = weights @ rotation * loaded[:, None]
    # One lag shows little of a latent that noise swamps, and then all lags must be pooled.
    timescales = jnp.where(
        correlations > _CLEAR_CORRELATION,
        _LAG / jnp.sqrt(-2 * jnp.log(jnp.clip(correlations, _CLEAR_CORRELATION, 0.95))),
        dominant_timescales(observations.centered @ projection, observations.in_trial),
    )

    # Drawn in float32, so that one key gives one start in any precision.
    draws = draw(jax.random.normal, key, (num_latents + 1, num_latents), jnp.float32)
    loadings = loadings @ (rotation + 3 * _JITTER * draws[1:])
    noise = jnp.where(loaded, noise, observations.variance)
    return Factors(loadings * loaded[:, None], noise, timescales * jnp.exp(10 * _JITTER * draws[0]))
