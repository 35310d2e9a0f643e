"""The objective of a variational fit, and its gradient and curvature in the readout.

    objective = E[log p(values | latents)] − KL(posterior ‖ prior) + log p(params)

A subclass adds what concerns its own prior over the latents.
"""

import abc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxneuro.data.inputs import Origin
from jaxneuro.latents.pooling import pooled_e_step
from jaxneuro.latents.readout import Inputs, Regressors, Weights
from jaxneuro.latents.sites import Emissions, Entries, Guess, Observations, Pass, converged, e_step
from jaxneuro.likelihoods import Likelihood
from jaxneuro.likelihoods.gaussian import Units
from jaxneuro.likelihoods.poisson import DEFAULT_CONCENTRATION, DEFAULT_RATE
from jaxneuro.numerics import stacks
from jaxneuro.numerics.densities import positive, safe_divide
from jaxneuro.numerics.moments import repeats_earlier
from jaxneuro.numerics.tracing import branch
from jaxneuro.solvers.protocol import Info, State
from jaxneuro.solvers.quasi_newton import Evaluation, Objective, uphill

_LEVEL_PRECISION = 0.01  # Of the offset of real values, in standard units.


class Change(NamedTuple):
    """A move away from some parameters, or a gradient. `prior` is in that prior's coordinates."""

    prior: Any
    loadings: Float[Array, "neuron latent"]
    offset: Float[Array, " neuron"]
    weights: Weights
    log_dispersion: Float[Array, " neuron"] | None


class Statistics(NamedTuple):
    """Sums over a posterior. They have the same shapes whether it is pooled or not.

    Attributes:
        gradient: Of the ELBO, while the posterior is held.
        moments: Of the latents, less their covariances.
        weights: In each bin, the sum of the neurons' λ, which for Poisson counts are their means.
        sums: For each neuron, the sum of λ × the latents' mean and, last, of λ alone.
        dispersion_information: About each log dispersion.
    """

    gradient: Change
    moments: Any
    weights: Float[Array, "1 time trial"]
    sums: Float[Array, "neuron latent+1"]
    dispersion_information: Float[Array, " neuron"] | None


class Expansion(NamedTuple):
    """Parameters and a posterior, with the objective's gradient while that posterior is held."""

    params: Any
    smoother: Any
    statistics: Statistics
    log_prior: Float[Array, ""]
    gradient: Change

    @property
    def totals(self) -> Float[Array, " neuron"]:
        """Of λ."""
        return self.statistics.sums[:, -1]


