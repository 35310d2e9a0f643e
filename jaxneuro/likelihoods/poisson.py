"""count ~ Poisson(exposure × mean)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxneuro.likelihoods.base import Entries, Likelihood
from jaxneuro.numerics.densities import poisson_log_pmf, positive
from jaxneuro.numerics.sampling import sample_poisson

# The default gamma prior on a rate is a tenth of a spike in a hundredth of a second. That is
# negligible, yet a silent unit's rate is positive.
DEFAULT_CONCENTRATION = 1.1
DEFAULT_RATE = 0.01


class Poisson(Likelihood):
    """Counts whose variance is their mean."""

    def log_prob(
        self, values: Entries, mean: Entries, exposure: Entries, log_dispersion: Any = None
    ) -> Entries:
        return poisson_log_pmf(values, mean * exposure)

    def variance(self, mean: Entries, log_dispersion: Any = None) -> Entries:
        return mean

    def sample(
        self, key: PRNGKeyArray, mean: Entries, exposure: Entries, log_dispersion: Any = None
    ) -> Entries:
        return sample_poisson(key, mean * exposure)

    def constant(self, values: Entries, exposure: Entries, reference: Entries) -> Entries:
        return self.log_prob(values, reference, exposure)

    def log_ratio(
        self,
        values: Entries,
        exposure: Entries,
        reference: Entries,
        predictor: Entries,
        log_dispersion: Any = None,
    ) -> Entries:
        # Both terms share one rounded logarithm, so that its error cancels at large counts.
        log_gain = self.log_intensity(predictor) - jnp.log(reference)
        return values * log_gain - exposure * (reference * jnp.exp(log_gain) - reference)

    # Latents act through the exp link, under which each expectation has a closed form.

    def expected_mean(self, location: Entries, variance: Entries) -> Entries:
        return self.mean(location + variance / 2)

    def expected_variance(
        self, location: Entries, variance: Entries, log_dispersion: Any
    ) -> Entries:
        mean = self.expected_mean(location, variance)
        return mean + mean**2 * jnp.expm1(variance)

    def expected_log_prob(
        self,
        values: Entries,
        exposure: Entries,
        location: Entries,
        variance: Entries,
        log_dispersion: Any,
    ) -> Entries:
        mean = self.expected_mean(location, variance)
        return self.log_prob(values, mean, exposure) - values * variance / 2

    def saturated(self, values: Entries) -> Entries:
        reference = jnp.maximum(values, 1)
        return poisson_log_pmf(values, reference) + (reference - values)

    def expected_fit(self, *arguments: Any) -> Entries:
        values, exposure, location, variance, _ = arguments
        # Both terms share one rounded ratio, so that its error cancels at large counts.
        reference = jnp.maximum(values, 1)
        ratio = exposure * self.expected_mean(location, variance) / reference
        change = jnp.log(positive(ratio)) - (ratio - 1) - variance / 2
        return values * change + (values - reference) * ratio

    def expected_derivatives(
        self,
        values: Entries,
        exposure: Entries,
        location: Entries,
        variance: Entries,
        log_dispersion: Any,
    ) -> tuple[Entries, Entries]:
        expected = exposure * self.expected_mean(location, variance)
        return values - expected, expected
