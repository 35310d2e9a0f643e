"""The E-step under a Gaussian prior: replace each likelihood by a Gaussian site, until they agree.

Let z be a neuron's linear predictor in a bin, with posterior mean m. Let g and λ be the posterior
expectations of ∂ log p / ∂z and −∂² log p / ∂z². The best Gaussian posterior is the prior times

    site(z) = exp((g + λ m) z − λ z² / 2)

for every entry (Opper and Archambeau 2009). Moving the sites there is a natural-gradient step on
the ELBO. With g and λ taken at m itself, it is a Newton step towards the mode instead, which gives
the Laplace approximation. Arrays have trials last, so that they vectorise across trials.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxneuro.data.trials import Trials
from jaxneuro.likelihoods import Likelihood
from jaxneuro.numerics import krylov, stacks
from jaxneuro.numerics.densities import positive, safe_divide
from jaxneuro.numerics.tracing import full_precision
from jaxneuro.solvers.line_search import BACKTRACK, SHORTEST_STEP, has_risen, resolution

type Entries = Float[Array, "neuron time trial"]
type ByTrial = Float[Array, " #trial"]
type Smoother = Callable[
    [Float[Array, "triangle time trial"], Float[Array, "latent time trial"]], Any
]
"""A prior times exp(shift · x − ½ x · precision x) in each bin. It gives the latents' `mean` and
packed `covariance`, and their `divergence` from the prior, by trial or for all together."""

_MOST_PASSES = 200


class Observations(NamedTuple):
    """An entry's exposure is `fraction` × `seen`."""

    values: Entries
    fraction: Float[Array, "#neuron time trial"]
    seen: Float[Array, " neuron"]

    @classmethod
    def of(cls, data: Trials) -> "Observations":
        fraction, seen = data.exposure_factors()
        return cls(data.counts.T, fraction.T, seen)

    @property
    def exposure(self) -> Entries:
        return self.fraction * self.seen[:, None, None]


class Sites(NamedTuple):
    """exp(shift z − precision z² / 2). No choice of latent basis changes them."""

    precision: Entries
    shift: Entries


class Pass(NamedTuple):
    """What a set of sites leads to.

    Attributes:
        moments: Of the latents.
        mean, variance: Of the linear predictors.
    """

    moments: Any
    mean: Entries
    variance: Entries


class Emissions(eqx.Module):
    """Observations, and how they depend on the latents. `at_mode` chooses Laplace's method."""

    observations: Observations
    likelihood: Likelihood
    loadings: Float[Array, "neuron latent"]
    baseline: Float[Array, "neuron #time #trial"]
    log_dispersion: Float[Array, "neuron 1 1"] | None
    at_mode: bool = eqx.field(static=True, default=False)

    def run(self, smoother: Smoother, sites: Sites) -> Pass:
        loadings, shift = self.loadings, sites.shift - sites.precision * self.baseline
        precision = stacks.mixed(stacks.packed_outer(loadings.T), sites.precision)
        moments = smoother(precision, stacks.mixed(loadings.T, shift))
        return Pass(moments, *self.predictor(moments))

    def predictor(self, moments: Any) -> tuple[Entries, Entries]:
        """Its mean and variance, from the latents'."""
        variance = stacks.mixed(stacks.quadratic_forms(self.loadings), moments.covariance)
        return stacks.mixed(self.loadings, moments.mean) + self.baseline, variance

    def expected_log_prob(self, mean: Entries, variance: Entries) -> Entries:
        entries = self.observations.values, self.observations.exposure
        return self.likelihood.expected_log_prob(*entries, mean, variance, self.log_dispersion)

    def derivatives(self, mean: Entries, variance: Entries) -> tuple[Entries, Entries]:
        """g and λ."""
        entries = self.observations.values, self.observations.exposure
        return self.likelihood.expected_derivatives(*entries, mean, variance, self.log_dispersion)

    def starting_sites(self) -> Sites:
        """Expand each likelihood between its value and the baseline, whence no step overshoots."""
        values, exposure = self.observations.values, self.observations.exposure
        whole = values if self.likelihood.real_valued else safe_divide(values, exposure, 0.0)
        at = self.likelihood.predictor_for((whole + self.likelihood.mean(self.baseline)) / 2)
        return self._sites(at, jnp.zeros_like(at))

    def target(self, result: Pass) -> Sites:
        return self._sites(result.mean, 0 * result.variance if self.at_mode else result.variance)

    def elbo(self, result: Pass) -> ByTrial:
        """E[log p(values | latents)] − KL(posterior ‖ prior)."""
        terms = self.expected_log_prob(result.mean, result.variance)
        return _by_trial(terms, result) - result.moments.divergence

    def objective(self, result: Pass) -> ByTrial:
        """What the passes raise: the ELBO, or the log density at the mean."""
        if not self.at_mode:
            return self.elbo(result)
        terms = self.expected_log_prob(result.mean, jnp.zeros_like(result.mean))
        return terms.sum((0, 1)) - (result.moments.noise**2).sum((0, 1)) / 2

    def shortfall(self, sites: Sites, result: Pass) -> ByTrial:
        """About the most that further passes could gain, in nats, without subtracting totals."""
        target = self.target(result)
        of_precision = target.precision - sites.precision
        gradient = target.shift - sites.shift - of_precision * result.mean
        squares = gradient**2 + of_precision**2 * result.variance / 2
        return _by_trial(squares / positive(abs(target.precision) + abs(sites.precision)), result)

    def _sites(self, mean: Entries, variance: Entries) -> Sites:
        gradient, precision = self.derivatives(mean, variance)
        return Sites(precision, gradient + precision * mean)


