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
from jaxneuro.regression.design import Chunk
from jaxneuro.regression.gains import Gains, Stretches, drift_of, pooled_gains
from jaxneuro.regression.identification import Frame, Square, curvature_in, frame_of
from jaxneuro.regression.objective import Regression

# A bin with no surprise and under this share of the usual information may have been silenced by a
# runaway weight, so it cannot vouch that a weight is finite.
_SILENCED = 0.1
_LEAST_PRIOR = 0.02  # In spikes' worth of information about a weight.


class Blocks(NamedTuple):
    """Sets of bins that are independent of one another. A cell lies in one block and one trial."""

    cell_of_bin: Int[Array, " bin"]
    block_of_cell: Int[Array, " cell"]
    trial_of_cell: Int[Array, " cell"]
    num_blocks: int
    num_trials: int


class Spread(NamedTuple):
    """The uncertainty in the weights and the bias, which comes last.

    Attributes:
        axes: The identified columns are a root of the Laplace covariance. The rest are directions
            that nothing determines. The rows of coefficients that are held fixed are zero.
        sandwich: The robust covariance, in units of the identified axes.
        dof: The degrees of freedom with which `sandwich` is known.
        center, scale: The features' means, and a natural unit for each centred coefficient.
        spikes_each: The spikes for each weight that no prior holds back.
        gains: In the units of `sandwich`.
    """

    axes: Float[Array, "*neuron coefficient axis"]
    identified: Bool[Array, "*neuron axis"]
    sandwich: Float[Array, "*neuron axis axis"]
    dof: Float[Array, "*neuron"]
    center: Float[Array, "*neuron coefficient"]
    scale: Float[Array, "*neuron coefficient"]
    spikes_each: Float[Array, "*neuron"]
    gains: Gains | None = None


