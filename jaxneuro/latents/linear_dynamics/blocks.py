"""Parallelism in time: cut long trials into blocks, and pass exact messages between the blocks.

Each block is first summarised on its own. A short scan over the summaries then gives every block
what the future says of its end, and the posterior of its start. With √n blocks, n bins take about
√n steps in sequence.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxneuro.numerics.linear import symmetric
from jaxneuro.numerics.stacks import Matrices, Vectors
from jaxneuro.numerics.tracing import select


class Site(NamedTuple):
    """The factor exp(shift · x − ½ x · precision x)."""

    precision: Matrices
    shift: Vectors


class Marginal(NamedTuple):
    mean: Vectors
    covariance: Matrices


class Transition(NamedTuple):
    """From x to Normal(matrix @ x + offset, noise)."""

    matrix: Matrices
    offset: Vectors
    noise: Matrices


class Cut(NamedTuple):
    """How a series `(..., time, trial)` becomes `(time in block, ..., block × trial)`."""

    num_bins: int
    num_blocks: int

    @classmethod
    def of(cls, num_bins: int, num_trials: int) -> "Cut":
        """Summaries double the arithmetic, so blocks are only for lanes that would stand idle."""
        num_lanes = 384 if jax.default_backend() == "cpu" else 2**13
        num_blocks = min(math.isqrt(num_bins), num_lanes // num_trials)
        return cls(num_bins, num_blocks if num_blocks >= 16 else 1)

    def split(self, series: Array) -> Array:
        """The last block is padded with zeros: bins with no site."""
        size, _, num_trials = series.shape
        padded = jnp.pad(series, ((0, 0), (0, -self.num_bins % self.num_blocks), (0, 0)))
        blocks = padded.reshape(size, self.num_blocks, -1, num_trials)
        return jax.lax.collapse(jnp.moveaxis(blocks, 2, 0), 2)

    def join(self, lanes: Array) -> Array:
        blocks = jnp.moveaxis(lanes.reshape(*lanes.shape[:-1], self.num_blocks, -1), 0, -2)
        return blocks.reshape(*lanes.shape[1:-1], -1, blocks.shape[-1])[..., : self.num_bins, :]


def futures(
    joined: Bool[Array, " block"], own: Site, across: Transition
) -> tuple[Site, Transition]:
    """What all later blocks say of the bin after each block, and the transitions given that.

    `own` is what a block alone says of its first bin, and `across` leads from there to the next.
    A block that is not `joined` to the one before begins a trial.
    """

    def step_back(future: Site, inputs: tuple) -> tuple[Site, tuple]:
        own, (matrix, offset, noise), joined = inputs
        system = jnp.eye(len(noise[0]))[None] + noise @ future.precision
        right = jnp.concatenate([matrix, offset + noise @ future.shift, noise], -1)
        size = matrix.shape[-1]
        given = Transition(*jnp.split(jnp.linalg.solve(system, right), [size, size + 1], -1))
        precision = symmetric(matrix.mT @ future.precision @ given.matrix)
        shift = given.matrix.mT @ (future.shift - future.precision @ offset)
        earlier = Site(joined * (own.precision + precision), joined * (own.shift + shift))
        return earlier, (future, given)

    summaries = _by_block((own, across), len(joined))
    nothing = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), summaries[0])
    _, (future, crossings) = jax.lax.scan(step_back, nothing, (*summaries, joined), reverse=True)
    return Site(_stacked(future.precision), _stacked(future.shift)[:, 0]), crossings


def starts(joined: Bool[Array, " block"], fresh: Marginal, crossings: Transition) -> Marginal:
    """The posterior of each block's first bin. `fresh` has those of blocks that begin trials."""
    num_trials = crossings.matrix.shape[1]
    fresh = _by_block(fresh, fresh.mean.shape[-1] // num_trials)

    def step_on(state: Marginal, inputs: tuple) -> tuple[Marginal, Marginal]:
        (matrix, offset, noise), block = inputs
        state = select(
            joined[block], state, jax.tree.map(lambda leaf: leaf[block % len(leaf)], fresh)
        )
        covariance = symmetric(matrix @ state.covariance @ matrix.mT + noise)
        return Marginal(matrix @ state.mean + offset, covariance), state

    first = jax.tree.map(lambda leaf: leaf[0], fresh)
    _, states = jax.lax.scan(step_on, first, (crossings, jnp.arange(len(joined))))
    return Marginal(_stacked(states.mean)[:, 0], _stacked(states.covariance))


def _by_block(stacks: Any, num_blocks: int) -> Any:
    """As `(block, trial, row, column)`, with vectors as columns."""

    def unstacked(stack: Array) -> Array:
        stack = stack.reshape(len(stack), -1, num_blocks, stack.shape[-1] // num_blocks)
        return stack.transpose(2, 3, 0, 1)

    return jax.tree.map(unstacked, stacks)


def _stacked(by_block: Array) -> Matrices:
    return jax.lax.collapse(by_block.transpose(2, 3, 0, 1), 2)
