"""The prior times a Gaussian site in each bin, exactly or with the latents taken as independent."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.latents.gaussian_process import inference
from jaxneuro.latents.gaussian_process.filtering import Evidence, Latents
from jaxneuro.latents.gaussian_process.kernel import kernel_matrices
from jaxneuro.numerics import krylov, stacks
from jaxneuro.numerics.linear import symmetric

type Timescales = Float[Array, " latent"]


class GPPosterior(NamedTuple):
    """`divergence` is from the prior. `gradient` is E[log p(latents)]'s in the log timescales."""

    mean: Latents
    covariance: Float[Array, "trial time latent latent"]
    divergence: Float[Array, ""]
    gradient: Float[Array, " latent"]


def exact(timescales: Timescales, evidence: Evidence) -> GPPosterior:
    """With Z the prior expectation of the sites, the posterior is prior × sites / Z.

    So KL = E[log sites] − log Z. The gradient of log Z is E[x] in a shift, and −½ E[x xᵀ] in a
    precision.
    """
    shifts, precisions, in_trial, _ = evidence

    def log_normalizer(logs: Timescales, shifts: Latents, precisions: Array) -> Array:
        return inference.log_normalizer(jnp.exp(logs), Evidence(shifts, precisions, in_trial))

    log_z, (gradient, mean, halves) = jax.value_and_grad(log_normalizer, (0, 1, 2))(
        jnp.log(timescales), shifts, precisions
    )
    covariance = -2 * symmetric(halves) - mean[..., None] * mean[..., None, :]
    divergence = (shifts * mean).sum() + (precisions * halves).sum() - log_z
    return GPPosterior(mean, covariance, divergence, gradient)


def factorized(timescales: Timescales, evidence: Evidence) -> GPPosterior:
    """The best posterior under which the latents are independent. Its mean is the exact one.

    Each latent keeps its diagonal entry D of the precisions. With Σ the covariance under D, the
    mean is Σ s, where s + (precisions − D) Σ s = shifts.
    """
    shifts, precisions, in_trial, _ = evidence
    identity, diagonal = jnp.eye(len(timescales))[None, None], jnp.diagonal(precisions, 0, 2, 3)
    route = _by_matrices if inference.is_short(in_trial.shape[1], 1, by_bin=True) else _by_filters
    covariance_times, posterior_at = route(timescales, diagonal, in_trial)
    coupling = precisions * (1 - identity)

    def operator(flat: Array) -> Array:
        mean = covariance_times(flat.reshape(shifts.shape))
        return flat + (coupling @ mean[..., None]).ravel()

    solution, _ = krylov.solve(operator, shifts.ravel(), memory=20)
    posterior = posterior_at(solution.reshape(shifts.shape))
    return posterior._replace(covariance=posterior.covariance[..., None] * identity)


def independence_cost(
    timescales: Timescales,
    precision: Float[Array, "latent latent"],
    in_trial: Bool[Array, "trial time"],
) -> Float[Array, ""]:
    """KL(factorized ‖ exact), where every bin has this precision."""
    shifts = jnp.zeros((*in_trial.shape, len(timescales)))
    whole, diagonal = jax.lax.map(
        lambda each: inference.log_normalizer(timescales, Evidence(shifts, each, in_trial)),
        jnp.stack([precision, jnp.diag(jnp.diagonal(precision))]),
    )
    return whole - diagonal


def _by_filters(
    timescales: Timescales, diagonal: Latents, in_trial: Bool[Array, "trial time"]
) -> tuple[Callable[[Latents], Latents], Callable[[Latents], GPPosterior]]:
    """Σ s, and the posterior with variances for its covariance, as functions of s."""

    def of_latent(timescale: Array, shifts: Array, precisions: Array) -> GPPosterior:
        return exact(
            timescale[None], Evidence(shifts[..., None], precisions[..., None, None], in_trial)
        )

    def posterior_at(shifts: Latents) -> GPPosterior:
        each = jax.vmap(of_latent, (0, 2, 2), -1)(timescales, shifts, diagonal)
        variances = each.covariance[:, :, 0, 0]
        return GPPosterior(each.mean[:, :, 0], variances, each.divergence.sum(), each.gradient[0])

    return jax.linearize(lambda shifts: posterior_at(shifts).mean, 0 * diagonal)[1], posterior_at


def _by_matrices(
    timescales: Timescales, diagonal: Latents, in_trial: Bool[Array, "trial time"]
) -> tuple[Callable[[Latents], Latents], Callable[[Latents], GPPosterior]]:
    """The same. With W = √D and B = I + W K W, Σ = K − K W B⁻¹ W K = K W B⁻¹ W⁻¹."""
    num_bins = in_trial.shape[1]
    kernels, changes = jax.jvp(
        partial(kernel_matrices, num_bins=num_bins), (timescales,), (timescales,)
    )
    roots = jnp.sqrt(diagonal + jnp.finfo(diagonal.dtype).eps ** 2).transpose(1, 2, 0)
    products = roots[:, None] * roots[None]
    system = jax.lax.collapse(products * kernels.transpose(1, 2, 0)[..., None], 2)
    inverse, log_determinants = stacks.inverse_and_log_determinant(
        system + stacks.identity_like(system)
    )

    def weighted(shifts: Latents) -> Float[Array, "latent trial time"]:
        """K⁻¹ Σ s."""
        scaled = jax.lax.collapse(shifts.transpose(1, 2, 0) / roots, 1)
        return (roots * stacks.applied(inverse, scaled).reshape(roots.shape)).transpose(1, 2, 0)

    def covariance_times(shifts: Latents) -> Latents:
        return (weighted(shifts) @ kernels).transpose(1, 2, 0)

    def posterior_at(shifts: Latents) -> GPPosterior:
        weights, mean = weighted(shifts), covariance_times(shifts)
        explaining = products * inverse.reshape(products.shape)
        pairs = kernels[..., None] * kernels[:, :, None]
        variances = 1 - jnp.einsum("ltsu,sulb->btl", pairs, explaining)
        terms = weights.transpose(1, 2, 0) * mean - diagonal * variances
        by_kernel = weights.mT @ weights - explaining.sum(-1).transpose(2, 0, 1)
        divergence = (terms.sum() + log_determinants.sum()) / 2
        return GPPosterior(mean, variances, divergence, (by_kernel * changes).sum((1, 2)) / 2)

    return covariance_times, posterior_at
