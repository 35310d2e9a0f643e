"""One factorisation that approximates every neuron's Hessian.

At a constant rate, neuron n's Hessian in its weights is

    information[n] × covariance of the features + stiffness[n] × curvature of the prior.

One basis makes both matrices diagonal, so that a step for the whole population is two products.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.numerics.densities import positive, safe_divide
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.regression.design import Chunk
from jaxneuro.regression.objective import Regression

type Matrix = Float[Array, "feature feature"]
_NOISE = 20  # Features that differ by fewer than this many roundings are the same feature.


class Geometry(NamedTuple):
    """Coordinates in which the problem is well scaled.

    Attributes:
        centers: The mean of each feature, as each neuron sees it.
        basis: Its columns are whitened directions, or zero where nothing determines the weights.
        covariance, prior: The two matrices. Own history enters `covariance` at unit variance.
        variances: The variance of each neuron's features, relative to `covariance`.
        stiffness, excess: A neuron's own prior is about `stiffness * prior + diag(excess)`.
        scales: Shrink each weight so that its excess leaves the Hessian's diagonal as it was.
        whitened_variances, whitened_prior: The diagonals of the two matrices in `basis`.
    """

    centers: Float[Array, "neuron feature"]
    basis: Matrix
    covariance: Matrix
    prior: Matrix
    variances: Float[Array, "neuron feature"]
    stiffness: Float[Array, " neuron"]
    excess: Float[Array, "neuron feature"]
    scales: Float[Array, "neuron feature"]
    whitened_variances: Float[Array, "neuron feature"]
    whitened_prior: Float[Array, " feature"]


def geometry_of(
    problem: Regression, start: Float[Array, "neuron coefficient"], own_basis: Array | None
) -> Geometry:
    """`own_basis` is that of the neurons' own history, whose covariance is taken to be white."""
    problem, start, own_basis = jax.lax.stop_gradient((problem, start, own_basis))
    num_shared, means = problem.design.num_shared, problem.mean_counts
    own_basis = jnp.zeros((1, 0)) if own_basis is None else own_basis
    is_own = jnp.arange(problem.design.num_features) >= num_shared
    own_variances = problem.likelihood.variance(means, None)
    variances = jnp.where(is_own[None], own_variances[:, None], 1)

    prior, stiffness, excess = _prior_curvature(problem, problem.split(start)[0])
    information = problem.exposed * problem.likelihood.information(means, None)
    typical = positive(safe_divide(information.sum(), (information > 0).sum(), 1.0))
    center, shared_covariance, shared_basis = _whiten_shared(
        problem, typical, prior[:num_shared, :num_shared]
    )
    own_covariance = own_basis.T @ own_basis
    own_whitening = _whitening(
        typical * own_variances.mean() * own_covariance + prior[num_shared:, num_shared:]
    )
    covariance = jax.scipy.linalg.block_diag(shared_covariance, own_covariance)
    basis = jax.scipy.linalg.block_diag(shared_basis, own_whitening[0])

    whitened_prior = jnp.zeros(len(basis))
    if problem.prior is not None and len(basis):
        # Undetermined directions get an eigenvalue of their own, so that they mix with no other.
        whitened_prior, rotation = jnp.linalg.eigh(
            basis.T @ prior @ basis - jnp.diag(~basis.any(0))
        )
        basis = basis @ rotation * (whitened_prior > -0.5)[None]
        whitened_prior = jnp.clip(whitened_prior, 0, 1)
    own_share = ((own_basis @ basis[num_shared:]) ** 2).sum(0)
    # The two whitened matrices sum to the identity. That is more accurate than a product, unless
    # the prior takes nearly all of the sum.
    shared_share = jnp.where(
        whitened_prior < 0.999,
        (1 - whitened_prior) / typical - own_variances.mean() * own_share,
        (basis[:num_shared] * (shared_covariance @ basis[:num_shared])).sum(0),
    ).clip(0)
    diagonal = information[:, None] * variances * jnp.diagonal(covariance)[None]
    diagonal += jnp.outer(stiffness, jnp.diagonal(prior))
    return Geometry(
        centers=jnp.hstack([jnp.tile(center, (len(means), 1)), jnp.outer(means, own_basis.sum(0))]),
        basis=basis,
        covariance=covariance,
        prior=prior,
        variances=variances,
        stiffness=stiffness,
        excess=excess,
        scales=jax.lax.rsqrt(1 + safe_divide(excess, diagonal, 0.0)),
        whitened_variances=shared_share[None] + own_variances[:, None] * own_share[None],
        whitened_prior=whitened_prior,
    )


