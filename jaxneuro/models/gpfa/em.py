"""One step of exact EM for GPFA.

Loadings, offset and noise have closed-form updates. The timescales have none, so they take one
scoring step on the likelihood itself, shortened until it gains (ECME). Neither part can lose.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.latents.gaussian_process.inference import Evidence, log_normalizer, posterior_moments
from jaxneuro.models.gpfa.observations import Observations
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.models.gpfa.spectrum import spectrum_of
from jaxneuro.models.gpfa.start import Training
from jaxneuro.numerics.linear import sum_of_outer_products

_SHORTEST_STEP = 1e-3


def em_step(params: GPFAParams, training: Training) -> tuple[GPFAParams, Float[Array, ""]]:
    """The updated parameters, and the log-likelihood of the old ones."""
    observations, size = training.observations, len(params.timescales)
    of_latents, means, squares = posterior_moments(
        params.timescales_in_bins, observations.evidence(params)
    )

    # Regress each neuron on the latents over the bins in which it was seen.
    num_seen = jnp.where(observations.num_seen > 0, observations.num_seen, 1)
    if observations.seen.ndim == 1:
        sums = jnp.outer(observations.seen, (means * observations.in_trial[..., None]).sum((0, 1)))
        squares = observations.seen[:, None, None] * squares[None]
    else:
        sums = sum_of_outer_products(observations.seen, means)
        squares = sum_of_outer_products(observations.seen, squares.reshape(*means.shape[:2], -1))
    averages = sums / num_seen[:, None]
    covariances = (
        squares.reshape(-1, size, size) / num_seen[:, None, None]
        - averages[:, :, None] * averages[:, None]
    )
    covariances = jnp.where(training.loaded[:, None, None], covariances, jnp.eye(size)[None])
    cross = (
        sum_of_outer_products(observations.centered, means) * (training.loaded / num_seen)[:, None]
    )
    loadings = jnp.linalg.solve(covariances, cross[..., None])[..., 0]
    unexplained = (observations.variance - (loadings * cross).sum(1)) * num_seen
    updated = GPFAParams(
        loadings,
        observations.mean - (loadings * averages).sum(1),
        jnp.maximum(unexplained / jnp.maximum(observations.num_entries, 1), training.floor),
        params.timescales,
        bin_width=params.bin_width,
    )
    factors = _timescale_factors(updated, observations)
    objective = of_latents + observations.noise_log_likelihood(params)
    return replace(updated, timescales=params.timescales * factors), objective


def _timescale_factors(params: GPFAParams, observations: Observations) -> Float[Array, " latent"]:
    timescales, num_bins = params.timescales_in_bins, observations.num_bins
    evidence = observations.evidence(params)

    def value_at(step: Array, timescales: Array, evidence: Evidence) -> Array:
        return log_normalizer(timescales * jnp.exp(step), evidence)

    value, slope = jax.value_and_grad(value_at)(jnp.zeros_like(timescales), timescales, evidence)
    precision = observations.mean_precision(evidence)
    information = jnp.diagonal(spectrum_of(timescales, precision).information())[-len(slope) :]
    step = slope / (num_bins * information + abs(slope) + 1)

    fixed_value, fixed_step, fixed = jax.lax.stop_gradient((value, step, (timescales, evidence)))
    rounding = 4 * jnp.finfo(value.dtype).eps * (abs(fixed_value) + num_bins)

    def loses(length: Array) -> Array:
        gains = value_at(length * fixed_step, *fixed) >= fixed_value - rounding
        return ~gains & (length > _SHORTEST_STEP)

    length = jax.lax.while_loop(loses, lambda length: length / 3, jnp.ones((), value.dtype))
    return jnp.exp(jnp.where(length > _SHORTEST_STEP, length, 0) * step)
