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


class _Problem(NamedTuple):
    """The last feature is 1. `baseline` is what each entry expects at its neuron's mean rate."""

    features: Float[Array, "bin coefficient"]
    counts: Float[Array, "bin neuron"]
    baseline: Float[Array, "bin neuron"]
    precisions: Float[Array, " coefficient"]

    def expected(self, point: Coefficients) -> Float[Array, "bin neuron"]:
        return self.baseline * jnp.exp(jnp.where(self.baseline > 0, self.features @ point.T, 0))

    def gradient(self, point: Coefficients) -> Coefficients:
        """Zero for a silent neuron, which has no optimum and so stays at its mean rate."""
        slope = sum_of_outer_products(self.counts - self.expected(point), self.features)
        return jnp.where(self.counts.any(0)[:, None], slope - self.precisions[None] * point, 0)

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
    point = _optimum(_Problem(features, counts, exposure * means[None], precisions))
    return point[:, :-1], point[:, -1] + jnp.log(means / bin_width)


@jax.custom_jvp
def _optimum(problem: _Problem) -> Coefficients:
    # Convergence is quadratic, so a step this small leaves only rounding.
    tolerance = jnp.finfo(problem.counts.dtype).eps ** 0.4

    def improve(carry: tuple[Coefficients, Array, int]) -> tuple[Coefficients, Array, int]:
        point, _, num_steps = carry
        step = problem.newton_step(point, problem.gradient(point))
        changes = jnp.where(problem.baseline > 0, problem.features @ step.T, 0)
        rise = jnp.maximum(changes.max(0), tolerance)  # A fall only lessens the curvature.
        return point + (jnp.log1p(rise) / rise)[:, None] * step, abs(changes).max(), num_steps + 1

    def unfinished(carry: tuple[Coefficients, Array, int]) -> Array:
        return (carry[1] > tolerance) & (carry[2] < _MOST_STEPS)

    zeros = jnp.zeros((problem.counts.shape[1], len(problem.precisions)))
    return jax.lax.while_loop(unfinished, improve, (zeros, jnp.array(jnp.inf, float), 0))[0]


@_optimum.defjvp
@full_precision
def _optimum_tangent(primals: tuple[_Problem], tangents: tuple[_Problem]) -> tuple:
    """The gradient stays zero, so the optimum moves by a Newton step on the gradient's change."""
    point = _optimum(*primals)
    change = jax.jvp(lambda problem: problem.gradient(point), primals, tangents)[1]
    return point, primals[0].newton_step(point, change)
