"""Independent smooth latents: x[:, i] ~ GP(0, 0.999 exp(−Δt² / 2 timescales[i]²) + 0.001 δ)."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.latents.gaussian_process import posteriors
from jaxneuro.latents.gaussian_process.filtering import Evidence, Latents, log_prior, sample_latents
from jaxneuro.latents.gaussian_process.kernel import WHITE
from jaxneuro.latents.readout import Inputs
from jaxneuro.numerics import stacks


class GPMoments(NamedTuple):
    """A `GPPosterior` with trials last, as sites are."""

    mean: Float[Array, "latent time trial"]
    covariance: Float[Array, "triangle time trial"]
    divergence: Float[Array, " 1"]
    gradient: Float[Array, " latent"]


class GPSmoother(eqx.Module):
    """Conditions the prior on sites, by one of the two `posteriors`."""

    timescales: Float[Array, " latent"]
    in_trial: Bool[Array, "trial time"]
    factorized: bool = eqx.field(static=True, default=False)

    @property
    def root(self) -> Float[Array, "latent latent"]:
        """It works in the latents' own basis."""
        return jnp.eye(len(self.timescales))

    def __call__(self, precision: Array, shift: Array) -> GPMoments:
        evidence = Evidence(shift.T, stacks.unpacked(precision.T, 2), self.in_trial)
        condition = posteriors.factorized if self.factorized else posteriors.exact
        mean, covariance, divergence, gradient = condition(self.timescales, evidence)
        # The wild sites of a step that overshot can round to nonsense, which must not count.
        sound = (divergence > -1) & (jnp.diagonal(covariance, 0, 2, 3) > -1e-3).all()
        divergence = jnp.where(sound, divergence, jnp.inf)
        return GPMoments(mean.T, stacks.packed(covariance.T), divergence[None], gradient)


class GaussianProcess(NamedTuple):
    """`timescales` are in bins. Inputs do not drive it."""

    timescales: Float[Array, " latent"]

    @property
    def covariance(self) -> Float[Array, "latent latent"]:
        return jnp.eye(len(self.timescales))

    def log_prob(
        self, latents: Latents, inputs: Inputs, in_trial: Bool[Array, "trial time"]
    ) -> Array:
        return log_prior(self.timescales, latents, in_trial)

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Latents:
        return sample_latents(self.timescales, key, *inputs.shape[:2])

    def smoother(
        self, inputs: Inputs, in_trial: Bool[Array, "trial time"], links: None = None
    ) -> GPSmoother:
        return GPSmoother(self.timescales, in_trial)

    def spectral_density(
        self, frequencies: Array, duration: Array
    ) -> Float[Array, "*f latent latent"]:
        """No latent can look slower than a trial of this many bins."""
        widths = jax.lax.rsqrt(self.timescales**-2 + 2 * math.pi / duration**2)[None]
        peaks = (
            math.sqrt(2 * math.pi) * widths * jnp.exp(-((frequencies[:, None] * widths) ** 2) / 2)
        )
        return (WHITE + peaks)[..., None] * self.covariance[None]

    def canonical_order(self) -> Int[Array, " latent"]:
        return jnp.argsort(self.timescales)
