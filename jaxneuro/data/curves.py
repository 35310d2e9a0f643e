"""Filters and tuning curves: linear read-outs of a fit's coefficients, with their bands."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.numerics.densities import safe_sqrt
from jaxneuro.numerics.tracing import compiled


class Curve(eqx.Module):
    """A filter or tuning curve for every neuron. A covariate with one channel has no channel axis.

    `points` is lags in seconds, or values of the covariate. The rest is None without a covariance.
    """

    points: Float[Array, " point"]
    values: Float[Array, "point *channel neuron"]
    standard_error: Float[Array, "point *channel neuron"] | None = None
    lower: Float[Array, "point *channel neuron"] | None = None
    upper: Float[Array, "point *channel neuron"] | None = None


@compiled
def read_out(
    points: Float[Array, " point"],
    contrasts: Float[Array, "point channel #neuron coefficient"],
    coefficients: Float[Array, "coefficient neuron"],
    covariance: Float[Array, "neuron coefficient coefficient"] | None,
    link: Callable[[Array], Array] | None,
    num_errors: Any,
) -> Curve:
    """link(contrasts · coefficients), banded before the link so that rates stay positive."""
    link = link or jnp.asarray
    contrasts = contrasts[:, 0] if contrasts.shape[1] == 1 else contrasts
    contrasts = jnp.broadcast_to(contrasts, (*contrasts.shape[:-2], *coefficients.T.shape))
    linear = jnp.einsum("...ni,in->...n", contrasts, coefficients)
    if covariance is None:
        return Curve(points, link(linear))

    # A coefficient with no finite variance spoils only the points that depend on it.
    finite = jnp.isfinite(covariance)
    spoiled = jnp.einsum("...ni,ni->...n", contrasts != 0, ~jnp.diagonal(finite, 0, 1, 2))
    covariance = jnp.where(finite, covariance, 0)
    variance = jnp.einsum("...ni,nij,...nj->...n", contrasts, covariance, contrasts)
    error = jnp.where(spoiled, jnp.nan, safe_sqrt(jnp.maximum(variance, 0)))
    values, standard_error = jax.jvp(link, (linear,), (error,))
    reach = num_errors * error
    return Curve(points, values, standard_error, link(linear - reach), link(linear + reach))
