"""A hidden Markov model with Poisson counts.

state[0] ~ Categorical(initial)
state[t] ~ Categorical(transitions[state[t − 1]])
counts[t, n] ~ Poisson(rates[state[t], n] × observed seconds)
"""

from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.data.checks import check_at_least, check_size
from jaxneuro.data.labels import Table
from jaxneuro.data.trials import Trials
from jaxneuro.latents.readout import Regressors
from jaxneuro.latents.states import markov
from jaxneuro.latents.states.priors import Markov, normalized
from jaxneuro.models.checks import Axes
from jaxneuro.models.classical import KNOWN_EFFECTS
from jaxneuro.models.protocol import checked
from jaxneuro.models.states.base import StateModel, StateParams, StatePosterior, evidence
from jaxneuro.models.states.emissions import Baseline
from jaxneuro.models.states.intervals import state_intervals
from jaxneuro.models.states.seeding import seed_rates, window_length
from jaxneuro.numerics.densities import dirichlet_log_density, positive
from jaxneuro.numerics.tracing import as_float, is_traced, to_device

_SEED_BINS = 8
_SEED_ENTRIES = 1024  # Few neurons get longer windows, which cost no more.
_NUM_ORDERS = 128


class HMMParams(StateParams):
    """`rates` in spikes per second. `transitions[i, j]` is the chance, per bin, that j follows i.

    A zero in `initial` or `transitions` is structural: fitting leaves it zero.
    """

    initial: Float[Array, " state"] = eqx.field(converter=as_float)
    transitions: Float[Array, "state state"] = eqx.field(converter=as_float)

    @property
    def state_prior(self) -> Markov:
        return Markov(self.initial, self.transitions)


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
        covariates: The inputs that act directly on each neuron: True for all, or their positions.
        time_locked: Give each neuron a smooth mean over time in the trial. A number sets that
            mean's timescale in seconds, by default 0.05.
        frozen: Values by parameter name, which a fit leaves as they are. See `freeze`.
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
    parameters: ClassVar = {
        "rates": Axes("state neuron", "non-negative"),
        "initial": Axes("state", "probabilities that sum to 1"),
        "transitions": Axes("state state", "probabilities that sum to 1"),
    } | KNOWN_EFFECTS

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
    def filter(self, params: HMMParams, data: Trials) -> StatePosterior:
        """Each state's probability given the bins up to and including this one."""
        return StatePosterior(markov.filter_states(_chain(params, data)))

    def state_intervals(self, params: HMMParams, data: Trials) -> Table:
        """The most likely path as columns `trial`, `state`, `start` and `stop`, in seconds."""
        return state_intervals(self.most_likely_states(params, data), data)

    @checked
    def sample_paths(
        self, params: HMMParams, data: Trials, *, key: PRNGKeyArray, num_samples: int = 1
    ) -> Int[Array, "sample trial time"]:
        """Paths drawn from the posterior, with −1 at padding."""
        check_size("num_samples", num_samples)
        chain, keys = _chain(params, data), jax.random.split(key, num_samples)
        paths = jax.vmap(lambda key: markov.sample_path(chain, key))(keys)
        return jnp.where(data.in_trial[None], paths, -1)

    def _seeded(self, data: Trials, baseline: Baseline, key: PRNGKeyArray) -> HMMParams:
        longest = max(_SEED_BINS, _SEED_ENTRIES // data.num_neurons)
        rates, _ = seed_rates(data, baseline, self.num_states, longest, key)
        # A state that lasts for fewer bins than its window could not be told from the others.
        switching = 0.2 / jnp.maximum(window_length(data, baseline, longest) / _SEED_BINS, 1)
        transitions = (1 - switching) * jnp.eye(self.num_states) + switching / self.num_states
        initial = jnp.full(self.num_states, 1 / self.num_states)
        seeded = HMMParams(rates, initial, transitions, bin_width=data.bin_width)
        if self.frozen.keys() & {"initial", "transitions"}:
            return replace(seeded, rates=rates[self._matching(seeded, data, key)])
        return seeded

    def _matching(self, seeded: HMMParams, data: Trials, key: PRNGKeyArray) -> Int[Array, " state"]:
        """The order of the seeds that suits a frozen chain: that of a fit, or a random one."""
        counts = seeded.state_prior.condition(evidence(seeded, data)[0], data).counts
        frozen = replace(seeded, **self._held()).state_prior

        def log_prob(order: Array) -> Array:
            ordered = counts[0][order], counts[-1][order][:, order]
            terms = [(n * jnp.log(positive(p))).sum() for n, p in zip(ordered, frozen, strict=True)]
            return terms[0] + terms[1]

        draws = jax.random.uniform(key, (_NUM_ORDERS, self.num_states), jnp.float32)
        orders = jnp.vstack([seeded.rates.sum(1), draws]).argsort(1)
        return orders[jax.vmap(log_prob)(orders).argmax()]

    def _constrained(self, params: HMMParams) -> HMMParams:
        def restricted(weights: Array, allowed: Array | None) -> Array:
            return normalized(weights, weights if allowed is None else weights * allowed)

        initial = restricted(params.initial, self.allowed_initial)
        transitions = restricted(params.transitions, self.allowed_transitions)
        return super()._constrained(replace(params, initial=initial, transitions=transitions))

    def _dirichlet(self) -> Markov:
        initial = jnp.full(self.num_states, self.transition_concentration)
        return Markov(initial, initial[None] + self.stickiness * jnp.eye(self.num_states))

    def _log_prior(self, params: HMMParams, regressors: Regressors) -> Float[Array, ""]:
        of_chain = sum(map(dirichlet_log_density, params.state_prior, self._dirichlet()))
        return super()._log_prior(params, regressors) + of_chain

    def _distinctions(self, params: HMMParams) -> tuple[Array, Array]:
        held = self.frozen.get
        return held("initial", params.initial > 0), held("transitions", params.transitions > 0)


def _chain(params: HMMParams, data: Trials) -> markov.HiddenChain:
    return params.state_prior.chain(evidence(params, data)[0], data)