class ELBO(Objective):
    """Its points are parameters, which for real values are in standard `units`.

    Attributes:
        saturated: The likelihood's, summed.
        loaded: False for a neuron that repeats an earlier one. Its loadings are held at zero,
            since a latent would otherwise be spent on predicting the copy.
    """

    observations: Observations
    likelihood: Likelihood
    saturated: Float[Array, ""]
    units: Units | None
    inputs: Inputs
    regressors: Regressors
    loaded: Bool[Array, " neuron"]
    loading_precision: Float[Array, ""]
    frozen: dict[str, Any]
    input_mean: Float[Array, " feature"] | None
    input_origin: Origin = eqx.field(static=True)

    @abc.abstractmethod
    def free_in_prior(self, point: Any) -> Any:
        """1 for each of the prior's coordinates that may change, and 0 for the others."""

    @abc.abstractmethod
    def moved_prior(self, point: Any, change: Any) -> Any: ...

    @abc.abstractmethod
    def prior_gradient(self, smoother: Any, moments: Any) -> Any:
        """Of E[log p(latents)]."""

    @abc.abstractmethod
    def fisher_scoring(self, at: Expansion) -> Callable[[Change], Change]:
        """About the inverse of the information in the values alone, with the latents unseen."""

    # Parameters, and moves between them.

    @property
    def in_trial(self) -> Bool[Array, "trial time"]:
        return self.regressors.in_trial

    def point(self, params: Any) -> Any:
        return self.completed(params.standardized(self.units))

    def completed(self, point: Any) -> Any:
        """With the known effects that this fit can have, which start at zero."""
        weights = self.regressors.weights(point, point.num_neurons)
        return self.constrained(self.regressors.with_weights(point, weights))

    def params(self, point: Any) -> Any:
        return point.in_own_units(self.units)

    def state(self, point: Any) -> State:
        return State(self.params(point), self.blocks(point)[1].guess(), cache=self)

    def constrained(self, point: Any) -> Any:
        changes = {"loadings": point.loadings * self.loaded[:, None], "input_mean": self.input_mean}
        return replace(point, **changes | self.frozen, input_origin=self.input_origin)

    def free(self, point: Any) -> Change:
        def ones(name: str | None, like: Array) -> Array:
            return jnp.full(like.shape, float(name not in self.frozen))

        name = self.likelihood.parameter
        return Change(
            self.free_in_prior(point),
            ones("loadings", point.loadings) * self.loaded[:, None],
            ones("offset", point.offset),
            jnp.tile(self.regressors.free, (point.num_neurons, 1)),
            None if name is None else ones(name, point.offset),
        )

    def no_change(self, point: Any) -> Change:
        return jax.tree.map(jnp.zeros_like, self.free(point))

    def moved(self, point: Any, change: Change) -> Any:
        return self.constrained(self.moved_prior(self.moved_readout(point, change), change.prior))

    def moved_readout(self, point: Any, change: Change) -> Any:
        weights = self.regressors.weights(point, point.num_neurons) + change.weights
        moved = {
            "loadings": point.loadings + change.loadings,
            "offset": point.offset + change.offset,
        }
        if (name := self.likelihood.parameter) is not None and change.log_dispersion is not None:
            moved[name] = getattr(point, name) * jnp.exp(change.log_dispersion)
        return self.constrained(replace(self.regressors.with_weights(point, weights), **moved))

    # The objective.

    def log_prior(self, point: Any) -> Float[Array, ""]:
        return self.log_readout_prior(point, point.prior.covariance)

    def parameter_terms(self, point: Any) -> Float[Array, ""]:
        """Those of the objective that involve no posterior."""
        return self.log_prior(point)

    def log_readout_prior(self, point: Any, covariance: Float[Array, "latent latent"]) -> Array:
        """Weak, and for latents of this covariance."""
        loadings, offset, logs = point.loadings, point.offset, self.likelihood.log_dispersion(point)
        total = -self.loading_precision * (loadings @ covariance * loadings).sum() / 2
        if self.likelihood.real_valued:
            total -= _LEVEL_PRECISION * (offset**2).sum() / 2
        else:  # A silent unit has a positive rate.
            total += ((DEFAULT_CONCENTRATION - 1) * offset - DEFAULT_RATE * jnp.exp(offset)).sum()
        if logs is not None:
            total += self.likelihood.log_dispersion_prior(logs).sum()
        return total + self.regressors.log_prior(self.regressors.weights(point, len(offset)))

    def blocks(self, point: Any) -> tuple[Any, Emissions]:
        smoother = point.prior.smoother(self.inputs, self.in_trial, self.regressors.links)
        return smoother, point.emissions(
            self.likelihood, self.observations, self.inputs, smoother.root
        )

    def statistics(self, smoother: Any, emissions: Emissions, result: Pass) -> Statistics:
        moments, logs, exposure = (
            result.moments,
            emissions.log_dispersion,
            self.observations.exposure,
        )
        regressors = with_ones(moments.mean)
        slopes = stacks.summed_outer(result.gradient, regressors)
        by_latent = slopes[:, :-1] - (
            weighted_covariances(result) * emissions.loadings[:, None]
        ).sum(-1)
        of_dispersion = information = None
        if logs is not None:
            predictor = jnp.broadcast_arrays(result.mean, result.variance)

            def expected_log_prob(logs: Array) -> Array:
                return replace(emissions, log_dispersion=logs).expected_log_prob(*predictor).sum()

            of_dispersion = jax.grad(expected_log_prob)(logs).ravel()
            each = self.likelihood.dispersion_information(
                self.likelihood.expected_mean(*predictor), logs
            )
            information = jnp.where(exposure > 0, each, 0).sum((1, 2))
        gradient = Change(
            self.prior_gradient(smoother, moments),
            by_latent @ smoother.root.T,
            slopes[:, -1],
            stacks.summed_outer(result.gradient, self.regressors.features.T),
            of_dispersion,
        )
        return Statistics(
            gradient,
            moments._replace(covariance=None),
            result.precision.sum(0, keepdims=True),
            stacks.summed_outer(result.precision, regressors),
            information,
        )

    def expand(self, point: Any, smoother: Any, statistics: Statistics) -> Expansion:
        log_prior, prior_gradient = jax.value_and_grad(
            lambda change: self.parameter_terms(self.moved(point, change))
        )(self.no_change(point))
        gradient = jax.tree.map(
            lambda a, b, free: (a + b) * free, statistics.gradient, prior_gradient, self.free(point)
        )
        return Expansion(point, smoother, statistics, log_prior, gradient)

    def evaluate(
        self, point: Any, posterior: Guess, slack: Float[Array, ""], rough: Array | None = None
    ) -> Evaluation:
        smoother, emissions = self.blocks(point)

        def inferred(pooled: bool) -> tuple:
            if pooled:
                result, shortfall = pooled_e_step(smoother, emissions, posterior, slack)
                value = emissions.objective(result)
            else:
                result, value, shortfall = e_step(smoother, emissions, posterior, slack)[:3]
            statistics = self.statistics(smoother, emissions, result)
            return statistics, emissions.guess(result), value.sum(), shortfall.sum()

        statistics, guess, value, shortfall = branch(rough, inferred)
        at = self.expand(point, smoother, statistics)
        value += self.saturated + at.log_prior
        return Evaluation(value, at.gradient, self.fisher_scoring(at), guess, shortfall)

    def scoring_step(self, params: Any, posterior: Guess) -> tuple[State, Float[Array, ""]]:
        smoother, emissions = self.blocks(point := self.point(params))
        result = emissions.run(smoother, emissions.target(emissions.expanded(posterior)))
        at = self.expand(point, smoother, self.statistics(smoother, emissions, result))
        fixed, fixed_at = jax.lax.stop_gradient((self, at))
        following = self.params(self.moved(point, fixed.fisher_scoring(fixed_at)(at.gradient)))
        value = emissions.elbo(result).sum() + at.log_prior
        return State(following, emissions.guess(result)), value

    def ascent_step(self, state: State) -> tuple[State, Info]:
        """A whole E-step, and then a scoring step that is shortened until it gains."""
        smoother, emissions = self.blocks(point := self.point(state.params))
        result, _ = converged(smoother, emissions, state.posterior)
        at = self.expand(point, smoother, self.statistics(smoother, emissions, result))
        value, scoring = emissions.elbo(result).sum() + at.log_prior, self.fisher_scoring(at)
        change, guess = scoring(at.gradient), emissions.guess(result)
        following = self.params(
            uphill(self, point, Evaluation(value, at.gradient, scoring, guess), change)
        )
        gain = ravel_pytree(change)[0] @ ravel_pytree(at.gradient)[0] / 2
        return State(following, guess, cache=self), Info(value + self.constant, gain)

    # Pieces of the inverse curvature that every prior needs.

    def spectral_density(self, point: Any) -> Callable[[Array], Array]:
        duration = self.regressors.duration
        return lambda frequencies: point.prior.spectral_density(frequencies, duration)

    def effect_scoring(
        self, at: Expansion, *, latents_seen: bool = False
    ) -> Callable[[Change], Change]:
        """Steps for the known effects and the dispersion. The other fields stay as they are."""
        information = at.totals / self.in_trial.sum()
        density = None if latents_seen else self.spectral_density(at.params)
        on_weights = self.regressors.scoring(information, at.params.loadings, density)
        if (curvature := at.statistics.dispersion_information) is None:
            return lambda gradient: gradient._replace(weights=on_weights(gradient.weights))
        # Adding the gradient limits a step to a factor of e, where this estimate is poor.
        curvature += abs(cast(Array, at.gradient.log_dispersion)) + 0.1
        return lambda gradient: gradient._replace(
            weights=on_weights(gradient.weights),
            log_dispersion=cast(Array, gradient.log_dispersion) / curvature,
        )

    def offset_caution(self, at: Expansion) -> Float[Array, " neuron"]:
        """Far below its optimum, the curvature of exp says little of how far to move."""
        real_valued, offset = self.likelihood.real_valued, at.params.offset
        of_prior = _LEVEL_PRECISION if real_valued else DEFAULT_RATE * jnp.exp(offset)
        return of_prior + abs(at.gradient.offset)


