"""Inference in a hidden Markov chain, given the log-likelihood of each state in each bin.

One recursion does all the work:

    message[t + 1] = normalize(message[t] * likelihood[t]) @ matrix

With the transitions it predicts the next state. With their transpose, backwards in time,
it carries the evidence of the future. With maxima in place of sums it is Viterbi's.

Padding must have zero log-likelihood: summing over the states after a trial's end then changes
nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.latents.states.semirings import LOG, MAX, SCALED, Semiring
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.numerics.sampling import draw
from jaxneuro.numerics.tracing import in_any_lane

type Messages = Float[Array, "trial time state"]


class HiddenChain(NamedTuple):
    """A Markov chain, and the evidence about its states."""

    initial: Float[Array, " state"]
    transitions: Float[Array, "state state"]
    log_likelihoods: Messages
    in_trial: Bool[Array, "trial time"]


class Smoothed(NamedTuple):
    log_marginal: Float[Array, ""]
    probabilities: Messages
    transition_counts: Float[Array, "state state"]


def filter_states(chain: HiddenChain) -> tuple[Float[Array, ""], Messages]:
    """The summed log marginal likelihood, and each state's probability given bins up to now."""

    def run(ring: Semiring) -> tuple[Array, Array]:
        _, _, filtered, log_marginal = _forward(ring, chain)
        return log_marginal, ring.decode(filtered)

    return _in_exact_arithmetic(run, chain)


def smooth_states(chain: HiddenChain) -> Smoothed:
    """Each state's probability given the whole trial, and the expected number of transitions."""

    def run(ring: Semiring) -> Smoothed:
        likelihoods, predicted, filtered, log_marginal = _forward(ring, chain)
        transitions = ring.encode(chain.transitions)
        flat = ring.encode(jnp.ones_like(chain.initial))
        future = _propagate(ring, flat, transitions.T, likelihoods, reverse=True)
        smoothed = ring.normalize(ring.multiply(filtered, future))

        # p(i, j | all bins) = filtered[t, i] transitions[i, j] smoothed[t+1, j] / predicted[t+1, j]
        follows = ring.encode(chain.in_trial.at[:, 0].set(False)[..., None].astype(flat.dtype))
        arrivals = ring.multiply(smoothed, follows).reshape(-1, len(flat))[1:]
        before = filtered.reshape(-1, len(flat))[:-1]
        after = ring.divide(arrivals, predicted.reshape(-1, len(flat))[1:])
        if ring is SCALED:
            counts = transitions * sum_of_outer_products(before, after)
        else:
            paths = before[:, :, None] + transitions[None] + after[:, None]
            # For an unreachable state, `after` is a difference of two log zeros, and meaningless.
            counts = jnp.exp(jnp.minimum(paths, arrivals[:, None])).sum(0) * (chain.transitions > 0)
        return Smoothed(log_marginal, ring.decode(smoothed), counts)

    return _in_exact_arithmetic(run, chain)


def most_likely_path(chain: HiddenChain) -> Int[Array, "trial time"]:
    """The jointly most probable states."""
    return _trace_back(chain, _forward(MAX, chain)[2])


def sample_path(chain: HiddenChain, key: PRNGKeyArray) -> Int[Array, "trial time"]:
    """One draw of the states from their posterior, by the Gumbel-max trick."""
    scores = _in_exact_arithmetic(lambda ring: ring.to_log(_forward(ring, chain)[2]), chain)
    return _trace_back(chain, scores + draw(jax.random.gumbel, key, scores.shape, scores.dtype))


def sample_prior(
    initial: Array, transitions: Array, key: PRNGKeyArray, shape: tuple[int, ...]
) -> Int[Array, "trial time"]:
    """Paths of the chain itself, with no evidence."""
    log_rows = LOG.encode(jnp.vstack([transitions, initial]))

    def choose(previous: Array, noise: Array) -> tuple[Array, Array]:
        state = (log_rows[previous] + noise).argmax(-1)
        return state, state

    noise = draw(jax.random.gumbel, key, (*shape[::-1], len(initial)), initial.dtype)
    return jax.lax.scan(choose, jnp.full(shape[0], len(initial)), noise)[1].T


def _in_exact_arithmetic(run: Callable[[Semiring], Any], chain: HiddenChain) -> Any:
    """Use plain probabilities unless underflow could change the answer.

    Every state is predicted with at least the smallest transition probability. While that is
    moderate, a path that underflows can never recover. With hard zeros it can, so take logs.
    """
    smallest = jnp.minimum(chain.initial.min(), chain.transitions.min())
    unsafe = in_any_lane(smallest < jnp.finfo(smallest.dtype).tiny ** 0.25)
    return jax.lax.cond(unsafe, lambda: run(LOG), lambda: run(SCALED))


