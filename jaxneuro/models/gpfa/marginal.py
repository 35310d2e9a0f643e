"""The objective of Gaussian GPFA: its exact likelihood, with the latents summed out.

It is fitted in standard units, so that the data's own do not matter.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.data.inputs import Origin
from jaxneuro.latents.gaussian_process.spectrum import loading_scoring
from jaxneuro.latents.readout import Inputs, Regressors, Weights
from jaxneuro.likelihoods.gaussian import Units
from jaxneuro.models.gpfa.observations import GaussianData
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.numerics.tracing import branch
from jaxneuro.solvers.protocol import State
from jaxneuro.solvers.quasi_newton import Evaluation, Objective


class Point(NamedTuple):
    """Free of units and bounds. noise = floor × cosh²(excess), smooth at the floor."""

    loadings: Float[Array, "neuron latent"]
    offset: Float[Array, " neuron"]
    excess: Float[Array, " neuron"]
    log_timescales: Float[Array, " latent"]
    weights: Weights


class MarginalLikelihood(Objective):
    """Its points are `Point`s, and so are their changes and gradients.

    Attributes:
        floor: The least noise variance.
        loaded: False for a neuron whose loadings are held at zero, because it is constant or
            repeats an earlier one. A latent would otherwise be spent on predicting the copy.
    """

    observations: GaussianData
    units: Units
    inputs: Inputs
    regressors: Regressors
    floor: Float[Array, " neuron"]
    loaded: Bool[Array, " neuron"]
    frozen: dict[str, Any]
    input_mean: Float[Array, " feature"] | None
    input_origin: Origin = eqx.field(static=True)
    bin_width: float = eqx.field(static=True)

    def standard(self, point: Point) -> GPFAParams:
        """The parameters, in standard units."""
        noise, timescales = self.floor * jnp.cosh(point.excess) ** 2, jnp.exp(point.log_timescales)
        arrays = point.loadings * self.loaded[:, None], point.offset, noise
        params = GPFAParams(*arrays, timescales * self.bin_width, bin_width=self.bin_width)
        params = self.regressors.with_weights(params, point.weights)
        return replace(
            params, **self.frozen, input_mean=self.input_mean, input_origin=self.input_origin
        )

    def point_of(self, standard: GPFAParams) -> Point:
        standard = replace(standard, **self.frozen)
        # Exactly at the floor the gradient is zero, and the noise could never leave.
        above = jnp.maximum(standard.noise / self.floor, 1 + 1e-6)  # type: ignore[operator]
        return Point(
            standard.loadings * self.loaded[:, None],
            standard.offset,
            jnp.arccosh(jnp.sqrt(above)),
            jnp.log(standard.timescales_in_bins),
            self.regressors.weights(standard, standard.num_neurons),
        )

    def point(self, params: GPFAParams) -> Point:
        return self.point_of(params.standardized(self.units))

    def params(self, point: Point) -> GPFAParams:
        return self.standard(point).in_own_units(self.units)

    def state(self, point: Point) -> State:
        return State(self.params(point), cache=self)

    def no_change(self, point: Point) -> Point:
        return jax.tree.map(jnp.zeros_like, point)

    def moved(self, point: Point, change: Point) -> Point:
        return jax.tree.map(jnp.add, point, change)

    def longest_length(self, change: Point) -> Float[Array, ""]:
        return 1 / abs(jnp.concatenate([change.log_timescales, change.excess])).max(initial=1)

    def log_prior(self, standard: GPFAParams) -> Float[Array, ""]:
        """Only known effects have one."""
        return self.regressors.log_prior(self.regressors.weights(standard, standard.num_neurons))

    def value(self, standard: GPFAParams, pooled: bool = False) -> Float[Array, ""]:
        data = self.observations.without_effects(standard, self.inputs)
        of_data = data.pooled_log_likelihood if pooled else data.log_likelihood
        return of_data(standard) + self.log_prior(standard)

    def evaluate(self, point: Point, posterior: None, slack: Any, rough: Any = None) -> Evaluation:
        def evaluated(pooled: bool) -> tuple[Array, Point]:
            return jax.value_and_grad(lambda point: self.value(self.standard(point), pooled))(point)

        value, gradient = branch(rough, evaluated)
        return Evaluation(value, gradient, self.fisher_scoring(point, gradient))

    def fisher_scoring(self, point: Point, gradient: Point) -> Callable[[Point], Point]:
        """An approximate inverse Fisher information, damped where `gradient` is still steep."""
        observations, params = self.observations, self.standard(point)
        loadings, noise, num_bins = params.loadings, params.noise, observations.num_bins
        assert noise is not None
        information = jnp.maximum(observations.num_seen, 1) / (noise * num_bins)
        duration = self.regressors.duration
        on_loadings, explained = loading_scoring(
            loadings,
            params.timescales_in_bins,
            information,
            num_bins,
            duration,
            (gradient.loadings, gradient.log_timescales),
        )
        on_weights = self.regressors.scoring(
            information, loadings, lambda each: params.prior.spectral_density(each, duration)
        )
        # The information in a log noise is ½ (1 − leverage)² an entry, where the leverage is the
        # share of it that the latents could take over. d log noise / d excess is 2 × `stretch`.
        leverage = ((loadings - loadings @ explained) * loadings).sum(1) / noise
        stretch = jnp.tanh(abs(point.excess))
        of_excess = 2 * observations.num_entries * (stretch * jnp.clip(1 - leverage, 0.1, 1)) ** 2
        of_excess += abs(gradient.excess) / jnp.maximum(stretch, 1e-6) + 1
        free = [
            float(name not in self.frozen) for name in ("loadings", "offset", "noise", "timescales")
        ]

        def apply(gradient: Point) -> Point:
            steps = on_loadings(gradient.loadings, gradient.offset, gradient.log_timescales)
            step = Point(
                *steps[:2], gradient.excess / of_excess, steps[2], on_weights(gradient.weights)
            )
            return jax.tree.map(jnp.multiply, step, Point(*free, 1.0))  # type: ignore[call-arg, arg-type]

        return apply

    def scoring_step(self, params: GPFAParams, posterior: None) -> tuple[State, Float[Array, ""]]:
        """The noise steps in its own units, because `excess` has no derivative at the floor."""
        standard, observations = params.standardized(self.units), self.observations
        value, gradient = jax.value_and_grad(self.value)(standard)
        fixed, point = jax.lax.stop_gradient((self, self.point_of(standard)))
        _, pull_back = jax.vjp(fixed.standard, point)
        step = fixed.fisher_scoring(point, fixed.no_change(point))(pull_back(gradient)[0])
        stepped = jax.tree.map(jnp.add, standard, jax.jvp(fixed.standard, (point,), (step,))[1])
        noise: Any = standard.noise
        noise += 2 * noise**2 * gradient.noise / jnp.maximum(observations.num_entries, 1)
        unseen = observations.num_seen == 0
        held = {
            "loadings": stepped.loadings * self.loaded[:, None],
            "offset": jnp.where(unseen, 0, stepped.offset),
            "noise": jnp.where(unseen | (noise < self.floor), self.floor, noise),
        }
        return State(replace(stepped, **held | self.frozen).in_own_units(self.units)), value
