"""Approximate inverse curvatures of the objective, which turn its slope into a step.

EM's is that of the complete data, as though the latents had been seen. It takes tiny steps where
the spikes say little about the noise. The Fisher information of the spikes alone knows better.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Complex, Float

from jaxneuro.latents.linear_dynamics.stationary import stationary_covariance
from jaxneuro.models.gamma_poisson import DEFAULT_RATE
from jaxneuro.models.plds.bound import Change, Evaluation, Training
from jaxneuro.models.plds.params import Square
from jaxneuro.numerics import stacks
from jaxneuro.numerics.densities import positive
from jaxneuro.numerics.linear import inverse_factor, symmetric

# Crowded towards zero, where slow latents have their power.
_EDGES = np.pi * np.linspace(0, 1, 25) ** 3


def readout_scoring(
    at: Evaluation, training: Training, products: Float[Array, "latent+1 latent+1 neuron"]
) -> Callable[[Array], Array]:
    """A Newton step for each neuron, given its sum of expected count × [x, 1] [x, 1]ᵀ."""
    params, size = at.params, len(at.model.root)
    stationary = stationary_covariance(at.model.chain.dynamics, jnp.eye(size))[0]
    curvature = products + block_diag(training.prior.loading_precision * stationary, 0.0)[..., None]
    # Far below its optimum, the curvature of exp says little about how far a neuron should move.
    caution = DEFAULT_RATE * jnp.exp(params.offset) + abs(at.slope.readout[:, -1])
    curvature = restricted(curvature.at[-1, -1].add(caution), training.free(params).readout.T)
    inverse, _ = stacks.inverse_and_log_determinant(curvature)
    to_loadings = block_diag(at.model.inverse_root, 1.0)
    return lambda slope: stacks.applied(inverse, to_loadings @ slope.T).T @ to_loadings


def _pooled_products(at: Evaluation) -> Float[Array, "latent+1 latent+1 neuron"]:
    """Of the posterior means. Each neuron has its own weighted mean, and all share one spread."""
    regressors = at.regressors
    sums, weights = stacks.summed_outer(regressors, at.expected), at.expected.sum(0, keepdims=True)
    centered = regressors - (sums.sum(1) / sums[-1].sum())[:, None, None]
    spread = stacks.summed_outer(centered * weights, centered) / sums[-1].sum()
    totals = positive(sums[-1])[None, None]
    return sums[:, None] * sums[None] / totals + spread[..., None] * totals


def fisher_scoring(at: Evaluation, training: Training) -> Callable[[Change], Change]:
    """Treats the sites as constant in time, and the trials as stationary."""
    dynamics, slope, free = at.model.chain.dynamics, at.slope, training.free(at.params)
    size, identity, in_trial = len(dynamics), jnp.eye(len(dynamics)), training.in_trial
    num_trials, num_bins = in_trial[:, 0].sum(), in_trial.sum()
    num_steps, pseudo_counts = num_bins - num_trials, training.prior.pseudo_counts
    loadings = at.model.emissions.loadings
    precision = loadings.T @ (loadings * at.expected.sum((1, 2))[:, None]) / num_bins
    resolved, response = _spectra(dynamics, precision, num_trials / num_bins)
    resolved_at_rest = symmetric(resolved[0].real)

    weights = num_steps * jnp.asarray(np.diff(_EDGES) / np.pi)[:, None, None]
    crossed = response @ resolved
    power = crossed @ response.conj().mT

    def integral(left: Array, right: Array, indices: str) -> Array:
        return jnp.einsum(f"{indices}->ijkl", weights * left, right).real

    # Transients and sharp peaks give the latents more power than the grid of frequencies finds.
    earlier = at.moments.mean[:, :-1] * in_trial[:, 1:]
    values, vectors = jnp.linalg.eigh(
        stacks.summed_outer(earlier, earlier) - (weights * power).real.sum(0)
    )
    stationary = stationary_covariance(dynamics, identity)[0]
    damping = 1 + pseudo_counts + 0.3 * jnp.linalg.norm(slope.dynamics_noise)
    of_dynamics = integral(resolved, power, "wki,wjl") + integral(crossed, crossed, "wjk,wli")
    of_dynamics = of_dynamics.reshape(size**2, -1) + jnp.kron(damping * identity, stationary)
    of_dynamics += 2 * jnp.kron(
        resolved_at_rest, vectors * jnp.maximum(values, 0)[None] @ vectors.T
    )
    of_both = symmetric(integral(resolved, crossed, "wli,wjk")).reshape(size**2, -1)
    of_noise = symmetric(integral(resolved, resolved, "wli,wjk")).reshape(size**2, -1) / 2
    information = jnp.block(
        [[of_dynamics, of_both], [of_both.T, of_noise + damping * jnp.eye(size**2)]]
    )
    information += 1e-5 * jnp.diag(jnp.diagonal(information))
    is_free = jnp.concatenate([free.dynamics.ravel(), free.dynamics_noise.ravel()])
    factor = inverse_factor(restricted(information, is_free))

    of_drive = jnp.linalg.inv(resolved_at_rest + identity / jnp.sqrt(num_bins))
    of_start = jnp.linalg.inv(
        at.moments.resolved[0] / num_trials + jnp.sqrt((1 + pseudo_counts) / num_trials) * identity
    )
    regressors = jnp.concatenate([in_trial, training.observations.inputs])
    products = stacks.summed_outer(regressors, regressors)
    products += jnp.diag(
        jnp.append(1, training.prior.input_precision) + 1e-4 * jnp.diagonal(products)
    )
    by_regressor = jnp.linalg.inv(restricted(products, free.drive[0]))
    readout = readout_scoring(at, training, _pooled_products(at))

    def apply(slope: Change) -> Change:
        joint = jnp.stack([slope.dynamics, slope.dynamics_noise])
        joint = (factor @ joint.ravel() @ factor).reshape(joint.shape)
        return Change(
            joint[0],
            of_drive @ slope.drive @ by_regressor,
            symmetric(joint[1]),
            of_start @ slope.initial_mean / num_trials,
            2 * of_start @ slope.initial_covariance @ of_start / num_trials,
            readout(slope.readout),
        )

    return apply


def _spectra(
    dynamics: Square, precision: Square, resolution: Array
) -> tuple[Complex[Array, "frequency latent latent"], Complex[Array, "frequency latent latent"]]:
    """The share of the noise that the spikes resolve, and the response of the state before it.

    Each peak is widened to what the grid, and trials of this length, can resolve.
    """
    delay = jnp.exp(-0.5j * (_EDGES[1:] + _EDGES[:-1]))[:, None, None]
    discount = jnp.exp(-jnp.maximum(np.diff(_EDGES) / 4, resolution / 2))[:, None, None]
    whitening = jnp.eye(len(dynamics))[None] - discount * delay * dynamics[None]
    adjoint = whitening.conj().mT
    posterior, response = jnp.linalg.inv(
        jnp.stack([adjoint @ whitening + precision[None], whitening])
    )
    resolved = whitening @ posterior @ precision @ response
    return (resolved + resolved.conj().mT) / 2, delay * response


def restricted(
    curvature: Float[Array, "size size *stack"], free: Float[Array, "size *stack"]
) -> Array:
    """Uncouple the coordinates that may not change. Their slope is zero, so their step will be."""
    identity = jnp.eye(len(free)).reshape(len(free), len(free), *[1] * (free.ndim - 1))
    return jnp.where(free[:, None] * free[None] == 1, curvature, identity)
