"""One step of exact EM for Gaussian GPFA.

Loadings, offset and noise have closed-form updates. The timescales and any known effects have none,
so they take one scoring step on the likelihood itself, shortened until it gains (ECME). Neither
part can lose.
"""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.latents.gaussian_process.inference import posterior_moments
from jaxneuro.models.gpfa.marginal import MarginalLikelihood
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.solvers.quasi_newton import uphill


def em_step(
    objective: MarginalLikelihood, params: GPFAParams
) -> tuple[GPFAParams, Float[Array, ""]]:
    """The updated parameters, and the objective of the old ones."""
    updated, value = _closed_form_update(objective, params.standardized(objective.units))
    point = objective.point_of(updated)
    at = objective.evaluate(point, None, 0)
    rest = {"log_timescales": at.gradient.log_timescales, "weights": at.gradient.weights}
    zeros = objective.no_change(point)
    step = at.precondition(zeros._replace(**rest))
    change = zeros._replace(log_timescales=step.log_timescales, weights=step.weights)
    point = uphill(objective, point, at, change)
    # The noise goes round the point, where it would have no derivative at its floor.
    return replace(objective.standard(point), noise=updated.noise).in_own_units(
        objective.units
    ), value


def _closed_form_update(
    objective: MarginalLikelihood, params: GPFAParams
) -> tuple[GPFAParams, Array]:
    observations = objective.observations.without_effects(params, objective.inputs)
    size, loaded, frozen = len(params.timescales), objective.loaded, objective.frozen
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
    cross = sum_of_outer_products(observations.centered, means) / num_seen[:, None]
    # A frozen offset leaves this much of the mean for the latents to explain.
    level = observations.mean - frozen["offset"] if "offset" in frozen else jnp.zeros(len(cross))
    if "offset" in frozen:
        covariances += averages[:, :, None] * averages[:, None]
        cross += level[:, None] * averages
    solvable = jnp.where(loaded[:, None, None], covariances, jnp.eye(size)[None])
    loadings = jnp.linalg.solve(solvable, (cross * loaded[:, None])[..., None])[..., 0]
    loadings = frozen.get("loadings", loadings)
    explained = (loadings * (2 * cross - (covariances * loadings[:, None]).sum(-1))).sum(1)
    unexplained = (observations.variance + level**2 - explained) * num_seen
    updates = {
        "loadings": loadings,
        "offset": observations.mean - (loadings * averages).sum(1),
        "noise": jnp.maximum(
            unexplained / jnp.maximum(observations.num_entries, 1), objective.floor
        ),
    }
    value = of_latents + observations.noise_log_likelihood(params) + objective.log_prior(params)
    return replace(params, **updates | frozen), value
