"""Where a PLDS fit begins: the values' covariances at short lags, less their private noise."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxneuro.latents.linear_dynamics.stationary import Square, stationary_covariance
from jaxneuro.models.continuous.elbo import deviations, starting_readout
from jaxneuro.models.plds.objective import PLDSObjective
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.numerics import stacks
from jaxneuro.numerics.densities import positive
from jaxneuro.numerics.linear import symmetric
from jaxneuro.numerics.moments import dominant_timescales
from jaxneuro.numerics.sampling import draw

_LAGS = 4
_JITTER = 0.3
_LEAST_PERSISTENCE = 0.9


def starting_params(objective: PLDSObjective, num_latents: int, key: PRNGKeyArray) -> PLDSParams:
    observations, likelihood = objective.observations, objective.likelihood
    (residuals, means), identity = deviations(observations, likelihood), jnp.eye(num_latents)
    residuals *= objective.loaded[:, None, None]
    variances = likelihood.variance(means, None)
    totals = observations.exposure.sum((1, 2)) * variances + 1
    num_bins, length = objective.in_trial.sum(), residuals.shape[1]

    # Each neuron is scaled so that its noise has variance 1.
    def covariance(lag: int) -> Array:
        products = stacks.summed_outer(residuals[:, lag:], residuals[:, : length - lag])
        return products / jnp.sqrt(jnp.outer(totals, totals))

    lagged = jnp.stack([covariance(lag) for lag in range(min(_LAGS, length))])
    # Distinct eigenvalues keep the start differentiable.
    spread = jnp.linspace(0, 1e-3, len(means))
    shared = (symmetric(lagged.sum(0)) - jnp.diag(1 - spread)) / len(lagged)
    values, vectors = jnp.linalg.eigh(shared)
    values, vectors = jnp.maximum(values[-num_latents:], 0.01), vectors[:, -num_latents:]
    loadings = vectors * jnp.sqrt(values[None] * num_bins / totals[:, None]) * variances[:, None]

    # Drawn in float32, so that one key gives one start in any precision.
    draws = draw(jax.random.normal, key, (len(means) + num_latents, num_latents), jnp.float32)
    shrinkage = totals / (totals + num_latents)
    typical = jnp.sqrt((loadings**2).mean(1, keepdims=True))
    loadings = (loadings + _JITTER * draws[num_latents:] * typical) * shrinkage[:, None]

    directions = vectors / jnp.sqrt(values)[None]
    turning = directions.T @ lagged.sum(0) @ directions / max(sum(range(len(lagged))), 1)
    turning += 0.01 * _JITTER * draws[:num_latents]
    turning = (turning - turning.T) / 4
    series = stacks.mixed(vectors.T / jnp.sqrt(totals)[None], residuals).T
    timescale = dominant_timescales(series, objective.in_trial).min()
    persistence = jnp.maximum(jnp.exp(-1 / timescale), _LEAST_PERSISTENCE)
    turning *= (1 - persistence) / (1 - _LEAST_PERSISTENCE)
    dynamics = persistence * jnp.linalg.solve(identity - turning, identity + turning)
    params = PLDSParams(
        dynamics,
        (1 - persistence**2) * identity,
        **starting_readout(objective, loadings, means),
        input_weights=jnp.zeros((num_latents, objective.inputs.shape[-1])),
        bin_width=likelihood.bin_width,
    )
    return objective.completed(_in_frozen_basis(params, objective.frozen, key))


def _in_frozen_basis(params: PLDSParams, frozen: dict[str, Array], key: PRNGKeyArray) -> PLDSParams:
    """Frozen dynamics fix the basis of the latents, and the loadings must start in line with it."""
    noise = frozen.get("dynamics_noise", params.dynamics_noise)
    if "dynamics" in frozen:
        root = jnp.linalg.cholesky(stationary_covariance(frozen["dynamics"], noise)[0])
        inverse = jnp.linalg.inv(root)
        rotation = _closest_rotation(params.dynamics, inverse @ frozen["dynamics"] @ root, key)
        return replace(params.in_basis(rotation @ inverse), dynamics_noise=noise)
    if "dynamics_noise" in frozen:
        return params.in_basis(
            jnp.linalg.cholesky(params.dynamics_noise) @ jnp.linalg.inv(jnp.linalg.cholesky(noise))
        )
    return params


def _closest_rotation(source: Square, target: Square, key: PRNGKeyArray) -> Square:
    """The orthogonal R for which Rᵀ source R turns most like `target`, from several starts."""
    source, target = (
        (a - a.T) / positive(jnp.linalg.norm(a - a.T + 1e-6)) for a in (source, target)
    )

    def improve(_: int, rotation: Square) -> Square:
        rotation = rotation + source @ rotation @ target.T / 2
        return (rotation + jnp.linalg.inv(rotation).T) / 2

    starts = jax.random.orthogonal(key, len(source), (8,), jnp.float32).astype(source.dtype)
    rotations = jax.lax.fori_loop(
        0, 200, lambda i, each: jax.vmap(improve, (None, 0))(i, each), starts
    )
    return rotations[(rotations.mT @ source @ rotations * target[None]).sum((1, 2)).argmax()]
