"""The default GPFA fit: L-BFGS on the exact likelihood, starting from Fisher scoring.

EM creeps because mixing the latents barely changes the likelihood. The Fisher information knows
that, and takes long steps there.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.models.gpfa.spectrum import spectrum_of
from jaxneuro.models.gpfa.start import Training
from jaxneuro.numerics import lbfgs
from jaxneuro.numerics.tracing import select

Vector = Float[Array, " coordinate"]
_MEMORY = 8
_BACKTRACK = 0.3
_PATIENCE = 20


class Point(NamedTuple):
    """Parameters free of units and bounds. noise = floor × cosh²(excess), smooth at the floor."""

    loadings: Float[Array, "neuron latent"]
    offset: Float[Array, " neuron"]
    excess: Float[Array, " neuron"]
    log_timescales: Float[Array, " latent"]

    def params(self, training: Training, bin_width: float) -> GPFAParams:
        return GPFAParams(
            self.loadings * (training.scale * training.loaded)[:, None],
            training.observations.mean + self.offset * training.scale,
            training.floor * jnp.cosh(self.excess) ** 2,
            jnp.exp(self.log_timescales) * bin_width,
            bin_width=bin_width,
        )


def point_of(params: GPFAParams, training: Training) -> Point:
    # Exactly at the floor the gradient is zero, and the noise could never leave.
    above = jnp.maximum(params.noise / training.floor, 1 + 1e-6)
    return Point(
        params.loadings * (training.loaded / training.scale)[:, None],
        (params.offset - training.observations.mean) / training.scale,
        jnp.arccosh(jnp.sqrt(above)),
        jnp.log(params.timescales_in_bins),
    )


class Search(NamedTuple):
    """The best point so far. The next try is `length` times `direction` from it."""

    point: Point
    value: Float[Array, ""]
    gradient: Vector
    direction: Vector
    length: Float[Array, ""]
    memory: lbfgs.Memory
    remaining: Float[Array, ""]
    least_remaining: Float[Array, ""]
    num_idle: Int[Array, ""]


def start_search(point: Point) -> Search:
    """A search whose first try is this very point."""
    zeros, inf = jnp.zeros_like(ravel_pytree(point)[0]), jnp.array(jnp.inf, float)
    memory = lbfgs.empty_memory(_MEMORY, len(zeros))
    return Search(
        point, zeros[0], zeros, zeros, zeros[0], memory, inf, inf, jnp.array(0, jnp.int32)
    )


def try_step(search: Search, training: Training) -> Search:
    """Evaluate one point, and move there if it is better."""
    flat, unravel = ravel_pytree(search.point)
    step, first = search.length * search.direction, jnp.isinf(search.remaining)
    tried = unravel(flat + step)
    value, slope = value_and_slope(tried, training)
    gradient = ravel_pytree(slope)[0]

    size = abs(search.value) + training.observations.num_seen.sum()
    change, resolution = value - search.value, 20 * jnp.finfo(value.dtype).eps * size
    moved = first | lbfgs.has_risen(change, (search.gradient + gradient) @ step / 2, resolution)
    point, value, kept = select(moved, (tried, value, gradient), search[:3])
    memory = lbfgs.remember(search.memory, step, jnp.where(moved, search.gradient - gradient, 0))

    scoring = fisher_scoring(point, unravel(kept), training)
    direction = lbfgs.ascent_direction(memory, kept, lambda g: ravel_pytree(scoring(unravel(g)))[0])
    direction = jnp.where(moved, direction, search.direction)
    ahead = unravel(direction)
    longest = jnp.maximum(abs(ahead.log_timescales).max(), abs(ahead.excess).max())
    length = jnp.where(moved, 1 / jnp.maximum(longest, 1), _BACKTRACK * search.length)

    remaining = direction @ kept / 2
    progressed = (remaining < 0.7 * search.least_remaining) | (change > resolution)
    num_idle = jnp.where(progressed | (length * remaining > resolution), 0, search.num_idle + 1)
    least = jnp.where(progressed, remaining, search.least_remaining)
    remaining = jnp.where(num_idle >= _PATIENCE, 0, remaining)  # Only rounding is left.
    return Search(point, value, kept, direction, length, memory, remaining, least, num_idle)


def value_and_slope(point: Point, training: Training) -> tuple[Array, Point]:
    def log_likelihood(point: Point) -> Array:
        return training.observations.log_likelihood(point.params(training, 1.0))

    return jax.value_and_grad(log_likelihood)(point)


def fisher_scoring(point: Point, slope: Point, training: Training) -> Callable[[Point], Point]:
    """An approximate inverse Fisher information, damped where `slope` is still steep."""
    observations, loadings = training.observations, point.loadings
    num_bins, num_latents = observations.num_bins, loadings.shape[1]
    noise = training.floor * jnp.cosh(point.excess) ** 2 / training.scale**2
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
    of_excess = 2 * observations.num_seen * (stretch * jnp.clip(1 - leverage, 0.1, 1)) ** 2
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
    num_seen = jnp.maximum(training.observations.num_seen, 1)
    noise = params.noise + 2 * params.noise**2 * slope.noise / num_seen
    unseen = training.observations.num_seen == 0
    return GPFAParams(
        stepped.loadings * training.loaded[:, None],
        jnp.where(unseen, 0, stepped.offset),
        jnp.where(unseen | (noise < training.floor), training.floor, noise),
        stepped.timescales,
        bin_width=params.bin_width,
    ), value
