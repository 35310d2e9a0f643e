"""A hidden Markov model with Poisson counts.

state[0] ~ Categorical(initial)
state[t] ~ Categorical(transitions[state[t − 1]])
counts[t, n] ~ Poisson(rates[state[t], n] × observed seconds)
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.data.checks import check_at_least, check_size
from jaxneuro.data.labels import Table
from jaxneuro.data.trials import Trials
from jaxneuro.latents.states import markov
from jaxneuro.models.protocol import Info, State, checked
from jaxneuro.models.states.base import (
    StateModel,
    StateParams,
    StatePosterior,
    squared_probabilities,
    with_params,
)
from jaxneuro.models.states.emissions import Baseline, baseline_of, log_likelihood_ratios
from jaxneuro.models.states.intervals import state_intervals
from jaxneuro.models.states.seeding import seed_rates, window_length
from jaxneuro.numerics.densities import (
    dirichlet_log_density,
    positive,
    safe_divide,
    safe_log,
    update_gain,
)
from jaxneuro.numerics.tracing import as_float, is_traced, to_device

_SEED_BINS = 8
_SEED_ENTRIES = 1024  # Few neurons get longer windows, which cost no more.


class HMMParams(StateParams):
    """`rates` in spikes per second. `transitions[i, j]` is the chance, per bin, that j follows i.

    A zero in `initial` or `transitions` is structural: fitting leaves it zero.
    """

    initial: Float[Array, " state"] = eqx.field(converter=as_float)
    transitions: Float[Array, "state state"] = eqx.field(converter=as_float)


def _as_mask(values: Any) -> Array | None:
    return None if values is None else to_device(values, bool)


class PoissonHMM(StateModel):
    """States that switch as a Markov chain, fitted by EM. Each trial starts the chain afresh.

    Args:
        num_states: The number of states.
        concentration: The shape of the rates' gamma prior. Broadcasts to `(state, neuron)`.
        rate: That prior's rate, in seconds. `concentration=1, rate=0` leaves the rates free.
        transition_concentration: Of the Dirichlet prior on `initial` and on each row of
            `transitions`. 1 is flat; the default adds a tenth of a count to each entry.
        stickiness: Further pseudo-counts for staying in the same state.
        allowed_transitions: `(state, state)`, False where a transition is impossible.
        allowed_initial: `(state,)`, False where no trial can start.
    """

    transition_concentration: Float[Array, ""] = eqx.field(
        converter=as_float, default=1.1, kw_only=True
    )
    stickiness: Float[Array, ""] = eqx.field(converter=as_float, default=0.0, kw_only=True)
    allowed_transitions: Bool[Array, "state state"] | None = eqx.field(
        converter=_as_mask, default=None, kw_only=True
    )
    allowed_initial: Bool[Array, " state"] | None = eqx.field(
        converter=_as_mask, default=None, kw_only=True
    )

    params_class: ClassVar = HMMParams

    def __check_init__(self) -> None:
        for name, lowest in (("transition_concentration", 1), ("stickiness", 0)):
            check_at_least(name, getattr(self, name), lowest)
            if getattr(self, name).ndim:
                raise ValueError(f"{name} must be one number.")
        for name, rank in (("allowed_initial", 1), ("allowed_transitions", 2)):
            allowed, shape = getattr(self, name), (self.num_states,) * rank
            if allowed is not None and allowed.shape != shape:
                raise ValueError(f"{name} has shape {allowed.shape}, not {shape}.")
            if allowed is not None and not is_traced(allowed) and not np.any(allowed, -1).all():
                raise ValueError(f"{name} has a row with no True, so the chain has nowhere to go.")

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        baseline = baseline_of(data)
        longest = max(_SEED_BINS, _SEED_ENTRIES // data.num_neurons)
        rates, _ = seed_rates(data, baseline, self.num_states, longest, key)
        # A state that lasts for fewer bins than its window could not be told from the others.
        switching = 0.2 / jnp.maximum(window_length(data, baseline, longest) / _SEED_BINS, 1)
        transitions = (1 - switching) * jnp.eye(self.num_states) + switching / self.num_states
        params = HMMParams(rates, jnp.ones(self.num_states), transitions, bin_width=data.bin_width)
        return self._restricted(State(params, cache=baseline))

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        params, baseline = state.params, state.cache
        smoothed = markov.smooth_states(_chain(params, data, baseline))
        objective = smoothed.log_marginal + self._log_prior(params) + baseline.log_likelihood

        probabilities = smoothed.probabilities
        first_counts = jnp.where(data.in_trial[:, :1], probabilities[:, 0], 0).sum(0)
        initial_prior, transition_prior = self._chain_prior()
        rates, rate_gain = self._update_rates(params.rates, probabilities, data, baseline)
        initial, initial_gain = _dirichlet_mode(params.initial, first_counts, initial_prior)
        transitions, transition_gain = _dirichlet_mode(
            params.transitions, smoothed.transition_counts, transition_prior
        )
        state = with_params(state, rates=rates, initial=initial, transitions=transitions)
        return state, Info(objective, rate_gain + initial_gain + transition_gain)

    @checked
    def log_likelihood(self, params: HMMParams, data: Trials) -> Float[Array, ""]:
        """log p(data | params), with the states summed out."""
        baseline = baseline_of(data)
        return markov.filter_states(_chain(params, data, baseline))[0] + baseline.log_likelihood

    @checked
    def infer(
        self, params: HMMParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> StatePosterior:
        """Each state's probability given the whole trial."""
        smoothed = markov.smooth_states(_chain(params, data, baseline_of(data)))
        return StatePosterior(smoothed.probabilities)

    @checked
    def filter(self, params: HMMParams, data: Trials) -> StatePosterior:
        """Each state's probability given the bins up to and including this one."""
        _, filtered = markov.filter_states(_chain(params, data, baseline_of(data)))
        return StatePosterior(filtered)

    @checked
    def most_likely_states(self, params: HMMParams, data: Trials) -> Int[Array, "trial time"]:
        """The jointly most probable path (Viterbi's), with −1 at padding."""
        path = markov.most_likely_path(_chain(params, data, baseline_of(data)))
        return jnp.where(data.in_trial, path, -1)

    def state_intervals(self, params: HMMParams, data: Trials) -> Table:
        """The most likely path as columns `trial`, `state`, `start` and `stop`, in seconds."""
        return state_intervals(self.most_likely_states(params, data), data)

    @checked
    def sample_paths(
        self, params: HMMParams, data: Trials, *, key: PRNGKeyArray, num_samples: int = 1
    ) -> Int[Array, "sample trial time"]:
        """Paths drawn from the posterior, with −1 at padding."""
        check_size("num_samples", num_samples)
        chain = _chain(params, data, baseline_of(data))
        keys = jax.random.split(key, num_samples)
        paths = jax.vmap(lambda key: markov.sample_path(chain, key))(keys)
        return jnp.where(data.in_trial[None], paths, -1)

    def resume(self, params: HMMParams, data: Trials) -> State:
        return self._restricted(super().resume(params, data))

    def at_coordinates(self, coordinates: HMMParams, like: State) -> State:
        return with_params(
            like,
            rates=coordinates.rates**2,
            initial=squared_probabilities(coordinates.initial, like.params.initial),
            transitions=squared_probabilities(coordinates.transitions, like.params.transitions),
        )

    def finalize(self, state: State, data: Trials) -> HMMParams:
        params = state.params
        order = self._order(params.rates, params.initial > 0, params.transitions > 0)
        return with_params(
            state,
            rates=params.rates[order],
            initial=params.initial[order],
            transitions=params.transitions[order][:, order],
        ).params

    def _restricted(self, state: State) -> State:
        def restrict(weights: Array, allowed: Array | None) -> Array:
            weights = weights if allowed is None else jnp.where(allowed, weights, 0)
            return weights / weights.sum(-1, keepdims=True)

        return with_params(
            state,
            initial=restrict(state.params.initial, self.allowed_initial),
            transitions=restrict(state.params.transitions, self.allowed_transitions),
        )

    def _chain_prior(self) -> tuple[Float[Array, " state"], Float[Array, "state state"]]:
        initial = jnp.full(self.num_states, self.transition_concentration)
        return initial, initial[None] + self.stickiness * jnp.eye(self.num_states)

    def _log_prior(self, params: HMMParams) -> Float[Array, ""]:
        initial_prior, transition_prior = self._chain_prior()
        return (
            self._rate_log_prior(params.rates)
            + dirichlet_log_density(params.initial, initial_prior)
            + dirichlet_log_density(params.transitions, transition_prior)
        )

    def _state_log_probabilities(self, params: HMMParams, states: Array) -> Array:
        later = params.transitions[states[:, :-1], states[:, 1:]]
        return safe_log(jnp.hstack([params.initial[states[:, :1]], later]), -jnp.inf)

    def _sample_states(self, params: HMMParams, key: PRNGKeyArray, like: Trials) -> Array:
        return markov.sample_prior(params.initial, params.transitions, key, like.shape[:2])


def _chain(params: HMMParams, data: Trials, baseline: Baseline) -> markov.Chain:
    ratios = log_likelihood_ratios(params.rates, data, baseline)
    return markov.Chain(params.initial, params.transitions, ratios, data.in_trial)


def _dirichlet_mode(old: Array, counts: Array, concentration: Array) -> tuple[Array, Array]:
    """The posterior mode of each row, zero exactly where `old` is, and what moving there gains."""
    counts = jnp.where(old > 0, counts + (concentration - 1), 0)
    totals = counts.sum(-1, keepdims=True)
    new = jnp.where(old > 0, positive(safe_divide(counts, totals, old)), 0)
    return new, update_gain(old, new, totals)
