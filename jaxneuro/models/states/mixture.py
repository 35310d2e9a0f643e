"""A mixture of Poisson populations: each bin draws its state independently.

state[t] ~ Categorical(weights)
counts[t, n] ~ Poisson(rates[state[t], n] × observed seconds)
"""

from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxneuro.data.checks import check_at_least
from jaxneuro.data.trials import Trials
from jaxneuro.latents.states.semirings import LOG_ZERO
from jaxneuro.models.distributions import distributions
from jaxneuro.models.protocol import Info, State, checked
from jaxneuro.models.states.base import (
    StateModel,
    StateParams,
    StatePosterior,
    squared_probabilities,
    with_params,
)
from jaxneuro.models.states.emissions import Baseline, baseline_of, log_likelihood_ratios
from jaxneuro.models.states.seeding import seed_rates
from jaxneuro.numerics.densities import safe_log, update_gain
from jaxneuro.numerics.tracing import as_float, as_float_or_none, is_traced


class MixtureParams(StateParams):
    """`rates` in spikes per second, and the probability of each state."""

    weights: Float[Array, " state"] = eqx.field(converter=as_float)


class PoissonMixture(StateModel):
    """Independent bins, each in one of `num_states` states.

    Args:
        num_states: The number of states.
        method: "em" finds the mode of the rates with the states summed out. "coordinate_ascent"
            finds their joint mode, by giving each bin wholly to its most probable state.
        weights: The fixed probabilities of the states. By default they are learned, with no prior.
        concentration: The shape of the rates' gamma prior. Broadcasts to `(state, neuron)`.
        rate: That prior's rate, in seconds. `concentration=1, rate=0` gives maximum likelihood.
    """

    method: Literal["em", "coordinate_ascent"] = eqx.field(static=True, default="em")
    weights: Float[Array, " state"] | None = eqx.field(converter=as_float_or_none, default=None)

    params_class: ClassVar = MixtureParams

    def __check_init__(self) -> None:
        if self.method not in ("em", "coordinate_ascent"):
            raise ValueError(f'method must be "em" or "coordinate_ascent", not {self.method!r}.')
        if self.weights is None:
            return
        if self.weights.shape != (self.num_states,):
            raise ValueError(f"weights has shape {self.weights.shape}, not ({self.num_states},).")
        check_at_least("weights", self.weights, 0)
        if not is_traced(self.weights) and abs(np.asarray(self.weights).sum() - 1) > 1e-2:
            raise ValueError(f"weights must sum to 1, but are {self.weights}.")

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        baseline = baseline_of(data)
        rates, shares = seed_rates(data, baseline, self.num_states, 1, key)
        weights = self._fixed_or((shares + 1 / self.num_states) / 2)
        # Fixed weights and priors tell the states apart, so give each the seed that suits it.
        concentration, rate = self._rate_prior(rates.shape)
        prior_rates = concentration.sum(-1) / (rate.sum(-1) + 1e-6)
        by_prior = prior_rates.max() > prior_rates.min()
        seeds = jnp.argsort(jnp.where(by_prior, rates.sum(-1), shares))
        places = jnp.argsort(jnp.where(by_prior, prior_rates, weights))
        rates = rates.at[places].set(rates[seeds])
        return State(MixtureParams(rates, weights, bin_width=data.bin_width), cache=baseline)

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        params, baseline = state.params, state.cache
        scores = self._scores(params, data, baseline)
        if self.method == "em":
            log_ratios, probabilities = _normalized(scores)
        else:
            log_ratios = scores.max(-1)
            probabilities = jax.nn.one_hot(scores.argmax(-1), self.num_states)
        # A bin with nothing observed would only pull the weights towards their old values.
        seen = data.exposure_factors()[0].max(-1) > 0
        occupancy = jnp.where(seen[..., None], probabilities, 0).sum((0, 1))
        objective = jnp.where(seen, log_ratios, 0).sum() + self._log_prior(params)

        rates, gain = self._update_rates(params.rates, probabilities, data, baseline)
        weights = self._fixed_or(occupancy / occupancy.sum())
        gain += update_gain(self._fixed_or(params.weights), weights, occupancy.sum())
        info = Info(objective + baseline.log_likelihood, gain)
        return with_params(state, rates=rates, weights=weights), info

    @checked
    def log_likelihood(self, params: MixtureParams, data: Trials) -> Float[Array, ""]:
        """log p(data | params), with the states summed out."""
        baseline = baseline_of(data)
        log_ratios, _ = _normalized(self._scores(params, data, baseline))
        return jnp.where(data.in_trial, log_ratios, 0).sum() + baseline.log_likelihood

    @checked
    def infer(
        self, params: MixtureParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> StatePosterior:
        _, probabilities = _normalized(self._scores(params, data, baseline_of(data)))
        return StatePosterior(probabilities)

    @checked
    def most_likely_states(self, params: MixtureParams, data: Trials) -> Int[Array, "trial time"]:
        """Each bin's most probable state, or −1 at padding."""
        return jnp.where(
            data.in_trial, self._scores(params, data, baseline_of(data)).argmax(-1), -1
        )

    def marginal(self, params: MixtureParams) -> Any:
        """The distribution of one bin's counts, as a `tfd.MixtureSameFamily` over `(neuron,)`."""
        tfd = distributions()
        populations = tfd.Independent(tfd.Poisson(params.rates * params.bin_width), 1)
        return tfd.MixtureSameFamily(tfd.Categorical(probs=params.weights), populations)

    def resume(self, params: MixtureParams, data: Trials) -> State:
        return with_params(super().resume(params, data), weights=self._fixed_or(params.weights))

    def coordinates(self, state: State) -> PyTree | None:
        return super().coordinates(state) if self.method == "em" else None

    def at_coordinates(self, coordinates: MixtureParams, like: State) -> State:
        weights = squared_probabilities(coordinates.weights, like.params.weights)
        return with_params(like, rates=coordinates.rates**2, weights=self._fixed_or(weights))

    def finalize(self, state: State, data: Trials) -> MixtureParams:
        rates, weights = state.params.rates, state.params.weights
        unlinked = jnp.zeros((self.num_states, self.num_states))
        order = self._order(rates, self._fixed_or(jnp.zeros_like(weights)), unlinked)
        weights = self._fixed_or(weights[order])
        return with_params(state, rates=rates[order], weights=weights).params

    def _fixed_or(self, learned: Float[Array, " state"]) -> Float[Array, " state"]:
        return learned if self.weights is None else self.weights / self.weights.sum()

    def _scores(
        self, params: MixtureParams, data: Trials, baseline: Baseline
    ) -> Float[Array, "trial time state"]:
        log_weights = safe_log(params.weights, LOG_ZERO)[None, None]
        return log_weights + log_likelihood_ratios(params.rates, data, baseline)

    def _log_prior(self, params: MixtureParams) -> Float[Array, ""]:
        return self._rate_log_prior(params.rates)

    def _state_log_probabilities(self, params: MixtureParams, states: Array) -> Array:
        return safe_log(params.weights, -jnp.inf)[states]

    def _sample_states(self, params: MixtureParams, key: PRNGKeyArray, like: Trials) -> Array:
        return jax.random.choice(key, self.num_states, like.shape[:2], p=params.weights)


def _normalized(scores: Float[Array, "trial time state"]) -> tuple[Array, Array]:
    """The log-sum-exp and the softmax over states, from one exponential."""
    peaks = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peaks)
    totals = weights.sum(-1, keepdims=True)
    return (jnp.log(totals) + peaks)[..., 0], weights / totals
