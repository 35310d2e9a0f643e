"""One neuron's Laplace posterior, and how much more its estimate varies than that admits.

With H the negative Hessian of the log posterior, P the prior's part of it, and s the gradient of
the log-likelihood summed over each independent block of bins,

    Laplace covariance = H⁻¹        robust covariance = H⁻¹ (Σ s sᵀ + P) H⁻¹.

The two agree on average when the model is right.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.densities import safe_divide
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.numerics.regression.design import Chunk
from jaxneuro.numerics.regression.identification import Frame, Square, curvature_in, frame_of
from jaxneuro.numerics.regression.objective import Regression

# A bin with no surprise and under this share of the usual information may have been silenced by a
# runaway weight, so it cannot vouch that a weight is finite.
_SILENCED = 0.1


class Blocks(NamedTuple):
    """Sets of bins that are independent of one another."""

    of_bin: Int[Array, " bin"]
    number: int


class Spread(NamedTuple):
    """The uncertainty in the weights and the bias, which comes last.

    Attributes:
        axes: The identified columns are a root of the Laplace covariance. The rest are directions
            that nothing determines. The rows of coefficients that are held fixed are zero.
        inflation: The robust covariance, in units of the identified axes.
        freedom: The degrees of freedom with which `inflation` is known.
        center, scale: The features' means, and a natural unit for each centred coefficient.
    """

    axes: Float[Array, "*neuron coefficient axis"]
    identified: Bool[Array, "*neuron axis"]
    inflation: Float[Array, "*neuron axis axis"]
    freedom: Float[Array, "*neuron"]
    center: Float[Array, "*neuron coefficient"]
    scale: Float[Array, "*neuron coefficient"]


class _Bins(NamedTuple):
    """A chunk's features and ones, with each log-likelihood's slopes and negative curvatures."""

    rows: Float[Array, "bin coefficient"]
    exposure: Float[Array, "bin 1"]
    block: Int[Array, " bin"]
    slopes: Float[Array, "bin drive_and_dispersion"]
    bends: Float[Array, "bin drive_and_dispersion"]
    dispersion_bend: Float[Array, ""]
    informative: Float[Array, "bin 1"]
    """The curvature in the drive, or zero where the bin is silenced."""


class Laplace(NamedTuple):
    """One neuron's log posterior, expanded about `point`."""

    problem: Regression
    point: Float[Array, " coefficient"]
    neuron: Int[Array, ""]
    blocks: Blocks | None = None
    """By default each bin is a block."""

    @property
    def movable(self) -> Bool[Array, " coefficient"]:
        """Which of the weights and the bias the data set."""
        problem = self.problem
        movable = jnp.full(problem.design.num_features + 1, ~problem.silent[self.neuron])
        if problem.free is not None:
            movable &= jnp.append(problem.free[self.neuron], True)
        if problem.sparsity is not None:
            movable &= ~self._sparsity.pinned(self.point)[: len(movable)]
        return movable

    def log_volume(self) -> Float[Array, ""]:
        """log ∫ posterior / its peak, at the fitted dispersion."""
        center, frame = self._frame()
        curvature = self._total(lambda bins: self._curvature(bins, center, frame.basis))
        return frame.log_volume(curvature[:-1] + self._prior_curvature(frame.basis))

    def spread(self) -> Spread:
        center, frame = self._frame()
        basis, size = frame.basis * frame.identified[None], len(center)

        def of_bins(bins: _Bins) -> tuple[Array, Array, Array]:
            scores = self._rows(bins, center, basis) * bins.slopes[:, :1]
            scores = jnp.hstack([scores, bins.slopes[:, 1:], bins.exposure > 0])
            if self.blocks is None:
                scores = sum_of_outer_products(scores, scores)
            else:
                scores = jax.ops.segment_sum(scores, bins.block, self.blocks.number)
            return self._curvature(bins, center, basis), bins.dispersion_bend, scores

        curvature, dispersion_bend, scores = self._total(of_bins)
        scatter = scores if self.blocks is None else sum_of_outer_products(scores, scores)

        # Profile out the dispersion. Near the Poisson limit its curvature is lost to rounding.
        leverage = curvature[-1] / jnp.maximum(dispersion_bend, 1)
        profile = jnp.column_stack([jnp.eye(size), -leverage])
        prior = self._prior_curvature(basis)
        hessian = frame.completed(curvature[:-1] + prior - jnp.outer(leverage, curvature[-1]))
        factor = jnp.linalg.cholesky(hessian)
        root = jax.scipy.linalg.solve_triangular(factor, jnp.eye(size), lower=True).T

        freedom = scatter[-1, -1]
        if self.blocks is not None:
            num_bins = scores[:, -1].sum()
            freedom = safe_divide(num_bins**2, freedom, 0.0) - 1  # Unequal blocks count as fewer.
            # Fitting shrinks the scores, by as many coefficients as the prior leaves to the data.
            num_fitted = frame.identified.sum() - (root * (prior @ root)).sum()
            spare = jnp.maximum(num_bins - num_fitted - self.problem.family.has_dispersion, 1)
            scatter *= safe_divide(freedom + 1, freedom, 1.0) * (num_bins - 1) / spare
        inflation = root.T @ (profile @ scatter[:-1, :-1] @ profile.T + prior) @ root
        axes = frame.basis @ root * self.movable[:, None]
        axes = axes.at[-1].add(-center @ axes)
        return Spread(axes, frame.identified, inflation, freedom, center, frame.scale)

    @property
    def _sparsity(self) -> Any:
        return jax.tree.map(lambda rows: rows[self.neuron], self.problem.sparsity)

    def _frame(self) -> tuple[Array, Frame]:
        """The features' means, and the directions that informative bins or the prior determine."""

        def moments(bins: _Bins) -> tuple[Array, Array]:
            return bins.informative[:, 0] @ bins.rows, bins.informative[:, 0] @ bins.rows**2

        sums, squares = jax.lax.stop_gradient(self._total(moments))
        center = (safe_divide(sums, sums[-1], 0.0) * self.movable).at[-1].set(0)

        def form_in(basis: Square) -> Square:
            def of_bins(bins: _Bins) -> Square:
                rows = self._rows(bins, center, basis)
                return sum_of_outer_products(rows * bins.informative, rows)

            return self._total(of_bins) + self._prior_curvature(basis)

        return center, frame_of(form_in, squares * self.movable)

    def _rows(self, bins: _Bins, center: Array, basis: Square) -> Float[Array, "bin coefficient"]:
        return (bins.rows - center[None]) @ (basis * self.movable[:, None])

    def _curvature(self, bins: _Bins, center: Array, basis: Square) -> Array:
        """The likelihood's negative Hessian, with a last row for the log dispersion."""
        rows = self._rows(bins, center, basis)
        weighted = jnp.hstack([rows * bins.bends[:, :1], bins.bends[:, 1:]])
        return sum_of_outer_products(weighted, rows)

    def _prior_curvature(self, basis: Square) -> Square:
        linear, rest = jnp.split(self.point, [len(basis)])

        def log_prior(linear: Array) -> Array:
            point = jnp.concatenate([linear, rest])
            penalty = 0 if self._sparsity is None else self._sparsity.terms(point).sum()
            return self.problem.smooth_log_prior(point, self.neuron) - penalty

        return curvature_in(basis * self.movable[:, None], log_prior, linear)

    def _total(self, summand: Callable[[_Bins], Any]) -> Any:
        design = self.problem.design
        # Each bin's block rides in front of its features, so that it is chunked with them.
        labels = jnp.zeros(len(design.shared)) if self.blocks is None else self.blocks.of_bin
        design = replace(design, shared=jnp.column_stack([labels, design.shared]))

        def of_chunk(chunk: Chunk) -> Any:
            block = chunk.shared[:, 0].astype(jnp.int32)
            return summand(self._bins(chunk._replace(shared=chunk.shared[:, 1:]), block))

        return design.total(of_chunk, self.neuron[None], copies=True)

    def _bins(self, chunk: Chunk, block: Array) -> _Bins:
        problem = self.problem
        log_ratios = problem.log_ratios(chunk, self.neuron[None])
        drive, log_dispersion = problem.entry_inputs(chunk, self.point[None])
        ones, zeros = jnp.ones_like(drive), jnp.zeros_like(drive)

        def log_likelihood(inputs: Array) -> Array:
            return log_ratios(
                inputs[:, :1], None if log_dispersion is None else inputs[:, 1:]
            ).sum()

        inputs = jnp.hstack([drive, zeros if log_dispersion is None else log_dispersion])
        slopes, bend = jax.linearize(jax.grad(log_likelihood), inputs)
        bends, of_dispersion = bend(jnp.hstack([-ones, zeros])), bend(jnp.hstack([zeros, -ones]))
        mean = problem.mean_counts[self.neuron]
        usual = chunk.exposure * problem.family.information(mean, problem.split(self.point)[2])
        bend_size = abs(bends[:, :1])
        informative = bend_size * (bend_size + abs(slopes[:, :1]) > _SILENCED * usual)
        rows = jnp.hstack([chunk.features(self.point), ones])
        return _Bins(
            rows, chunk.exposure, block, slopes, bends, of_dispersion[:, 1].sum(), informative
        )
