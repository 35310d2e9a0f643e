"""Variances and tests for linear functions of one neuron's weights and bias.

Each is made three times: trusting the model, with a sandwich, and with random gains.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import betainc, gammaincc
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.densities import positive, safe_divide, safe_sqrt
from jaxneuro.regression.uncertainty import Spread

_LEAK = 1e-3  # A contrast that lies this much along a flat direction is not identified.
_MOST_DOF = 1e4  # Beyond it F is χ² to four digits, and `betainc` loses them in float32.
_CONFOUNDED = 0.6  # Of a test's variance.


class Test(NamedTuple):
    """A χ² statistic under the Laplace covariance, and what the other covariances make of it.

    Attributes:
        rank: How many combinations of coefficients it tests.
        by_sandwich, by_gains: The statistic's mean under the null, and the degrees of freedom above
            and below of the F distribution that its ratio to that mean follows.
        between_trials: Whether it rests mostly on differences between trials.
        slow: Whether it rests mostly on differences between the early, middle and late parts.
    """

    statistic: Float[Array, "*test"]
    rank: Int[Array, "*test"]
    by_sandwich: tuple[Array, Array, Array]
    by_gains: tuple[Array, Array, Array] | None
    between_trials: Bool[Array, "*test"]
    slow: Bool[Array, "*test"]

    def p_values(self) -> list[Float[Array, "*test"]]:
        plain = gammaincc(self.rank / 2, self.statistic / 2)
        others = (each for each in (self.by_sandwich, self.by_gains) if each is not None)
        return [plain, *(_f_tail(self.statistic / positive(mean), *rest) for mean, *rest in others)]


def variances(
    spread: Spread, contrasts: Float[Array, "contrast coefficient"]
) -> list[Float[Array, " contrast"]]:
    """Infinite if not identified, and NaN if held fixed."""
    known, flaw = _in_axes(spread, contrasts)
    matrices = [spread.sandwich]
    if spread.gains is not None:
        matrices.append(spread.gains.within + spread.gains.between)
    return [(known**2).sum(1) + flaw, *(_forms(known, each) + flaw for each in matrices)]


def coefficient_tests(spread: Spread, mean: Float[Array, " coefficient"]) -> Test:
    known, flaw = _in_axes(spread, jnp.eye(len(mean)))
    plain = (known**2).sum(1)
    directions, ones = safe_divide(known, safe_sqrt(plain)[:, None], 0.0), jnp.ones_like(plain)
    statistic = jnp.where(flaw == 0, mean**2 / plain, jnp.nan)
    sandwich = _forms(directions, spread.sandwich), ones, spread.dof * ones
    if (gains := spread.gains) is None:
        return Test(statistic, ones, sandwich, None, ones < 0, ones < 0)
    within, between = _forms(directions, gains.within), _forms(directions, gains.between)
    by_gains = within + between, ones, _gain_dof(spread, within, between)
    slow = ((directions @ gains.slow.T) ** 2).sum(1)
    return Test(statistic, ones, sandwich, by_gains, 1 - within > _CONFOUNDED, slow > _CONFOUNDED)


def group_test(spread: Spread, mean: Float[Array, " coefficient"], rows: slice) -> Test:
    """Test that the identified combinations of some weights are all zero.

    The Laplace statistic is matched to a scaled χ² by its mean and variance. Inverting a robust
    covariance instead would need many more blocks than weights.
    """
    axes, mean = spread.axes[rows] / spread.scale[rows, None], mean[rows] / spread.scale[rows]
    flat, extents, _ = jnp.linalg.svd(axes * ~spread.identified[None], full_matrices=False)
    flat *= (extents > _LEAK)[None]
    known = (axes - flat @ (flat.T @ axes)) * spread.identified[None]
    left, deviations, right = jnp.linalg.svd(known, full_matrices=False)
    # In these units the Hessian has a unit diagonal, which bounds every real deviation from below.
    tested = deviations > 0.1 / len(right.T) ** 0.5
    statistic = jnp.where(tested, (mean @ left / positive(deviations)) ** 2, 0).sum()
    right, count = right * tested[:, None], tested.sum()
    statistic = jnp.where(count > 0, statistic, jnp.nan)

    def matched(matrix: Array, noise: Array | float) -> tuple[Array, Array]:
        effects = right @ matrix @ right.T
        unevenness = (effects**2).sum() / positive(jnp.trace(effects) ** 2) - noise
        return jnp.trace(effects), 1 / jnp.clip(unevenness, 1 / jnp.maximum(count, 1), 1)

    # Sampling noise alone would give the sandwich's eigenvalues a spread of 1 / dof.
    expected, shape = matched(spread.sandwich, 1 / spread.dof)
    sandwich = expected, shape, shape * spread.dof
    if (gains := spread.gains) is None:
        return Test(statistic, count, sandwich, None, count < 0, count < 0)
    within, between = (_forms(right, each).sum() for each in (gains.within, gains.between))
    by_gains = *matched(gains.within + gains.between, 0.0), _gain_dof(spread, within, between)
    slow = ((right @ gains.slow.T) ** 2).sum()
    shares = count - within > _CONFOUNDED * count, slow > _CONFOUNDED * count
    return Test(statistic, count, sandwich, by_gains, *shares)


def _in_axes(spread: Spread, contrasts: Array) -> tuple[Float[Array, "contrast axis"], Array]:
    """Each contrast along the identified axes, and 0, or what its variance is instead."""
    along = contrasts @ spread.axes
    known = along * spread.identified[None]
    centered = (contrasts - contrasts[:, -1:] * spread.center[None]) * spread.scale[None]
    centered *= spread.axes.any(1)[None]
    flat = ((along - known) ** 2).sum(1) > _LEAK**2 * (centered**2).sum(1)
    held = contrasts.any(1) & ~along.any(1)
    return known, jnp.where(held, jnp.nan, jnp.where(flat, jnp.inf, 0))


def _forms(rows: Float[Array, "row axis"], matrix: Array) -> Float[Array, " row"]:
    return jnp.maximum((rows @ matrix * rows).sum(1), 0)


def _gain_dof(spread: Spread, within: Array, between: Array) -> Array:
    """Satterthwaite's, since only the part between trials is estimated."""
    assert spread.gains is not None
    share = jnp.maximum(between / positive(within + between), 1e-2)
    return jnp.where(spread.gains.dof > 0.5, spread.gains.dof / share**2, _MOST_DOF)


def _f_tail(ratio: Array, above: Array, below: Array) -> Array:
    below = jnp.minimum(below, _MOST_DOF)
    return betainc(below / 2, above / 2, below / (below + above * ratio))
