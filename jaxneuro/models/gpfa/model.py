"""Gaussian-process factor analysis (Yu et al. 2009), and its count families.

    latents[:, i] ~ GP(0, 0.999 exp(−Δt² / 2 timescales[i]²) + 0.001 δ)
    predictor[t] = loadings @ latents[t] + offset + known effects[t]
    √counts[t] ~ Normal(predictor[t], diag(noise))
    or counts[t] ~ Poisson(exposure × bin_width × exp(predictor[t]))

The Gaussian family is exact, and a fit maximises `marginal.py`. The others are inferred as in the
PLDS, and a fit maximises `variational.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import check_at_least
from jaxneuro.data.folding import folded, folded_around_gaps
from jaxneuro.data.trials import Trials
from jaxneuro.latents.gaussian_process.inference import (
    is_short,
    marginal_covariances,
    posterior_moments,
)
from jaxneuro.latents.readout import centered_inputs
from jaxneuro.latents.sites import Pass, converged, e_step
from jaxneuro.likelihoods import Family, Gaussian
from jaxneuro.models.checks import Axes, check_broadcasts
from jaxneuro.models.continuous.elbo import deviations, starting_readout
from jaxneuro.models.continuous.model import READOUT, ContinuousModel
from jaxneuro.models.continuous.params import standardized
from jaxneuro.models.gpfa.em import em_step
from jaxneuro.models.gpfa.marginal import MarginalLikelihood
from jaxneuro.models.gpfa.observations import GaussianData, observations_of, transformed
from jaxneuro.models.gpfa.params import GPFAParams, GPFAPosterior
from jaxneuro.models.gpfa.poisson_readout import expected_values, with_readout
from jaxneuro.models.gpfa.start import starting_factors
from jaxneuro.models.gpfa.variational import GPFAObjective, factorized_if_large
from jaxneuro.models.protocol import checked
from jaxneuro.numerics import stacks
from jaxneuro.numerics.linear import column_signs
from jaxneuro.numerics.moments import repeats_earlier
from jaxneuro.numerics.tracing import as_float
from jaxneuro.solvers.protocol import Info, Solver, State
from jaxneuro.solvers.quasi_newton import QuasiNewton

_LEAST_POOLED_COST = 2**16  # Of bins × latents². Below it, compiling takes longer than it saves.


class GPFA(ContinuousModel):
    """Smooth latent trajectories, each with its own timescale.

    Args:
        num_latents: The number of latents, at most the number of neurons.
        family: "gaussian" fits the square roots of counts, or `real_valued` data as it is, by
            maximum likelihood. "poisson" and "negative_binomial" fit the counts themselves.
        variance_floor: In the Gaussian family, the least private variance, as a fraction of each
            neuron's own variance.
        loading_scale: In the others, the prior's typical standard deviation of a log rate.
        covariates: The inputs that act directly on each neuron: True for all, or their positions.
        time_locked: Give each neuron a smooth mean over time in the trial. A number sets that
            mean's timescale in seconds, by default 0.05.
        frozen: Values by parameter name, which a fit leaves as they are. See `freeze`.
    """

    family: Family = eqx.field(static=True, default="gaussian", kw_only=True)
    variance_floor: Float[Array, "*#neuron"] = eqx.field(
        converter=as_float, default=0.01, kw_only=True
    )

    params_class: ClassVar = GPFAParams
    parameters: ClassVar = {"timescales": Axes("latent", "positive")} | READOUT

    def __check_init__(self) -> None:
        check_at_least("variance_floor", self.variance_floor, 0, strictly=True)

    @property
    def solver(self) -> Solver:
        if self._is_gaussian:
            return QuasiNewton(history=8, window=0, max_steps=1000, tol=1e-7)
        return QuasiNewton(max_steps=1000, tol=1e-5)

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        check_broadcasts("variance_floor", self.variance_floor, (data.num_neurons,), "(neuron,)")

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        objective, width = self._objective(data), data.bin_width
        roots, units = observations_of(data).standardized()
        loaded = objective.loaded & units.varies
        loadings, noise, timescales = starting_factors(roots, loaded, self.num_latents, key)
        if isinstance(objective, MarginalLikelihood):
            start = GPFAParams(loadings, roots.mean, noise, timescales * width, bin_width=width)
            cost = data.num_trials * data.num_bins * self.num_latents**2
            rough = roots.seen.ndim == 3 and cost > _LEAST_POOLED_COST
            return replace(objective, starts_rough=rough).state(objective.point_of(start))
        # Roots and counts correlate with the latents about equally.
        residuals, means = deviations(objective.observations, objective.likelihood)
        spreads = jnp.sqrt((residuals**2).sum((1, 2)) / (data.observed.sum((0, 1)) + 1) + 1e-12)
        readout = starting_readout(objective, loadings * spreads[:, None], means)
        start = GPFAParams(**readout, timescales=timescales * width, bin_width=width)
        return objective.state(objective.completed(start))

    def arranged(self, data: Trials) -> Trials:
        # Rows share one filter, so they need weights that do not change in time.
        steady = data.partial_exposure is None or data.exposure_pattern != "any"
        if self.time_locked or not self._is_gaussian or not steady:
            return data
        # Linking two rows, or a step of the filter, takes products of matrices of the state's size.
        cost = 40 * self.num_latents
        if data.mask is not None and data.mask.ndim == 3:
            unfolded = data.num_trials * data.num_bins * cost / 4
            return folded_around_gaps(data, row_cost=cost, step_cost=cost, most_cost=unfolded)
        return (
            data
            if is_short(data.num_bins, self.num_latents)
            else folded(data, row_cost=cost, step_cost=cost)
        )

    def resume(self, params: GPFAParams, data: Trials) -> State:
        bare = replace(params, readout_weights=None, readout_bias=None, readout_effects=None)
        return super().resume(bare, data)

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One step that never loses. `jn.fit` takes a faster route unless `accelerate=False`.

        It is exact EM in the Gaussian family, and Fisher scoring on the ELBO in the others.
        """
        if self._is_gaussian:
            params, value = em_step(state.cache, state.params)
            return replace(state, params=params), Info(value + state.cache.constant)
        return state.cache.ascent_step(state)

    def finalize(self, state: State, data: Trials) -> GPFAParams:
        params = state.params
        if "loadings" not in self.frozen:
            order = slice(None) if "timescales" in self.frozen else params.prior.canonical_order()
            loadings = params.loadings[:, order] * column_signs(params.loadings[:, order])[None]
            params = replace(params, loadings=loadings, timescales=params.timescales[order])
        params = replace(params, **self._held())
        if data.real_valued or not self._is_gaussian:
            return params
        known = self._regressors(data, params.input_mean)
        return with_readout(params, _unexplained(params, data), data, known)

    @checked
    def log_likelihood(self, params: GPFAParams, data: Trials) -> Float[Array, ""]:
        """The exact Gaussian log density of the transformed counts, with the latents summed out."""
        self._check_gaussian("log_likelihood", "lower_bound")
        return _unexplained(params, data).log_likelihood(params)

    def lower_bound(self, params: GPFAParams, data: Trials) -> Float[Array, ""]:
        """The ELBO on log p(data | params). In the Gaussian family it is exact."""
        return (self.log_likelihood if self._is_gaussian else super().lower_bound)(params, data)

    @checked
    def infer(
        self, params: GPFAParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> GPFAPosterior:
        if not self._is_gaussian:
            moments = self._inferred(params, data).moments
            return GPFAPosterior(moments.mean.T, stacks.unpacked(moments.covariance.T, 2))
        evidence, timescales = (
            _unexplained(params, data).evidence(params),
            params.timescales_in_bins,
        )
        _, mean, _ = posterior_moments(timescales, evidence)
        equal_lengths = data.ragged_lengths is None and data.exposure_pattern != "ends"
        if evidence.precision.ndim == 2 and equal_lengths:  # All trials are alike.
            evidence = evidence._replace(shifts=evidence.shifts[:1], in_trial=evidence.in_trial[:1])
        covariance = marginal_covariances(timescales, evidence)
        return GPFAPosterior(mean, jnp.broadcast_to(covariance, (*mean.shape, self.num_latents)))

    @checked
    def predict(
        self, params: GPFAParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        """Expected values. A Gaussian fit to counts has a Poisson readout for them."""
        if not self._is_gaussian:
            return super().predict(params, data)
        evidence = _unexplained(params, data).evidence(params)
        return expected_values(params, evidence, params.inputs_of(data), data.real_valued)

    @checked
    def leave_neuron_out(
        self, params: GPFAParams, data: Trials, *, num_dimensions: int | None = None
    ) -> Float[Array, "trial time neuron"]:
        """Each neuron's root counts, predicted from the others through the top dimensions."""
        if num_dimensions is not None and num_dimensions not in range(1, self.num_latents + 1):
            raise ValueError(
                f"num_dimensions must be from 1 to {self.num_latents}, not {num_dimensions}."
            )
        by_neuron = self._without_each(
            params, data, lambda terms, _: terms[..., :num_dimensions].sum(-1)
        )
        return jnp.moveaxis(by_neuron, 0, -1) + params.baseline(params.inputs_of(data))

    @checked
    def leave_neuron_out_errors(self, params: GPFAParams, data: Trials) -> Float[Array, " latent"]:
        """The summed squared error of `leave_neuron_out` with 1, 2, … dimensions."""
        targets, exposure = (
            transformed(data) - params.baseline(params.inputs_of(data)),
            data.exposure,
        )

        def squared_errors(terms: Array, neuron: Array) -> Array:
            errors = jnp.cumsum(terms, -1) - targets[..., neuron, None]
            return (exposure[..., neuron, None] * errors**2).sum((0, 1))

        return self._without_each(params, data, squared_errors).sum(0)

    def restart_bytes(self, data: Trials) -> int:
        per_bin = 64 * self.num_latents
        if not self._is_gaussian:
            per_bin += 24 * data.num_neurons + 6 * self.num_latents**2
        return per_bin * data.counts.dtype.itemsize * data.num_trials * data.num_bins + 2**28

    @property
    def _is_gaussian(self) -> bool:
        return type(self.likelihood()) is Gaussian

    def _check_gaussian(self, method: str, instead: str) -> None:
        if not self._is_gaussian:
            raise ValueError(f"{method} needs the Gaussian family. Use {instead} instead.")

    def _check_family(self, data: Trials, params: Any) -> None:
        if not self._is_gaussian:  # That one takes roots, which allow for exposure.
            super()._check_family(data, params)

    def _observed(self, data: Trials) -> tuple[Array, Array]:
        if self._is_gaussian:
            return transformed(data), observations_of(data).weights
        return super()._observed(data)

    def _inferred(self, params: GPFAParams, data: Trials) -> Pass:
        """With the exact covariance. Cheaper passes with a factorised one come near first."""
        smoother, emissions = self._blocks(params, data)
        guess, rough = None, factorized_if_large(smoother)
        if rough.factorized:
            tolerance = 1e-5 * data.num_observed
            found = e_step(*jax.lax.stop_gradient((rough, emissions, None, tolerance)))
            guess = emissions.guess(found.result)
        return converged(smoother, emissions, guess)[0]

    def _objective(self, data: Trials, params: Any = None) -> MarginalLikelihood | GPFAObjective:
        input_mean = self._input_mean(data)
        if not self._is_gaussian:
            return GPFAObjective(**self._elbo_fields(data, input_mean))
        observations, units = observations_of(data).standardized()
        return MarginalLikelihood(
            num_terms=observations.num_seen.sum(),
            constant=units.log_jacobian(observations.num_entries),
            observations=observations,
            units=units,
            inputs=centered_inputs(data, input_mean),
            regressors=self._regressors(data, input_mean),
            floor=jnp.broadcast_to(self.variance_floor, units.level.shape),
            loaded=units.varies & ~repeats_earlier(observations.correlation(0, units.varies)),
            frozen=standardized(self._held(), units),
            input_mean=input_mean,
            input_origin=data.input_origin if self.covariates else (),
            bin_width=data.bin_width,
        )

    def _without_each(self, params: GPFAParams, data: Trials, summarize: Callable) -> Array:
        """For each neuron, a summary of what each dimension adds to its prediction."""
        self._check_gaussian("Leaving neurons out", "jn.cross_validate")
        observations, (axes, _) = _unexplained(params, data), self.orthonormal_loadings(params)

        def without(neuron: Array) -> Array:
            evidence = observations.evidence(params, jnp.arange(data.num_neurons) != neuron)
            _, mean, _ = posterior_moments(params.timescales_in_bins, evidence)
            return summarize(mean @ (params.loadings.T @ axes * axes[neuron][None]), neuron)

        return jax.lax.map(without, jnp.arange(data.num_neurons))


def _unexplained(params: GPFAParams, data: Trials) -> GaussianData:
    return observations_of(data).without_effects(params, params.inputs_of(data))
