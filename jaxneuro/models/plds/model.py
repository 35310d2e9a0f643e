"""The Poisson linear dynamical system (Macke et al. 2011), and its other families.

    drive[t] = input_weights @ (inputs[t] − input_mean)
    latents[0] ~ Normal(initial_mean + drive[0], initial_covariance)
    latents[t] ~ Normal(dynamics @ latents[t − 1] + drive[t], dynamics_noise)
    counts[t] ~ Poisson(exposure × bin_width × exp(loadings @ latents[t] + offset + known effects))

`latents/linear_dynamics` has the prior, `latents/sites.py` the E-step, and `objective.py` here what
a fit maximises.
"""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxneuro.data.checks import check_at_least, check_size
from jaxneuro.data.folding import folded
from jaxneuro.data.trials import Trials
from jaxneuro.latents.linear_dynamics.stationary import stationary_covariance
from jaxneuro.latents.readout import covariate_mask
from jaxneuro.latents.sites import Emissions, Pass, converged
from jaxneuro.models.checks import Axes, warn_of_unused_inputs
from jaxneuro.models.continuous.model import READOUT, ContinuousModel
from jaxneuro.models.plds import posterior
from jaxneuro.models.plds.em import m_step
from jaxneuro.models.plds.objective import PLDSObjective
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.models.plds.posterior import PLDSPosterior
from jaxneuro.models.plds.start import starting_params
from jaxneuro.models.protocol import checked
from jaxneuro.numerics.tracing import array_module, as_float
from jaxneuro.solvers.em import EM
from jaxneuro.solvers.line_search import rounding
from jaxneuro.solvers.protocol import Info, Solver, State
from jaxneuro.solvers.quasi_newton import QuasiNewton

_LAPLACE_PATIENCE = 20
_LEAST_POOLED_COST = 3e8