def _forward(ring: Semiring, chain: HiddenChain) -> tuple[Messages, Messages, Messages, Array]:
    peaks = jax.lax.stop_gradient(chain.log_likelihoods.max(-1, keepdims=True))
    likelihoods = ring.from_log(chain.log_likelihoods - peaks)
    start, matrix = ring.encode(chain.initial), ring.encode(chain.transitions)
    predicted = _propagate(ring, start, matrix, likelihoods)
    joint = ring.multiply(predicted, likelihoods)
    evidence = ring.total(joint, axis=-1, keepdims=True)
    log_marginal = jnp.where(chain.in_trial[..., None], ring.to_log(evidence) + peaks, 0).sum()
    return likelihoods, predicted, ring.divide(joint, evidence), log_marginal


def _propagate(
    ring: Semiring,
    start: Float[Array, " state"],
    matrix: Float[Array, "state state"],
    likelihoods: Messages,
    reverse: bool = False,
) -> Messages:
    """The message that arrives at each bin.

    A few long trials leave an accelerator idle, so there they are cut into blocks. Sending the
    identity through each block gives its transfer matrix; those give the message that enters each
    block; and then all blocks run side by side.
    """
    num_trials, num_bins, num_states = likelihoods.shape
    scan = functools.partial(jax.lax.scan, reverse=reverse)
    one = ring.encode(jnp.ones((), start.dtype))

    def advance(message: Float[Array, "batch state"], likelihood: Array) -> tuple[Array, Array]:
        weighted = ring.multiply(message, likelihood)
        total = ring.total(weighted, axis=-1, keepdims=True)
        return ring.divide(ring.matmul(weighted, matrix), total), message

    def extend(transfer: Float[Array, "batch origin state"], likelihood: Array) -> tuple:
        weighted = ring.multiply(transfer, likelihood[:, None])
        product = ring.matmul(weighted.reshape(-1, num_states), matrix).reshape(transfer.shape)
        return ring.divide(product, ring.total(weighted, axis=(1, 2), keepdims=True)), None

    def cross(message: Array, transfer: Float[Array, "trial origin state"]) -> tuple[Array, Array]:
        following = ring.total(ring.multiply(message[..., None], transfer), axis=1)
        return ring.normalize(following), message

    num_blocks = _num_blocks(*likelihoods.shape)
    length = -(-num_bins // num_blocks)
    padding = ((0, 0), (0, num_blocks * length - num_bins), (0, 0))
    blocks = jnp.pad(likelihoods, padding, constant_values=one).reshape(-1, length, num_states)
    blocks = blocks.swapaxes(0, 1)
    entering = jnp.broadcast_to(start, (num_trials, num_states))
    if num_blocks > 1:
        identity = ring.encode(jnp.eye(num_states, dtype=start.dtype))
        transfers, _ = scan(extend, jnp.repeat(identity[None], blocks.shape[1], 0), blocks)
        transfers = transfers.reshape(num_trials, num_blocks, num_states, num_states)
        _, entering = scan(cross, entering, transfers.swapaxes(0, 1))
        entering = entering.swapaxes(0, 1).reshape(-1, num_states)
    _, messages = scan(advance, entering, blocks)
    return messages.swapaxes(0, 1).reshape(num_trials, -1, num_states)[:, :num_bins]


def _num_blocks(num_trials: int, num_bins: int, num_states: int) -> int:
    """Blocks multiply the arithmetic by the number of states, which a CPU never wins back."""
    idle = jax.default_backend() != "cpu" and num_trials * num_states**2 <= 2**14
    return math.isqrt(num_bins) if idle and num_bins >= 1024 else 1


def _trace_back(chain: HiddenChain, scores: Messages) -> Int[Array, "trial time"]:
    """From the last bin back, choose the state whose score and onward transition are best."""
    log_arrivals = LOG.encode(chain.transitions.T)
    continues = jnp.pad(chain.in_trial[:, 1:], ((0, 0), (0, 1)))

    def choose(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        score, has_next = inputs
        state = (score + jnp.where(has_next[:, None], log_arrivals[following], 0)).argmax(-1)
        return state, state

    unused = jnp.zeros(len(continues), int)
    return jax.lax.scan(choose, unused, (scores.swapaxes(0, 1), continues.T), reverse=True)[1].T
