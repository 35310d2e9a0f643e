"""Lasso and group lasso penalties, and quadratic problems under them."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxneuro.numerics.densities import positive, safe_divide, safe_sqrt

_POWER_ITERATIONS = 15
_PROXIMAL_ITERATIONS = 150
_POLISH_ITERATIONS = 8


class Sparsity(eqx.Module):
    """Σ lasso × |coefficient| + Σ group_lasso × ‖block‖. The methods take one neuron's rows.

    `group_lasso` is equal throughout a block.
    """

    lasso: Float[Array, "*neuron coefficient"]
    group_lasso: Float[Array, "*neuron coefficient"]
    blocks: Int[Array, "*neuron coefficient"]

    def terms(self, values: Float[Array, " coefficient"]) -> Float[Array, " coefficient"]:
        """Each coefficient's share of the penalty."""
        sizes = self._over_block(jnp.ones_like(values))
        return self.lasso * abs(values) + self.group_lasso * self._norms(values) / sizes

    def change(self, start: Array, step: Array) -> Float[Array, ""]:
        """Taken term by term, to resolve changes far below the penalty's own rounding."""
        return (self.terms(start + step) - self.terms(start)).sum()

    def gain(
        self, start: Array, gradient: Array, hessian_times: Callable, step: Array
    ) -> Float[Array, ""]:
        """What `maximize` maximises."""
        return step @ (gradient - hessian_times(step) / 2) - self.change(start, step)

    def pinned(self, values: Float[Array, " coefficient"]) -> Array:
        """Where the penalty holds a coefficient at exactly zero."""
        alone = (self.lasso > 0) & (values == 0)
        return alone | (self.group_lasso > 0) & (self._norms(values) == 0)

    def maximize(
        self,
        start: Float[Array, " coefficient"],
        gradient: Float[Array, " coefficient"],
        hessian_times: Callable[[Array], Array],
        diagonal: Float[Array, " coefficient"],
    ) -> Float[Array, " coefficient"]:
        """The step d that maximises gradient·d − ½ d·bend(d) − penalty(start + d).

        This is accelerated proximal gradient ascent with restarts, scaled by the diagonal.
        """
        block_mean = self._over_block(diagonal) / self._over_block(jnp.ones_like(diagonal))
        diagonal = jnp.where((self.group_lasso > 0) & (diagonal == 0), block_mean, diagonal)
        scale = safe_divide(jnp.ones_like(diagonal), safe_sqrt(diagonal), 0.0)

        def amplify(_: int, vector: Array) -> Array:
            return scale * hessian_times(scale * vector / positive(safe_sqrt((vector**2).sum())))

        probe = 1 + 0.5 * jnp.cos(jnp.arange(len(start), dtype=start.dtype) ** 2)
        largest = safe_sqrt((jax.lax.fori_loop(0, _POWER_ITERATIONS, amplify, probe) ** 2).sum())
        rates = scale**2 / jnp.maximum(1.2 * largest, 1)

        def ascend(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            step, ahead, streak = carry
            target = start + (ahead + rates * (gradient - hessian_times(ahead)))
            following = self._shrink(target, rates, self._norms(start + step)) - start
            streak = jnp.where(
                ((following - ahead) * (following - step) * diagonal).sum() < 0, 0, streak + 1
            )
            return following, following + streak / (streak + 3) * (following - step), streak

        zeros = jnp.zeros_like(start)
        return jax.lax.fori_loop(0, _PROXIMAL_ITERATIONS, ascend, (zeros, zeros, zeros[0]))[0]

    def polish(self, start: Array, gradient: Array, hessian: Array, step: Array) -> Array:
        """Improve a step by Newton's method on the coefficients that it leaves nonzero.

        Each round stops where a coefficient first reaches zero, and then goes on without it.
        Correlated features, which slow proximal steps to a crawl, cost this nothing.
        """
        penalty_gradient = jax.grad(lambda values: self.terms(values).sum())
        damping = len(start) * jnp.finfo(start.dtype).eps * jnp.diagonal(hessian)

        def improve(_: int, step: Array) -> Array:
            point = start + step
            active = ~self.pinned(point) & (damping > 0)
            system = (
                (hessian + jax.jacfwd(penalty_gradient)(point)) * active[:, None] * active[None]
            )
            system += jnp.diag(jnp.where(active, damping, 1))
            move = jnp.linalg.solve(
                system, (gradient - hessian @ step - penalty_gradient(point)) * active
            )
            crosses = (self.lasso > 0) & (point * (point + move) < 0)
            reach = jnp.where(crosses, -safe_divide(point, move, 0.0), 1)
            moved = jnp.where(crosses & (reach == reach.min()), -start, step + reach.min() * move)
            gains = [self.gain(start, gradient, hessian.dot, one) for one in (moved, step)]
            return jnp.where(gains[0] > gains[1], moved, step)

        return jax.lax.fori_loop(0, _POLISH_ITERATIONS, improve, step)

    def _shrink(self, values: Array, rates: Array, norms: Array) -> Array:
        """The proximal map, given a guess at the norms of its result's blocks.

        Features of one block may differ in scale, and so in rate. Its norm then solves
        ‖values / (norm + threshold)‖ = 1, and Newton's method on the reciprocal finds that quickly.
        """
        values = jnp.sign(values) * jnp.maximum(abs(values) - rates * self.lasso, 0)
        grouped = self.group_lasso > 0
        threshold = jnp.where(grouped, positive(rates * self.group_lasso), 1)
        for _ in range(2):
            ratios = values / (norms + threshold)
            length = self._norms(ratios)
            gradient = self._over_block(safe_divide(ratios, length, 0.0) ** 2 / (norms + threshold))
            norms = jnp.maximum(norms + safe_divide(length - 1, gradient, 0.0), 0)
        return jnp.where(grouped, values * norms / (norms + threshold), values)

    def _norms(self, values: Array) -> Array:
        return safe_sqrt(self._over_block(values**2))

    def _over_block(self, values: Array) -> Array:
        return jax.ops.segment_sum(values, self.blocks, len(values))[self.blocks]
