"""Gaussian-process factor analysis (Yu et al. 2009).

latents[:, i] ~ GP(0, 0.999 exp(−Δt² / 2 timescales[i]²) + 0.001 δ)
√counts[t] ~ Normal(loadings @ latents[t] + offset, diag(noise))
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import check_at_least, check_size
from jaxneuro.data.trials import Trials
from jaxneuro.latents.gaussian_process.filtering import log_prior, sample_latents
from jaxneuro.latents.gaussian_process.inference import marginal_covariances, posterior_moments
from jaxneuro.models.checks import check_broadcasts, check_fewer_latents, check_fitted_size
from jaxneuro.models.gpfa import search
from jaxneuro.models.gpfa.em import em_step
from jaxneuro.models.gpfa.observations import observations_of, transformed
from jaxneuro.models.gpfa.params import GPFAParams, GPFAPosterior
from jaxneuro.models.gpfa.readout import expected_values, with_readout
from jaxneuro.models.gpfa.start import Training, starting_params, training_of
from jaxneuro.models.protocol import Info, Model, State, checked
from jaxneuro.numerics.densities import safe_divide, safe_log
from jaxneuro.numerics.linear import column_signs
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.sampling import draw
from jaxneuro.numerics.tracing import as_float


class GPFA(Model):
    """Smooth latent trajectories, each with its own timescale, fitted by maximum likelihood.

    Counts are fitted as their square roots, and `real_valued` data as it is.

    Args:
        num_latents: The number of latents, at most the number of neurons.
        variance_floor: The least private variance, as a fraction of each neuron's own variance.
    """

    num_latents: int = eqx.field(static=True)
    variance_floor: Float[Array, "*#neuron"] = eqx.field(
        converter=as_float, default=0.01, kw_only=True
    )

    params_class: ClassVar = GPFAParams
    default_max_steps: ClassVar[int] = 1000
    default_tol: ClassVar[float] = 1e-7
    accepts_real_values: ClassVar[bool] = True
    takes_inputs: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_size("num_latents", self.num_latents)
        check_at_least("variance_floor", self.variance_floor, 0, strictly=True)

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        check_fewer_latents(self.num_latents, data)
        check_broadcasts("variance_floor", self.variance_floor, (data.num_neurons,), "(neuron,)")
        if params is not None and params.loadings.shape != (data.num_neurons, self.num_latents):
            raise ValueError(
                f"params.loadings has shape {params.loadings.shape}, but num_latents is "
                f"{self.num_latents}. From a batch of restarts, take one fit with jn.best."
            )

    def check_params(self, params: Any) -> None:
        super().check_params(params)
        check_fitted_size("num_latents", self.num_latents, params.loadings.shape[-1])

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        training = self._training(data)
        return _state(starting_params(training, self.num_latents, data.bin_width, key), training)

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One exact EM step. `jn.fit` takes a faster route unless `accelerate=False`."""
        params, objective = _in_standard_units(em_step, state.params, state.cache)
        return replace(state, params=params), Info(objective)

    @checked
    def log_likelihood(self, params: GPFAParams, data: Trials) -> Float[Array, ""]:
        """The exact Gaussian log density of the transformed counts, with the latents summed out."""
        return observations_of(data).log_likelihood(params)

    @checked
    def log_joint(
        self, params: GPFAParams, latents: Float[Array, "trial time latent"], data: Trials
    ) -> Array:
        if latents.shape != (shape := (*data.shape[:2], self.num_latents)):
            raise ValueError(f"latents has shape {latents.shape}, not {shape}.")
        latents = jnp.where(data.in_trial[..., None], latents, 0)
        errors = transformed(data) - latents @ params.loadings.T - params.offset[None, None]
        precisions = observations_of(data).weights / params.noise[None, None]
        terms = safe_log(precisions / (2 * math.pi), 0) - precisions * errors**2
        of_latents = log_prior(params.timescales_in_bins, latents, data.in_trial)
        return of_latents + jnp.where(precisions > 0, terms, 0).sum() / 2

    @checked
    def infer(
        self, params: GPFAParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> GPFAPosterior:
        evidence, timescales = observations_of(data).evidence(params), params.timescales_in_bins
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
        """Expected counts, from a Poisson readout. After a fit to real values, expected values."""
        return expected_values(params, observations_of(data).evidence(params), data.real_valued)

    @checked
    def sample(
        self, params: GPFAParams, *, key: PRNGKeyArray, like: Trials
    ) -> tuple[Float[Array, "trial time latent"], Trials]:
        """Latents, and `real_valued` data on the scale of root counts."""
        latent_key, noise_key = jax.random.split(key)
        latents = sample_latents(params.timescales_in_bins, latent_key, *like.shape[:2])
        variances = safe_divide(params.noise[None, None], like.exposure, 1.0)
        noise = draw(jax.random.normal, noise_key, like.shape) * jnp.sqrt(variances)
        values = latents @ params.loadings.T + params.offset[None, None] + noise
        return latents, replace(like.with_counts(values), real_valued=True)

    def orthonormal_loadings(
        self, params: GPFAParams
    ) -> tuple[Float[Array, "neuron latent"], Float[Array, " latent"]]:
        """Orthonormal directions of activity, and the shared variance along each, largest first."""
        return _principal_axes(params.loadings)

    @checked
    def trajectories(self, params: GPFAParams, data: Trials) -> Float[Array, "trial time latent"]:
        """The posterior mean along `orthonormal_loadings`. The first few are reduced GPFA's."""
        evidence = observations_of(data).evidence(params)
        _, mean, _ = posterior_moments(params.timescales_in_bins, evidence)
        return mean @ (params.loadings.T @ _principal_axes(params.loadings)[0])

    @checked
    def leave_neuron_out(
        self, params: GPFAParams, data: Trials, *, num_dimensions: int | None = None
    ) -> Float[Array, "trial time neuron"]:
        """Each neuron's root counts, predicted from the others through the top dimensions."""
        kept = self._top_dimensions(num_dimensions)
        by_neuron = self._without_each(params, data, lambda terms, _: terms[..., :kept].sum(-1))
        return jnp.moveaxis(by_neuron, 0, -1) + params.offset[None, None]

    @checked
    def leave_neuron_out_errors(self, params: GPFAParams, data: Trials) -> Float[Array, " latent"]:
        """The summed squared error of `leave_neuron_out` with 1, 2, … dimensions."""
        targets, exposure = transformed(data) - params.offset[None, None], data.exposure

        def squared_errors(terms: Array, neuron: Array) -> Array:
            errors = jnp.cumsum(terms, -1) - targets[..., neuron, None]
            return (exposure[..., neuron, None] * errors**2).sum((0, 1))

        return self._without_each(params, data, squared_errors).sum(0)

    def resume(self, params: GPFAParams, data: Trials) -> State:
        training = self._training(data)
        return _state(training.standardized(params), training)

    def advance(self, state: State, data: Trials, tolerance: Array) -> tuple[State, Info]:
        before, training = state.optimizer, state.cache
        after = search.try_step(before, training)
        # The first try evaluates the start itself. Later ones already know their starting value.
        objective = jnp.where(jnp.isinf(before.remaining), after.value, before.value)
        params = training.in_own_units(after.point.params(training, data.bin_width))
        # The search's quadratic model sees only part of what a flat valley holds.
        info = Info(objective + training.log_jacobian, remaining=10 * before.remaining)
        return replace(state, params=params, optimizer=after), info

    def fixed_point(self, state: State, data: Trials) -> tuple[State, Info]:
        params, objective = _in_standard_units(
            search.scoring_step, state.params, self._training(data)
        )
        return State(params), Info(objective)

    def finalize(self, state: State, data: Trials) -> GPFAParams:
        order = jnp.argsort(state.params.timescales)
        loadings = state.params.loadings[:, order]
        params = replace(
            state.params,
            loadings=loadings * column_signs(loadings)[None],
            timescales=state.params.timescales[order],
        )
        return params if data.real_valued else with_readout(params, observations_of(data), data)

    def restart_bytes(self, data: Trials) -> int:
        per_bin = 64 * self.num_latents * data.counts.dtype.itemsize
        return per_bin * data.num_trials * data.num_bins + 2**28

    def _training(self, data: Trials) -> Training:
        return training_of(observations_of(data), self.variance_floor)

    def _top_dimensions(self, num_dimensions: int | None) -> int:
        if num_dimensions is not None and num_dimensions not in range(1, self.num_latents + 1):
            raise ValueError(
                f"num_dimensions must be from 1 to {self.num_latents}, not {num_dimensions}."
            )
        return num_dimensions or self.num_latents

    def _without_each(self, params: GPFAParams, data: Trials, summarize: Any) -> Array:
        """For each neuron, a summary of what each dimension adds to its prediction."""
        observations, (axes, _) = observations_of(data), _principal_axes(params.loadings)

        def without(neuron: Array) -> Array:
            evidence = observations.evidence(params, jnp.arange(data.num_neurons) != neuron)
            _, mean, _ = posterior_moments(params.timescales_in_bins, evidence)
            return summarize(mean @ (params.loadings.T @ axes * axes[neuron][None]), neuron)

        return jax.lax.map(without, jnp.arange(data.num_neurons))


def _in_standard_units(
    update: Callable, params: GPFAParams, training: Training
) -> tuple[GPFAParams, Float[Array, ""]]:
    updated, objective = update(training.standardized(params), training)
    return training.in_own_units(updated), objective + training.log_jacobian


def _state(params: GPFAParams, training: Training) -> State:
    """From standardised parameters."""
    point = search.point_of(params, training)
    return State(
        training.in_own_units(point.params(training, params.bin_width)),
        optimizer=search.start_search(point),
        cache=training,
    )


@compiled
def _principal_axes(loadings: Float[Array, "neuron latent"]) -> tuple[Array, Array]:
    axes, singular_values, _ = jnp.linalg.svd(loadings, full_matrices=False)
    return axes * column_signs(axes)[None], singular_values**2
