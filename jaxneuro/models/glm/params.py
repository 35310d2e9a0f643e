"""A GLM's parameters, and the same numbers as the solver's rows of coefficients."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.data.trials import Trials
from jaxneuro.models.protocol import InputParams
from jaxneuro.numerics.tracing import as_float, as_float_or_none
from jaxneuro.regression.objective import Coefficients, Regression


class GLMParams(InputParams):
    """
    Attributes:
        weights: Rows for the inputs, then for coupling (by source, then by basis function), then
            for each neuron's own history.
        bias: Under the exp link, in log spikes per second.
        dispersion: Of the negative binomial family: variance = mean + mean² / dispersion.
        noise: Of the Gaussian family: the variance about the mean.
        mean_counts: With history or coupling, what stands in for a count that is not known.
        input_bounds: Under a `jn.WeakRidge`, inputs beyond these count as at them.
    """

    weights: Float[Array, "feature neuron"] = eqx.field(converter=as_float)
    bias: Float[Array, " neuron"] = eqx.field(converter=as_float)
    dispersion: Float[Array, " neuron"] | None = eqx.field(converter=as_float_or_none, default=None)
    mean_counts: Float[Array, " neuron"] | None = eqx.field(
        converter=as_float_or_none, default=None
    )
    input_bounds: Float[Array, "2 input"] | None = eqx.field(
        converter=as_float_or_none, default=None
    )
    noise: Float[Array, " neuron"] | None = eqx.field(converter=as_float_or_none, default=None)

    @property
    def num_neurons(self) -> int:
        return self.bias.shape[-1]

    def coefficients(self) -> Coefficients:
        """Each neuron's weights, bias and any log dispersion, in one row."""
        extra = [jnp.log(each) for each in (self.dispersion, self.noise) if each is not None]
        return jnp.column_stack([self.weights.T, self.bias, *extra])


def coefficients_of(params: GLMParams, problem: Regression) -> Coefficients:
    """In the problem's units."""
    if (units := problem.units) is None:
        return params.coefficients()
    linear, log_noise = jnp.split(params.coefficients(), [units.shape[1]], 1)
    return jnp.hstack([linear / units, log_noise - 2 * jnp.log(units[:, -1:])])


def params_from(
    coefficients: Coefficients, problem: Regression, has_history: bool, data: Trials
) -> GLMParams:
    weights, bias, log_dispersion = problem.split(coefficients)
    units, scale = (
        (1, 1) if problem.units is None else (problem.units[:, :-1], problem.units[:, -1])
    )
    optional: dict[str, Any] = {"mean_counts": problem.mean_counts * scale if has_history else None}
    if (name := problem.likelihood.parameter) is not None and log_dispersion is not None:
        optional[name] = jnp.exp(log_dispersion) * scale**2
    of_data: dict[str, Any] = {"bin_width": data.bin_width, "input_origin": data.input_origin}
    return GLMParams((weights * units).T, bias * scale, **optional, **of_data)
