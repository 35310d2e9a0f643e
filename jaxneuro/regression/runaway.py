"""Find weights that have no finite optimum.

They are those of a combination of features that varies only in bins which the fit has silenced.
Going further along it always raises the likelihood. One feature at its extreme is such a
combination, and so are all the categories together where the baseline one is silent.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.numerics.densities import positive, safe_divide, safe_sqrt
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.regression.design import Chunk
from jaxneuro.regression.geometry import Geometry
from jaxneuro.regression.objective import Coefficients, Regression

_SILENCED = 1e-3  # Of the variance of a count at the neuron's mean.
_NEGLIGIBLE = 1e-3  # Of the variance of a standardised combination.
_MOST_ERRORS = 2  # Standard errors, from the fit to one that went twice as far.


def runaway_weights(
    problem: Regression, geometry: Geometry, point: Coefficients
) -> Bool[Array, "neuron feature"]:
    """A weight under any prior is never one."""
    held = geometry.stiffness[:, None] * jnp.diagonal(geometry.prior)[None] + geometry.excess > 0
    if problem.sparsity is not None:
        held |= problem.split(problem.sparsity.lasso + problem.sparsity.group_lasso)[0] > 0
    if problem.free is not None:
        held |= ~problem.split(problem.free)[0]
    if not held.size:
        return held

    def suspects() -> Bool[Array, " neuron"]:
        return problem.design.total(
            lambda chunk: _silenced(problem, chunk, point, problem.neurons).any(0),
            combine=jnp.logical_or,
        )

    def examine(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        flags, waiting = carry
        neuron = waiting.argmax()
        found = _of_neuron(problem, point[neuron], neuron, geometry.centers[neuron], ~held[neuron])
        return flags.at[neuron].set(found), waiting.at[neuron].set(False)

    def search() -> Array:
        start = jnp.zeros_like(held), suspects() & ~held.all(1) & ~problem.silent
        return jax.lax.cond(
            start[1].any(),  # Or XLA would hoist a lone neuron's work out of an idle loop.
            lambda: jax.lax.while_loop(lambda carry: carry[1].any(), examine, start)[0],
            lambda: start[0],
        )

    return jax.lax.cond(held.all(), lambda: jnp.zeros_like(held), search)


def _silenced(
    problem: Regression, chunk: Chunk, point: Coefficients, neurons: Array
) -> Bool[Array, "bin neuron"]:
    """The bins whose count the fit is all but sure of."""
    means, usual = (
        problem.likelihood.mean(chunk.predictor(point)),
        problem.mean_counts[None, neurons],
    )
    silenced = _variances(problem, means) < _SILENCED * _variances(problem, usual)
    return silenced & (chunk.exposure > 0)


def _variances(problem: Regression, means: Array) -> Array:
    return problem.likelihood.variance(means, None)


def _of_neuron(
    problem: Regression,
    point: Float[Array, " coefficient"],
    neuron: Array,
    center: Float[Array, " feature"],
    free: Bool[Array, " feature"],
) -> Bool[Array, " feature"]:
    def rows_of(chunk: Chunk) -> tuple[Array, Array]:
        """The features with a column of ones, in all observed bins and in those not silenced."""
        rows = (chunk.features(point) - center[None]) * free[None]
        rows = jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1) * (chunk.exposure > 0)
        return rows, rows * ~_silenced(problem, chunk, point[None], neuron[None])

    def total(function: Callable[[Chunk], Any]) -> Any:
        return problem.design.total(function, neuron[None], copies=True)

    everywhere, heard = total(lambda chunk: [sum_of_outer_products(r, r) for r in rows_of(chunk)])
    gains = safe_divide(jnp.ones(()), safe_sqrt(jnp.diagonal(everywhere)), 0.0)
    values, vectors = jnp.linalg.eigh(everywhere * gains[:, None] * gains[None])
    varies = values > _NEGLIGIBLE
    whitening = vectors * (varies * jax.lax.rsqrt(positive(values)))[None]
    whitening *= gains[:, None]
    shares, rotation = jnp.linalg.eigh(whitening.T @ heard @ whitening + jnp.diag(~varies))
    directions = whitening @ rotation
    # A feature with rare, huge values is nearly all in silenced bins, yet the rest may fix it.
    # So going as far again along a direction must also cost next to no likelihood.
    weights, bias, _ = problem.split(point)
    lengths = directions.T @ everywhere @ jnp.append(weights * free, bias + center @ weights)

    def information(chunk: Chunk) -> Array:
        variances = _variances(problem, problem.likelihood.mean(chunk.predictor(point[None])))
        return (variances * (rows_of(chunk)[1] @ directions) ** 2).sum(0)

    found = shares < _NEGLIGIBLE
    found &= (found * lengths**2).sum() * total(information) < _MOST_ERRORS**2
    order = jnp.argsort(~found)  # The first columns of Q then span the directions found.
    found, directions = found[order], safe_divide(directions[:, order], gains[:, None], 0.0)
    basis = jnp.linalg.qr((directions * found[None])[:-1])[0]
    involvement = (basis**2 * found[None, : basis.shape[1]]).sum(1)
    return free & (involvement > 0.5 / free.sum())
