"""Which way one neuron should step.

Steps and gradients here are centred: the bias stands for the predictor at the features' mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxneuro.numerics.densities import positive
from jaxneuro.regression.geometry import Geometry
from jaxneuro.regression.objective import Regression
from jaxneuro.regression.sparsity import Sparsity
from jaxneuro.solvers import lbfgs

type Vector = Float[Array, " coefficient"]
type Square = Float[Array, "coefficient coefficient"]


class Direction(NamedTuple):
    """A step, the same in whitened coordinates, and what it should gain."""

    step: Vector
    whitened: Vector
    gain: Float[Array, ""]


class Neuron(NamedTuple):
    """One neuron's view of the population's problem."""

    problem: Regression
    geometry: Geometry
    index: Int[Array, ""]  # type: ignore[assignment]

    @property
    def sparsity(self) -> Sparsity | None:
        return jax.tree.map(lambda rows: rows[self.index], self.problem.sparsity)

    @property
    def free(self) -> Float[Array, " feature"]:
        return self.movable[: len(self.geometry.basis)]

    @property
    def movable(self) -> Vector:
        return self.problem.movable(self.index).astype(float)

    @property
    def center(self) -> Float[Array, " feature"]:
        """A bias that is held cannot make up for the features' mean."""
        return self.geometry.centers[self.index] * self.problem.split(self.movable)[1]

    @property
    def scale(self) -> Float[Array, " feature"]:
        return self.geometry.scales[self.index] * self.free

    def centered(self, gradient: Vector) -> Vector:
        of_bias = self.problem.split(gradient)[1]
        centered = _on_weights(lambda each: each - self.center * of_bias, gradient, self.center)
        return centered * self.movable

    def uncentered(self, step: Vector) -> Vector:
        return step.at[len(self.center)].add(-self.center @ self.problem.split(step)[0])

    def whiten(self, gradient: Vector) -> Vector:
        return _on_weights(
            lambda weights: weights * self.scale @ self.geometry.basis, gradient, self.center
        )

    def unwhiten(self, step: Vector) -> Vector:
        return _on_weights(
            lambda weights: self.geometry.basis @ weights * self.scale, step, self.center
        )

    def information(self, point: Vector, gradient: Vector) -> Array:
        """The curvature in the bias, and in any log dispersion, at a constant rate."""
        mean, exposed = self.problem.mean_counts[self.index], self.problem.exposed[self.index]
        log_dispersion = self.problem.split(point)[2]
        curvatures = [exposed * self.problem.likelihood.information(mean, log_dispersion)]
        if log_dispersion is not None:
            # Adding the slope limits a step to a factor of e, where this estimate is poor.
            each = self.problem.likelihood.dispersion_information(mean, log_dispersion)
            curvatures.append(exposed * each + abs(gradient[-1]))
        return positive(jnp.stack(curvatures))

    def curvature(self, point: Vector, gradient: Vector) -> Vector:
        """The diagonal of the approximate Hessian, in whitened coordinates."""
        geometry, information = self.geometry, self.information(point, gradient)
        of_weights = information[0] * geometry.whitened_variances[self.index]
        of_weights += geometry.stiffness[self.index] * geometry.whitened_prior
        return jnp.concatenate([jnp.where(of_weights > 0, positive(of_weights), 1), information])

    def hessian(self, point: Vector, basis: Float[Array, "feature feature"]) -> Square:
        """The exact negative Hessian of the smooth log posterior, for weights in `basis`."""
        basis = basis * self.free[:, None]
        likelihood = self.problem.likelihood_curvature(
            point, self.index, lambda features: (features - self.center[None]) @ basis
        )
        whole = jnp.eye(len(point)).at[: len(basis), : len(basis)].set(basis)
        prior = jax.hessian(self.problem.smooth_log_prior)(point, self.index)
        rest = self.movable.at[: len(basis)].set(1)
        return (likelihood - whole.T @ prior @ whole) * jnp.outer(rest, rest)

    def quasi_newton(self, point: Vector, gradient: Vector, memory: lbfgs.Memory) -> Direction:
        if self.sparsity is None:
            curvature, slope = self.curvature(point, gradient), self.whiten(gradient)
            return self._smooth(
                lbfgs.ascent_direction(memory, slope, lambda g: g / curvature), slope
            )

        geometry, information = self.geometry, self.information(point, gradient)
        scale = jnp.sqrt(information[0] * geometry.variances[self.index]) * self.free
        stiffness, excess = geometry.stiffness[self.index] * self.free, geometry.excess[self.index]

        def hessian_times(step: Vector) -> Vector:
            weights, rest = jnp.split(step, [len(scale)])
            product = scale * (geometry.covariance @ (scale * weights))
            if self.problem.prior is not None:
                product += stiffness * (geometry.prior @ weights) + excess * weights
            return jnp.concatenate([product, information * rest])

        diagonal = scale**2 * jnp.diagonal(geometry.covariance)
        diagonal += stiffness * jnp.diagonal(geometry.prior) + excess * self.free
        step = self.sparsity.maximize(
            point, gradient, hessian_times, jnp.concatenate([diagonal, information])
        )
        return self._sparse(self.sparsity, point, gradient, hessian_times, step)

    def newton(self, point: Vector, gradient: Vector) -> Direction:
        smooth, size = self.sparsity is None, len(self.center)
        varies = jnp.diagonal(self.geometry.covariance + self.geometry.prior) > 0
        basis = self.scale[:, None] * self.geometry.basis if smooth else jnp.diag(varies * 1.0)
        hessian = self.hessian(point, basis)
        if self.problem.has_dispersion:  # The only coefficient in which it is not concave.
            hessian = hessian.at[-1, -1].max(abs(gradient[-1]))
        if self.sparsity is not None:
            step = self.sparsity.maximize(point, gradient, hessian.dot, jnp.diagonal(hessian))
            step = self.sparsity.polish(point, gradient, hessian, step)
            return self._sparse(self.sparsity, point, gradient, hessian.dot, step)

        # A little damping settles directions that this neuron's own bins leave undetermined.
        approximate = jnp.diag(jax.lax.stop_gradient(self.curvature(point, gradient)))
        eps = jnp.finfo(point.dtype).eps
        hessian += eps**1.5 * approximate + eps * (size + 1) * jnp.diag(jnp.diagonal(hessian))
        definite = jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(hessian))).all()
        factor = jnp.linalg.cholesky(jnp.where(definite, hessian, approximate))
        slope = self.whiten(gradient)
        return self._smooth(jax.scipy.linalg.cho_solve((factor, True), slope), slope)

    def penalty_change(self, point: Vector, step: Vector) -> Array | float:
        return 0.0 if self.sparsity is None else self.sparsity.change(point, step)

    def needs_newton(self, point: Vector, gradient: Vector) -> Array | bool:
        """Whether the features are too correlated for a lasso's proximal steps to be trusted."""
        if self.sparsity is None:
            return False
        geometry, size = self.geometry, len(self.center)
        variances = geometry.variances[self.index] * jnp.diagonal(geometry.covariance)
        diagonal = self.information(point, gradient)[0] * variances * self.scale**2
        inflation = diagonal @ geometry.basis**2 / self.curvature(point, gradient)[:size]
        return inflation.sum() > 1000 + 5 * size

    def _smooth(self, whitened: Vector, slope: Vector) -> Direction:
        return Direction(self.unwhiten(whitened), whitened, whitened @ slope / 2)

    def _sparse(
        self,
        sparsity: Sparsity,
        point: Vector,
        gradient: Vector,
        hessian_times: Callable,
        step: Vector,
    ) -> Direction:
        step *= self.movable
        return Direction(
            step, jnp.zeros_like(step), sparsity.gain(point, gradient, hessian_times, step)
        )


def _on_weights(function: Callable[[Array], Array], vector: Vector, like: Array) -> Vector:
    weights, rest = jnp.split(vector, [len(like)])
    return jnp.concatenate([function(weights), rest])
