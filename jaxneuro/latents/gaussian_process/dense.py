"""Short trials, by one Cholesky factor of size latents × bins.

With W Wᵀ the precision, the whitened observations have covariance I + Wᵀ K W, which is well
conditioned. In time-major order the factor's leading blocks are those of every shorter trial.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from jaxneuro.latents.gaussian_process.filtering import Evidence
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.numerics.tracing import full_precision

type Kernels = Float[Array, "latent time time"]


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
    shifts, precision, in_trial = evidence
    num_trials, num_bins, size = shifts.shape
    # A rounding's worth of precision lets latents that nothing observes be whitened too.
    eps = jnp.finfo(precision.dtype).eps
    root = jnp.linalg.cholesky(precision + eps * jnp.diag(size * jnp.diagonal(precision) + eps))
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
