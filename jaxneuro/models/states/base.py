"""What the mixture and the HMM share: a rate for each state and neuron, under a gamma prior."""

import abc
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxneuro.data.checks import MAX_SIDE, check_at_least, check_size
from jaxneuro.data.trials import Trials
from jaxneuro.latents.states.ordering import canonical_order
from jaxneuro.models.checks import check_broadcasts, check_fitted_size
from jaxneuro.models.gamma_poisson import DEFAULT_CONCENTRATION, DEFAULT_RATE, as_duration
from jaxneuro.models.protocol import Model, Params, State, checked, sample_counts
from jaxneuro.models.states.emissions import Baseline, baseline_of, spikes_and_seconds_by_state
from jaxneuro.numerics.densities import (
    gamma_log_density,
    poisson_log_pmf,
    positive,
    safe_divide,
    safe_sqrt,
    update_gain,
)
from jaxneuro.numerics.tracing import as_float


class StateParams(Params):
    """`rates` are in spikes per second."""

    rates: Float[Array, "state neuron"] = eqx.field(converter=as_float)

    @property
    def num_neurons(self) -> int:
        return self.rates.shape[-1]


class StatePosterior(eqx.Module):
    """The probability of each state in each bin. Padding reads like a bin with nothing observed."""

    probabilities: Float[Array, "trial time state"]


class StateModel(Model):
    """counts[t, n] ~ Poisson(rates[state[t], n] × observed seconds). Subclasses draw the states."""

    num_states: int = eqx.field(static=True)
    concentration: Float[Array, "*#state_neuron"] = eqx.field(
        converter=as_float, default=DEFAULT_CONCENTRATION, kw_only=True
    )
    rate: Float[Array, "*#state_neuron"] = eqx.field(
        converter=as_duration, default=DEFAULT_RATE, kw_only=True
    )

    takes_inputs: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_size("num_states", self.num_states, at_most=MAX_SIDE)
        # Below 1 the density is infinite at a zero rate, so there is no mode to find.
        check_at_least("concentration", self.concentration, 1)
        check_at_least("rate", self.rate, 0)

    @abc.abstractmethod
    def _log_prior(self, params: Any) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def _state_log_probabilities(self, params: Any, states: Array) -> Float[Array, "trial time"]:
        """log p(state[t] | earlier states)."""

    @abc.abstractmethod
    def _sample_states(self, params: Any, key: PRNGKeyArray, like: Trials) -> Array: ...

    @checked
    def log_joint(self, params: Any, latents: Int[Array, "trial time"], data: Trials) -> Array:
        if latents.shape != data.shape[:2]:
            raise ValueError(f"latents has shape {latents.shape}, not {data.shape[:2]}.")
        states = jnp.where(data.in_trial, latents, 0).astype(int)
        means = params.rates[states] * data.bin_width * data.exposure
        of_states = jnp.where(data.in_trial, self._state_log_probabilities(params, states), 0)
        return poisson_log_pmf(data.counts, means).sum() + of_states.sum() + self._log_prior(params)

    @checked
    def predict(
        self, params: Any, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        return positive(self.infer(params, data).probabilities @ (params.rates * data.bin_width))

    @checked
    def sample(
        self, params: Any, *, key: PRNGKeyArray, like: Trials
    ) -> tuple[Int[Array, "trial time"], Trials]:
        state_key, count_key = jax.random.split(key)
        states = self._sample_states(params, state_key, like)
        data = sample_counts(count_key, params.rates[states] * like.bin_width, like)
        return jnp.where(like.in_trial, states, -1), data

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        shape = (self.num_states, data.num_neurons)
        check_broadcasts("concentration", self.concentration, shape, "(state, neuron)")
        check_broadcasts("rate", self.rate, shape, "(state, neuron)")
        if params is not None and params.rates.shape != shape:
            raise ValueError(
                f"params.rates has shape {params.rates.shape}, but num_states={self.num_states} "
                f"needs {shape}. From a batch of restarts, take one fit with jn.best."
            )

    def check_params(self, params: Any) -> None:
        super().check_params(params)
        if params.rates.ndim > 1:
            check_fitted_size("num_states", self.num_states, params.rates.shape[-2])

    def resume(self, params: Any, data: Trials) -> State:
        return State(params, cache=baseline_of(data))

    def coordinates(self, state: State) -> PyTree | None:
        # Roots even out the curvature of rates and probabilities, and square to valid ones.
        return jax.tree.map(safe_sqrt, state.params)

    def restart_bytes(self, data: Trials) -> int:
        return 12 * self.num_states * data.counts[..., :1].size * data.counts.dtype.itemsize

    def _rate_prior(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        return jnp.broadcast_to(self.concentration, shape), jnp.broadcast_to(self.rate, shape)

    def _rate_log_prior(self, rates: Float[Array, "state neuron"]) -> Float[Array, ""]:
        return gamma_log_density(rates, self.concentration, self.rate).sum()

    def _update_rates(
        self,
        rates: Float[Array, "state neuron"],
        probabilities: Float[Array, "trial time state"],
        data: Trials,
        baseline: Baseline,
    ) -> tuple[Float[Array, "state neuron"], Float[Array, ""]]:
        """The posterior mode (α′ − 1) / β′ of each rate, and what moving there gains."""
        spikes, seconds = spikes_and_seconds_by_state(probabilities, data)
        concentration, rate = self._rate_prior(rates.shape)
        spikes, seconds = spikes + (concentration - 1), seconds + rate
        # A silent unit shares one rate among the states. Otherwise the prior would give it a higher
        # rate in rarer states, and its first spikes in new data would count as evidence for them.
        spikes, seconds = (
            jnp.where(baseline.silent[None], total.mean(0, keepdims=True), total)
            for total in (spikes, seconds)
        )
        updated = safe_divide(spikes, seconds, rates)
        return updated, update_gain(rates, updated, seconds)

    def _order(self, rates: Array, traits: Array, links: Array) -> Int[Array, " state"]:
        traits = jnp.column_stack([*self._rate_prior(rates.shape), traits])
        return canonical_order(rates.sum(-1), traits, links)


def squared_probabilities(roots: Array, like: Array) -> Array:
    """Probabilities from their extrapolated roots, zero exactly where `like` is."""
    squares = jnp.where(like > 0, positive(roots**2), 0)
    return squares / squares.sum(-1, keepdims=True)


def with_params(state: State, **changes: Array) -> State:
    return replace(state, params=replace(state.params, **changes))