def _prior_curvature(problem: Regression, weights: Array) -> tuple[Matrix, Array, Array]:
    """The `prior`, `stiffness` and `excess` of a `Geometry`.

    Each weight takes the softest prior that any neuron has on it. One neuron's stiff prior would
    otherwise make the others underrate what they have left to gain, and stop early.
    """
    prior, size = problem.prior, weights.shape[1]
    if prior is None:
        return jnp.zeros((size, size)), jnp.ones(len(weights)), jnp.zeros_like(weights)

    def hessian_times(direction: Array, neuron: Array) -> Array:
        gradient = jax.grad(lambda weights: -prior(weights, neuron))
        return jax.jvp(gradient, (weights[0],), (direction,))[1]

    def mean_and_diagonal(direction: Array) -> tuple[Array, Array]:
        rows = jax.vmap(hessian_times, (None, 0))(direction, problem.neurons)
        return rows.mean(0), (rows @ direction).clip(0)

    if prior.is_separable:
        diagonals = jax.vmap(hessian_times, (None, 0), 1)(jnp.ones(size), problem.neurons)
        mean = jnp.diag(diagonals.mean(1))
    else:
        batch_size = max(1, 2**24 // weights.size)
        mean, diagonals = jax.lax.map(mean_and_diagonal, jnp.eye(size), batch_size=batch_size)
    softest = diagonals.min(1, where=diagonals > 0, initial=jnp.inf)
    covered = jnp.isfinite(softest) & (jnp.diagonal(mean) > 0)
    softest = jnp.where(covered, softest, 0)
    shrink = jnp.sqrt(jnp.where(covered, softest / jnp.diagonal(mean), 0))
    stiffness = jnp.where(covered[:, None], diagonals / softest[:, None], jnp.inf).min(0)
    stiffness = jnp.where(covered.any(), stiffness, 1)
    excess = (diagonals.T - jnp.outer(stiffness, softest)).clip(0)
    return mean * shrink[:, None] * shrink[None], stiffness, excess


def _whiten_shared(
    problem: Regression, information: Array, prior: Matrix
) -> tuple[Array, Matrix, Matrix]:
    """The shared features' mean and covariance, and a basis that whitens the typical Hessian.

    A covariance squares the condition number. If that loses directions to rounding, it is formed
    once more from the whitened features, which tells weak directions from absent ones.
    """
    design, eps = problem.design, jnp.finfo(information.dtype).eps
    if design.num_shared == 0:
        return jnp.zeros(0), prior, prior

    def in_use(chunk: Chunk) -> Float[Array, "bin 1"]:
        return chunk.in_use.astype(chunk.shared.dtype)

    def moments(transform: Callable[[Array], Array]) -> tuple[Array, Matrix]:
        def of_chunk(chunk: Chunk) -> tuple[Array, Matrix]:
            rows = transform((chunk.shared - center[None]) * in_use(chunk))
            return rows.sum(0), sum_of_outer_products(rows, rows)

        first, second = design.total(of_chunk, copies=True)
        return first / count, second / count - jnp.outer(first, first) / count**2

    sums, count = design.total(lambda chunk: (in_use(chunk).T @ chunk.shared, in_use(chunk).sum()))
    count = jnp.maximum(count, 1)
    center = sums[0] / count
    shift, covariance = moments(lambda rows: rows)
    noise = (_NOISE * eps) ** 2 * (jnp.diagonal(covariance) + center**2) + 1e-3 * shift**2
    varies = jnp.diagonal(covariance) > noise
    covariance = covariance * varies[:, None] * varies[None]
    basis, conditioning = _whitening(information * covariance + prior)

    def refined() -> Matrix:
        _, whitened = moments(lambda rows: rows @ (basis * varies[:, None]))
        values, vectors = jnp.linalg.eigh(information * whitened + basis.T @ prior @ basis)
        directions = basis @ vectors
        floor = information * (noise * varies) @ directions**2 + len(basis) * eps
        return directions * jnp.where(values > floor, jax.lax.rsqrt(positive(values)), 0)[None]

    return (
        center + shift,
        covariance,
        jax.lax.cond(conditioning < 1e3 * eps, refined, lambda: basis),
    )


def _whitening(matrix: Matrix) -> tuple[Matrix, Array]:
    """A basis that nearly whitens a matrix, and the matrix's inverse condition number."""
    if matrix.size == 0:
        return matrix, jnp.ones(())
    diagonal = jnp.diagonal(matrix)
    scale = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 0)
    values, vectors = jnp.linalg.eigh(matrix * scale[:, None] * scale[None])
    largest = jnp.maximum(values[-1], 1)
    floored = jnp.maximum(values, jnp.finfo(values.dtype).eps * largest)
    return scale[:, None] * vectors * jax.lax.rsqrt(floored)[None], values[0] / largest
