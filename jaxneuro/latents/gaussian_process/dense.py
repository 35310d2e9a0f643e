"""Short trials, by one Cholesky factor of size latents × bins.

With W Wᵀ the precision, the whitened observations have covariance I + Wᵀ K W, which is well
conditioned. In time-major order the factor's leading blocks are those of every shorter trial.
Where each bin has its own precision, each trial needs its own factor.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from jaxneuro.latents.gaussian_process.filtering import Evidence
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.numerics.tracing import full_precision

type Kernels = Float[Array, "latent time time"]
_ENTRIES_AT_ONCE = 2**20


@jax.custom_jvp
def log_normalizer(kernels: Kernels, evidence: Evidence) -> Float[Array, ""]:
    return _value_and_gradients(kernels, evidence)[0]


@log_normalizer.defjvp
@full_precision
def _tangent(primals: tuple[Kernels, Evidence], tangents: tuple[Kernels, Evidence]) -> tuple:
    """Differentiating through the factorisation would cost several more of them."""
    value, gradients = _value_and_gradients(*primals)
    changes = (tangents[0], tangents[1].shifts, tangents[1].precision)
    return value, sum(
        (gradient * change).sum() for gradient, change in zip(gradients, changes, strict=True)
    )


def _value_and_gradients(kernels: Kernels, evidence: Evidence) -> tuple[Array, tuple[Array, ...]]:
    shifts, precision, in_trial, _ = evidence
    if precision.ndim > 2:
        return _trial_by_trial(kernels, shifts, precision)
    num_trials, num_bins, size = shifts.shape
    root = _root(precision)
    projected = jnp.einsum("lts,lij->tisj", kernels, root[:, :, None] * root[:, None])
    identity = jnp.eye(num_bins * size)
    factor = jnp.linalg.cholesky(
        identity + projected.reshape(identity.shape), symmetrize_input=False
    )
    whitener = solve_triangular(factor, jnp.kron(jnp.eye(num_bins), root.T), lower=True)

    targets = cho_solve((root, True), shifts.reshape(-1, size).T).T.reshape(num_trials, -1)
    innovations = (targets @ whitener.T) * in_trial.repeat(size, 1)
    weighted_innovations = (innovations @ whitener).reshape(shifts.shape).transpose(2, 0, 1)
    means = (weighted_innovations @ kernels).transpose(1, 2, 0)
    lasting = in_trial.sum(0, dtype=shifts.dtype)
    weights = lasting.repeat(size)
    value = (shifts * means).sum() / 2 - weights @ jnp.log(jnp.diagonal(factor))

    by_latent = whitener.reshape(-1, num_bins, size).transpose(2, 0, 1)
    of_kernels = (
        weighted_innovations.swapaxes(1, 2) @ weighted_innovations
        - (by_latent * weights[None, :, None]).swapaxes(1, 2) @ by_latent
    )
    # Bin s informs bin t in those trials that last until both.
    gains = (by_latent @ kernels).reshape(size, -1)
    both = jnp.minimum(weights[:, None], lasting[None]).reshape(1, -1)
    covariance = lasting.sum() * jnp.eye(size) - (gains * both) @ gains.T
    squares = covariance + sum_of_outer_products(means * in_trial[..., None], means)
    return value, (of_kernels / 2, means, -squares / 2)


def _trial_by_trial(kernels: Kernels, shifts: Array, precisions: Array) -> tuple[Array, tuple]:
    _, num_bins, size = shifts.shape
    identity = jnp.eye(num_bins * size)

    def of_trial(trial: tuple[Array, Array]) -> tuple[Array, ...]:
        shift, roots = trial[0], jax.vmap(_root)(trial[1])
        projected = jnp.einsum(
            "tli,ltsj->tisj", roots, kernels[..., None] * roots.swapaxes(0, 1)[:, None]
        )
        factor = jnp.linalg.cholesky(
            identity + projected.reshape(identity.shape), symmetrize_input=False
        )
        inverse = solve_triangular(factor, identity, lower=True)
        whitener = jnp.einsum("nti,tli->lnt", inverse.reshape(-1, num_bins, size), roots)
        innovations = inverse @ solve_triangular(roots, shift[..., None], lower=True).ravel()
        weighted = innovations @ whitener
        means, gains = (kernels * weighted[:, None]).sum(-1).T, whitener @ kernels
        squares = jnp.eye(size)[None] - jnp.einsum("int,jnt->tij", gains, gains)
        squares += means[:, :, None] * means[:, None]
        by_kernel = weighted[:, :, None] * weighted[:, None] - whitener.mT @ whitener
        value = (shift * means).sum() / 2 - jnp.log(jnp.diagonal(factor)).sum()
        return value, by_kernel / 2, means, -squares / 2

    # Empty trials fill the last batch, so that it needs no program of its own.
    batch_size = min(max(_ENTRIES_AT_ONCE // identity.size, 1), len(shifts))
    filler = jnp.arange(len(shifts) + -len(shifts) % batch_size)
    trials = tuple(jnp.take(each, filler, 0, fill_value=0) for each in (shifts, precisions))
    results = jax.lax.map(of_trial, trials, batch_size=batch_size)
    values, by_kernel, *by_site = (each[: len(shifts)] for each in results)
    return values.sum(), (by_kernel.sum(0), *by_site)


def _root(precision: Float[Array, "latent latent"]) -> Float[Array, "latent latent"]:
    """A rounding's worth of precision lets latents that nothing observes be whitened too."""
    eps, size = jnp.finfo(precision.dtype).eps, len(precision)
    jitter = eps * jnp.diag(size * jnp.diagonal(precision) + eps)
    return jnp.linalg.cholesky(precision + jitter)
