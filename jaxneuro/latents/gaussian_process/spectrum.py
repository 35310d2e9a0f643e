"""The prior frequency by frequency, where the latents' covariance is diagonal.

Ignoring the ends of trials makes this approximate, so it never enters the likelihood or the
posterior. It shapes the search's steps, and sizes the uncertainty in the Poisson readout.
"""

import math
from collections.abc import Callable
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
        derivative: Its derivative in the log timescale.
        gain: loadingsᵀ (the observations' spectral density)⁻¹ loadings.
    """

    power: Float[Array, "frequency latent"]
    derivative: Float[Array, "frequency latent"]
    gain: Float[Array, "frequency latent latent"]

    def explained(self) -> Square:
        """The covariance of the posterior mean, which is the identity less the posterior's."""
        return _integral(self.power[:, :, None] * self.gain * self.power[:, None])

    def information(self) -> Float[Array, "parameter parameter"]:
        """The Fisher information per bin in A, of loadings @ (I + A), and in the log timescales."""
        power, derivative, gain = self
        size, widths = power.shape[1], jnp.asarray(_WIDTHS, power.dtype)
        right = gain * power[:, None]
        mixing = jnp.einsum("w,wik,wjl->ijkl", widths, gain, power[:, :, None] * right)
        mixing += jnp.einsum("w,wil,wkj->ijkl", widths, right, right)
        cross = jnp.einsum("w,wik,wkj->ijk", widths, gain * derivative[:, None], right).reshape(
            -1, size
        )
        of_timescales = _integral(derivative[:, :, None] * gain**2 * derivative[:, None]) / 2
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
    power, derivative = jax.jvp(power_of, (logs,), (jnp.ones_like(logs),))
    systems = jnp.eye(len(logs))[None] + precision[None] * power[:, None]
    return Spectrum(power, derivative, jnp.linalg.inv(systems) @ precision)


def loading_scoring(
    loadings: Float[Array, "neuron latent"],
    timescales: Float[Array, " latent"],
    information: Float[Array, " neuron"],
    num_bins: Array,
    duration: Array,
    steepness: tuple[Array, Array],
) -> tuple[Callable[[Array, Array, Array], tuple[Array, Array, Array]], Square]:
    """About the inverse Fisher information in loadings, offsets and log timescales.

    EM creeps because mixing the latents barely changes the likelihood. This knows that, and takes
    long steps there. It also gives the spectrum's `explained`.

    Args:
        information: Each neuron's, about its linear predictor in a bin.
        steepness: The present gradients in loadings and log timescales, which damp the step.
    """
    precision, identity = loadings.T @ (loadings * information[:, None]), jnp.eye(len(timescales))
    spectrum = spectrum_of(timescales, precision, duration)
    explained, joint = spectrum.explained(), num_bins * spectrum.information()

    def within_span(of_loadings: Array, of_timescales: Array) -> Array:
        return jnp.concatenate([(loadings.T @ of_loadings).ravel(), of_timescales])

    damping = 1 + 0.2 * jnp.sqrt(1 + (within_span(*steepness) ** 2).sum())
    factor = jnp.linalg.cholesky(joint + jnp.diag(damping + 1e-5 * jnp.diagonal(joint)))
    to_latents, by_latent = jnp.linalg.inv(
        jnp.stack([precision, explained]) + 0.01 * identity[None]
    )

    def apply(
        of_loadings: Array, of_offset: Array, of_timescales: Array
    ) -> tuple[Array, Array, Array]:
        natural = jax.scipy.linalg.cho_solve(
            (factor, True), within_span(of_loadings, of_timescales)
        )
        mixing, log_timescales = jnp.split(natural, [identity.size])
        outside = of_loadings / information[:, None] - loadings @ (
            to_latents @ (loadings.T @ of_loadings)
        )
        drift = loadings @ (spectrum.power[0] * (of_offset @ loadings))
        return (
            loadings @ mixing.reshape(identity.shape) + outside @ by_latent / num_bins,
            (of_offset / information + drift) / num_bins,
            log_timescales,
        )

    return apply, explained


def _integral(values: Float[Array, "frequency *rest"]) -> Float[Array, "*rest"]:
    return jnp.tensordot(jnp.asarray(_WIDTHS, values.dtype), values, 1)
