"""GPFA frequency by frequency, where the latents' covariance is diagonal.

Ignoring the ends of trials makes this approximate, so it never enters the likelihood or the
posterior. It shapes the search's steps, and sizes the uncertainty in the Poisson readout.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxneuro.latents.gaussian_process.kernel import WHITE

type Square = Float[Array, "latent latent"]

# Midpoints that crowd towards zero, where slow latents have all their power.
_GRID = (np.arange(32) + 0.5) / 32
_FREQUENCIES, _WIDTHS = math.pi * _GRID**4, _GRID**3 / (_GRID**3).sum()


class Spectrum(NamedTuple):
    """
    Attributes:
        power: Each latent's spectral density.
        slope: Its derivative in the log timescale.
        gain: loadingsᵀ (the observations' spectral density)⁻¹ loadings.
    """

    power: Float[Array, "frequency latent"]
    slope: Float[Array, "frequency latent"]
    gain: Float[Array, "frequency latent latent"]

    def explained(self) -> Square:
        """The covariance of the posterior mean, which is the identity less the posterior's."""
        return _integral(self.power[:, :, None] * self.gain * self.power[:, None])

    def information(self) -> Float[Array, "parameter parameter"]:
        """The Fisher information per bin in A, of loadings @ (I + A), and in the log timescales."""
        power, slope, gain = self
        size, widths = power.shape[1], jnp.asarray(_WIDTHS, power.dtype)
        right = gain * power[:, None]
        mixing = jnp.einsum("w,wik,wjl->ijkl", widths, gain, power[:, :, None] * right)
        mixing += jnp.einsum("w,wil,wkj->ijkl", widths, right, right)
        cross = jnp.einsum("w,wik,wkj->ijk", widths, gain * slope[:, None], right).reshape(-1, size)
        of_timescales = _integral(slope[:, :, None] * gain**2 * slope[:, None]) / 2
        return jnp.block([[mixing.reshape(size**2, -1), cross], [cross.T, of_timescales]])


def spectrum_of(
    timescales: Float[Array, " latent"], precision: Square, duration: Array | float = math.inf
) -> Spectrum:
    """`timescales` and a trial's `duration` are in bins. No latent can look slower than a trial."""

    def power_of(log_timescales: Array) -> Array:
        widths = jnp.exp(-2 * log_timescales) + 2 * math.pi / duration**2
        aliases = _FREQUENCIES[:, None, None] + 2 * math.pi * np.arange(-2, 3)[:, None]
        shape = jnp.exp(-jnp.asarray(aliases**2, widths.dtype) / (2 * widths[None, None])).sum(1)
        return WHITE + (1 - WHITE) * shape / _integral(shape)[None]

    logs = jnp.log(jnp.clip(timescales, 0.3, 1e5))
    power, slope = jax.jvp(power_of, (logs,), (jnp.ones_like(logs),))
    systems = jnp.eye(len(logs))[None] + precision[None] * power[:, None]
    return Spectrum(power, slope, jnp.linalg.inv(systems) @ precision)


def _integral(values: Float[Array, "frequency *rest"]) -> Float[Array, "*rest"]:
    return jnp.tensordot(jnp.asarray(_WIDTHS, values.dtype), values, 1)
