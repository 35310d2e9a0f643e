"""The parameters of a PLDS, and what they imply."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float

from jaxneuro.data.inputs import Origin
from jaxneuro.latents.linear_dynamics.prior import LinearDynamics
from jaxneuro.latents.linear_dynamics.stationary import stationary_covariance
from jaxneuro.models.continuous.params import ContinuousParams
from jaxneuro.numerics.eigenvalues import eigenvalues
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import as_float, as_float_or_none

type Square = Float[Array, "latent latent"]


class Modes(NamedTuple):
    """The eigenvalues of the dynamics, slowest first. An oscillation is a conjugate pair.

    Attributes:
        decay_times: Seconds in which a mode shrinks by a factor of e. Negative if it grows.
        frequencies: In Hz, and never negative.
    """

    eigenvalues: Complex[Array, " latent"]
    decay_times: Float[Array, " latent"]
    frequencies: Float[Array, " latent"]


class PLDSParams(ContinuousParams):
    """`dynamics`, its noise covariance and `input_weights` are per bin.

    Attributes:
        loadings, offset: From latents to log spikes per second, or to real values.
        initial_mean, initial_covariance: Of a trial's first bin. By default 0 and the identity.
        input_weights: By default there are none, and inputs are ignored.
        input_mean: The inputs at which the latents settle at 0. A fit takes the training mean.
    """

    dynamics: Square
    dynamics_noise: Square
    loadings: Float[Array, "neuron latent"]
    offset: Float[Array, " neuron"]
    initial_mean: Float[Array, " latent"]
    initial_covariance: Square
    input_weights: Float[Array, "latent feature"]
    input_mean: Float[Array, " feature"]
    noise: Float[Array, " neuron"] | None

    def __init__(
        self,
        dynamics: ArrayLike,
        dynamics_noise: ArrayLike,
        loadings: ArrayLike,
        offset: ArrayLike,
        initial_mean: ArrayLike | None = None,
        initial_covariance: ArrayLike | None = None,
        input_weights: ArrayLike | None = None,
        input_mean: ArrayLike | None = None,
        *,
        dispersion: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        covariate_weights: ArrayLike | None = None,
        time_locked_mean: ArrayLike | None = None,
        bin_width: float = 1.0,
        input_origin: Origin = (),
    ) -> None:
        self.dynamics, self.dynamics_noise = as_float(dynamics), as_float(dynamics_noise)
        self.loadings, self.offset = as_float(loadings), as_float(offset)
        size = self.dynamics.shape[-1]
        self.initial_mean = as_float(np.zeros(size) if initial_mean is None else initial_mean)
        self.initial_covariance = as_float(
            np.eye(size) if initial_covariance is None else initial_covariance
        )
        self.dispersion, self.noise = as_float_or_none(dispersion), as_float_or_none(noise)
        self.covariate_weights = as_float_or_none(covariate_weights)
        self.time_locked_mean = as_float_or_none(time_locked_mean)
        if input_weights is None:
            num_inputs = 0 if covariate_weights is None else np.shape(covariate_weights)[-1]
            input_weights = np.zeros((size, num_inputs))
        self.input_weights = as_float(input_weights)
        if input_mean is None or not np.size(input_mean):
            input_mean = np.zeros(self.input_weights.shape[:-2] + self.input_weights.shape[-1:])
        self.input_mean = as_float(input_mean)
        self.bin_width, self.input_origin = bin_width, input_origin

    @property
    def prior(self) -> LinearDynamics:
        return LinearDynamics(*(getattr(self, name) for name in LinearDynamics._fields))

    @property
    def modes(self) -> Modes:
        return _modes(self.dynamics, self.bin_width)

    def in_basis(self, basis: Square) -> "PLDSParams":
        """The same model of the spikes, where the old latents are `basis` @ the new."""
        prior = self.prior.in_basis(basis)
        return replace(self, **prior._asdict(), loadings=self.loadings @ basis)

    def about(self, input_mean: Float[Array, " feature"]) -> "PLDSParams":
        """The same model of the spikes, with latents that settle at 0 under these inputs."""
        if not self.input_weights.size:
            return self
        push = self.input_weights @ (input_mean - self.input_mean)
        stable = stationary_covariance(self.dynamics, self.dynamics_noise)[1]
        rest = jnp.linalg.solve(jnp.eye(len(push)) - jnp.where(stable, self.dynamics, 0), push)
        return replace(
            self,
            offset=super().about(input_mean).offset + self.loadings @ rest,
            initial_mean=self.initial_mean + push - rest,
            input_mean=input_mean,
        )


@compiled
def _modes(dynamics: Float[Array, "*restart latent latent"], bin_width: float) -> Modes:
    values = eigenvalues(dynamics)
    values = jnp.take_along_axis(values, jnp.lexsort((-values.imag, -abs(values))), -1)
    decay_times = bin_width / jnp.log(1 / abs(values))
    return Modes(values, decay_times, abs(jnp.angle(values)) / (2 * jnp.pi * bin_width))
