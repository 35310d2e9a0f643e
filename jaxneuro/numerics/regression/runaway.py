"""Find weights that have no finite optimum."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxneuro.numerics.regression.design import Chunk
from jaxneuro.numerics.regression.geometry import Geometry
from jaxneuro.numerics.regression.objective import Coefficients, Regression

_SUPPRESSION = 1e-3


def runaway_weights(
    problem: Regression, geometry: Geometry, point: Coefficients
) -> Bool[Array, "neuron feature"]:
    """Weights with no prior, on a feature that is at its extreme whenever the neuron fires.

    Silencing the neuron at every other value of such a feature always raises the likelihood.
    """

    def of_chunk(chunk: Chunk) -> tuple[Array, Array, Array]:
        unused = jnp.where(chunk.in_use, 0, jnp.inf)
        own = chunk.own_slopes(point)

        def extreme(reduce: Callable, bar: Array) -> Array:
            columns = [jnp.tile(reduce(chunk.shared + bar, 0), (problem.design.num_neurons, 1))]
            if own is not None:
                columns.append(reduce(own + bar[:, None], 0).T)
            return jnp.hstack(columns)

        sums = chunk.correlate(chunk.counts, point)[:, :-1]
        return sums, extreme(jnp.max, -unused), extreme(jnp.min, unused)

    def combine(old: tuple, new: tuple) -> tuple[Array, Array, Array]:
        return old[0] + new[0], jnp.maximum(old[1], new[1]), jnp.minimum(old[2], new[2])

    def search() -> Array:
        sums, highest, lowest = problem.design.total(of_chunk, combine=combine)
        at_spikes = sums / problem.spikes[:, None]
        near = [
            abs(at_spikes - edge) < _SUPPRESSION * abs(geometry.centers - edge)
            for edge in (highest, lowest)
        ]
        return (near[0] | near[1]) & ~held & (highest > lowest)

    held = geometry.stiffness[:, None] * jnp.diagonal(geometry.prior)[None] + geometry.excess > 0
    if problem.sparsity is not None:
        held |= problem.split(problem.sparsity.lasso + problem.sparsity.group_lasso)[0] > 0
    if problem.free is not None:
        held |= ~problem.free
    suspect = jax.lax.cond(held.all(), lambda: jnp.array(False), lambda: _silences(problem, point))
    return jax.lax.cond(suspect, search, lambda: jnp.zeros_like(held))


def _silences(problem: Regression, point: Coefficients) -> Bool[Array, ""]:
    """Whether the fit all but silences some neuron in some bin. This costs one product."""
    lowest = problem.design.total(lambda chunk: chunk.drive(point).min(0), combine=jnp.minimum)
    return (problem.family.mean(lowest) < 10 * _SUPPRESSION * problem.mean_counts).any()