class _Derivatives(NamedTuple):
    """A chunk's features and ones, with each log-likelihood's slopes and negative curvatures."""

    rows: Float[Array, "bin coefficient"]
    exposure: Float[Array, "bin 1"]
    cell: Int[Array, " bin"]
    derivatives: Float[Array, "bin predictor_and_dispersion"]
    curvatures: Float[Array, "bin predictor_and_dispersion"]
    dispersion_curvature: Float[Array, ""]
    informative: Float[Array, "bin 1"]
    """The curvature in the linear predictor, or zero where the bin is silenced."""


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
        movable = problem.movable(self.neuron)[: problem.design.num_features + 1]
        movable &= ~problem.silent[self.neuron]
        if problem.sparsity is not None:
            movable &= ~self._sparsity.pinned(self.point)[: len(movable)]
        return movable

    @property
    def units(self) -> Float[Array, " coefficient"]:
        units = self.problem.units
        return jnp.ones(len(self.movable)) if units is None else units[self.neuron]

    def log_volume(self) -> Float[Array, ""]:
        """log ∫ posterior / its peak, at the fitted dispersion."""
        center, frame = self._frame()
        curvature = self._total(lambda bins: self._curvature(bins, center, frame.basis))
        form = curvature[:-1] + self._prior_curvature(frame.basis)
        return frame.in_units(self.units).log_volume(form)

    def spread(self) -> tuple[Spread, Stretches | None, Stretches | None, Array | None]:
        """With blocks, also their sums, those of the trials, and the blocks' numbers of bins."""
        (center, frame), blocks = self._frame(), self.blocks
        basis, size = frame.basis * frame.identified[None], len(center)

        def of_bins(bins: _Derivatives) -> tuple[Any, ...]:
            rows, derivatives = self._rows(bins, center, basis), bins.derivatives[:, :1]
            scores = jnp.hstack([rows * derivatives, bins.derivatives[:, 1:], bins.exposure > 0])
            curvatures = self._curvature(bins, center, basis), bins.dispersion_curvature
            if blocks is None:
                return *curvatures, sum_of_outer_products(scores, scores), None
            terms = (
                scores,
                Stretches(rows * bins.curvatures[:, :1], bins.curvatures[:, 0], derivatives[:, 0]),
            )
            return *curvatures, *_summed(terms, bins.cell, len(blocks.block_of_cell))

        curvature, dispersion_curvature, scatter, cells = self._total(of_bins)

        # Profile out the dispersion. Near the Poisson limit its curvature is lost to rounding.
        leverage = curvature[-1] / jnp.maximum(dispersion_curvature, 1)
        leverage *= self.problem.movable(self.neuron)[-1]
        profile = jnp.column_stack([jnp.eye(size), -leverage])
        prior = self._prior_curvature(basis)
        hessian = frame.completed(curvature[:-1] + prior - jnp.outer(leverage, curvature[-1]))
        factor = jnp.linalg.cholesky(hessian)
        root = jax.scipy.linalg.solve_triangular(factor, jnp.eye(size), lower=True).T
        # Fitting shrinks the scores, by as many coefficients as the prior leaves to the data.
        num_fitted = frame.identified.sum() - (root * (prior @ root)).sum()

        dof, sums = scatter[-1, -1], (None, None, None)
        if blocks is not None:
            scores = _summed(scatter, blocks.block_of_cell, blocks.num_blocks)
            scatter, num_bins = sum_of_outer_products(scores, scores), scores[:, -1].sum()
            # Unequal blocks count as fewer.
            dof = safe_divide(num_bins**2, scatter[-1, -1], 0.0) - 1
            spare = jnp.maximum(num_bins - num_fitted - self.problem.has_dispersion, 1)
            scatter *= safe_divide(dof + 1, dof, 1.0) * (num_bins - 1) / spare
            cells = Stretches(cells.loadings @ root, cells.information.clip(0), cells.residuals)
            by_block = _summed(cells, blocks.block_of_cell, blocks.num_blocks)
            sums = by_block, _summed(cells, blocks.trial_of_cell, blocks.num_trials), scores[:, -1]
        sandwich = root.T @ (profile @ scatter[:-1, :-1] @ profile.T + prior) @ root
        axes = frame.basis @ root * self.movable[:, None]
        axes = axes.at[-1].add(-center @ axes)
        spikes = self.problem.spikes[self.neuron]
        holds = jnp.diagonal(self._prior_curvature(jnp.diag(frame.scale))) * spikes > _LEAST_PRIOR
        spikes_each = spikes / (self.movable & ~holds)[:-1].sum()
        units = self.units
        axes, center, scale = axes * units[:, None], center * units[-1] / units, frame.scale * units
        spread = Spread(axes, frame.identified, sandwich, dof, center, scale, spikes_each)
        return spread, *sums

    @property
    def _sparsity(self) -> Any:
        return jax.tree.map(lambda rows: rows[self.neuron], self.problem.sparsity)

    def _frame(self) -> tuple[Array, Frame]:
        """The features' means, and the directions that informative bins or the prior determine."""

        def moments(bins: _Derivatives) -> tuple[Array, Array]:
            return bins.informative[:, 0] @ bins.rows, bins.informative[:, 0] @ bins.rows**2

        sums, squares = jax.lax.stop_gradient(self._total(moments))
        center = (safe_divide(sums, sums[-1], 0.0) * self.movable * self.movable[-1]).at[-1].set(0)

        def form_in(basis: Square) -> Square:
            def of_bins(bins: _Derivatives) -> Square:
                rows = self._rows(bins, center, basis)
                return sum_of_outer_products(rows * bins.informative, rows)

            return self._total(of_bins) + self._prior_curvature(basis)

        return center, frame_of(form_in, squares * self.movable)

    def _rows(
        self, bins: _Derivatives, center: Array, basis: Square
    ) -> Float[Array, "bin coefficient"]:
        return (bins.rows - center[None]) @ (basis * self.movable[:, None])

    def _curvature(self, bins: _Derivatives, center: Array, basis: Square) -> Array:
        """The likelihood's negative Hessian, with a last row for the log dispersion."""
        rows = self._rows(bins, center, basis)
        weighted = jnp.hstack([rows * bins.curvatures[:, :1], bins.curvatures[:, 1:]])
        return sum_of_outer_products(weighted, rows)

    def _prior_curvature(self, basis: Square) -> Square:
        linear, rest = jnp.split(self.point, [len(basis)])

        def log_prior(linear: Array) -> Array:
            point = jnp.concatenate([linear, rest])
            penalty = 0 if self._sparsity is None else self._sparsity.terms(point).sum()
            return self.problem.smooth_log_prior(point, self.neuron) - penalty

        return curvature_in(basis * self.movable[:, None], log_prior, linear)

    def _total(self, summand: Callable[[_Derivatives], Any]) -> Any:
        design = self.problem.design
        # Each bin's cell rides in front of its features, so that it is chunked with them.
        labels = jnp.zeros(len(design.shared)) if self.blocks is None else self.blocks.cell_of_bin
        design = replace(design, shared=jnp.column_stack([labels, design.shared]))

        def of_chunk(chunk: Chunk) -> Any:
            cell = chunk.shared[:, 0].astype(jnp.int32)
            return summand(self._bins(chunk._replace(shared=chunk.shared[:, 1:]), cell))

        return design.total(of_chunk, self.neuron[None], copies=True)

    def _bins(self, chunk: Chunk, cell: Array) -> _Derivatives:
        problem = self.problem
        log_ratios = problem.log_ratios(chunk, self.neuron[None])
        predictor, log_dispersion = problem.entry_inputs(chunk, self.point[None])
        ones, zeros = jnp.ones_like(predictor), jnp.zeros_like(predictor)

        def log_likelihood(inputs: Array) -> Array:
            return log_ratios(
                inputs[:, :1], None if log_dispersion is None else inputs[:, 1:]
            ).sum()

        inputs = jnp.hstack([predictor, zeros if log_dispersion is None else log_dispersion])
        derivatives, hessian_times = jax.linearize(jax.grad(log_likelihood), inputs)
        curvatures, of_dispersion = (
            hessian_times(jnp.hstack([-ones, zeros])),
            hessian_times(jnp.hstack([zeros, -ones])),
        )
        mean = problem.mean_counts[self.neuron]
        usual = chunk.exposure * problem.likelihood.information(mean, problem.split(self.point)[2])
        bend_size = abs(curvatures[:, :1])
        informative = bend_size * (bend_size + abs(derivatives[:, :1]) > _SILENCED * usual)
        rows = jnp.hstack([chunk.features(self.point), ones])
        return _Derivatives(
            rows,
            chunk.exposure,
            cell,
            derivatives,
            curvatures,
            of_dispersion[:, 1].sum(),
            informative,
        )


def spreads(
    problem: Regression, points: Array, blocks: Blocks | None, *, with_gains: bool
) -> Spread:
    """Every neuron's, on a leading axis."""

    def of_neuron(inputs: tuple[Array, Array]) -> tuple:
        spread, by_block, by_trial, sizes = Laplace(problem, *inputs, blocks).spread()
        if not with_gains or by_block is None or sizes is None:
            return spread, None
        times = (sizes.cumsum() - sizes / 2) / jnp.maximum(sizes.sum(), 1)
        return spread, (by_trial, drift_of(by_block, times))

    spread, of_gains = jax.lax.map(jax.checkpoint(of_neuron), (points, problem.neurons))
    return spread if of_gains is None else spread._replace(gains=pooled_gains(*of_gains))


def _summed(terms: Any, labels: Int[Array, " term"], num_labels: int) -> Any:
    return jax.tree.map(lambda rows: jax.ops.segment_sum(rows, labels, num_labels), terms)
