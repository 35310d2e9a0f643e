"""Inference in a hidden Markov chain, given the log-likelihood of each state in each bin.

One recursion does all the work:

    message[t + 1] = normalize(message[t] * likelihood[t]) @ matrix

With the transitions it predicts the next state. With their transpose, backwards in time,
it carries the evidence of the future. With maxima in place of sums it is Viterbi's.

Padding must have zero log-likelihood: summing over the states after a trial's end then changes
nothing. Messages have trials last, so that sums over the few states vectorise across trials.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.latents.states.semirings import LOG, MAX, SCALED, Semiring
from jaxneuro.numerics.sampling import draw
from jaxneuro.numerics.tracing import in_any_lane

type ByState = Float[Array, "trial time state"]
type Messages = Float[Array, "time state lane"]


class HiddenChain(NamedTuple):
    """A Markov chain, and the evidence about its states. It begins afresh at any `restarts`."""

    initial: Float[Array, " state"]
    transitions: Float[Array, "state state"]
    log_likelihoods: ByState
    in_trial: Bool[Array, "trial time"]
    restarts: Bool[Array, "trial time"] | None = None


class Smoothed(NamedTuple):
    log_marginal: Float[Array, ""]
    probabilities: ByState
    initial_counts: Float[Array, " state"]
    transition_counts: Float[Array, "state state"]


def filter_states(chain: HiddenChain) -> ByState:
    """Each state's probability given the bins up to now."""
    return _by_trial(
        _in_exact_arithmetic(lambda ring: ring.decode(_filtered(ring, chain)[0]), chain)
    )


def smooth_states(chain: HiddenChain) -> Smoothed:
    """Each state's probability given the whole trial, and the expected starts and transitions."""
    in_trial = chain.in_trial.T[:, None]
    begins = (jnp.arange(len(in_trial)) == 0)[:, None, None]
    begins = begins if chain.restarts is None else chain.restarts.T[:, None]

    def run(ring: Semiring) -> tuple[Array, Messages, Array]:
        filtered, likelihoods, log_marginal = _filtered(ring, chain)
        transitions = ring.encode(chain.transitions)
        flat = ring.encode(jnp.ones_like(chain.initial))
        future = _propagate(ring, flat, transitions.T, likelihoods, chain.restarts, reverse=True)
        total = ring.total(joint := ring.multiply(filtered, future), axis=1, keepdims=True)
        smoothed = ring.divide(joint, total)

        # p(i, j | all bins) = filtered[t − 1, i] transitions[i, j] after[t, j]
        follows = ring.encode((in_trial & ~begins).astype(flat.dtype))
        after = ring.multiply(ring.multiply(likelihoods, future), ring.divide(follows, total))[1:]
        if ring is SCALED:
            counts = transitions * jax.lax.optimization_barrier(filtered[:-1] @ after.mT).sum(0)
        else:
            paths = filtered[:-1, :, None] + transitions[None, ..., None] + after[:, None]
            # For an unreachable state, `after` is a difference of two log zeros, and meaningless.
            paths = jnp.minimum(paths, (smoothed + follows)[1:, None])
            counts = jnp.exp(paths).sum((0, 3)) * (chain.transitions > 0)
        return log_marginal, ring.decode(smoothed), counts

    log_marginal, smoothed, counts = _in_exact_arithmetic(run, chain)
    firsts = smoothed * (in_trial & begins)
    firsts = (firsts[:1] if chain.restarts is None else firsts).sum((0, 2))
    return Smoothed(log_marginal, _by_trial(smoothed), firsts, counts)


def most_likely_path(chain: HiddenChain) -> Int[Array, "trial time"]:
    """The jointly most probable states."""
    return _trace_back(chain, _by_trial(_filtered(MAX, chain)[0]))


def sample_path(chain: HiddenChain, key: PRNGKeyArray) -> Int[Array, "trial time"]:
    """One draw of the states from their posterior, by the Gumbel-max trick."""
    scores = _by_trial(
        _in_exact_arithmetic(lambda ring: ring.to_log(_filtered(ring, chain)[0]), chain)
    )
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


def _by_trial(messages: Messages) -> ByState:
    return messages.transpose(2, 0, 1)


