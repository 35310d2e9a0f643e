"""Parameters that are a Gaussian prior, a readout and a dispersion."""

import abc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
from jaxtyping import Array, Float

from jaxneuro.data.trials import Trials
from jaxneuro.latents.gaussian_process.prior import GaussianProcess
from jaxneuro.latents.linear_dynamics.prior import LinearDynamics
from jaxneuro.latents.readout import Inputs, Readout, centered_inputs
from jaxneuro.latents.sites import Emissions, Observations
from jaxneuro.likelihoods import Likelihood
from jaxneuro.likelihoods.gaussian import Units
from jaxneuro.models.protocol import InputParams
from jaxneuro.numerics.tracing import as_float_or_none


class ContinuousParams(InputParams, Readout):
    """`dispersion` is the negative binomial family's, and `noise` the Gaussian one's variance."""

    dispersion: Float[Array, " neuron"] | None = eqx.field(
        converter=as_float_or_none, default=None, kw_only=True
    )
    noise: eqx.AbstractVar[Float[Array, " neuron"] | None]

    @property
    def num_neurons(self) -> int:
        return self.offset.shape[-1]

    @property
    @abc.abstractmethod
    def prior(self) -> GaussianProcess | LinearDynamics: ...

    def inputs_of(self, data: Trials) -> Inputs:
        return centered_inputs(data, self.input_mean)

    def emissions(
        self, likelihood: Likelihood, observations: Observations, inputs: Inputs, root: Array
    ) -> Emissions:
        """For a smoother whose latents, times `root`, are the model's."""
        logs = likelihood.log_dispersion(self)
        arrays = self.loadings @ root, self.baseline(inputs).T, None if logs is None else logs.T
        return Emissions(observations, likelihood, *arrays)

    def about(self, input_mean: Float[Array, " feature"]) -> Self:
        """The same model of the data, with inputs measured from another mean."""
        if self.covariate_weights is None:
            return self
        moved = input_mean - (0 if self.input_mean is None else self.input_mean)
        offset = self.offset + self.covariate_weights @ moved
        return replace(self, offset=offset, input_mean=input_mean)

    def standardized(self, units: Units | None) -> Self:
        return self if units is None else replace(self, **standardized(vars(self), units))

    def in_own_units(self, units: Units | None) -> Self:
        if units is None:
            return self
        scaled = _scaled(vars(self), units.scale)
        return replace(self, **scaled | {"offset": units.level + scaled["offset"]})


def standardized(arrays: Mapping[str, Any], units: Units | None) -> dict[str, Any]:
    """Named parameters, for values in standard units."""
    if units is None:
        return dict(arrays)
    shifted = {"offset": arrays["offset"] - units.level} if "offset" in arrays else {}
    return {**arrays, **_scaled({**arrays, **shifted}, 1 / units.scale)}


def _scaled(arrays: Mapping[str, Any], gain: Float[Array, " neuron"]) -> dict[str, Any]:
    factors = {
        "loadings": gain[:, None],
        "offset": gain,
        "covariate_weights": gain[:, None],
        "time_locked_mean": gain[None],
        "noise": gain * gain,
    }
    return {name: arrays[name] * by for name, by in factors.items() if arrays.get(name) is not None}
