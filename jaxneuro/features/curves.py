"""Filters and tuning curves: linear read-outs of a fit's coefficients, with their bands."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxneuro.numerics.densities import safe_sqrt
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import as_float, as_float_or_none

_BOUNDLESS = 20.0  # An error in the log of a rate that allows any rate.


class Curve(eqx.Module):
    """A filter or tuning curve for every neuron. A covariate with one channel has no channel axis.

    `points` is lags in seconds, or values of the covariate. Bare parameters give no band.
    """

    points: Float[Array, " point"]
    values: Float[Array, "point *channel neuron"]
    standard_error: Float[Array, "point *channel neuron"] | None = None
    lower: Float[Array, "point *channel neuron"] | None = None
    upper: Float[Array, "point *channel neuron"] | None = None


def params_of(fitted: Any) -> Any:
    """The parameters that a posterior or a fit holds, or else `fitted` itself."""
    return getattr(fitted, "params", fitted)


def curve_of(
    points: Any,
    contrasts: Float[Array, "point channel #neuron coefficient"],
    fitted: Any,
    covariance: Any,
    link: Callable[[Array], Array] | None,
    num_errors: float,
) -> Curve:
    """link(contrasts · coefficients), with a band if there is a covariance or a posterior."""
    params = params_of(fitted)
    coefficients = jnp.vstack([params.weights, params.bias])
    size, num_neurons = coefficients.shape
    if covariance is not None and np.shape(covariance) != (num_neurons, size, size):
        raise ValueError(
            f"covariance has shape {np.shape(covariance)}. Give it {(num_neurons, size, size)}: "
            "for each neuron, the weights and then the bias. A posterior goes in place of params."
        )
    covariance = as_float_or_none(covariance)
    variance = getattr(fitted, "variance", None)
    if covariance is not None:
        variance = eqx.Partial(_variance, covariance)
    link = link or jnp.asarray
    return _read_out(
        as_float(points), contrasts, coefficients, variance, link, as_float(num_errors)
    )


@compiled
def _read_out(
    points: Float[Array, " point"],
    contrasts: Float[Array, "point channel #neuron coefficient"],
    coefficients: Float[Array, "coefficient neuron"],
    variance: Callable[[Array], Array] | None,
    link: Callable[[Array], Array],
    num_errors: Float[Array, ""],
) -> Curve:
    """The band is laid before the link, so that rates stay positive."""
    contrasts = contrasts[:, 0] if contrasts.shape[1] == 1 else contrasts
    linear = jnp.einsum("...ni,in->...n", contrasts, coefficients)
    if variance is None:
        return Curve(points, link(linear))
    error = safe_sqrt(variance(contrasts.reshape(-1, *contrasts.shape[-2:]))).reshape(linear.shape)
    values, standard_error = jax.jvp(link, (linear,), (error,))
    # A rate near zero has no slope, which must not make a boundless error look small.
    half_width = (link(linear + error) - link(linear - error)) / 2
    standard_error = jnp.where(error > 1, jnp.maximum(standard_error, half_width), standard_error)
    if link is not jnp.asarray:
        error = jnp.where(error > _BOUNDLESS, jnp.inf, error)
    standard_error = jnp.where(jnp.isinf(error), jnp.inf, standard_error)
    reach = num_errors * error
    return Curve(points, values, standard_error, link(linear - reach), link(linear + reach))


def _variance(
    covariance: Float[Array, "neuron coefficient coefficient"],
    contrasts: Float[Array, "point #neuron coefficient"],
) -> Float[Array, "point neuron"]:
    """A coefficient with no finite variance spoils only the points that depend on it."""
    contrasts = jnp.broadcast_to(contrasts, (len(contrasts), *covariance.shape[:2]))
    finite = jnp.isfinite(covariance)
    spoiled = jnp.einsum("pni,ni->pn", contrasts != 0, ~jnp.diagonal(finite, 0, 1, 2))
    variance = jnp.einsum("pni,nij,pnj->pn", contrasts, jnp.where(finite, covariance, 0), contrasts)
    return jnp.where(spoiled, jnp.nan, jnp.maximum(variance, 0))
