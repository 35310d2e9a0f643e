"""How large each feature is, for a prior that no choice of units changes.

The size is √(Σ x⁴ / Σ x²) about the mean. A standard deviation would call a rare event tiny, and
so leave its weight almost free.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxneuro.data.trials import Trials
from jaxneuro.numerics.densities import safe_divide, safe_sqrt
from jaxneuro.numerics.moments import weighted_mean


def sizes_of_inputs(data: Trials) -> Float[Array, " input"]:
    """0 for a constant. A design knows better the size of a function that the data barely reach."""
    inputs, used = _inputs_in_use(data)
    mean = weighted_mean(inputs, used)
    departures = jnp.where(used[..., None], inputs - mean[None, None], 0)
    largest = abs(departures).max((0, 1))
    varies = largest > 20 * jnp.finfo(mean.dtype).eps * abs(mean)
    # In the inputs' own units, fourth powers could leave the range of float32.
    squares = (departures / jnp.where(varies, largest, 1)[None, None]) ** 2
    ratios = safe_divide((squares**2).sum((0, 1)), squares.sum((0, 1)), 0.0)
    sizes = jnp.where(varies, largest * safe_sqrt(ratios), 0)
    return jnp.maximum(sizes, 1) if data.standardized_inputs else sizes


def sizes_of_filters(
    basis: Float[ArrayLike, "lag function"], variances: Float[Array, " neuron"], of_counts: bool
) -> Float[Array, "function neuron"]:
    """As though the filtered values were independent, and Poisson or Gaussian."""
    second, fourth = ((jnp.asarray(basis, float) ** power).sum(0)[:, None] for power in (2, 4))
    return safe_sqrt(of_counts * safe_divide(fourth, second, 0.0) + 3 * second * variances[None])


def bounds_of_inputs(data: Trials) -> Float[Array, "2 input"]:
    """The training range, and as much again on each side.

    Of a basis function that training barely reached, new data may hold a thousand times more.
    """
    inputs, used = _inputs_in_use(data)
    low = inputs.min((0, 1), where=used[..., None], initial=jnp.inf)
    high = inputs.max((0, 1), where=used[..., None], initial=-jnp.inf)
    return jnp.stack([2 * low - high, 2 * high - low])


def _inputs_in_use(data: Trials) -> tuple[Array, Bool[Array, "trial time"]]:
    assert data.inputs is not None
    return data.inputs, (data.exposure_factors()[0] > 0).any(-1)
