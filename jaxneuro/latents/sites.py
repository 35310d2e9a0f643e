"""The E-step under a Gaussian prior: replace each likelihood by a Gaussian site, until they agree.

Let z be a neuron's linear predictor in a bin, with posterior mean m. Let g and λ be the posterior
expectations of ∂ log p / ∂z and −∂² log p / ∂z². The best Gaussian posterior is the prior times

    site(z) = exp((g + λ m) z − λ z² / 2)

for every entry (Opper and Archambeau 2009). Moving the sites there is a natural-gradient step on
the ELBO. With g and λ taken at m itself, it is a Newton step towards the mode instead, which gives
the Laplace approximation. Only the product of a bin's sites is kept: a site on its latents.
Arrays have trials last, so that they vectorise across trials.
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
from jaxneuro.numerics.tracing import full_precision, select, unfilled
from jaxneuro.solvers.line_search import BACKTRACK, SHORTEST_STEP, has_risen, resolution

type Entries = Float[Array, "neuron time trial"]
type ByTrial = Float[Array, " #trial"]
type Series = Float[Array, "latent time trial"]
type Triangles = Float[Array, "triangle time #trial"]
type Smoother = Callable[[Triangles, Series], Any]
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
    """exp(shift · x − ½ x · precision x), on the smoother's latents x in each bin."""

    precision: Triangles
    shift: Series


class Pass(NamedTuple):
    """What a set of sites leads to.

    Attributes:
        moments: Of the latents.
        mean, variance: Of the linear predictors.
        gradient, precision: Each entry's g and λ.
    """

    moments: Any
    mean: Entries
    variance: Entries
    gradient: Entries
    precision: Entries


class Guess(NamedTuple):
    """The linear predictors' moments, in factors. They outlast a change of parameters or of basis.

    Attributes:
        spread: The predictors' variances or, if that is less to keep, the latents' covariances.
        blank: True before any E-step.
    """

    loadings: Float[Array, "neuron latent"]
    baseline: Float[Array, "neuron #time #trial"]
    latents: Series
    spread: Entries | Triangles
    blank: Bool[Array, ""]

    def mean(self) -> Entries:
        return stacks.mixed(self.loadings, self.latents) + self.baseline

    def variance(self) -> Entries:
        if len(self.spread) == len(self.loadings):
            return self.spread
        return stacks.mixed(stacks.quadratic_forms(self.loadings), self.spread)


