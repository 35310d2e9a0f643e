"""Independent smooth latents: x[:, i] ~ GP(0, 0.999 exp(−Δt² / 2 timescales[i]²) + 0.001 δ)."""

import math
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxneuro.latents.gaussian_process import dense
from jaxneuro.latents.gaussian_process.filtering import Evidence, Latents, log_prior, sample_latents
from jaxneuro.latents.gaussian_process.inference import log_normalizer
from jaxneuro.latents.gaussian_process.kernel import WHITE, kernel_matrices
from jaxneuro.latents.readout import Inputs
from jaxneuro.numerics import krylov, stacks
from jaxneuro.numerics.linear import symmetric

_DENSE_BINS, _DENSE_SIZE = 64, 640  # Up to these, a factor for each trial beats the filter.


class GPMoments(NamedTuple):
    """A posterior, with trials last. `gradient` is E[log p(latents)]'s in the log timescales."""

    mean: Float[Array, "latent time trial"]
    covariance: Float[Array, "triangle time trial"]
    divergence: Float[Array, " 1"]
    gradient: Float[Array, " latent"]


class GPSmoother(eqx.Module):
    """Conditions the prior on sites.

    Attributes:
        factorized: Take the best posterior under which the latents are independent of each other.
            Its mean is the exact one, and it costs latents times less than the exact covariance.
    """

    timescales: Float[Array, " latent"]
    in_trial: Bool[Array, "trial time"]
    factorized: bool = eqx.field(static=True, default=False)

    @property
    def root(self) -> Float[Array, "latent latent"]:
        """It works in the latents' own basis."""
        return jnp.eye(len(self.timescales))

    def __call__(self, precision: Array, shift: Array) -> GPMoments:
        shifts, precisions = shift.T, stacks.unpacked(precision.T, 2)
        if self.factorized:
            shifts, precisions = self._decoupled(shifts, precisions)
        # Z is the prior expectation of the sites. The gradient of log Z is E[x] in a shift, and
        # −½ E[x xᵀ] in a precision. The posterior is prior × sites / Z: KL = E[log sites] − log Z.
        log_z, (gradient, means, halves) = jax.value_and_grad(self._log_normalizer, (0, 1, 2))(
            jnp.log(self.timescales), shifts, precisions
        )
        divergence = (shifts * means).sum() + (precisions * halves).sum() - log_z
        if self.factorized:
            covariance = (-2 * halves - means**2)[..., None] * self.root[None, None]
        else:
            covariance = -2 * symmetric(halves) - means[..., None] * means[..., None, :]
        # The wild sites of a step that overshot can round to nonsense, which must not count.
        sound = (divergence > -1) & (jnp.diagonal(covariance, 0, 2, 3) > -1e-3).all()
        divergence = jnp.where(sound, divergence, jnp.inf)
        return GPMoments(means.T, stacks.packed(covariance.T), divergence[None], gradient)

    def _log_normalizer(self, log_timescales: Array, shifts: Latents, precisions: Array) -> Array:
        def of_latents(log_timescales: Array, shifts: Latents, precisions: Array) -> Array:
            timescales, evidence = (
                jnp.exp(log_timescales),
                Evidence(shifts, precisions, self.in_trial),
            )
            if (num_bins := shifts.shape[1]) <= _DENSE_BINS and shifts[0].size <= _DENSE_SIZE:
                return dense.log_normalizer(kernel_matrices(timescales, num_bins), evidence)
            return log_normalizer(timescales, evidence)

        if not self.factorized:
            return of_latents(log_timescales, shifts, precisions)
        each = log_timescales[:, None], shifts[..., None], precisions[..., None, None]
        return jax.vmap(of_latents, (0, 2, 2))(*each).sum()

    def _decoupled(self, shifts: Latents, precisions: Array) -> tuple[Latents, Latents]:
        """Sites with only the diagonal D of each precision, and the same posterior mean.

        That mean is Σ s, where Σ is the covariance under D, so s + (precisions − D) Σ s = shifts.
        """
        diagonal, coupling = (
            jnp.diagonal(precisions, 0, 2, 3),
            precisions * (1 - self.root[None, None]),
        )
        means_under = jax.grad(
            partial(self._log_normalizer, jnp.log(self.timescales), precisions=diagonal)
        )
        _, covariance_times = jax.linearize(means_under, jnp.zeros_like(shifts))

        def operator(flat: Array) -> Array:
            means = covariance_times(flat.reshape(shifts.shape))
            return flat + (coupling * means[..., None, :]).sum(-1).ravel()

        return krylov.solve(operator, shifts.ravel(), memory=20)[0].reshape(shifts.shape), diagonal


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
