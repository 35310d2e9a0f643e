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
from jaxneuro.latents.readout import Inputs, Regressors, Weights
from jaxneuro.latents.sites import Emissions, Entries, Observations, Pass, Sites, converged, e_step
from jaxneuro.likelihoods import Likelihood
from jaxneuro.likelihoods.gaussian import Units
from jaxneuro.likelihoods.poisson import DEFAULT_CONCENTRATION, DEFAULT_RATE
from jaxneuro.numerics import stacks
from jaxneuro.numerics.densities import positive, safe_divide
from jaxneuro.numerics.moments import repeats_earlier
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


class Expansion(NamedTuple):
    """Parameters and a posterior, with the objective's gradient while that posterior is held.

    Attributes:
        precision: Each entry's λ, which for Poisson counts is the expected count.
        weighted_covariance: For each neuron, the sum of λ × the latents' covariance.
        elbo_gradient: Without the prior over the parameters.
    """

    params: Any
    smoother: Any
    emissions: Emissions
    result: Pass
    precision: Entries
    weighted_covariance: Float[Array, "neuron latent latent"]
    log_prior: Float[Array, ""]
    elbo_gradient: Change
    gradient: Change


class ELBO(Objective):
    """Its points are parameters, which for real values are in standard `units`.

    Attributes:
        loaded: False for a neuron that repeats an earlier one. Its loadings are held at zero,
            since a latent would otherwise be spent on predicting the copy.
    """

    observations: Observations
    likelihood: Likelihood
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
        return State(self.params(point), self.blocks(point)[1].starting_sites(), cache=self)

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
        smoother = point.prior.smoother(self.inputs, self.in_trial)
        return smoother, point.emissions(
            self.likelihood, self.observations, self.inputs, smoother.root
        )

    def expand(self, point: Any, smoother: Any, emissions: Emissions, result: Pass) -> Expansion:
        moments, (residuals, precision) = result.moments, emissions.derivatives(*result[1:])
        weighted = stacks.unpacked(stacks.summed_outer(precision, moments.covariance), 1)
        by_latent = stacks.summed_outer(residuals, moments.mean)
        by_latent -= (weighted * emissions.loadings[:, None]).sum(-1)

        def expected_log_prob(log_dispersion: Array) -> Array:
            changed = replace(emissions, log_dispersion=log_dispersion)
            return changed.expected_log_prob(*result[1:]).sum()

        logs = emissions.log_dispersion
        elbo_gradient = Change(
            self.prior_gradient(smoother, moments),
            by_latent @ smoother.root.T,
            residuals.sum((1, 2)),
            stacks.summed_outer(residuals, self.regressors.features.T),
            None if logs is None else jax.grad(expected_log_prob)(logs).ravel(),
        )
        log_prior, prior_gradient = jax.value_and_grad(
            lambda change: self.parameter_terms(self.moved(point, change))
        )(self.no_change(point))
        gradient = jax.tree.map(
            lambda a, b, free: (a + b) * free, elbo_gradient, prior_gradient, self.free(point)
        )
        return Expansion(
            point,
            smoother,
            emissions,
            result,
            precision,
            weighted,
            log_prior,
            elbo_gradient,
            gradient,
        )

    def evaluate(self, point: Any, posterior: Sites, slack: Float[Array, ""]) -> Evaluation:
        smoother, emissions = self.blocks(point)
        found = e_step(smoother, emissions, posterior, slack)
        at = self.expand(point, smoother, emissions, found.result)
        value, shortfall = found.objective.sum() + at.log_prior, found.shortfall.sum()
        return Evaluation(value, at.gradient, self.fisher_scoring(at), found.following, shortfall)

    def scoring_step(self, params: Any, posterior: Sites) -> tuple[State, Float[Array, ""]]:
        smoother, emissions = self.blocks(point := self.point(params))
        result = emissions.run(smoother, posterior)
        at = self.expand(point, smoother, emissions, result)
        fixed, fixed_at = jax.lax.stop_gradient((self, at))
        following = self.params(self.moved(point, fixed.fisher_scoring(fixed_at)(at.gradient)))
        return State(following, emissions.target(result)), emissions.elbo(
            result
        ).sum() + at.log_prior

    def ascent_step(self, state: State) -> tuple[State, Info]:
        """A whole E-step, and then a scoring step that is shortened until it gains."""
        smoother, emissions = self.blocks(point := self.point(state.params))
        result, sites = converged(smoother, emissions, state.posterior)
        at = self.expand(point, smoother, emissions, result)
        value, scoring = emissions.elbo(result).sum() + at.log_prior, self.fisher_scoring(at)
        change = scoring(at.gradient)
        following = self.params(
            uphill(self, point, Evaluation(value, at.gradient, scoring, sites), change)
        )
        gain = ravel_pytree(change)[0] @ ravel_pytree(at.gradient)[0] / 2
        return State(following, sites, cache=self), Info(value + self.constant, gain)

    # Pieces of the inverse curvature that every prior needs.

    def spectral_density(self, point: Any) -> Callable[[Array], Array]:
        duration = self.in_trial.sum() / self.in_trial.any(1).sum()
        return lambda frequencies: point.prior.spectral_density(frequencies, duration)

    def effect_scoring(
        self, at: Expansion, *, latents_seen: bool = False
    ) -> Callable[[Change], Change]:
        """Steps for the known effects and the dispersion. The other fields stay as they are."""
        information = at.precision.sum((1, 2)) / self.in_trial.sum()
        density = None if latents_seen else self.spectral_density(at.params)
        on_weights = self.regressors.scoring(information, at.params.loadings, density)
        if (logs := at.emissions.log_dispersion) is None:
            return lambda gradient: gradient._replace(weights=on_weights(gradient.weights))
        exposure, means = self.observations.exposure, self.likelihood.expected_mean(*at.result[1:])
        each = jnp.where(exposure > 0, self.likelihood.dispersion_information(means, logs), 0)
        # Adding the gradient limits a step to a factor of e, where this estimate is poor.
        curvature = each.sum((1, 2)) + abs(cast(Array, at.gradient.log_dispersion)) + 0.1
        return lambda gradient: gradient._replace(
            weights=on_weights(gradient.weights),
            log_dispersion=cast(Array, gradient.log_dispersion) / curvature,
        )

    def offset_caution(self, at: Expansion) -> Float[Array, " neuron"]:
        """Far below its optimum, the curvature of exp says little of how far to move."""
        real_valued, offset = self.likelihood.real_valued, at.params.offset
        of_prior = _LEVEL_PRECISION if real_valued else DEFAULT_RATE * jnp.exp(offset)
        return of_prior + abs(at.gradient.offset)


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
