"""The E-step: replace each count's likelihood by a Gaussian site, until the two agree.

With z a neuron's log rate in a bin, and the posterior giving it mean m and variance v, the expected
count is λ = exposure × exp(m + v/2). The best Gaussian posterior is the prior times the sites

    exp((count + λ (m − 1)) z − λ z² / 2).

Moving the sites there is a natural-gradient step on the bound. With v left out of λ, it is a
Newton step towards the mode instead, which gives the Laplace approximation.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxneuro.data.trials import Trials
from jaxneuro.latents.linear_dynamics.smoother import Moments
from jaxneuro.numerics import krylov, stacks
from jaxneuro.numerics.densities import poisson_log_pmf, positive
from jaxneuro.numerics.tracing import full_precision

type Entries = Float[Array, "neuron time trial"]
type ByTrial = Float[Array, " trial"]
type Smoother = Callable[[Array, Array], Moments]
_MOST_PASSES = 200
_SHORTEST_STEP = 1e-6


class Observations(NamedTuple):
    """The data with trials last. An entry's exposure, in seconds, is `duration` × `seen`."""

    counts: Entries
    duration: Float[Array, "#neuron time trial"]
    seen: Float[Array, " neuron"]
    inputs: Float[Array, "feature time trial"]

    @property
    def exposure(self) -> Entries:
        return self.duration * self.seen[:, None, None]

    def expected(self, log_rates: Entries) -> Entries:
        return self.exposure * jnp.exp(jnp.where(self.exposure == 0, 0, log_rates))


def centered_inputs(data: Trials, mean: Float[Array, " feature"]) -> Array:
    """With no features where `mean` has none, and 0 at padding."""
    if data.inputs is None or not mean.size:
        return data.counts[..., :0]
    return jnp.where(data.in_trial[..., None], data.inputs - mean[None, None], 0)


def observations_of(data: Trials, input_mean: Float[Array, " feature"]) -> Observations:
    (fractions, seen), inputs = data.exposure_factors(), centered_inputs(data, input_mean)
    arrays = (data.counts, fractions * data.bin_width, inputs)
    counts, duration, inputs = (array.T for array in arrays)
    return Observations(counts, duration, seen, inputs)


class Sites(NamedTuple):
    """exp((count + shift) z − precision z² / 2). No choice of latent basis changes them."""

    precision: Entries
    shift: Entries


def sites_at(expected: Entries, log_rates: Entries) -> Sites:
    return Sites(expected, expected * (log_rates - 1))


def starting_sites(observations: Observations, offset: Float[Array, " neuron"]) -> Sites:
    """Expand each likelihood between its count and the baseline, from where no step overshoots."""
    baseline = observations.expected(offset[:, None, None])
    expected = (observations.counts + baseline) / 2
    return sites_at(expected, jnp.log(positive(expected) / positive(observations.exposure)))


class Pass(NamedTuple):
    """What a set of sites leads to.

    Attributes:
        moments: Of the latents.
        mean, variance: Of the log rates.
    """

    moments: Moments
    mean: Entries
    variance: Entries


class Emissions(eqx.Module):
    """Counts, and how they depend on the latents. `at_mode` chooses the Laplace approximation."""

    observations: Observations
    loadings: Float[Array, "neuron latent"]
    offset: Float[Array, " neuron"]
    at_mode: bool = eqx.field(static=True)

    def run(self, smoother: Smoother, sites: Sites) -> Pass:
        loadings, offset = self.loadings, self.offset[:, None, None]
        slope = self.observations.counts + sites.shift - sites.precision * offset
        precision = stacks.mixed(stacks.packed_outer(loadings.T), sites.precision)
        moments = smoother(precision, stacks.mixed(loadings.T, slope))
        variance = stacks.mixed(stacks.quadratic_forms(loadings), moments.covariance)
        return Pass(moments, stacks.mixed(loadings, moments.mean) + offset, variance)

    def target(self, result: Pass) -> Sites:
        log_rates = result.mean if self.at_mode else result.mean + result.variance / 2
        return sites_at(self.observations.expected(log_rates), result.mean)

    def bound(self, result: Pass) -> ByTrial:
        """E[log p(counts | latents)] − KL(posterior ‖ prior)."""
        counts = self.observations.counts
        expected = self.observations.expected(result.mean + result.variance / 2)
        terms = poisson_log_pmf(counts, expected) - counts * result.variance / 2
        return terms.sum((0, 1)) - result.moments.divergence

    def merit(self, result: Pass) -> ByTrial:
        """What the passes climb: the bound, or the log density at the mean."""
        if not self.at_mode:
            return self.bound(result)
        terms = poisson_log_pmf(self.observations.counts, self.observations.expected(result.mean))
        return terms.sum((0, 1)) - (result.moments.noise**2).sum((0, 1)) / 2

    def mismatch(self, sites: Sites, result: Pass) -> ByTrial:
        """About the most that further passes could gain, in nats, free of cancellation."""
        expected = self.target(result).precision
        slope = sites.precision * result.mean - sites.shift - expected
        curvature = (expected - sites.precision) ** 2 * result.variance / 2
        return ((slope**2 + curvature) / positive(expected + sites.precision)).sum((0, 1))