def _filtered(ring: Semiring, chain: HiddenChain) -> tuple[Messages, Messages, Array]:
    """Also each likelihood over that of its bin given the past, and the log marginal."""
    logs = jax.lax.optimization_barrier(chain.log_likelihoods.transpose(1, 2, 0))
    peaks = jax.lax.stop_gradient(logs).max(1, keepdims=True)
    likelihoods = ring.from_log(logs - peaks)
    start, matrix = ring.encode(chain.initial), ring.encode(chain.transitions)
    ends = None if chain.restarts is None else jnp.roll(chain.restarts, -1, 1)
    predicted = _propagate(ring, start, matrix, likelihoods, ends)
    evidence = ring.total(ring.multiply(predicted, likelihoods), axis=1, keepdims=True)
    log_marginal = jnp.where(chain.in_trial.T[:, None], ring.to_log(evidence) + peaks, 0).sum()
    relative = ring.divide(likelihoods, evidence)
    return ring.multiply(predicted, relative), relative, log_marginal


def _propagate(
    ring: Semiring,
    start: Float[Array, " state"],
    matrix: Float[Array, "state state"],
    likelihoods: Messages,
    ends: Bool[Array, "trial time"] | None,
    reverse: bool = False,
) -> Messages:
    """The message that arrives at each bin. What leaves one of the `ends` is `start` again.

    A few long trials leave an accelerator idle, so there they are cut into blocks. Sending the
    identity through each block gives its transfer matrix; those give the message that enters each
    block; and then all blocks run side by side.
    """
    num_bins, num_states, num_trials = likelihoods.shape
    scan = functools.partial(jax.lax.scan, reverse=reverse)

    def advanced(messages: Float[Array, "origin state lane"], one_bin: tuple) -> Array:
        weighted = ring.multiply(messages, one_bin[0][None])
        total = ring.total(ring.total(weighted, axis=1, keepdims=True), axis=0, keepdims=True)
        following = ring.divide(ring.carried(weighted, matrix), total)
        if ends is None:
            return following
        return jnp.where(one_bin[1][None], start[None, :, None], following)

    def advance(message: Float[Array, "state lane"], one_bin: tuple) -> tuple[Array, Array]:
        return advanced(message[None], one_bin)[0], message

    def cross(message: Array, transfer: Float[Array, "origin state trial"]) -> tuple[Array, Array]:
        following = ring.total(ring.multiply(message[:, None], transfer), axis=0)
        return ring.divide(following, ring.total(following, axis=0, keepdims=True)), message

    num_blocks = _num_blocks(num_trials, num_bins, num_states)
    length = -(-num_bins // num_blocks)

    def cut(series: Array, padding: Any) -> Array:
        widths = ((0, num_blocks * length - num_bins), (0, 0), (0, 0))
        padded = jnp.pad(series, widths, constant_values=padding)
        blocks = padded.reshape(num_blocks, length, *series.shape[1:])
        return jax.lax.collapse(blocks.transpose(1, 2, 0, 3), 2)

    one = ring.encode(jnp.ones((), start.dtype))
    bins = cut(likelihoods, one), None if ends is None else cut(ends.T[:, None], False)
    entering = jnp.broadcast_to(start[:, None], (num_states, num_trials))
    if num_blocks > 1:
        identity = ring.encode(jnp.eye(num_states, dtype=start.dtype))[..., None]
        transfers = identity.repeat(num_blocks * num_trials, 2)
        transfers, _ = scan(lambda *each: (advanced(*each), None), transfers, bins)
        transfers = transfers.reshape(num_states, num_states, num_blocks, num_trials)
        _, entering = scan(cross, entering, jnp.moveaxis(transfers, 2, 0))
        entering = jax.lax.collapse(entering.swapaxes(0, 1), 1)
    messages = scan(advance, entering, bins)[1].reshape(length, num_states, num_blocks, num_trials)
    return jax.lax.collapse(jnp.moveaxis(messages, 2, 0), 0, 2)[:num_bins]


def _num_blocks(num_trials: int, num_bins: int, num_states: int) -> int:
    """Blocks multiply the arithmetic by the number of states, which a CPU never wins back."""
    idle = jax.default_backend() != "cpu" and num_trials * num_states**2 <= 2**14
    return math.isqrt(num_bins) if idle and num_bins >= 1024 else 1


def _trace_back(chain: HiddenChain, scores: ByState) -> Int[Array, "trial time"]:
    """From the last bin back, choose the state whose score and onward transition are best."""
    log_arrivals = LOG.encode(chain.transitions.T)
    continues = jnp.pad(chain.in_trial[:, 1:], ((0, 0), (0, 1)))

    def choose(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        score, has_next = inputs
        state = (score + jnp.where(has_next[:, None], log_arrivals[following], 0)).argmax(-1)
        return state, state

    unused = jnp.zeros(len(continues), int)
    return jax.lax.scan(choose, unused, (scores.swapaxes(0, 1), continues.T), reverse=True)[1].T