class Emissions(eqx.Module):
    """Observations, and how they depend on the latents. `at_mode` chooses Laplace's method."""

    observations: Observations
    likelihood: Likelihood
    loadings: Float[Array, "neuron latent"]
    baseline: Float[Array, "neuron #time #trial"]
    log_dispersion: Float[Array, "neuron 1 1"] | None
    at_mode: bool = eqx.field(static=True, default=False)

    def run(self, smoother: Smoother, sites: Sites) -> Pass:
        return self.at(smoother(*sites))

    def at(self, moments: Any) -> Pass:
        mean, variance = self.predictor(moments)
        return Pass(moments, mean, variance, *self.derivatives(mean, variance))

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
        variance = self._variance_in_use(mean, variance)
        return self.likelihood.expected_derivatives(*entries, mean, variance, self.log_dispersion)

    def guess(self, result: Pass | None = None) -> Guess:
        """From a pass, or else a blank one."""
        (num_neurons, size), lanes = self.loadings.shape, self.observations.values.shape[1:]
        shape = (min(num_neurons, size * (size + 1) // 2), *lanes)
        latents, spread = jnp.zeros((size, *lanes)), jnp.zeros(())
        if result is not None:
            latents = result.moments.mean
            spread = result.variance if shape[0] == num_neurons else result.moments.covariance
        spread = jnp.broadcast_to(spread, shape)
        return Guess(self.loadings, self.baseline, latents, spread, jnp.array(result is None))

    def expanded(self, guess: Guess | None) -> Pass:
        """About a guess, or else between each value and the baseline, whence no step overshoots."""
        values, exposure = self.observations.values, self.observations.exposure

        def halfway() -> Entries:
            whole = values if self.likelihood.real_valued else safe_divide(values, exposure, 0.0)
            return self.likelihood.predictor_for((whole + self.likelihood.mean(self.baseline)) / 2)

        if guess is None:
            mean, variance = halfway(), jnp.zeros_like(values)
        else:
            mean, variance = jax.lax.cond(guess.blank, halfway, guess.mean), guess.variance()
        return Pass(None, mean, variance, *self.derivatives(mean, variance))

    def target(self, result: Pass) -> Sites:
        shift = self.shift(result.gradient, result.precision, result.mean)
        return Sites(self.on_latents(result.precision), shift)

    def on_latents(self, precision: Entries) -> Triangles:
        return stacks.mixed(stacks.packed_outer(self.loadings.T), precision)

    def shift(self, gradient: Entries, precision: Entries, mean: Entries) -> Series:
        return stacks.mixed(self.loadings.T, gradient + precision * (mean - self.baseline))

    def elbo(self, result: Pass) -> ByTrial:
        """E[log p(values | latents)] − KL(posterior ‖ prior)."""
        terms = self.expected_log_prob(result.mean, result.variance)
        return _by_trial(terms, result.moments) - result.moments.divergence

    def objective(self, result: Pass) -> ByTrial:
        """What the passes raise: the ELBO or the log density at the mean, less a constant."""
        entries, moments = (self.observations.values, self.observations.exposure), result.moments
        variance = self._variance_in_use(result.mean, result.variance)
        terms = self.likelihood.expected_fit(*entries, result.mean, variance, self.log_dispersion)
        cost = (moments.noise**2).sum((0, 1)) / 2 if self.at_mode else moments.divergence
        return _by_trial(terms, result.moments) - cost

    def slope(self, sites: Sites, result: Pass) -> Series:
        """The objective's gradient in the latents' means."""
        of_prior = stacks.packed_applied(sites.precision, result.moments.mean) - sites.shift
        return stacks.mixed(self.loadings.T, result.gradient) + of_prior

    def shortfall(self, sites: Sites, result: Pass) -> ByTrial:
        """About the most that further passes could gain, in nats, without subtracting totals."""
        held = stacks.packed_diagonal(sites.precision)
        wanted = stacks.mixed(self.loadings.T**2, result.precision)
        of_means = self.slope(sites, result) ** 2 / positive(abs(held) + abs(wanted))
        of_variances = (wanted - held) * stacks.packed_diagonal(result.moments.covariance)
        return _by_trial(of_means + of_variances**2, result.moments)

    def _variance_in_use(self, mean: Entries, variance: Entries) -> Entries:
        return jnp.broadcast_to(0 * variance if self.at_mode else variance, mean.shape)


def _by_trial(terms: Array, moments: Any) -> ByTrial:
    # Fused into the sum, the terms would be written out one operation at a time.
    totals = jax.lax.optimization_barrier(terms).sum((0, 1), dtype=moments.mean.dtype)
    return totals if len(moments.divergence) > 1 else totals.sum(keepdims=True)


class EStep(NamedTuple):
    """`result` is the last pass, which `tried` led to. `kept` are each trial's best sites."""

    result: Pass
    objective: ByTrial
    shortfall: ByTrial
    tried: Sites
    kept: Sites
    length: ByTrial
    moved: Bool[Array, " #trial"]
    num_passes: Array


def e_step(
    smoother: Smoother, emissions: Emissions, guess: Guess | None, tolerance: Array
) -> EStep:
    """Repeat damped passes until `tolerance` nats remain. No trial's objective ever falls."""
    first = emissions.expanded(guess)
    sites = unfilled(lambda: emissions.target(first))
    first = first._replace(moments=unfilled(lambda: smoother(*sites)))
    sizes = _by_trial(emissions.observations.exposure > 0, first.moments)
    tolerance = jnp.maximum(tolerance, jnp.finfo(sizes.dtype).eps ** 1.5 * sizes.sum())

    def take_pass(before: EStep) -> EStep:
        # A trial that gained goes `length` of the way from there to its new target. One that lost
        # retreats towards the sites that it `kept`. At length 0 it returns to those, and stays.
        retreat = 1 - BACKTRACK * (before.length > 0)
        share = jnp.where(before.moved, before.length, retreat)[None, None]
        aim = select(before.moved[None, None], emissions.target(before.result), before.kept)
        tried = jax.tree.map(lambda old, new: (1 - share) * old + share * new, before.tried, aim)
        result = emissions.run(smoother, tried)
        objective, shortfall = emissions.objective(result), emissions.shortfall(tried, result)
        change, nearer = objective - before.objective, before.shortfall - shortfall
        better = has_risen(change, nearer, resolution(objective, sizes)) & (nearer != 0)
        moved = (before.num_passes == 0) | (before.length == 0) | better
        length = jnp.where(moved, jnp.minimum(1.5 * before.length, 1), BACKTRACK * before.length)
        return EStep(
            result,
            *select(moved, (objective, shortfall), (before.objective, before.shortfall)),
            tried,
            select(moved[None, None], tried, before.kept),
            jnp.where(length < SHORTEST_STEP, 0, length),
            moved,
            before.num_passes + 1,
        )

    def unfinished(state: EStep) -> Array:
        short = jnp.where(state.length == 0, 0, state.shortfall).sum() > tolerance
        hopeful = jnp.isfinite(state.objective.sum()) & (state.num_passes < _MOST_PASSES)
        return (state.num_passes == 0) | hopeful & (short | ~state.moved.all())

    zeros = jnp.zeros_like(sizes)
    start = EStep(first, zeros, zeros, sites, sites, zeros + 1, zeros == 0, jnp.array(0))
    return jax.lax.while_loop(unfinished, take_pass, start)


@jax.custom_jvp
def converged(smoother: Smoother, emissions: Emissions, guess: Guess | None) -> tuple[Pass, Sites]:
    """The E-step to rounding, differentiably. `smoother` must be a pytree."""
    found = e_step(smoother, emissions, guess, jnp.array(0.0))
    return found.result, found.kept


@converged.defjvp
@full_precision
def _converged_tangents(primals: tuple, tangents: tuple) -> tuple:
    def implicitly(smoother: Smoother, emissions: Emissions) -> tuple[Pass, Sites]:
        def residual(sites: Array) -> Array:
            target = emissions.target(emissions.run(smoother, unravel(sites)))
            return sites - ravel_pytree(target)[0]

        def solve(operator: Callable[[Array], Array], target: Array) -> Array:
            return krylov.solve(operator, target, memory=6)[0]

        sites = unravel(jax.lax.custom_root(residual, solution, lambda _, start: start, solve))
        return emissions.run(smoother, sites), sites

    solution, unravel = ravel_pytree(converged(*primals)[1])
    return jax.jvp(implicitly, primals[:2], tangents[:2])