def _by_trial(terms: Entries, result: Pass) -> ByTrial:
    totals = terms.sum((0, 1), dtype=result.mean.dtype)
    return totals if len(result.moments.divergence) > 1 else totals.sum(keepdims=True)


class EStep(NamedTuple):
    """`result` is the last pass, and `following` the sites that a further pass would try."""

    result: Pass
    objective: ByTrial
    shortfall: ByTrial
    following: Sites
    kept: Sites
    length: ByTrial
    rejected: Bool[Array, " #trial"]
    num_passes: Array


def e_step(smoother: Smoother, emissions: Emissions, sites: Sites, tolerance: Array) -> EStep:
    """Repeat damped passes until `tolerance` nats remain. No trial's objective ever falls."""
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: emissions.run(smoother, sites)))
    sizes = _by_trial(emissions.observations.exposure > 0, blank)
    tolerance = jnp.maximum(tolerance, jnp.finfo(sizes.dtype).eps ** 1.5 * sizes.sum())

    def take_pass(before: EStep) -> EStep:
        tried, result = before.following, emissions.run(smoother, before.following)
        objective, shortfall = emissions.objective(result), emissions.shortfall(tried, result)
        change, nearer = objective - before.objective, before.shortfall - shortfall
        better = has_risen(change, nearer, resolution(objective, sizes)) & (nearer != 0)
        # A trial that gained goes `length` of the way from here to its new target. One that lost
        # retreats towards the sites that it `kept`. At length 0 it returns to those, and stays.
        moved = (before.num_passes == 0) | (before.length == 0) | better
        length = jnp.where(moved, jnp.minimum(1.5 * before.length, 1), BACKTRACK * before.length)
        length = jnp.where(length < SHORTEST_STEP, 0, length)
        share = jnp.where(moved, length, jnp.where(length == 0, 1, 1 - BACKTRACK))[None, None]

        def chosen(if_moved: Array, otherwise: Array) -> Array:
            return jnp.where(moved[None, None], if_moved, otherwise)

        aim = jax.tree.map(chosen, emissions.target(result), before.kept)
        return EStep(
            result,
            jnp.where(moved, objective, before.objective),
            jnp.where(moved, shortfall, before.shortfall),
            jax.tree.map(lambda old, new: (1 - share) * old + share * new, tried, aim),
            jax.tree.map(chosen, tried, before.kept),
            length,
            ~moved,
            before.num_passes + 1,
        )

    def unfinished(state: EStep) -> Array:
        short = jnp.where(state.length == 0, 0, state.shortfall).sum() > tolerance
        hopeful = jnp.isfinite(state.objective.sum()) & (state.num_passes < _MOST_PASSES)
        return (state.num_passes == 0) | hopeful & (short | state.rejected.any())

    zeros = jnp.zeros_like(sizes)
    start = EStep(blank, zeros, zeros, sites, sites, zeros + 1, zeros > 0, jnp.array(0))
    return jax.lax.while_loop(unfinished, take_pass, start)


@jax.custom_jvp
def converged(smoother: Smoother, emissions: Emissions, sites: Sites) -> tuple[Pass, Sites]:
    """The E-step to rounding, differentiably. `smoother` must be a pytree."""
    found = e_step(smoother, emissions, sites, jnp.array(0.0))
    return found.result, found.kept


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
