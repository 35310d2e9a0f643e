"""count ~ Poisson(gain × exposure × mean), with gain ~ Ga(dispersion, dispersion) in each bin."""

import math
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxneuro.likelihoods.base import Entries, Likelihood, expectation
from jaxneuro.numerics.densities import log_rising_ratio, poisson_log_pmf, positive
from jaxneuro.numerics.sampling import sample_poisson

_MEAN_DISPERSION = 1e6


class NegativeBinomial(Likelihood):
    """Counts of variance mean + mean² / dispersion."""

    parameter: ClassVar = "dispersion"
    first_log_dispersion: ClassVar[float] = 1.0

    def log_prob(
        self, values: Entries, mean: Entries, exposure: Entries, log_dispersion: Any
    ) -> Entries:
        # Bayes' rule at the gain's posterior mean, whose terms stay small at any count.
        dispersion, expected = jnp.exp(log_dispersion), mean * exposure
        excess = (values - expected) / (dispersion + expected)
        log_gain = jnp.where(
            excess > -0.5,
            jnp.log1p(jnp.maximum(excess, -0.5)),
            jnp.log(positive((dispersion + values) / (dispersion + expected))),
        )
        total = dispersion + values
        volume = poisson_log_pmf(dispersion, dispersion) - poisson_log_pmf(total, total)
        return (
            poisson_log_pmf(values, expected * jnp.exp(log_gain))
            + dispersion * (log_gain - excess)
            + (volume - jnp.log1p(values / dispersion))
        )

    def variance(self, mean: Entries, log_dispersion: Any) -> Entries:
        return mean if log_dispersion is None else mean + mean**2 * jnp.exp(-log_dispersion)

    def sample(
        self, key: PRNGKeyArray, mean: Entries, exposure: Entries, log_dispersion: Any
    ) -> Entries:
        (key, gain_key), expected = jax.random.split(key), mean * exposure
        shapes = jnp.broadcast_to(jnp.exp(log_dispersion), expected.shape)
        return sample_poisson(key, expected * jax.random.gamma(gain_key, shapes) / shapes)

    def log_dispersion_prior(self, log_dispersion: Array) -> Array:
        """Counts with no excess variance would send the dispersion to infinity."""
        return -jnp.exp(log_dispersion) / _MEAN_DISPERSION - math.log(_MEAN_DISPERSION)

    def constant(self, values: Entries, exposure: Entries, reference: Entries) -> Entries:
        return poisson_log_pmf(values, exposure * reference)

    def log_ratio(
        self,
        values: Entries,
        exposure: Entries,
        reference: Entries,
        predictor: Entries,
        log_dispersion: Any,
    ) -> Entries:
        dispersion = jnp.exp(log_dispersion)
        terms = self._of_predictor(values, exposure, reference, predictor, dispersion)
        return terms + log_rising_ratio(dispersion, values)

    def expected_mean(self, location: Entries, variance: Entries) -> Entries:
        return self.mean(location + variance / 2)

    def expected_log_prob(
        self,
        values: Entries,
        exposure: Entries,
        location: Entries,
        variance: Entries,
        log_dispersion: Any,
    ) -> Entries:
        """Only the cheap terms depend on the predictor, so only they are integrated."""
        reference, dispersion = jax.lax.stop_gradient(self.mean(location)), jnp.exp(log_dispersion)
        terms = partial(self._of_predictor, values, exposure, reference, dispersion=dispersion)
        rest = self.constant(values, exposure, reference) + log_rising_ratio(dispersion, values)
        return expectation(terms, location, variance) + rest

    def _of_predictor(
        self,
        values: Entries,
        exposure: Entries,
        reference: Entries,
        predictor: Entries,
        dispersion: Array,
    ) -> Entries:
        log_gain, expected = (
            self.log_intensity(predictor) - jnp.log(reference),
            exposure * reference,
        )
        spread = (values + dispersion) * jnp.log1p(expected * jnp.exp(log_gain) / dispersion)
        return values * log_gain + expected - spread
