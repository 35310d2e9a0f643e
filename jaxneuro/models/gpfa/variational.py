"""The objective of GPFA in a count family, whose latents cannot be summed out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.latents.gaussian_process.posteriors import independence_cost
from jaxneuro.latents.gaussian_process.prior import GPMoments, GPSmoother
from jaxneuro.latents.gaussian_process.spectrum import loading_scoring
from jaxneuro.latents.sites import Emissions
from jaxneuro.models.continuous.elbo import ELBO, Change, Expansion, deviations
from jaxneuro.models.gpfa.params import GPFAParams

_MOST_EXACT = 2**22  # Of bins × latents³.


def factorized_if_large(smoother: GPSmoother) -> GPSmoother:
    """The exact covariance costs latents³ for each bin."""
    cost = smoother.in_trial.size * len(smoother.timescales) ** 3
    return replace(smoother, factorized=cost > _MOST_EXACT)


class GPFAObjective(ELBO):
    """The prior's coordinates are the log timescales."""

    def blocks(self, point: GPFAParams) -> tuple[GPSmoother, Emissions]:
        smoother, emissions = super().blocks(point)
        return factorized_if_large(smoother), emissions

    def parameter_terms(self, point: GPFAParams) -> Float[Array, ""]:
        """Independence costs the ELBO more the more alike two latents' loadings are.

        Left alone, that would turn the loadings orthogonal and mix the timescales. So it is added
        back, as it would be if each neuron were always as informative as at its mean rate.
        """
        if not self.blocks(point)[0].factorized:
            return self.log_prior(point)
        exposure, logs = self.observations.exposure, self.likelihood.log_dispersion(point)
        _, means = deviations(self.observations, self.likelihood)
        num_used = exposure.any(0).sum()
        information = self.likelihood.information(means, None if logs is None else logs.ravel())
        information *= exposure.sum((1, 2)) / num_used
        precision = point.loadings.T @ (point.loadings * information[:, None])
        cost = independence_cost(point.timescales_in_bins, precision, self.in_trial)
        return self.log_prior(point) + cost * num_used / self.in_trial.sum()

    def free_in_prior(self, point: GPFAParams) -> Float[Array, " latent"]:
        return jnp.full(point.timescales.shape, float("timescales" not in self.frozen))

    def moved_prior(self, point: GPFAParams, change: Float[Array, " latent"]) -> GPFAParams:
        return replace(point, timescales=point.timescales * jnp.exp(change))

    def prior_gradient(self, smoother: Any, moments: GPMoments) -> Float[Array, " latent"]:
        return moments.gradient

    def longest_length(self, change: Change) -> Float[Array, ""]:
        return 1 / abs(change.prior).max(initial=1)

    def fisher_scoring(self, at: Expansion) -> Callable[[Change], Change]:
        """That of Gaussian GPFA, with each neuron's mean site for its noise."""
        params, num_bins, free = at.params, self.in_trial.sum(), self.free(at.params)
        totals = at.totals + self.loading_precision + self.offset_caution(at)
        on_loadings, _ = loading_scoring(
            params.loadings,
            params.timescales_in_bins,
            totals / num_bins,
            num_bins,
            self.regressors.duration,
            (at.gradient.loadings, at.gradient.prior),
        )
        # A neuron is most informative where it fires most, so its loadings pivot about there.
        pivots = at.statistics.sums[:, :-1] / totals[:, None]
        pivots, on_effects = pivots * free.loadings * free.offset[:, None], self.effect_scoring(at)

        def apply(gradient: Change) -> Change:
            centered = gradient.loadings - pivots * gradient.offset[:, None]
            loadings, offset, prior = on_loadings(centered, gradient.offset, gradient.prior)
            return on_effects(gradient)._replace(
                prior=prior * free.prior,
                loadings=loadings * free.loadings,
                offset=(offset - (pivots * loadings).sum(1)) * free.offset,
            )

        return apply
