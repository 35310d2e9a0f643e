"""The two priors over a discrete state. Their fields are probabilities, or counts of events."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.latents.states import markov
from jaxneuro.latents.states.semirings import LOG_ZERO
from jaxneuro.numerics.densities import positive, safe_divide, safe_log, update_gain

type ByState = Float[Array, "trial time state"]
type States = Int[Array, "trial time"]
type StatePrior = Independent | Markov


class Conditioned(NamedTuple):
    """A prior times each state's likelihood. `counts` are the events that its M-step needs."""

    log_marginal: Float[Array, ""]
    probabilities: ByState
    counts: StatePrior


class Independent(NamedTuple):
    """state[t] ~ Categorical(weights)."""

    weights: Float[Array, " state"]

    def log_prob(self, states: States) -> Float[Array, "trial time"]:
        return safe_log(self.weights, -jnp.inf)[states]

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> States:
        return jax.random.choice(key, len(self.weights), shape, p=self.weights)

    def condition(self, log_likelihoods: ByState, data: Trials, hard: bool = False) -> Conditioned:
        """`hard` gives each bin wholly to its most probable state."""
        scores = self._scores(log_likelihoods)
        if hard:
            terms, probabilities = (
                scores.max(-1),
                jax.nn.one_hot(scores.argmax(-1), len(self.weights)),
            )
        else:  # The log-sum-exp and the softmax, from one exponential.
            peaks = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - peaks)
            totals = weights.sum(-1, keepdims=True)
            terms, probabilities = (jnp.log(totals) + peaks)[..., 0], weights / totals
        # A bin with nothing observed would only pull the weights towards their old values.
        seen = data.exposure_factors()[0].max(-1) > 0
        occupancy = jnp.where(seen[..., None], probabilities, 0).sum((0, 1))
        return Conditioned(jnp.where(seen, terms, 0).sum(), probabilities, Independent(occupancy))

    def most_likely(self, log_likelihoods: ByState, data: Trials) -> States:
        return self._scores(log_likelihoods).argmax(-1)

    def _scores(self, log_likelihoods: ByState) -> ByState:
        return safe_log(self.weights, LOG_ZERO)[None, None] + log_likelihoods


class Markov(NamedTuple):
    """state[0] ~ Categorical(initial), and state[t] ~ Categorical(transitions[state[t − 1]])."""

    initial: Float[Array, " state"]
    transitions: Float[Array, "state state"]

    def log_prob(self, states: States) -> Float[Array, "trial time"]:
        later = self.transitions[states[:, :-1], states[:, 1:]]
        return safe_log(jnp.hstack([self.initial[states[:, :1]], later]), -jnp.inf)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> States:
        return markov.sample_prior(*self, key, shape)

    def condition(self, log_likelihoods: ByState, data: Trials) -> Conditioned:
        log_marginal, probabilities, *counts = markov.smooth_states(
            self.chain(log_likelihoods, data)
        )
        return Conditioned(
            log_marginal, probabilities.reshape(log_likelihoods.shape), Markov(*counts)
        )

    def most_likely(self, log_likelihoods: ByState, data: Trials) -> States:
        return markov.most_likely_path(self.chain(log_likelihoods, data))

    def chain(self, log_likelihoods: ByState, data: Trials) -> markov.HiddenChain:
        if data.links is None:
            return markov.HiddenChain(*self, log_likelihoods, data.in_trial)
        restarts = jnp.outer(~data.links.continues, jnp.arange(data.num_bins) == 0)
        series = log_likelihoods, data.in_trial, restarts
        return markov.HiddenChain(*self, *(jax.lax.collapse(each, 0, 2)[None] for each in series))


def dirichlet_mode(old: Array, counts: Array, concentration: Array) -> tuple[Array, Array]:
    """The M-step for rows of probabilities, zero exactly where `old` is, and what it gains."""
    counts = jnp.where(old > 0, counts + (concentration - 1), 0)
    totals = counts.sum(-1, keepdims=True)
    new = jnp.where(old > 0, positive(safe_divide(counts, totals, old)), 0)
    return new, update_gain(old, new, totals)


def normalized(weights: Array, like: Array) -> Array:
    """Rows of probabilities, zero exactly where `like` is."""
    weights = jnp.where(like > 0, positive(weights), 0)
    return weights / weights.sum(-1, keepdims=True)
