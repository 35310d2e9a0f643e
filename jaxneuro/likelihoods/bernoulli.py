"""count ~ Bernoulli(exposure × m / (1 + m)), with m = link(predictor) × bin width.

Under the exp link this is logistic regression.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxneuro.data.checks import refuse_entries
from jaxneuro.data.trials import Trials
from jaxneuro.likelihoods.base import Entries, Likelihood
from jaxneuro.numerics.densities import positive, safe_log
from jaxneuro.numerics.sampling import draw
from jaxneuro.numerics.tracing import is_traced, to_host


class Bernoulli(Likelihood):
    """At most one spike in a bin."""

    def log_prob(
        self, values: Entries, mean: Entries, exposure: Entries, log_dispersion: Any = None
    ) -> Entries:
        chance = jnp.minimum(mean * exposure, 1 - jnp.finfo(mean.dtype).epsneg)
        return values * safe_log(chance, 0) + (1 - values) * jnp.log1p(-chance)

    def variance(self, mean: Entries, log_dispersion: Any = None) -> Entries:
        return mean * (1 - mean)

    def sample(
        self, key: PRNGKeyArray, mean: Entries, exposure: Entries, log_dispersion: Any = None
    ) -> Entries:
        chance = mean * exposure
        levels = draw(jax.random.uniform, key, chance.shape, chance.dtype)
        return (levels < chance).astype(chance.dtype)

    def check(self, data: Trials) -> None:
        if not is_traced(data.counts):
            hint = "The bernoulli family needs 0 or 1. Use shorter bins, or clip the counts."
            counts = to_host(data.counts)
            refuse_entries("counts", counts, counts > 1, hint)

    def mean(self, predictor: Entries) -> Entries:
        return positive(jax.nn.sigmoid(self.log_intensity(predictor)))

    def predictor_for(self, mean: Entries) -> Entries:
        return super().predictor_for(mean / jnp.maximum(1 - mean, jnp.finfo(mean.dtype).eps))

    def constant(self, values: Entries, exposure: Entries, reference: Entries) -> Entries:
        return values * safe_log(exposure, 0)

    def log_ratio(
        self,
        values: Entries,
        exposure: Entries,
        reference: Entries,
        predictor: Entries,
        log_dispersion: Any = None,
    ) -> Entries:
        """From the odds, which keep their digits where the chance rounds to 1."""
        log_odds = self.log_intensity(predictor)
        odds = jnp.exp(log_odds)
        no_spike = jnp.log1p((1 - jnp.minimum(exposure, 1)) * odds)
        return values * (log_odds - no_spike) + no_spike - jnp.log1p(odds)
