"""Poisson regression on a few features as one differentiable function, for a model's readout.

Newton's method needs no line search here. If a step changes no log rate by more than δ, then
log(1 + δ) / δ of it is sure to gain.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.numerics.stacks import packed_outer, unpacked
from jaxneuro.numerics.tracing import full_precision
from jaxneuro.regression.objective import Coefficients, mean_counts

_MOST_STEPS = 100


class PoissonRegression(NamedTuple):
    """counts ~ Poisson(baseline × exp(features @ point)), under a ridge about `centers`."""

    features: Float[Array, "bin coefficient"]
    counts: Float[Array, "bin neuron"]
    baseline: Float[Array, "bin neuron"]
    precisions: Float[Array, " coefficient"]
    centers: Coefficients | float = 0.0

    def expected(self, point: Coefficients) -> Float[Array, "bin neuron"]:
        return self.baseline * jnp.exp(jnp.where(self.baseline > 0, self.features @ point.T, 0))

    def gradient(self, point: Coefficients) -> Coefficients:
        """A silent neuron has no optimum, so only the prior moves it."""
        of_counts = sum_of_outer_products(self.counts - self.expected(point), self.features)
        of_prior = self.precisions[None] * (self.centers - point)
        return jnp.where(self.counts.any(0)[:, None], of_counts, 0) + of_prior

    def safe_step(self, point: Coefficients) -> tuple[Coefficients, Array, Array]:
        """A step that is sure to gain, about how much, and its largest change in a log rate."""
        gradient = self.gradient(point)
        step = self.newton_step(point, gradient)
        changes = jnp.where(self.baseline > 0, self.features @ step.T, 0)
        rise = jnp.maximum(changes.max(0), 1e-6)  # A fall only lessens the curvature.
        step *= (jnp.log1p(rise) / rise)[:, None]
        return step, (step * gradient).sum() / 2, abs(changes).max()

    def newton_step(self, point: Coefficients, gradient: Coefficients) -> Coefficients:
        products = packed_outer(self.features.T) @ self.expected(point)
        hessians = unpacked(products.T, 1) + jnp.diag(self.precisions)[None]
        identity, eps = jnp.eye(point.shape[1])[None], jnp.finfo(point.dtype).eps
        hessians += eps * identity * (4 * hessians + eps)
        return jnp.linalg.solve(hessians, gradient[..., None])[..., 0]


def ridge_poisson_regression(
    features: Float[Array, "bin feature"],
    counts: Float[Array, "bin neuron"],
    exposure: Float[Array, "bin neuron"],
    precision: float,
    bin_width: float,
) -> tuple[Float[Array, "neuron feature"], Float[Array, " neuron"]]:
    """Weights, and biases in log spikes per second."""
    means = mean_counts(counts.sum(0), exposure.sum(0), bin_width)
    precisions = jnp.append(jnp.full(features.shape[1], precision, float), 0)
    features = jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
    point = _optimum(PoissonRegression(features, counts, exposure * means[None], precisions))
    return point[:, :-1], point[:, -1] + jnp.log(means / bin_width)


@jax.custom_jvp
def _optimum(problem: PoissonRegression) -> Coefficients:
    # Convergence is quadratic, so a step this small leaves only rounding.
    tolerance = jnp.finfo(problem.counts.dtype).eps ** 0.4

    def improve(carry: tuple[Coefficients, Array, int]) -> tuple[Coefficients, Array, int]:
        point, _, num_steps = carry
        step, _, change = problem.safe_step(point)
        return point + step, change, num_steps + 1

    def unfinished(carry: tuple[Coefficients, Array, int]) -> Array:
        return (carry[1] > tolerance) & (carry[2] < _MOST_STEPS)

    zeros = jnp.zeros((problem.counts.shape[1], len(problem.precisions)))
    return jax.lax.while_loop(unfinished, improve, (zeros, jnp.array(jnp.inf, float), 0))[0]


@_optimum.defjvp
@full_precision
def _optimum_tangent(
    primals: tuple[PoissonRegression], tangents: tuple[PoissonRegression]
) -> tuple:
    """The gradient stays zero, so the optimum moves by a Newton step on the gradient's change."""
    point = _optimum(*primals)
    change = jax.jvp(lambda problem: problem.gradient(point), primals, tangents)[1]
    return point, primals[0].newton_step(point, change)
