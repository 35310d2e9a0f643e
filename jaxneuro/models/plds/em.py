"""The M-step: the complete-data update, shortened until it raises the expected log joint."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxneuro.latents.linear_dynamics.information import complete_data_step, expected_rise
from jaxneuro.latents.sites import Emissions, Pass
from jaxneuro.models.continuous.elbo import Change, Expansion, weighted_covariances, with_ones
from jaxneuro.models.plds.objective import PLDSObjective, whitened_covariance
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.numerics import stacks
from jaxneuro.solvers.line_search import backtrack, rounding, scaled


def m_step(
    objective: PLDSObjective, at: Expansion, emissions: Emissions, result: Pass
) -> tuple[PLDSParams, Float[Array, ""]]:
    """The next parameters, and about what they gain.

    Without the prior, the dynamics and the initial mean take their closed-form updates, the
    covariances nearly so, and each neuron one Newton step.
    """
    moments, size = result.moments, len(at.smoother.root)
    of_prior, products = complete_data_step(
        moments, at.gradient.prior, objective.free_in_prior(at.params), objective.dynamics_data
    )
    by_neuron = stacks.summed_outer(stacks.packed_outer(with_ones(moments.mean)), result.precision)
    by_neuron = stacks.unpacked(by_neuron).at[:size, :size].add(weighted_covariances(result).T)
    change = objective.readout_scoring(at, by_neuron, whitened_covariance(at))(
        at.gradient._replace(prior=of_prior)
    )
    change = objective.effect_scoring(at, latents_seen=True)(change)
    gain = ravel_pytree(change)[0] @ ravel_pytree(at.gradient)[0] / 2
    length = _longest_rise(
        *jax.lax.stop_gradient((objective, at, emissions, result, change, products, gain))
    )
    return objective.moved(at.params, scaled(change, length)), length * gain


def _longest_rise(
    objective: PLDSObjective,
    at: Expansion,
    emissions: Emissions,
    result: Pass,
    change: Change,
    products: Array,
    gain: Array,
) -> Array:
    """Every rise is a sum of changes, so it is resolved far below the rounding of the objective."""
    moments, root = result.moments, at.smoother.root
    before = emissions.expected_log_prob(result.mean, result.variance)
    # The entries' rounding errors are independent, and the prior's terms few.
    error = rounding(jnp.linalg.norm(before.ravel()), 0) + rounding(at.log_prior, 10)

    def rises(length: Array) -> Array:
        step = scaled(change, length)
        moved = objective.moved_readout(at.params, step)
        emissions = moved.emissions(
            objective.likelihood, objective.observations, objective.inputs, root
        )
        after = emissions.expected_log_prob(*emissions.predictor(moments))
        rise = (after - before).sum() + objective.log_prior(objective.moved(at.params, step))
        rise += expected_rise(
            at.smoother.chain,
            moments,
            at.statistics.gradient.prior,
            step.prior,
            products,
            objective.dynamics_data,
        )
        return rise - at.log_prior >= 0.2 * length * gain - 16 * error

    return backtrack(rises, jnp.ones_like(gain))
