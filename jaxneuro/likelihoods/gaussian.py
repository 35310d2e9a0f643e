"""value ~ Normal(predictor, noise / exposure), and the standard units in which it is fitted."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxneuro.likelihoods.base import Entries, Likelihood
from jaxneuro.numerics.densities import safe_divide
from jaxneuro.numerics.moments import weighted_mean
from jaxneuro.numerics.sampling import draw

_PRIOR_ENTRIES = 0.01  # So that a perfect fit has some noise, and an unseen neuron a typical one.


class Gaussian(Likelihood):
    """Real values, such as calcium traces. `noise` is a variance."""

    parameter: ClassVar = "noise"
    real_valued: ClassVar[bool] = True

    def log_prob(
        self, values: Entries, mean: Entries, exposure: Entries, log_dispersion: Any
    ) -> Entries:
        errors = (values - mean) * jnp.exp(-log_dispersion / 2)
        return (jnp.log(exposure / (2 * math.pi)) - log_dispersion - exposure * errors**2) / 2

    def variance(self, mean: Entries, log_dispersion: Any) -> Entries:
        return jnp.ones_like(mean) * (1 if log_dispersion is None else jnp.exp(log_dispersion))

    def sample(
        self, key: PRNGKeyArray, mean: Entries, exposure: Entries, log_dispersion: Any
    ) -> Entries:
        variances = safe_divide(jnp.exp(log_dispersion), exposure, 1.0)
        return mean + draw(jax.random.normal, key, variances.shape) * jnp.sqrt(variances)

    def log_dispersion_prior(self, log_dispersion: Array) -> Array:
        """A hundredth of an entry with an error of 1, in standard units."""
        return -_PRIOR_ENTRIES * (jnp.exp(-log_dispersion) + log_dispersion) / 2

    def mean(self, predictor: Entries) -> Entries:
        return predictor

    def predictor_for(self, mean: Entries) -> Entries:
        return mean

    def expected_mean(self, location: Entries, variance: Entries) -> Entries:
        return location

    def expected_variance(
        self, location: Entries, variance: Entries, log_dispersion: Any
    ) -> Entries:
        return variance + jnp.exp(log_dispersion)

    def expected_log_prob(
        self,
        values: Entries,
        exposure: Entries,
        location: Entries,
        variance: Entries,
        log_dispersion: Any,
    ) -> Entries:
        spread = exposure * variance * jnp.exp(-log_dispersion)
        return self.observed_log_prob(values, location, exposure, log_dispersion) - spread / 2

    def expected_derivatives(
        self,
        values: Entries,
        exposure: Entries,
        location: Entries,
        variance: Entries,
        log_dispersion: Any,
    ) -> tuple[Entries, Entries]:
        precision = jnp.broadcast_to(exposure * jnp.exp(-log_dispersion), values.shape)
        return precision * (values - location), precision


class Units(NamedTuple):
    """Each neuron's mean and standard deviation. A fit works in these, so its own do not matter.

    A neuron that never `varies` has the others' typical scale.
    """

    level: Float[Array, " neuron"]
    scale: Float[Array, " neuron"]
    varies: Bool[Array, " neuron"]

    @classmethod
    def of(
        cls, values: Float[Array, "trial time neuron"], weights: Float[Array, "trial time neuron"]
    ) -> "Units":
        level = weighted_mean(values, weights)
        deviations = jnp.where(weights > 0, values - level[None, None], 0)
        return cls.from_moments(level, weighted_mean(deviations**2, weights))

    @classmethod
    def from_moments(cls, level: Float[Array, " neuron"], variance: Array) -> "Units":
        varies = variance > (2 * jnp.finfo(level.dtype).eps * level) ** 2
        typical = safe_divide(jnp.where(varies, variance, 0).sum(), varies.sum(), 1.0)
        return cls(level, jnp.sqrt(jnp.where(varies, variance, typical)), varies)

    def standardized(self, values: Float[Array, "trial time neuron"], weights: Array) -> Array:
        """0 where the weight is."""
        scaled = (values - self.level[None, None]) * (1 / self.scale)[None, None]
        return jnp.where(weights > 0, scaled, 0)

    def log_jacobian(self, num_entries: Float[Array, " neuron"]) -> Float[Array, ""]:
        """What a log-likelihood gains on its way back to the data's own units."""
        return -num_entries @ jnp.log(self.scale)