class Settled(NamedTuple):
    """`result` is the last pass, and `following` the sites that a further pass would try."""

    result: Pass
    merit: ByTrial
    mismatch: ByTrial
    following: Sites
    kept: Sites
    length: ByTrial
    rejected: Bool[Array, " trial"]
    num_passes: Array


def settle(smoother: Smoother, emissions: Emissions, sites: Sites, tolerance: Array) -> Settled:
    """Repeat damped passes until `tolerance` nats remain. No trial's merit ever falls."""
    sizes = (emissions.observations.exposure > 0).sum((0, 1))
    eps = jnp.finfo(sites.shift.dtype).eps

    tolerance = jnp.maximum(tolerance, eps**1.5 * sizes.sum())

    def take_pass(before: Settled) -> Settled:
        tried, result = before.following, emissions.run(smoother, before.following)
        merit, mismatch = emissions.merit(result), emissions.mismatch(tried, result)
        change, resolution = merit - before.merit, 10 * eps * (abs(merit) + sizes)
        better = (change > resolution) | (change > -resolution) & (mismatch < before.mismatch)
        moved = (before.num_passes == 0) | (before.length == 0) | better & jnp.isfinite(mismatch)
        length = jnp.where(moved, jnp.minimum(1.5 * before.length, 1), before.length / 4)
        length = jnp.where(length < _SHORTEST_STEP, 0, length)
        share = jnp.where(moved, length, jnp.where(length == 0, 1, 0.75))[None, None]

        def chosen(if_moved: Array, otherwise: Array) -> Array:
            return jnp.where(moved[None, None], if_moved, otherwise)

        aim = jax.tree.map(chosen, emissions.target(result), before.kept)
        return Settled(
            result,
            jnp.where(moved, merit, before.merit),
            jnp.where(moved, mismatch, before.mismatch),
            jax.tree.map(lambda old, new: (1 - share) * old + share * new, tried, aim),
            jax.tree.map(chosen, tried, before.kept),
            length,
            ~moved,
            before.num_passes + 1,
        )

    def unsettled(state: Settled) -> Array:
        unfinished = jnp.where(state.length == 0, 0, state.mismatch).sum() > tolerance
        hopeful = jnp.isfinite(state.merit.sum()) & (state.num_passes < _MOST_PASSES)
        return (state.num_passes == 0) | hopeful & (unfinished | state.rejected.any())

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: emissions.run(smoother, sites)))
    zeros = jnp.zeros(sizes.shape)
    start = Settled(blank, zeros, zeros, sites, sites, zeros + 1, zeros > 0, jnp.array(0))
    return jax.lax.while_loop(unsettled, take_pass, start)


@jax.custom_jvp
def converged(smoother: Smoother, emissions: Emissions, sites: Sites) -> tuple[Pass, Sites]:
    """Settle to rounding, differentiably. `smoother` must be a pytree."""
    settled = settle(smoother, emissions, sites, jnp.array(0.0))
    return settled.result, settled.kept


@converged.defjvp
@full_precision
def _converged_tangents(primals: tuple, tangents: tuple) -> tuple:
    def implicitly(smoother: Smoother, emissions: Emissions) -> tuple[Pass, Sites]:
        def residual(sites: Array) -> Array:
            return (
                sites - ravel_pytree(emissions.target(emissions.run(smoother, unravel(sites))))[0]
            )

        def solve(operator: Callable[[Array], Array], target: Array) -> Array:
            return krylov.solve(operator, target, memory=6)[0]

        sites = unravel(jax.lax.custom_root(residual, solution, lambda _, start: start, solve))
        return emissions.run(smoother, sites), sites

    solution, unravel = ravel_pytree(converged(*primals)[1])
    return jax.jvp(implicitly, primals[:2], tangents[:2])
