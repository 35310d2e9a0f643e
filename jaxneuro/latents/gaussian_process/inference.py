"""The normaliser and the posterior moments.

Gaussian observations of the latents x contribute exp(shiftᵀ x − ½ xᵀ precision x) in each bin.
The log normaliser is the log of that factor's prior expectation. Its derivatives are the posterior
moments, so no smoother is needed: E[x] for a shift, and −½ E[x xᵀ] for a precision.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.data.folding import Links
from jaxneuro.latents.gaussian_process import dense, filtering
from jaxneuro.latents.gaussian_process.filtering import Evidence, Latents
from jaxneuro.latents.gaussian_process.kernel import kernel_matrices, state_change


def is_short(num_bins: int, num_latents: int, by_bin: bool = False) -> bool:
    """Whether a dense factor beats the filter. Precisions `by_bin` need one for each trial."""
    most_bins, most_size = (64, 640) if by_bin else (128, 1200)
    return num_bins <= most_bins and num_bins * num_latents <= most_size


def log_normalizer(timescales: Float[Array, " latent"], evidence: Evidence) -> Float[Array, ""]:
    """Summed over the trials, by the cheapest route. All routes agree to rounding."""
    num_trials, num_bins, num_latents = evidence.shifts.shape
    if (links := evidence.links) is not None:
        return _of_rows(timescales, evidence, links)
    if is_short(num_bins, num_latents, by_bin := evidence.precision.ndim > 2):
        return dense.log_normalizer(kernel_matrices(timescales, num_bins), evidence)
    if by_bin:
        return filtering.bin_by_bin(state_change(timescales), evidence)
    if num_bins <= 64 * max(num_trials, 4):
        return filtering.all_trials(state_change(timescales), evidence)
    return filtering.by_segments(timescales, evidence, math.isqrt(4 * num_trials * num_bins))


def _of_rows(timescales: Array, evidence: Evidence, links: Links) -> Float[Array, ""]:
    """Rows that are whole trials need no joining, which is the dear part."""
    shifts, precision, in_trial, _ = evidence
    edge, total = links.num_linked, jnp.zeros(())
    if edge:
        links = jax.tree.map(lambda rows: rows[:edge], links)
        linked = Evidence(shifts[:edge], precision, in_trial[:edge], links)
        total += filtering.by_segments(timescales, linked, shifts.shape[1])
    if edge < len(shifts):
        total += log_normalizer(timescales, Evidence(shifts[edge:], precision, in_trial[edge:]))
    return total


def posterior_moments(timescales: Array, evidence: Evidence) -> tuple[Array, Latents, Array]:
    """The log normaliser, E[x], and E[x xᵀ] summed over the bins that share each precision."""

    def of_evidence(shifts: Latents, precision: Array) -> Array:
        return log_normalizer(timescales, evidence._replace(shifts=shifts, precision=precision))

    value, (means, gradient) = jax.value_and_grad(of_evidence, (0, 1))(*evidence[:2])
    return value, means, -(gradient + gradient.swapaxes(-1, -2))


def marginal_covariances(
    timescales: Array, evidence: Evidence
) -> Float[Array, "trial time latent latent"]:
    """With no shifts the posterior mean is zero, so second moments are covariances."""
    shifts, precision, in_trial, _ = evidence
    if precision.ndim == 2:
        precision = precision[None, None] * in_trial[..., None, None]
    return posterior_moments(timescales, Evidence(jnp.zeros_like(shifts), precision, in_trial))[2]
