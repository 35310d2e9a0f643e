"""Poisson, gamma and Dirichlet densities that stay accurate in float32 and finite at zero."""

import math

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

_SHIFT = 9
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


def positive(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Lift zeros to a number so small that only logs and ratios can tell. Its square is normal."""
    return jnp.maximum(values, jnp.finfo(values.dtype).tiny ** 0.4)


def safe_log(values: Float[Array, "*shape"], at_zero: float) -> Float[Array, "*shape"]:
    """The log, with a chosen value and no gradient at zero. NaN stays NaN."""
    return jnp.where(values == 0, at_zero, jnp.log(jnp.where(values == 0, 1, values)))


def safe_sqrt(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The root, with its derivative defined as 0 at zero."""
    return jnp.where(values == 0, 0, jnp.sqrt(jnp.where(values == 0, 1, values)))


def safe_divide(numerator: Array, denominator: Array, at_zero: Array | float) -> Array:
    """The ratio, with a chosen value where the denominator is zero."""
    empty = denominator == 0
    return jnp.where(empty, at_zero, numerator / jnp.where(empty, 1, denominator))


def poisson_log_pmf(counts: Float[Array, "*#shape"], means: Float[Array, "*#shape"]) -> Array:
    """y log μ − μ − log y!, for any real y > −1.

    The three terms nearly cancel at large counts, so Stirling's series for log Γ(y + 9) is
    subtracted term by term. That also takes two logs, a fraction of the cost of `gammaln`.
    """
    shifted = counts + _SHIFT
    inverse = 1 / shifted
    rising = math.prod(((counts + j) * inverse for j in range(1, _SHIFT)), start=jnp.sqrt(inverse))
    ratio = positive(means) * inverse
    # Near 1 the ratio's rounding error, times a large count, would swamp the result.
    rounding = jnp.where(abs(ratio - 1) < 0.5, (means - shifted) * inverse - (ratio - 1), 0)
    log_ratio = jnp.log(ratio)
    log_pmf = counts * (log_ratio + rounding) + (shifted - means)
    log_pmf += jnp.log(rising) - _stirling_remainder(inverse) - 0.5 * math.log(2 * math.pi)
    # Exact at zero, where the first term is there only for its slope in the counts.
    at_zero = counts * (log_ratio + math.log(_SHIFT) + jnp.euler_gamma) - means
    return jnp.where(counts == 0, at_zero, log_pmf)


def log_rising_ratio(base: Float[Array, "*#shape"], counts: Float[Array, "*#shape"]) -> Array:
    """log Γ(r + y) − log Γ(r) − y log r, which vanishes as r grows while its terms do not."""
    shifted = base + _SHIFT
    # Γ(r + y) / Γ(r) is Γ(r + 9 + y) / Γ(r + 9) over nine factors, taken in threes for range.
    growth = [counts / (base + j) for j in range(_SHIFT)]
    threes = zip(growth[::3], growth[1::3], growth[2::3], strict=True)
    factors = sum(jnp.log1p(a + (1 + a) * (b + c + b * c)) for a, b, c in threes)
    series = _stirling_remainder(1 / (shifted + counts)) - _stirling_remainder(1 / shifted)
    stirling = (shifted + counts - 0.5) * jnp.log1p(counts / shifted) - counts + series
    return stirling + counts * jnp.log1p(_SHIFT / base) - factors


def _stirling_remainder(inverse: Array) -> Array:
    return inverse * sum(term * inverse ** (2 * n) for n, term in enumerate(_STIRLING))


def gamma_log_density(values: Array, concentration: Array, rate: Array) -> Array:
    """log Ga(values; concentration, rate), without a constant where `rate` is 0 (improper).

    The term (concentration − 1) log(values) is left out at 0, where it is singular.
    """
    values, concentration, rate = jnp.broadcast_arrays(values, concentration, rate)
    constant = concentration * safe_log(rate, 0) - jnp.where(rate > 0, gammaln(concentration), 0)
    return (concentration - 1) * safe_log(values, 0) - rate * values + constant


def dirichlet_log_density(
    probabilities: Float[Array, "*row outcome"], concentration: Float[Array, "*row outcome"]
) -> Float[Array, ""]:
    """The summed log density of the rows, each over the outcomes that it leaves possible."""
    possible = probabilities > 0
    terms = (concentration - 1) * safe_log(probabilities, 0) - gammaln(concentration)
    totals = jnp.where(possible, concentration, 0).sum(-1)
    return jnp.where(possible, terms, 0).sum() + gammaln(totals).sum()


def update_gain(old: Array, new: Array, exposure: Array) -> Float[Array, ""]:
    """What moving rates or probabilities from `old` to their optimum `new` gains, in nats.

    This is the divergence to second order. It is a sum of squares, so it resolves gains far below
    the rounding of a total log-likelihood.
    """
    return 2 * (exposure * (safe_sqrt(new) - safe_sqrt(old)) ** 2).sum()
