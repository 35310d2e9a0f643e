"""Independent smooth latents: x[:, i] ~ GP(0, 0.999 exp(−Δt² / 2 timescales[i]²) + 0.001 δ)."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.latents.gaussian_process.filtering import Evidence, Latents, log_prior, sample_latents
from jaxneuro.latents.gaussian_process.inference import log_normalizer
from jaxneuro.latents.gaussian_process.kernel import WHITE
from jaxneuro.latents.readout import Inputs
from jaxneuro.numerics import krylov, stacks
from jaxneuro.numerics.linear import sum_of_outer_products, symmetric


class GPMoments(NamedTuple):
    """A posterior, with trials last. `gradient` is E[log p(latents)]'s in the log timescales."""

    mean: Float[Array, "latent time trial"]
    covariance: Float[Array, "triangle time trial"]
    divergence: Float[Array, " 1"]
    gradient: Float[Array, " latent"]


class GPSmoother(eqx.Module):
    """Conditions the prior on sites.

    Attributes:
        pooled: Give all bins one covariance: the mean of that under their mean precision. The
            means stay exact. One factorisation then serves every trial.
    """

    timescales: Float[Array, " latent"]
    in_trial: Bool[Array, "trial time"]
    pooled: bool = eqx.field(static=True, default=False)

    @property
    def root(self) -> Float[Array, "latent latent"]:
        """It works in the latents' own basis."""
        return jnp.eye(len(self.timescales))

    def __call__(self, precision: Array, shift: Array) -> GPMoments:
        shifts, precisions = shift.T, stacks.unpacked(precision.T, 2)
        if self.pooled:
            shifts, precisions = self._pooled(shifts, precisions)

        def of_sites(log_timescales: Array, shifts: Latents, precisions: Array) -> Array:
            return log_normalizer(
                jnp.exp(log_timescales), Evidence(shifts, precisions, self.in_trial)
            )

        # The derivatives of the log normaliser are the moments.
        value, (gradient, means, halves) = jax.value_and_grad(of_sites, (0, 1, 2))(
            jnp.log(self.timescales), shifts, precisions
        )
        divergence = (shifts * means).sum() + (precisions * halves).sum() - value
        if self.pooled:
            products = sum_of_outer_products(means * self.in_trial[..., None], means)
            covariance = ((-2 * symmetric(halves) - products) / self.in_trial.sum())[None, None]
        else:
            covariance = -2 * symmetric(halves) - means[..., None] * means[..., None, :]
        packed = stacks.packed(covariance.T)
        return GPMoments(
            means.T, jnp.broadcast_to(packed, precision.shape), divergence[None], gradient
        )

    def _pooled(self, shifts: Latents, precisions: Array) -> tuple[Latents, Array]:
        """Sites with one precision P for all bins, and the same posterior mean.

        That mean is Σ s, where Σ is the covariance under P, so s + (precisions − P) Σ s = shifts.
        """
        mean = precisions.sum((0, 1)) / self.in_trial.sum()
        excess = precisions - mean[None, None] * self.in_trial[..., None, None]
        means_under = jax.grad(
            lambda shifts: log_normalizer(self.timescales, Evidence(shifts, mean, self.in_trial))
        )
        _, covariance_times = jax.linearize(means_under, jnp.zeros_like(shifts))

        def operator(flat: Array) -> Array:
            means = covariance_times(flat.reshape(shifts.shape))
            return flat + (excess * means[..., None, :]).sum(-1).ravel()

        return krylov.solve(operator, shifts.ravel(), memory=10)[0].reshape(shifts.shape), mean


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

    def smoother(self, inputs: Inputs, in_trial: Bool[Array, "trial time"]) -> GPSmoother:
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
