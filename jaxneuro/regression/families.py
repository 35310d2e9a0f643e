"""How a linear drive becomes a distribution of counts.

With m = link(drive) × bin width, and exposure e:

    poisson              count ~ Poisson(e m)
    negative_binomial    mean e m, variance e m + (e m)² / dispersion
    bernoulli            count ~ Bernoulli(e m / (1 + m)), which is logistic regression under exp
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxneuro.numerics.densities import log_rising_ratio, poisson_log_pmf, positive, safe_log
from jaxneuro.numerics.sampling import draw, sample_poisson

LINKS = ("exp", "softplus")
FAMILIES = ("poisson", "negative_binomial", "bernoulli")
LARGEST_LOG_MEAN = 40.0  # A wild trial step must give a terrible objective, not an overflow.
# Counts with no excess variance send the dispersion to infinity, so it has an exponential prior.
MEAN_DISPERSION = 1e6


@dataclass(frozen=True)
class Family:
    name: str = "poisson"
    link: str = "exp"
    bin_width: float = 1.0

    @property
    def has_dispersion(self) -> bool:
        return self.name == "negative_binomial"

    def log_intensity(self, drive: Array) -> Array:
        """log m."""
        if self.link == "softplus":
            cutoff = math.log(jnp.finfo(drive.dtype).eps)  # Below it, softplus is exp.
            softplus = jax.nn.softplus(jnp.maximum(drive, cutoff))
            drive = jnp.where(drive < cutoff, drive, jnp.log(softplus))
        log_intensity = drive + math.log(self.bin_width)
        return _capped(log_intensity)

    def mean(self, drive: Array) -> Array:
        """The expected count in a fully exposed bin."""
        squash = jax.nn.sigmoid if self.name == "bernoulli" else jnp.exp
        return positive(squash(self.log_intensity(drive)))

    def drive_for(self, mean: Array) -> Array:
        """The inverse of `mean`."""
        if self.name == "bernoulli":
            mean = mean / jnp.maximum(1 - mean, jnp.finfo(mean.dtype).eps)
        rate = mean / self.bin_width
        return jnp.log(rate) if self.link == "exp" else rate + jnp.log(-jnp.expm1(-rate))

    def information(self, mean: Array, log_dispersion: Array | None) -> Array:
        """The Fisher information about the drive in one bin with this mean."""
        drive = self.drive_for(mean)
        slope = jax.jvp(self.mean, (drive,), (jnp.ones_like(drive),))[1]
        excess = -1.0 if self.name == "bernoulli" else 0.0
        excess_variance = mean * (excess if log_dispersion is None else jnp.exp(-log_dispersion))
        return slope**2 / positive(mean * (1 + excess_variance))

    def baseline(self, counts: Array, exposure: Array, reference: Array) -> Array:
        """The part of each log-probability that depends on no coefficient."""
        if self.name == "bernoulli":
            return counts * safe_log(exposure, 0)
        return poisson_log_pmf(counts, exposure * reference)

    def log_ratio(
        self,
        counts: Array,
        exposure: Array,
        reference: Array,
        drive: Array,
        log_dispersion: Array | None,
    ) -> Array:
        """The rest of it. Measuring from a `reference` mean keeps the terms small."""
        log_intensity = self.log_intensity(drive)
        if self.name == "bernoulli":
            intensity = jnp.exp(log_intensity)
            no_spike = jnp.log1p((1 - jnp.minimum(exposure, 1)) * intensity)
            return counts * (log_intensity - no_spike) + no_spike - jnp.log1p(intensity)
        # Both terms share one rounded logarithm, so that its error cancels at large counts.
        log_gain = log_intensity - jnp.log(reference)
        of_spikes, intensity = counts * log_gain, reference * jnp.exp(log_gain)
        if log_dispersion is None:
            return of_spikes - exposure * (intensity - reference)
        dispersion = jnp.exp(log_dispersion)
        spread = (counts + dispersion) * jnp.log1p(exposure * intensity / dispersion)
        return of_spikes + exposure * reference - spread + log_rising_ratio(dispersion, counts)

    def sample(self, key: PRNGKeyArray, means: Array, dispersion: Array | None) -> Array:
        if self.name == "bernoulli":
            levels = draw(jax.random.uniform, key, means.shape, means.dtype)
            return (levels < means).astype(means.dtype)
        if dispersion is not None:
            key, gain_key = jax.random.split(key)
            shapes = jnp.broadcast_to(dispersion, means.shape)
            means = means * jax.random.gamma(gain_key, shapes, dtype=means.dtype) / shapes
        return sample_poisson(key, means)


@jax.custom_jvp
def _capped(log_intensity: Array) -> Array:
    """The slope passes through the cap: that is cheaper, and still points back to sane values."""
    return jnp.minimum(log_intensity, LARGEST_LOG_MEAN)


_capped.defjvps(lambda tangent, *_: tangent)


def dispersion_log_prior(log_dispersion: Array) -> Array:
    return -jnp.exp(log_dispersion) / MEAN_DISPERSION - math.log(MEAN_DISPERSION)