def with_ones(mean: Float[Array, "latent time trial"]) -> Float[Array, "latent+1 time trial"]:
    """What a neuron's loadings and offset multiply."""
    return jnp.pad(mean, ((0, 1), (0, 0), (0, 0)), constant_values=1)


def weighted_covariances(result: Pass) -> Float[Array, "neuron latent latent"]:
    """For each neuron, the sum of λ × the latents' covariance."""
    precision, covariance = result.precision, result.moments.covariance
    if covariance.shape[-1] < precision.shape[-1]:
        precision = precision.sum(-1, keepdims=True)
    return stacks.unpacked(stacks.summed_outer(precision, covariance), 1)


def deviations(observations: Observations, likelihood: Likelihood) -> tuple[Entries, Array]:
    """Values less their mean, and that mean in a fully exposed bin."""
    values, exposure = observations.values, observations.exposure
    if likelihood.real_valued:  # They are in standard units.
        return values, jnp.zeros(len(values))
    spikes = values.sum((1, 2)) + DEFAULT_CONCENTRATION - 1
    means = spikes / (exposure.sum((1, 2)) + DEFAULT_RATE / likelihood.bin_width)
    return values - exposure * means[:, None, None], means


def distinct_neurons(observations: Observations, likelihood: Likelihood) -> Bool[Array, " neuron"]:
    residuals, _ = deviations(jax.lax.stop_gradient(observations), likelihood)
    products = stacks.summed_outer(residuals, residuals)
    norms = jnp.sqrt(positive(jnp.diagonal(products)))
    # Silent units are alike, but repeat nothing.
    return ~repeats_earlier(products / jnp.outer(norms, norms)) | ~observations.values.any((1, 2))


def starting_readout(
    objective: ELBO, loadings: Float[Array, "neuron latent"], means: Float[Array, " neuron"]
) -> dict[str, Any]:
    """From loadings in the values' own units, for latents of unit variance."""
    likelihood = objective.likelihood
    if likelihood.real_valued:
        noise = jnp.maximum(1 - (loadings**2).sum(1), 0.2)
        return {"loadings": loadings, "offset": means, "noise": noise}
    loadings = safe_divide(loadings, means[:, None], 0.0)
    # A log-normal rate has a squared coefficient of variation of exp(its log's variance) − 1.
    variation = (loadings**2).sum(1, keepdims=True) + 1e-3
    loadings *= jnp.sqrt(jnp.log1p(variation) / variation)
    offset = likelihood.predictor_for(means) - (loadings**2).sum(1) / 2
    readout = {"loadings": loadings, "offset": offset, "noise": None}
    if likelihood.parameter is not None:
        readout[likelihood.parameter] = jnp.exp(
            jnp.full_like(means, likelihood.first_log_dispersion)
        )
    return readout
