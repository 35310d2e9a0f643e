"""The default GPFA fit: L-BFGS on the exact likelihood, starting from Fisher scoring.

EM creeps because mixing the latents barely changes the likelihood. The Fisher information knows
that, and takes long steps there.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.models.gpfa.spectrum import spectrum_of
from jaxneuro.models.gpfa.start import Training
from jaxneuro.solvers import lbfgs

_MEMORY = 8


class Point(NamedTuple):
    """Free of units and bounds. noise = floor × cosh²(excess), smooth at the floor."""

    loadings: Float[Array, "neuron latent"]
    offset: Float[Array, " neuron"]
    excess: Float[Array, " neuron"]
    log_timescales: Float[Array, " latent"]

    def params(self, training: Training, bin_width: float) -> GPFAParams:
        return GPFAParams(
            self.loadings * training.loaded[:, None],
            self.offset,
            training.floor * jnp.cosh(self.excess) ** 2,
            jnp.exp(self.log_timescales) * bin_width,
            bin_width=bin_width,
        )


def point_of(params: GPFAParams, training: Training) -> Point:
    # Exactly at the floor the gradient is zero, and the noise could never leave.
    above = jnp.maximum(params.noise / training.floor, 1 + 1e-6)
    return Point(
        params.loadings * training.loaded[:, None],
        params.offset,
        jnp.arccosh(jnp.sqrt(above)),
        jnp.log(params.timescales_in_bins),
    )


def start_search(point: Point) -> lbfgs.Search:
    return lbfgs.start_search(point, len(ravel_pytree(point)[0]), _MEMORY)


def try_step(search: lbfgs.Search, training: Training) -> lbfgs.Search:
    """Evaluate one point, and move there if it is better."""
    flat, unravel = ravel_pytree(search.point)
    tried = unravel(flat + search.step)
    value, slope = value_and_slope(tried, training)
    scoring = fisher_scoring(tried, slope, training)

    def bounded(direction: Array) -> Array:
        ahead = unravel(direction)
        return jnp.concatenate([ahead.log_timescales, ahead.excess])

    size = abs(search.value) + training.observations.num_seen.sum()
    resolution = 20 * jnp.finfo(value.dtype).eps * size
    return lbfgs.after_trying(
        search,
        tried,
        value,
        ravel_pytree(slope)[0],
        precondition=lambda gradient: ravel_pytree(scoring(unravel(gradient)))[0],
        longest_length=lambda direction: 1 / abs(bounded(direction)).max(initial=1),
        resolution=resolution,
        slope_resolution=1e-4 * resolution,
    )[0]


def value_and_slope(point: Point, training: Training) -> tuple[Array, Point]:
    def log_likelihood(point: Point) -> Array:
        return training.observations.log_likelihood(point.params(training, 1.0))

    return jax.value_and_grad(log_likelihood)(point)


def fisher_scoring(point: Point, slope: Point, training: Training) -> Callable[[Point], Point]:
    """An approximate inverse Fisher information, damped where `slope` is still steep."""
    observations, loadings = training.observations, point.loadings
    num_bins, num_latents = observations.num_bins, loadings.shape[1]
    noise = training.floor * jnp.cosh(point.excess) ** 2
    # Each neuron's noise over all that was seen of it, per bin of the recording.
    pooled = noise * num_bins / jnp.maximum(observations.num_seen, 1)
    precision = loadings.T @ (loadings / pooled[:, None])
    duration = observations.in_trial.sum() / observations.in_trial.any(1).sum()
    spectrum = spectrum_of(jnp.exp(point.log_timescales), precision, duration)
    explained, identity = spectrum.explained(), jnp.eye(num_latents)

    def within_span(slope: Point) -> Array:
        return jnp.concatenate([(loadings.T @ slope.loadings).ravel(), slope.log_timescales])

    information = num_bins * spectrum.information()
    damping = (
        1 + 0.2 * jnp.sqrt(1 + (within_span(slope) ** 2).sum()) + 1e-5 * jnp.diagonal(information)
    )
    factor = jnp.linalg.cholesky(information + jnp.diag(damping))
    to_latents, by_latent = jnp.linalg.inv(
        jnp.stack([precision + 0.01 * identity, explained + 0.01 * identity])
    )

    leverage = ((loadings @ (identity - explained)) * loadings).sum(1) / noise
    stretch = jnp.tanh(abs(point.excess))
    of_excess = 2 * observations.num_entries * (stretch * jnp.clip(1 - leverage, 0.1, 1)) ** 2
    of_excess += abs(slope.excess) / jnp.maximum(stretch, 1e-6) + 1

    def apply(slope: Point) -> Point:
        natural = jax.scipy.linalg.cho_solve((factor, True), within_span(slope))
        mixing, log_timescales = jnp.split(natural, [num_latents**2])
        outside = pooled[:, None] * slope.loadings - loadings @ (
            to_latents @ (loadings.T @ slope.loadings)
        )
        drift = loadings @ (spectrum.power[0] * (slope.offset @ loadings))
        return Point(
            loadings @ mixing.reshape(num_latents, -1) + outside @ by_latent / num_bins,
            (pooled * slope.offset + drift) / num_bins,
            slope.excess / of_excess,
            log_timescales,
        )

    return apply


def scoring_step(params: GPFAParams, training: Training) -> tuple[GPFAParams, Array]:
    """One plain scoring step, whose fixed point is the fit, and the log-likelihood before it.

    The noise steps in its own units, because `excess` has no derivative at the floor.
    """
    value, slope = jax.value_and_grad(training.observations.log_likelihood)(params)
    fixed_params, fixed = jax.lax.stop_gradient((params, training))
    point = point_of(fixed_params, fixed)
    _, pull_back = jax.vjp(lambda point: point.params(fixed, params.bin_width), point)
    at_rest = jax.tree.map(jnp.zeros_like, point)
    step = fisher_scoring(point, at_rest, fixed)(pull_back(slope)[0])
    (_, change) = jax.jvp(lambda point: point.params(fixed, params.bin_width), (point,), (step,))
    stepped = jax.tree.map(jnp.add, params, change)
    num_entries = jnp.maximum(training.observations.num_entries, 1)
    noise = params.noise + 2 * params.noise**2 * slope.noise / num_entries
    unseen = training.observations.num_seen == 0
    return GPFAParams(
        stepped.loadings * training.loaded[:, None],
        jnp.where(unseen, 0, stepped.offset),
        jnp.where(unseen | (noise < training.floor), training.floor, noise),
        stepped.timescales,
        bin_width=params.bin_width,
    ), value