class PLDS(ContinuousModel):
    """Latents with stable linear dynamics that drive the neurons. The fit is a posterior mode.

    Args:
        num_latents: The number of latents, at most the number of neurons.
        method: The Gaussian that stands for the posterior. "variational" maximises the ELBO, and
            "laplace" expands around the mode.
        family: "poisson", "negative_binomial", or "gaussian" for real values.
        loading_scale: The prior's typical standard deviation of a neuron's log rate.
        stability: How firmly the prior keeps the covariances from collapsing and the dynamics
            from the edge of stability, in pseudo-observations for each latent.
        covariates: The inputs that act directly on each neuron: True for all, or their positions.
            The others drive the latents.
        time_locked: Give each neuron a smooth mean over time in the trial. A number sets that
            mean's timescale in seconds, by default 0.05.
        frozen: Values by parameter name, which a fit leaves as they are. See `freeze`.
    """

    method: Literal["variational", "laplace"] = eqx.field(static=True, default="variational")
    stability: Float[Array, ""] = eqx.field(converter=as_float, default=1.0, kw_only=True)

    params_class: ClassVar = PLDSParams
    parameters: ClassVar = {
        "dynamics": Axes("latent latent"),
        "dynamics_noise": Axes("latent latent", "positive definite"),
        "initial_mean": Axes("latent"),
        "initial_covariance": Axes("latent latent", "positive definite"),
        "input_weights": Axes("latent feature"),
    } | READOUT
    at_input_mean: ClassVar = frozenset({"offset", "initial_mean"})
    takes_inputs: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.method not in ("variational", "laplace"):
            raise ValueError(f'method must be "variational" or "laplace", not {self.method!r}.')
        check_at_least("stability", self.stability, 0)

    @property
    def solver(self) -> Solver:
        return (EM if self.method == "laplace" else QuasiNewton)(max_steps=1000, tol=1e-5)

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        if not self._uses_inputs(params):
            warn_of_unused_inputs(0, data)

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        objective = self._objective(data)
        start = starting_params(objective, self.num_latents, key)
        return self._with_record(replace(objective, starts_rough=self._pools(data)).state(start))

    def arranged(self, data: Trials) -> Trials:
        return data if self.time_locked or self.method == "laplace" else folded(data)

    def resume(self, params: PLDSParams, data: Trials) -> State:
        return self._with_record(super().resume(params, data))

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One EM step. The objective is the ELBO of its posterior, plus the log prior."""
        objective = state.cache
        smoother, emissions = objective.blocks(point := objective.point(state.params))
        emissions = replace(emissions, at_mode=self.method == "laplace")
        result, _ = converged(smoother, emissions, state.posterior)
        # The M-step is on the ELBO of this posterior, however it was found.
        emissions = replace(emissions, at_mode=False)
        result = Pass(*result[:3], *emissions.derivatives(result.mean, result.variance))
        at = objective.expand(point, smoother, objective.statistics(smoother, emissions, result))
        value = emissions.elbo(result).sum() + at.log_prior + objective.constant
        point, gain = m_step(objective, at, emissions, result)
        following = State(
            objective.params(self._canonical(point)), emissions.guess(result), None, objective
        )
        if self.method == "variational":
            return following, Info(value, gain)
        # Laplace-EM can go downhill. It ends once its best objective has left the record.
        best, record = state.optimizer.max(), jnp.append(value, state.optimizer[:-1])
        keep = value >= best - 4 * rounding(value, 0)
        info = Info(value, jnp.where(record.max() < best, 0, gain), keep=keep)
        return replace(following, optimizer=record), info

    def finalize(self, state: State, data: Trials) -> PLDSParams:
        return replace(self._canonical(state.params), **self._held())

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
        return posterior.smoothed(*self._blocks(params, data), key, num_samples)

    @checked
    def filter(self, params: PLDSParams, data: Trials) -> PLDSPosterior:
        """The latents of each bin, given the spikes up to and including it."""
        return posterior.filtered(*self._blocks(params, data))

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

    def restart_bytes(self, data: Trials) -> int:
        per_bin = 24 * data.num_neurons + 6 * self.num_latents**2
        return per_bin * data.num_trials * data.num_bins * data.counts.dtype.itemsize

    @checked
    def _forecast(self, params: PLDSParams, data: Trials, inputs: Array) -> PLDSPosterior:
        return posterior.forecast(params, *self._blocks(params, data), data.lengths, inputs)

    def _blocks(self, params: PLDSParams, data: Trials) -> tuple[Any, Emissions]:
        smoother, emissions = super()._blocks(params, data)
        return smoother, replace(emissions, at_mode=self.method == "laplace")

    def _pools(self, data: Trials) -> bool:
        """Whether a pooled posterior would save more time than it takes to compile."""
        size = self.num_latents
        cost = data.num_trials * data.num_bins * size**2 * (data.num_neurons + 10 * size)
        return size >= 10 and data.num_trials >= 16 and cost > _LEAST_POOLED_COST

    def _with_record(self, state: State) -> State:
        """Of the last few objectives, newest first, for Laplace-EM."""
        record = jnp.full(_LAPLACE_PATIENCE + 1, -jnp.inf, float)
        return replace(state, optimizer=record if self.method == "laplace" else None)

    def _canonical(self, params: PLDSParams) -> PLDSParams:
        """Any frozen parameter of the latents fixes their basis, or part of it."""
        if any("latent" in self.parameters[name].names for name in self.frozen):
            return params
        return params.in_basis(params.prior.canonical_basis(params.loadings))

    def _uses_inputs(self, params: PLDSParams | None) -> bool:
        weights = self.frozen.get("input_weights", None if params is None else params.input_weights)
        return weights is None or bool(weights.size)

    def _objective(self, data: Trials, params: PLDSParams | None = None) -> PLDSObjective:
        mean = self._input_mean(data) if self._uses_inputs(params) else None
        covariates = covariate_mask(self.covariates, data)
        if mean is not None and "dynamics" in self.frozen and "input_mean" not in self.frozen:
            # An integrator never settles, so the inputs that drive it have a true zero.
            stable = stationary_covariance(self.frozen["dynamics"], jnp.eye(self.num_latents))[1]
            zero = -as_float(np.broadcast_to(data.input_origin or 0, mean.shape))
            mean = jnp.where(stable | covariates, mean, zero)
        fields = self._elbo_fields(data, jnp.zeros(0) if mean is None else mean)
        if self.time_locked:  # That mean would make up for any other start.
            fields["frozen"].setdefault("initial_mean", jnp.zeros(self.num_latents))
        squares = (fields["inputs"] ** 2).sum((0, 1)) / data.in_trial.sum()
        return PLDSObjective(
            **fields,
            pseudo_counts=self.num_latents * self.stability,
            input_precision=jnp.where(squares > 0, squares, 1),
            drives=tuple((~covariates)[: len(squares)].tolist()),
        )
