"""The M-step: the complete-data update, shortened until it raises the expected log joint."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxneuro.models.plds.bound import Change, Evaluation, Training
from jaxneuro.models.plds.information import readout_scoring, restricted
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.numerics import stacks

_SHORTEST_STEP = 1e-6


def maximized(at: Evaluation, training: Training) -> tuple[PLDSParams, Float[Array, ""]]:
    """The next parameters, and about what they gain.

    Without the prior, the dynamics and the initial mean take their closed-form updates, the
    covariances nearly so, and each neuron one Newton step.
    """
    change, products = _complete_data_step(at, training)
    gain = ravel_pytree(change)[0] @ ravel_pytree(at.slope)[0] / 2
    length = _longest_rise(*jax.lax.stop_gradient((at, training, change, products, gain)))
    return training.moved(at.params, _scaled(change, length)), length * gain


def _complete_data_step(at: Evaluation, training: Training) -> tuple[Change, Array]:
    """Also the expected products of what a transition regresses on: the state and the inputs."""
    moments, in_trial, slope = at.moments, training.in_trial, at.slope
    size, free = len(slope.dynamics), training.free(at.params)
    regressors = (
        jnp.concatenate([moments.mean[:, :-1], training.observations.inputs[:, 1:]])
        * in_trial[:, 1:]
    )
    spread = stacks.unpacked((moments.covariance[:, :-1] * in_trial[:, 1:]).sum((1, 2)))
    products = stacks.summed_outer(regressors, regressors).at[:size, :size].add(spread)
    ridge = jnp.diag(
        jnp.append(jnp.ones(size), training.prior.input_precision) + 1e-5 * jnp.diagonal(products)
    )
    curvature = restricted(products + ridge, jnp.append(free.dynamics[0], free.drive[0, 1:]))
    weights = jnp.linalg.solve(curvature, jnp.hstack([slope.dynamics, slope.drive[:, 1:]]).T).T
    num_trials, num_steps = in_trial[:, 0].sum(), in_trial[:, 1:].sum()
    extra = 1 + training.prior.pseudo_counts
    by_neuron = stacks.unpacked(
        stacks.summed_outer(stacks.packed_outer(at.regressors), at.expected)
    )
    by_neuron = by_neuron.at[:size, :size].add(at.weighted_covariance.T)
    change = Change(
        weights[:, :size],
        jnp.pad(weights[:, size:], ((0, 0), (1, 0))),
        2 * slope.dynamics_noise / (num_steps + extra),
        slope.initial_mean / (num_trials + extra),
        2 * slope.initial_covariance / (num_trials + extra),
        readout_scoring(at, training, by_neuron)(slope.readout),
    )
    return change, products


def _longest_rise(
    at: Evaluation, training: Training, change: Change, products: Array, gain: Array
) -> Array:
    """Every rise is a sum of changes, so it is resolved far below the rounding of the objective."""
    moments, observations, in_trial = at.moments, training.observations, training.in_trial
    size, root = len(at.model.root), at.model.root
    first, later, inputs = moments.noise[:, 0], moments.noise[:, 1:], observations.inputs
    num_trials, num_steps, identity = in_trial[:, 0].sum(), in_trial[:, 1:].sum(), jnp.eye(size)
    by_regressor = jnp.hstack([at.of_bound.dynamics, stacks.summed_outer(later, inputs[:, 1:])])

    def of_noise(change: Array, excess: Array, shifted: Array, count: Array) -> Array:
        """Σ E[w wᵀ] = count × I + excess grows by `shifted`, and the covariance by `change`."""
        growth = change + change @ change / 2
        values = jnp.linalg.eigvalsh(growth)
        inverse = jnp.linalg.inv(identity + growth)
        of_count = count * (values / (1 + values) - jnp.log1p(values)).sum()
        return (of_count + (inverse @ growth * excess).sum() - (inverse * shifted).sum()) / 2

    def rise(length: Array) -> Array:
        step = _scaled(change, length)
        weights = jnp.hstack([step.dynamics, step.drive[:, 1:]])
        shifted = weights @ (products @ weights.T - 2 * by_regressor.T)
        total = of_noise(step.dynamics_noise, 2 * at.of_bound.dynamics_noise, shifted, num_steps)
        pushes = (
            jnp.linalg.solve(at.model.chain.initial_root[..., 0], step.drive[:, 1:]) @ inputs[:, 0]
        )
        pushes = (pushes + step.initial_mean[:, None]) * in_trial[:, 0]
        total += of_noise(
            step.initial_covariance,
            2 * at.of_bound.initial_covariance,
            pushes @ (pushes - 2 * first).T,
            num_trials,
        )

        loadings, added = at.model.emissions.loadings, step.readout[:, :-1] @ root
        of_mean = stacks.mixed(added, moments.mean) + step.readout[:, -1:, None]
        table = stacks.quadratic_forms(loadings + added) - stacks.quadratic_forms(loadings)
        growth = jnp.where(
            at.expected > 0, of_mean + stacks.mixed(table, moments.covariance) / 2, 0
        )
        total += (observations.counts * of_mean - at.expected * jnp.expm1(growth)).sum()
        return total + training.log_prior(training.moved(at.params, step)) - at.log_prior

    rounding = 10 * jnp.finfo(gain.dtype).eps * (abs(at.log_prior) + 10)

    def falls(length: Array) -> Array:
        return (length > _SHORTEST_STEP) & ~(rise(length) >= 0.2 * length * gain - rounding)

    length = jax.lax.while_loop(falls, lambda length: length / 2, jnp.ones_like(gain))
    return jnp.where(length > _SHORTEST_STEP, length, 0)


def _scaled(change: Change, length: Array) -> Change:
    return jax.tree.map(lambda leaf: length * leaf, change)
