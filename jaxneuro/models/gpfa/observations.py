"""What GPFA observes, and what that says about the latents."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.data.trials import Trials
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.numerics.densities import safe_divide, safe_sqrt
from jaxneuro.numerics.gaussian_process.inference import Evidence, log_normalizer


class Observations(NamedTuple):
    """Root counts, less each neuron's mean. Unobserved entries are zero.

    Attributes:
        seen: 1 where observed, by neuron or by entry.
        num_seen, variance: Of each neuron's observed entries.
    """

    centered: Float[Array, "trial time neuron"]
    seen: Float[Array, " neuron"] | Float[Array, "trial time neuron"]
    in_trial: Bool[Array, "trial time"]
    mean: Float[Array, " neuron"]
    variance: Float[Array, " neuron"]
    num_seen: Float[Array, " neuron"]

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

    def evidence(self, params: GPFAParams, visible: Array | float = 1.0) -> Evidence:
        """`visible` is 0 for further neurons to ignore."""
        scaled = params.loadings * (visible / params.noise)[:, None]
        expected = self.sum_over_neurons(scaled * (params.offset - self.mean)[:, None])
        if self.seen.ndim == 1:
            precision = (scaled * self.seen[:, None]).T @ params.loadings
        else:
            products = scaled[:, :, None] * params.loadings[:, None]
            precision = self.seen @ products.reshape(len(scaled), -1)
            precision = precision.reshape(*self.in_trial.shape, *products.shape[1:])
        return Evidence(self.centered @ scaled - expected, precision, self.in_trial)

    def mean_precision(self, evidence: Evidence) -> Float[Array, "latent latent"]:
        precision = evidence.precision
        return precision if precision.ndim == 2 else precision.sum((0, 1)) / self.num_bins

    def noise_log_likelihood(self, params: GPFAParams) -> Float[Array, ""]:
        """The log-likelihood if the latents were zero."""
        squares = (self.variance + (params.offset - self.mean) ** 2) / params.noise
        return -(self.num_seen * (jnp.log(2 * math.pi * params.noise) + squares)).sum() / 2

    def log_likelihood(self, params: GPFAParams) -> Float[Array, ""]:
        of_latents = log_normalizer(params.timescales_in_bins, self.evidence(params))
        return self.noise_log_likelihood(params) + of_latents


def transformed(data: Trials) -> Float[Array, "trial time neuron"]:
    """Root counts, or real values as they are.

    The unexposed part of a bin is filled with the neuron's mean count. Dividing by the exposure
    instead would turn one spike in a sliver of a bin into an outlier.
    """
    if data.real_valued:
        return data.counts
    counts = data.counts
    if data.partial_exposure is not None:
        means = safe_divide(counts.sum((0, 1)), data.exposure.sum((0, 1)), 0.0)
        filling = jnp.maximum(1 - data.partial_exposure, 0) * means[None, None]
        counts = jnp.where(data.observed, counts + filling, 0)
    return safe_sqrt(counts)


def observations_of(data: Trials) -> Observations:
    values, observed = transformed(data), data.observed
    if data.mask is not None and data.mask.ndim == 3:
        seen = observed.astype(values.dtype)
        num_seen = seen.sum((0, 1))
    else:
        seen = data.exposure_factors()[1]
        num_seen = seen * data.in_trial.sum()
    rough = safe_divide(values.sum((0, 1)), num_seen, 0.0)
    # A second pass removes the rounding of the first, which matters far from zero.
    mean = rough + safe_divide(
        jnp.where(observed, values - rough[None, None], 0).sum((0, 1)), num_seen, 0.0
    )
    centered = jnp.where(observed, values - mean[None, None], 0)
    variance = safe_divide((centered**2).sum((0, 1)), num_seen, 0.0)
    return Observations(centered, seen, data.in_trial, mean, variance, num_seen)
