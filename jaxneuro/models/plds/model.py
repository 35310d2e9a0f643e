"""The Poisson linear dynamical system (Macke et al. 2011).

drive[t] = input_weights @ (inputs[t] − input_mean)
latents[0] ~ Normal(initial_mean + drive[0], initial_covariance)
latents[t] ~ Normal(dynamics @ latents[t − 1] + drive[t], dynamics_noise)
counts[t] ~ Poisson(exposure × bin_width × exp(loadings @ latents[t] + offset))
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxneuro.data.checks import check_at_least, check_size
from jaxneuro.data.trials import Trials
from jaxneuro.latents.linear_dynamics.stationary import stationary_covariance
from jaxneuro.models.checks import check_fewer_latents, check_fitted_size, warn_of_unused_inputs
from jaxneuro.models.plds import beliefs, search
from jaxneuro.models.plds.beliefs import PLDSPosterior
from jaxneuro.models.plds.bound import Training, Whitened, evaluate, whitened
from jaxneuro.models.plds.checks import check_arrays, check_names
from jaxneuro.models.plds.em import maximized
from jaxneuro.models.plds.information import fisher_scoring
from jaxneuro.models.plds.params import PLDSParams, canonical
from jaxneuro.models.plds.prior import Prior
from jaxneuro.models.plds.sites import centered_inputs, converged, observations_of, starting_sites
from jaxneuro.models.plds.start import distinct_neurons, starting_params
from jaxneuro.models.protocol import Info, Model, State, as_seen_by, checked, sample_counts
from jaxneuro.numerics.densities import poisson_log_pmf
from jaxneuro.numerics.moments import weighted_mean
from jaxneuro.numerics.sampling import draw
from jaxneuro.numerics.tracing import array_module, as_float

_AT_REST = {"offset", "initial_mean"}  # Their meaning depends on `input_mean`.


def _as_arrays(frozen: Mapping[str, ArrayLike]) -> dict[str, Array]:
    check_names(frozen)
    return {name: as_float(values) for name, values in frozen.items()}


class PLDS(Model):
    """Latents with stable linear dynamics that drive Poisson neurons. The fit is a posterior mode.

    Args:
        num_latents: The number of latents, at most the number of neurons.
        method: The Gaussian that stands for the posterior. "variational" maximises a lower bound,
            and "laplace" expands around the mode.
        loading_scale: The prior's typical standard deviation of a neuron's log rate.
        stability: How firmly the prior keeps the covariances from collapsing and the dynamics
            from the edge of stability, in pseudo-observations for each latent.
        frozen: Values by parameter name, which a fit leaves as they are. See `freeze`.
    """

    num_latents: int = eqx.field(static=True)
    method: Literal["variational", "laplace"] = eqx.field(static=True, default="variational")
    loading_scale: Float[Array, ""] = eqx.field(converter=as_float, default=1.0, kw_only=True)
    stability: Float[Array, ""] = eqx.field(converter=as_float, default=1.0, kw_only=True)
    frozen: dict[str, Any] = eqx.field(converter=_as_arrays, default_factory=dict, kw_only=True)

    params_class: ClassVar = PLDSParams
    default_max_steps: ClassVar[int] = 1000
    default_tol: ClassVar[float] = 1e-5
    unrolls_advance: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_size("num_latents", self.num_latents)
        if self.method not in ("variational", "laplace"):
            raise ValueError(f'method must be "variational" or "laplace", not {self.method!r}.')
        check_at_least("loading_scale", self.loading_scale, 0, strictly=True)
        check_at_least("stability", self.stability, 0)

    def freeze(self, params: PLDSParams, *names: str) -> "PLDS":
        """This model, with the named parameters held at their values in `params`."""
        check_names(dict.fromkeys(names))
        frozen = {name: getattr(params, name) for name in names}
        if frozen.keys() & {*_AT_REST, "input_mean"} and params.input_mean.size:
            frozen["input_mean"] = params.input_mean + as_float(params.input_origin or 0)
        return replace(self, frozen=self.frozen | frozen)

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        if params is None:
            check_fewer_latents(self.num_latents, data)
        else:
            check_arrays("params", vars(params), self.num_latents, data)
        check_arrays("frozen", self.frozen, self.num_latents, data)
        if (weights := self._input_weights(params)) is not None:
            warn_of_unused_inputs(weights.shape[-1], data)

    def check_params(self, params: Any) -> None:
        super().check_params(params)
        check_fitted_size("num_latents", self.num_latents, params.dynamics.shape[-1])

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        training = self._training(data, self._input_mean(data, None))
        return _state(starting_params(training, self.num_latents, data.bin_width, key), training)

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One EM step. The objective is the lower bound of its posterior, plus the log prior."""
        params, training, history = state.params, state.cache, state.optimizer
        model = whitened(params, training.observations, self.method == "laplace")
        result, sites = converged(model.smoother, model.emissions, state.posterior)
        at = evaluate(params, model, result, training)
        objective = model.emissions.bound(result).sum() + at.log_prior
        params, gain = maximized(at, training)
        following = State(self._canonical(params), sites, history, training)
        if self.method == "variational":
            return following, Info(objective, gain)
        # Laplace-EM can go downhill. It ends once its best objective has left the record.
        best = history.recent.max()
        keep = objective >= best - 4 * jnp.finfo(best.dtype).eps * abs(objective)
        history = history.noting(objective)
        gain = jnp.where(history.recent.max() < best, 0, gain)
        return replace(following, optimizer=history), Info(objective, gain, keep=keep)

    @checked
    def lower_bound(self, params: PLDSParams, data: Trials) -> Float[Array, ""]:
        """On log p(counts | params), summed over the data, from this method's posterior."""
        model = self._whitened(params, data)
        return model.emissions.bound(beliefs.settled(model)[0]).sum()

    @checked
    def log_joint(
        self, params: PLDSParams, latents: Float[Array, "trial time latent"], data: Trials
    ) -> Float[Array, ""]:
        if latents.shape != (shape := (*data.shape[:2], self.num_latents)):
            raise ValueError(f"latents has shape {latents.shape}, not {shape}.")
        latents = jnp.where(data.in_trial[..., None], latents, 0)
        undriven = latents - _drive(params, data)
        noise = undriven[:, 1:] - latents[:, :-1] @ params.dynamics.T
        first = _log_normal(
            undriven[:, :1] - params.initial_mean[None, None], params.initial_covariance
        )
        later = _log_normal(noise, params.dynamics_noise)
        of_latents = jnp.where(data.in_trial, jnp.hstack([first, later]), 0).sum()
        of_counts = poisson_log_pmf(data.counts, _expected(params, latents) * data.exposure).sum()
        return of_counts + of_latents + self._training(data, params.input_mean).log_prior(params)

    @checked
    def infer(
        self,
        params: PLDSParams,
        data: Trials,
        *,
        key: PRNGKeyArray | None = None,
        num_samples: int = 1,
    ) -> PLDSPosterior:
        """The latents given the whole trial. With a key, also `num_samples` paths."""
        check_size("num_samples", num_samples)
        return beliefs.smoothed(params, self._whitened(params, data), key, num_samples)

    @checked
    def filter(self, params: PLDSParams, data: Trials) -> PLDSPosterior:
        """The latents of each bin, given the spikes up to and including it."""
        return beliefs.filtered(params, self._whitened(params, data))

    def forecast(
        self, params: PLDSParams, data: Trials, num_bins: int, *, inputs: ArrayLike | None = None
    ) -> PLDSPosterior:
        """The `num_bins` after each trial's end. `inputs` are theirs, by default `input_mean`."""
        check_size("num_bins", num_bins)
        shape = (len(data), num_bins, params.input_weights.shape[-1])
        if inputs is None:
            return self._forecast(params, data, jnp.zeros(shape))
        if (given := np.shape(inputs)) not in (shape, shape[1:]):
            raise ValueError(f"inputs has shape {given}, not (trial, num_bins, feature) = {shape}.")
        inputs = array_module(inputs).broadcast_to(inputs, shape)
        inputs = as_float(inputs - np.array(params.input_origin or 0, ndmin=3))
        return self._forecast(params, data, inputs - params.input_mean[None, None])

    @checked
    def predict(
        self, params: PLDSParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        result, _ = beliefs.settled(self._whitened(params, data))
        return beliefs.expected_counts(result.mean, result.variance, data.bin_width).T

    @checked
    def sample(
        self, params: PLDSParams, *, key: PRNGKeyArray, like: Trials
    ) -> tuple[Float[Array, "trial time latent"], Trials]:
        latent_key, count_key = jax.random.split(key)
        noise = draw(jax.random.normal, latent_key, (like.num_bins, len(like), self.num_latents))
        first = (
            params.initial_mean[None] + noise[0] @ jnp.linalg.cholesky(params.initial_covariance).T
        )
        pushes = (noise @ jnp.linalg.cholesky(params.dynamics_noise).T).at[0].set(first)

        def step_on(state: Array, push: Array) -> tuple[Array, Array]:
            state = state @ params.dynamics.T + push
            return state, state

        _, latents = jax.lax.scan(step_on, 0 * first, pushes + _drive(params, like).swapaxes(0, 1))
        latents = latents.swapaxes(0, 1)
        return latents, sample_counts(count_key, _expected(params, latents), like)

    def resume(self, params: PLDSParams, data: Trials) -> State:
        data = as_seen_by(params, data)
        training = self._training(data, self._input_mean(data, params))
        if params.input_mean.shape == training.input_mean.shape:
            params = params.about(training.input_mean)
        return _state(training.constrained(params), training)

    def advance(self, state: State, data: Trials, tolerance: Array) -> tuple[State, Info]:
        if self.method == "laplace":
            return self.step(state, data)
        return search.try_step(state, tolerance)

    def fixed_point(self, state: State, data: Trials) -> tuple[State, Info]:
        fresh = replace(self.resume(state.params, data), posterior=state.posterior)
        if self.method == "laplace":
            return self.step(fresh, data)
        params, training = fresh.params, fresh.cache
        model = whitened(params, training.observations, at_mode=False)
        result = model.emissions.run(model.smoother, state.posterior)
        at = evaluate(params, model, result, training)
        change = fisher_scoring(*jax.lax.stop_gradient((at, training)))(at.slope)
        following = State(training.moved(params, change), model.emissions.target(result))
        return following, Info(model.emissions.bound(result).sum() + at.log_prior)

    def finalize(self, state: State, data: Trials) -> PLDSParams:
        frozen = self.frozen | {"input_mean": state.params.input_mean}
        return replace(self._canonical(state.params), **frozen)

    def restart_bytes(self, data: Trials) -> int:
        per_bin = 24 * data.num_neurons + 6 * self.num_latents**2
        numbers = per_bin * data.num_trials * data.num_bins + 32 * self.num_latents**4
        return numbers * data.counts.dtype.itemsize

    @checked
    def _forecast(self, params: PLDSParams, data: Trials, inputs: Array) -> PLDSPosterior:
        return beliefs.forecast(params, self._whitened(params, data), data.lengths, inputs)

    def _canonical(self, params: PLDSParams) -> PLDSParams:
        """Any frozen parameter of the latents fixes their basis, or part of it."""
        return params if self.frozen.keys() - {"offset", "input_mean"} else canonical(params)

    def _whitened(self, params: PLDSParams, data: Trials) -> Whitened:
        return whitened(params, observations_of(data, params.input_mean), self.method == "laplace")

    def _input_weights(self, params: PLDSParams | None) -> Array | None:
        return self.frozen.get("input_weights", None if params is None else params.input_weights)

    def _input_mean(self, data: Trials, params: PLDSParams | None) -> Float[Array, " feature"]:
        """The training mean, wherever the other parameters are free to make up for it."""
        weights = self._input_weights(params)
        if data.inputs is None or (weights is not None and not weights.size):
            return jnp.zeros(0)
        zero = -as_float(np.broadcast_to(data.input_origin or 0, data.inputs.shape[-1:]))
        if self.frozen.keys() & {*_AT_REST, "input_mean"}:
            return zero + self.frozen.get("input_mean", 0)
        mean = weighted_mean(data.inputs, data.in_trial)
        if "dynamics" not in self.frozen:
            return mean
        # An integrator never settles, so its inputs have a true zero.
        stable = stationary_covariance(self.frozen["dynamics"], jnp.eye(self.num_latents))[1]
        return jnp.where(stable, mean, zero)

    def _training(self, data: Trials, input_mean: Float[Array, " feature"]) -> Training:
        observations = observations_of(data, input_mean)
        in_trial = data.in_trial.T[None].astype(data.counts.dtype)
        squares = (observations.inputs**2).sum((1, 2)) / in_trial.sum()
        size = self.num_latents
        prior = Prior(
            size * self.stability, size / self.loading_scale**2, jnp.where(squares > 0, squares, 1)
        )
        loaded = distinct_neurons(observations)
        return Training(
            observations, in_trial, loaded, prior, self.frozen, input_mean, data.input_origin
        )


def _state(params: PLDSParams, training: Training) -> State:
    sites = starting_sites(training.observations, params.offset)
    return State(params, sites, search.start_history(params), training)


def _drive(params: PLDSParams, data: Trials) -> Float[Array, "trial time latent"]:
    return centered_inputs(data, params.input_mean) @ params.input_weights.T


def _log_normal(
    noise: Float[Array, "trial time latent"], covariance: Array
) -> Float[Array, "trial time"]:
    root = jnp.linalg.cholesky(covariance)
    squares = ((noise @ jnp.linalg.inv(root).T) ** 2).sum(-1)
    return -(squares + len(root) * np.log(2 * np.pi)) / 2 - jnp.log(jnp.diagonal(root)).sum()


def _expected(params: PLDSParams, latents: Array) -> Float[Array, "trial time neuron"]:
    return params.bin_width * jnp.exp(latents @ params.loadings.T + params.offset[None, None])
