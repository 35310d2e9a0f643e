"""Inference in a hidden Markov chain, given the log-likelihood of each state in each bin.

One recursion does all the work:

    message[t + 1] = matrix @ normalize(message[t] * likelihood[t])

With the transposed transitions it predicts the next state. With the transitions, backwards in
time, it carries the evidence of the future. With maxima in place of sums it is Viterbi's.

Arrays are `(time, state, trial)`, so that every operation is vectorised over trials. Padding
must have zero log-likelihood: summing over the states after a trial's end then changes nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.numerics.semirings import LOG, MAX, SCALED, Semiring
from jaxneuro.numerics.tracing import in_any_lane

Messages = Float[Array, "time state trial"]


class Chain(NamedTuple):
    """A Markov chain, and the evidence about its states."""

    initial: Float[Array, " state"]
    transitions: Float[Array, "state state"]
    log_likelihoods: Messages
    in_trial: Bool[Array, "time trial"]


class Smoothed(NamedTuple):
    log_marginal: Float[Array, ""]
    probabilities: Messages
    transition_counts: Float[Array, "state state"]


def filter_states(chain: Chain) -> tuple[Float[Array, ""], Messages]:
    """The summed log marginal likelihood, and each state's probability given bins up to now."""

    def run(ring: Semiring) -> tuple[Array, Array]:
        _, _, filtered, log_marginal = _forward(ring, chain)
        return log_marginal, ring.decode(filtered)

    return _in_exact_arithmetic(run, chain)


def smooth_states(chain: Chain) -> Smoothed:
    """Each state's probability given the whole trial, and the expected number of transitions."""

    def run(ring: Semiring) -> Smoothed:
        likelihoods, predicted, filtered, log_marginal = _forward(ring, chain)
        transitions = ring.encode(chain.transitions)
        flat = ring.encode(jnp.ones_like(chain.initial))
        future = _propagate(ring, flat, transitions, likelihoods, reverse=True)
        smoothed = ring.normalize(ring.multiply(filtered, future), axis=1)

        # p(i, j | all bins) = filtered[t, i] transitions[i, j] smoothed[t+1, j] / predicted[t+1, j]
        exists = ring.encode(chain.in_trial[1:, None].astype(flat.dtype))
        revision = ring.divide(smoothed[1:], predicted[1:])
        if ring is SCALED:
            counts = transitions * jnp.einsum("tib,tjb->ij", filtered[:-1], revision * exists)
        else:
            paths = filtered[:-1, :, None] + transitions[None, :, :, None] + revision[:, None]
            # An unreachable state's revision is a difference of two log zeros, and meaningless.
            paths = jnp.minimum(paths, smoothed[1:, None])
            counts = jnp.exp(paths + exists[:, None]).sum((0, 3)) * (chain.transitions > 0)
        return Smoothed(log_marginal, ring.decode(smoothed), counts)

    return _in_exact_arithmetic(run, chain)


def most_likely_path(chain: Chain) -> Int[Array, "time trial"]:
    """The jointly most probable states."""
    return _trace_back(chain, _forward(MAX, chain)[2])


def sample_path(chain: Chain, key: PRNGKeyArray) -> Int[Array, "time trial"]:
    """One draw of the states from their posterior, by the Gumbel-max trick."""
    scores = _in_exact_arithmetic(lambda ring: ring.to_log(_forward(ring, chain)[2]), chain)
    return _trace_back(chain, scores + jax.random.gumbel(key, scores.shape, scores.dtype))


def _in_exact_arithmetic(run: Callable[[Semiring], Any], chain: Chain) -> Any:
    """Use plain probabilities unless underflow could change the answer.

    Every state is predicted with at least the smallest transition probability. While that is
    moderate, a path that underflows can never recover. With hard zeros it can, so take logs.
    """
    smallest = jnp.minimum(chain.initial.min(), chain.transitions.min())
    unsafe = in_any_lane(smallest < jnp.finfo(smallest.dtype).tiny ** 0.25)
    return jax.lax.cond(unsafe, lambda: run(LOG), lambda: run(SCALED))


