"""Find weights that have no finite optimum."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxneuro.numerics.regression.design import Chunk
from jaxneuro.numerics.regression.geometry import Geometry
from jaxneuro.numerics.regression.objective import Regression

_SUPPRESSION = 1e-3


def runaway_weights(problem: Regression, geometry: Geometry) -> Bool[Array, "neuron feature"]:
    """Weights with no prior, on a feature that is at its extreme whenever the neuron fires.

    Silencing the neuron at every other value of such a feature always raises the likelihood.
    """

    def of_chunk(chunk: Chunk) -> tuple[Array, Array, Array]:
        def highest(sign: int) -> Array:
            shared = jnp.where(chunk.in_use, sign * chunk.shared, -jnp.inf).max(0)
            columns = [jnp.tile(shared, (problem.design.num_neurons, 1))]
            if chunk.own is not None:
                columns.append(
                    jnp.where(chunk.in_use[:, None], sign * chunk.own, -jnp.inf).max(0).T
                )
            return jnp.hstack(columns)

        return chunk.correlate(chunk.counts)[:, :-1], highest(1), highest(-1)

    def combine(old: tuple, new: tuple) -> tuple[Array, Array, Array]:
        return old[0] + new[0], jnp.maximum(old[1], new[1]), jnp.maximum(old[2], new[2])

    sums, highest, negated_lowest = problem.design.total(of_chunk, combine=combine)
    at_spikes = sums / problem.spikes[:, None]
    extreme = [
        abs(at_spikes - edge) < _SUPPRESSION * abs(geometry.centers - edge)
        for edge in (highest, -negated_lowest)
    ]
    held = geometry.stiffness[:, None] * jnp.diagonal(geometry.prior)[None] > 0
    if problem.sparsity is not None:
        held |= problem.split(problem.sparsity.lasso + problem.sparsity.group_lasso)[0] > 0
    if problem.free is not None:
        held |= ~problem.free
    return (extreme[0] | extreme[1]) & ~held & (highest > -negated_lowest)
