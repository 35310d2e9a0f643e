"""Variances and tests for linear functions of one neuron's weights and bias."""

import jax.numpy as jnp
from jax.scipy.special import betainc, gammaincc
from jaxtyping import Array, Float

from jaxneuro.numerics.densities import positive
from jaxneuro.numerics.regression.uncertainty import Spread

_LEAK = 1e-3  # A contrast that lies this much along a flat direction is not identified.
_MOST_FREEDOM = 1e4  # Beyond it F is χ² to four digits, and `betainc` loses them in float32.


def variances(
    spread: Spread, contrasts: Float[Array, "contrast coefficient"]
) -> tuple[Float[Array, " contrast"], Float[Array, " contrast"]]:
    """Laplace and robust: infinite if not identified, and NaN if held fixed."""
    along = contrasts @ spread.axes
    known = along * spread.identified[None]
    centered = (contrasts - contrasts[:, -1:] * spread.center[None]) * spread.scale[None]
    centered *= spread.axes.any(1)[None]
    flat = ((along - known) ** 2).sum(1) > _LEAK**2 * (centered**2).sum(1)
    held = contrasts.any(1) & ~along.any(1)
    flaw = jnp.where(held, jnp.nan, jnp.where(flat, jnp.inf, 0))
    robust = jnp.maximum((known @ spread.inflation * known).sum(1), 0)
    return (known**2).sum(1) + flaw, robust + flaw


def wald(
    spread: Spread, mean: Float[Array, " coefficient"], rows: slice
) -> tuple[Array, Array, Array, Array]:
    """Test that the identified combinations of some weights are all zero.

    Returns the Laplace χ² statistic, the number of combinations, the statistic's mean under the
    robust covariance, and the degrees of freedom of the scaled χ² that matches its variance there.
    Inverting the robust covariance instead would need many more blocks than weights.
    """
    axes, mean = spread.axes[rows] / spread.scale[rows, None], mean[rows] / spread.scale[rows]
    flat, extents, _ = jnp.linalg.svd(axes * ~spread.identified[None], full_matrices=False)
    flat *= (extents > _LEAK)[None]
    known = (axes - flat @ (flat.T @ axes)) * spread.identified[None]
    left, deviations, right = jnp.linalg.svd(known, full_matrices=False)
    # In these units the Hessian has a unit diagonal, which bounds every real deviation from below.
    tested = deviations > 0.1 / len(right.T) ** 0.5
    statistic = jnp.where(tested, (mean @ left / positive(deviations)) ** 2, 0).sum()

    right *= tested[:, None]
    effects = right @ spread.inflation @ right.T
    expected, count = jnp.trace(effects), tested.sum()
    # Sampling noise alone would give the eigenvalues of `effects` a spread of 1 / freedom.
    unevenness = (effects**2).sum() / positive(expected**2) - 1 / spread.freedom
    shape = 1 / jnp.clip(unevenness, 1 / jnp.maximum(count, 1), 1)
    return jnp.where(count > 0, statistic, jnp.nan), count, expected, shape


def chi_squared_tail(statistic: Array, count: Array | float) -> Array:
    return gammaincc(count / 2, statistic / 2)


def f_tail(ratio: Array, above: Array | float, below: Array) -> Array:
    below = jnp.minimum(below, _MOST_FREEDOM)
    return betainc(below / 2, above / 2, below / (below + above * ratio))
