"""What Gaussian GPFA observes, and what that says about the latents."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.data.folding import Links
from jaxneuro.data.trials import Trials
from jaxneuro.latents.gaussian_process.inference import Evidence, log_normalizer
from jaxneuro.latents.readout import Inputs
from jaxneuro.likelihoods.gaussian import Units
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.numerics import krylov
from jaxneuro.numerics.densities import safe_divide, safe_log
from jaxneuro.numerics.linear import sum_of_outer_products, symmetric

_LEAST_CORRECTED = 0.25  # Below this exposure, a corrected spike would be an outlier.


class GaussianData(NamedTuple):
    """Root counts, each of which weighs as much as its bin is exposed.

    Attributes:
        centered: The weighted deviations from each neuron's mean.
        seen: The weights, by neuron or by entry. They are 0 where nothing is observed.
        mean, variance: Of each neuron's entries, under those weights.
        num_seen, num_entries: The sum of a neuron's weights, and how many are positive.
        log_weight: The sum of the logs of all those.
    """

    centered: Float[Array, "trial time neuron"]
    seen: Float[Array, " neuron"] | Float[Array, "trial time neuron"]
    in_trial: Bool[Array, "trial time"]
    mean: Float[Array, " neuron"]
    variance: Float[Array, " neuron"]
    num_seen: Float[Array, " neuron"]
    num_entries: Float[Array, " neuron"]
    log_weight: Float[Array, ""]
    links: Links | None

    @property
    def weights(self) -> Float[Array, "trial time neuron"]:
        return _by_entry(self.seen, self.in_trial)

    @property
    def num_bins(self) -> Float[Array, ""]:
        """The number of bins in which anything is observed."""
        used = self.in_trial if self.seen.ndim == 1 else self.seen.any(-1)
        return jnp.maximum(used.sum(dtype=self.mean.dtype), 1)

    def sum_over_neurons(
        self, rows: Float[Array, "neuron column"]
    ) -> Float[Array, "trial time column"]:
        """In each bin, the sum of the observed neurons' rows."""
        if self.seen.ndim == 1:
            return self.in_trial[..., None] * (self.seen @ rows)[None, None]
        return self.seen @ rows

    def without_effects(self, params: GPFAParams, inputs: Inputs) -> "GaussianData":
        """What is left for the latents and the offset to explain."""
        if not params.has_known_effects:
            return self
        weights, effects = self.weights, params.known_effects(inputs)
        shift = safe_divide((weights * effects).sum((0, 1)), self.num_seen, 0.0)
        centered = self.centered - weights * (effects - shift[None, None])
        squares = safe_divide(centered**2, weights, 0.0).sum((0, 1))
        variance = safe_divide(squares, self.num_seen, 0.0)
        return self._replace(centered=centered, mean=self.mean - shift, variance=variance)

    def standardized(self) -> tuple["GaussianData", Units]:
        units = Units.from_moments(self.mean, self.variance)
        gain = 1 / units.scale
        centered, variance = self.centered * gain[None, None], self.variance * gain * gain
        return self._replace(centered=centered, mean=0 * gain, variance=variance), units

    def correlation(self, lag: int, used: Bool[Array, " neuron"]) -> Float[Array, "neuron neuron"]:
        """Symmetrised, and shrunk towards zero where entries are missing."""
        later = self.centered[:, lag:]
        products = sum_of_outer_products(self.centered[:, : later.shape[1]], later)
        weights = used * jax.lax.rsqrt(jnp.where(used, (self.centered**2).sum((0, 1)), 1))
        return symmetric(products) * weights[:, None] * weights[None]

    def evidence(self, params: GPFAParams, visible: Array | float = 1.0) -> Evidence:
        """`visible` is 0 for further neurons to ignore."""
        assert params.noise is not None
        scaled = params.loadings * (visible / params.noise)[:, None]
        expected = self.sum_over_neurons(scaled * (params.offset - self.mean)[:, None])
        if self.seen.ndim == 1:
            precision = (scaled * self.seen[:, None]).T @ params.loadings
        else:
            products = scaled[:, :, None] * params.loadings[:, None]
            precision = self.seen @ products.reshape(len(scaled), -1)
            precision = precision.reshape(*self.in_trial.shape, *products.shape[1:])
        return Evidence(self.centered @ scaled - expected, precision, self.in_trial, self.links)

    def mean_precision(self, evidence: Evidence) -> Float[Array, "latent latent"]:
        precision = evidence.precision
        return precision if precision.ndim == 2 else precision.sum((0, 1)) / self.num_bins

    def noise_log_likelihood(self, params: GPFAParams) -> Float[Array, ""]:
        """The log-likelihood if the latents were zero."""
        assert params.noise is not None
        squares = (self.variance + (params.offset - self.mean) ** 2) / params.noise
        terms = self.num_entries * jnp.log(2 * math.pi * params.noise) + self.num_seen * squares
        return (self.log_weight - terms.sum()) / 2

    def log_likelihood(self, params: GPFAParams) -> Float[Array, ""]:
        of_latents = log_normalizer(params.timescales_in_bins, self.evidence(params))
        return self.noise_log_likelihood(params) + of_latents

    def pooled_log_likelihood(self, params: GPFAParams) -> Float[Array, ""]:
        """For weights by entry. Its log determinant is as though all bins had their mean weights.

        The rest is exact. It is a maximum over the latents, so about their posterior mean, what
        each bin's precision has beyond the common one acts as a shift.
        """
        assert params.noise is not None
        common = self.num_seen / self.in_trial.sum()
        excess = self.seen - _by_entry(common, self.in_trial)

        def beyond(params: GPFAParams, latents: Array) -> Array:
            scaled = params.loadings / params.noise[:, None]  # type: ignore[index]
            return (excess * (latents @ params.loadings.T)) @ scaled

        def of_shifts(params: GPFAParams, shifts: Array) -> Array:
            evidence = self._replace(seen=common).evidence(params)._replace(shifts=shifts)
            return log_normalizer(params.timescales_in_bins, evidence)

        shifts = self.evidence(params).shifts
        held, target = jax.lax.stop_gradient((params, shifts))
        _, covariance_times = jax.linearize(jax.grad(partial(of_shifts, held)), 0 * target)

        def operator(flat: Array) -> Array:
            return flat + beyond(held, covariance_times(flat.reshape(shifts.shape))).ravel()

        solution, _ = krylov.solve(operator, target.ravel(), memory=10, tolerance=3e-4)
        mean = jax.lax.stop_gradient(covariance_times(solution.reshape(shifts.shape)))
        change = beyond(params, mean)
        of_latents = of_shifts(params, shifts - change) + (mean * change).sum() / 2
        return self.noise_log_likelihood(params) + of_latents