def _forward(ring: Semiring, chain: Chain) -> tuple[Messages, Messages, Messages, Array]:
    peaks = jax.lax.stop_gradient(chain.log_likelihoods.max(1, keepdims=True))
    likelihoods = ring.from_log(chain.log_likelihoods - peaks)
    start, matrix = ring.encode(chain.initial), ring.encode(chain.transitions.T)
    predicted = _propagate(ring, start, matrix, likelihoods)
    joint = ring.multiply(predicted, likelihoods)
    evidence = ring.total(joint, axis=1, keepdims=True)
    log_marginal = jnp.where(chain.in_trial[:, None], ring.to_log(evidence) + peaks, 0).sum()
    return likelihoods, predicted, ring.divide(joint, evidence), log_marginal


def _propagate(
    ring: Semiring,
    start: Float[Array, " state"],
    matrix: Float[Array, "state state"],
    likelihoods: Messages,
    reverse: bool = False,
) -> Messages:
    """The message that arrives at each bin.

    A few long trials leave nothing to vectorise over, so they are cut into blocks. Sending the
    identity through each block gives its transfer matrix; those give the message that enters each
    block; and then all blocks run side by side.
    """
    num_bins, num_states, num_trials = likelihoods.shape
    scan = functools.partial(jax.lax.scan, reverse=reverse)

    def advance(messages: Float[Array, "state origin batch"], likelihood: Array) -> tuple:
        weighted = ring.normalize(ring.multiply(messages, likelihood[:, None]), axis=(0, 1))
        following = ring.matmul(matrix, weighted.reshape(num_states, -1))
        return following.reshape(messages.shape), messages[:, 0]

    def cross_block(message: Array, transfer: Float[Array, "state origin trial"]) -> tuple:
        following = ring.total(ring.multiply(transfer, message[None]), axis=1)
        return ring.normalize(following, axis=0), message

    starts = jnp.broadcast_to(start[:, None], (num_states, num_trials))
    num_blocks = _num_blocks(ring, likelihoods.shape)
    if num_blocks == 1:
        return scan(advance, starts[:, None], likelihoods)[1]

    length = -(-num_bins // num_blocks)
    padding = ((0, num_blocks * length - num_bins), (0, 0), (0, 0))
    padded = jnp.pad(likelihoods, padding, constant_values=ring.encode(jnp.ones((), start.dtype)))
    blocks = padded.reshape(num_blocks, length, num_states, num_trials).transpose(1, 2, 0, 3)
    blocks = blocks.reshape(length, num_states, -1)

    identity = ring.encode(jnp.eye(num_states, dtype=start.dtype))[..., None]
    transfers, _ = scan(advance, jnp.repeat(identity, blocks.shape[-1], -1), blocks)
    transfers = transfers.reshape(num_states, num_states, num_blocks, num_trials)
    _, entering = scan(cross_block, starts, jnp.moveaxis(transfers, 2, 0))
    _, messages = scan(advance, entering.swapaxes(0, 1).reshape(num_states, 1, -1), blocks)
    messages = messages.reshape(length, num_states, num_blocks, num_trials).transpose(2, 0, 1, 3)
    return messages.reshape(-1, num_states, num_trials)[:num_bins]


def _num_blocks(ring: Semiring, shape: tuple[int, ...]) -> int:
    """Blocks multiply the arithmetic by the number of states, so they must earn their place."""
    num_bins, num_states, num_trials = shape
    if jax.default_backend() == "cpu":
        worthwhile = ring is SCALED and num_trials * num_states <= 16
    else:
        worthwhile = num_trials * num_states**2 <= 2**14
    return math.isqrt(num_bins) if worthwhile and num_bins >= 1024 else 1


def _trace_back(chain: Chain, scores: Messages) -> Int[Array, "time trial"]:
    """From the last bin back, choose the state whose score and onward transition are best."""
    log_transitions = LOG.encode(chain.transitions)
    continues = jnp.pad(chain.in_trial[1:], ((0, 1), (0, 0)))

    def choose(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        score, has_next = inputs
        state = (score + jnp.where(has_next[None], log_transitions[:, following], 0)).argmax(0)
        return state, state

    unused = jnp.zeros(scores.shape[-1], int)
    return jax.lax.scan(choose, unused, (scores, continues), reverse=True)[1]