def transformed(data: Trials) -> Float[Array, "trial time neuron"]:
    """Real values as they are, or root counts on the scale of a whole bin.

    Dividing by the exposure suits large counts. Where a bin seldom holds two spikes, the mean root
    is linear in the rate, so a lone spike must be divided by the exposure after the root.
    """
    if data.real_valued:
        return data.counts
    if data.partial_exposure is None:
        return _root(data.counts)
    exposure = jnp.where(data.partial_exposure > 0, data.partial_exposure, 1)
    correction = jax.lax.rsqrt(jnp.maximum(exposure, _LEAST_CORRECTED)) - 1
    is_lone = jnp.exp(-3 * (data.counts - 1) ** 2)  # Smooth, for gradients in the counts.
    return _root(data.counts) / jnp.sqrt(exposure) * (1 + correction * is_lone)


def observations_of(data: Trials) -> GaussianData:
    values, (seen, in_trial) = transformed(data), _weights(data)
    weights = _by_entry(seen, in_trial)

    def total(terms: Array) -> Float[Array, " neuron"]:
        return terms.sum((0, 1)) if seen.ndim == 3 else terms * in_trial.sum()

    def weighted(terms: Array) -> Array:
        return jnp.where(weights > 0, weights * terms, 0)

    num_seen = total(seen)
    rough = safe_divide(weighted(values).sum((0, 1)), num_seen, 0.0)
    # A second pass removes the rounding of the first, which matters far from zero.
    deviations = values - rough[None, None]
    rest = safe_divide(weighted(deviations).sum((0, 1)), num_seen, 0.0)
    mean, deviations = rough + rest, deviations - rest[None, None]
    variance = safe_divide(weighted(deviations**2).sum((0, 1)), num_seen, 0.0)
    totals = num_seen, total((seen > 0).astype(seen.dtype)), total(safe_log(seen, 0)).sum()
    return GaussianData(weighted(deviations), seen, in_trial, mean, variance, *totals, data.links)


def _root(counts: Array) -> Array:
    """Exact at whole numbers. A parabola joins 0 to 1, so that a zero count has a derivative."""
    return jnp.where(
        counts < 1, counts * (3 - counts) / 2, jnp.sqrt(jnp.where(counts < 1, 1, counts))
    )


def _weights(data: Trials) -> tuple[Array, Bool[Array, "trial time"]]:
    """`seen` and `in_trial`. Weights that change in time take the slow route, so few cases do."""
    exposure, pattern = data.partial_exposure, data.exposure_pattern
    by_entry = data.mask is not None and data.mask.ndim == 3
    if by_entry or (exposure is not None and pattern == "any"):
        return data.exposure, data.in_trial
    seen = data.exposure_factors()[1]
    if exposure is None:
        return seen, data.in_trial
    if pattern == "steady":
        return seen * exposure.min((0, 1)), data.in_trial
    return seen, data.in_trial & (exposure >= 1).all(-1)


def _by_entry(seen: Array, in_trial: Array) -> Float[Array, "trial time neuron"]:
    return seen if seen.ndim == 3 else in_trial[..., None] * seen[None, None]
