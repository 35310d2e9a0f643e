"""Approximate inverse curvatures in the dynamics, which turn a gradient into a step.

EM's is that of the complete data, as though the latents had been seen. It takes tiny steps where
the spikes say little about the noise. The Fisher information of the spikes alone knows better.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from jaxneuro.latents.linear_dynamics.prior import DynamicsChange
from jaxneuro.latents.linear_dynamics.smoother import Chain, Moments
from jaxneuro.latents.linear_dynamics.stationary import Square
from jaxneuro.numerics import stacks
from jaxneuro.numerics.linear import definite_inverse, restricted, symmetric

# Crowded towards zero, where slow latents have their power.
_EDGES = np.pi * np.linspace(0, 1, 25) ** 3


class DynamicsData(NamedTuple):
    """What the dynamics are fitted to, beside the latents, and the strength of their prior."""

    inputs: Float[Array, "feature time trial"]
    in_trial: Float[Array, "1 time trial"]
    pseudo_counts: Float[Array, ""]
    input_precision: Float[Array, " feature"]
    duration: Float[Array, ""]


def complete_data_step(
    moments: Moments, gradient: DynamicsChange, free: DynamicsChange, data: DynamicsData
) -> tuple[DynamicsChange, Array]:
    """EM's step, and the expected products of what a transition regresses on: state and inputs."""
    size, in_trial = len(gradient.dynamics), data.in_trial
    regressors = jnp.concatenate([moments.mean[:, :-1], data.inputs[:, 1:]]) * in_trial[:, 1:]
    spread = stacks.unpacked((moments.covariance[:, :-1] * in_trial[:, 1:]).sum((1, 2)))
    products = stacks.summed_outer(regressors, regressors).at[:size, :size].add(spread)
    ridge = jnp.append(jnp.ones(size), data.input_precision) + 1e-5 * jnp.diagonal(products)
    is_free = jnp.append(free.dynamics[0], free.drive[0, 1:])
    rows = jnp.hstack([gradient.dynamics, gradient.drive[:, 1:]])
    weights = jnp.linalg.solve(restricted(products + jnp.diag(ridge), is_free), rows.T).T
    num_trials, num_steps = (
        1 + data.pseudo_counts + part.sum() for part in jnp.split(in_trial, [1], 1)
    )
    return DynamicsChange(
        weights[:, :size],
        jnp.pad(weights[:, size:], ((0, 0), (1, 0))),
        2 * gradient.dynamics_noise / num_steps,
        gradient.initial_mean / num_trials,
        2 * gradient.initial_covariance / num_trials,
    ), products


def expected_rise(
    chain: Chain,
    moments: Moments,
    gradient: DynamicsChange,
    step: DynamicsChange,
    products: Array,
    data: DynamicsData,
) -> Float[Array, ""]:
    """What a step adds to E[log p(latents)], exactly, given that one's `gradient`."""
    first, later, (inputs, in_trial, *_) = moments.noise[:, 0], moments.noise[:, 1:], data

    def of_noise(change: Square, excess: Square, shifted: Square, count: Array) -> Array:
        """Σ E[w wᵀ] = count × I + excess grows by `shifted`, and the covariance by `change`."""
        growth = change + change @ change / 2
        values, inverse = jnp.linalg.eigvalsh(growth), jnp.linalg.inv(jnp.eye(len(growth)) + growth)
        of_count = count * (values / (1 + values) - jnp.log1p(values)).sum()
        return (of_count + (inverse @ growth * excess).sum() - (inverse * shifted).sum()) / 2

    weights = jnp.hstack([step.dynamics, step.drive[:, 1:]])
    by_regressor = jnp.hstack([gradient.dynamics, stacks.summed_outer(later, inputs[:, 1:])])
    shifted = weights @ (products @ weights.T - 2 * by_regressor.T)
    total = of_noise(
        step.dynamics_noise, 2 * gradient.dynamics_noise, shifted, in_trial[:, 1:].sum()
    )
    pushes = jnp.linalg.solve(chain.initial_root[..., 0], step.drive[:, 1:]) @ inputs[:, 0]
    pushes = (pushes + step.initial_mean[:, None]) * in_trial[:, 0]
    shifted, excess = pushes @ (pushes - 2 * first).T, 2 * gradient.initial_covariance
    return total + of_noise(step.initial_covariance, excess, shifted, in_trial[:, 0].sum())


def dynamics_scoring(
    dynamics: Square,
    stationary: Square,
    moments: Moments,
    precision: Square,
    gradient: DynamicsChange,
    free: DynamicsChange,
    data: DynamicsData,
) -> Callable[[DynamicsChange], DynamicsChange]:
    """Fisher scoring, as though each bin had sites of this `precision`, in a stationary trial.

    By Whittle's formula the information is ½ bins ∫ tr(S⁻¹ dS S⁻¹ dS′) dω / 2π, where S is the
    spectrum of the sites. Let R be `resolved` and G the `response`, from `_spectra`. Changes A in
    the dynamics and Q in the noise alter the noise's spectrum by A G + (A G)ᴴ + Q, which gives

        dynamics with dynamics    tr(R A G R Gᴴ Aᵀ) + tr(A G R A G R)
        dynamics with noise       tr(R A G R Q)
        noise with noise          ½ tr(R Q R Q).

    `crossed` is G R, and `power` is G R Gᴴ. Along the axes of the total power, all three are taken
    as diagonal. That couples only A[i, j], A[j, i] and Q[i, j], so a step costs latents³. The other
    parameters each have a block of their own.
    """
    identity, in_trial = jnp.eye(len(dynamics)), data.in_trial
    num_trials, num_bins = in_trial.sum() / data.duration, in_trial.sum()
    num_steps, pseudo_counts = num_bins - num_trials, data.pseudo_counts
    resolved, response = _spectra(dynamics, precision, 1 / data.duration)
    resolved_at_rest = symmetric(resolved[0].real)

    weights = num_steps * jnp.asarray(np.diff(_EDGES) / np.pi)
    crossed = response @ resolved
    power = crossed @ response.conj().mT
    total = jnp.tensordot(weights, power.real, 1)
    # Transients and sharp peaks give the latents more power than the grid of frequencies finds.
    earlier = moments.mean[:, :-1] * in_trial[:, 1:]
    values, vectors = jnp.linalg.eigh(stacks.summed_outer(earlier, earlier) - total)
    excess = vectors * jnp.maximum(values, 0)[None] @ vectors.T
    axes = jnp.linalg.eigh(total + excess)[1]

    def diagonals(*matrices: Array) -> Array:
        return jnp.diagonal(axes.T @ jnp.stack(matrices) @ axes, 0, -2, -1)

    spectra = diagonals(resolved, power, crossed)
    integrals = jnp.einsum("w,awi,bwj->abij", weights, spectra, spectra).real
    settled, at_rest, excess = diagonals(stationary, resolved_at_rest, excess)
    damping = 1 + pseudo_counts + 0.3 * jnp.linalg.norm(gradient.dynamics_noise)
    # A hundredth more on the diagonal keeps each pair's block definite.
    own = 1.01 * (integrals[0, 1] + damping * settled[None] + 2 * jnp.outer(at_rest, excess))
    mirrored, with_noise = integrals[2, 2], integrals[0, 2]
    information = jnp.array(
        [
            [own, mirrored, with_noise],
            [mirrored, own.T, with_noise.T],
            [with_noise, with_noise.T, 1.01 * (integrals[0, 0] + 2 * damping)],
        ]
    )
    is_free = jnp.stack([free.dynamics, free.dynamics, free.dynamics_noise]).reshape(3, -1)
    by_pair, _ = stacks.inverse_and_log_determinant(
        restricted(jax.lax.collapse(information, 2), is_free)
    )

    of_drive, of_start = definite_inverse(
        jnp.stack(
            [
                resolved_at_rest + identity / jnp.sqrt(num_bins),
                (moments.resolved[0] + jnp.sqrt((1 + pseudo_counts) * num_trials) * identity)
                / num_trials,
            ]
        )
    )
    regressors = jnp.concatenate([in_trial, data.inputs])
    products = stacks.summed_outer(regressors, regressors)
    products += jnp.diag(jnp.append(1, data.input_precision) + 1e-4 * jnp.diagonal(products))
    by_regressor = definite_inverse(restricted(products, free.drive[0]))

    def apply(gradient: DynamicsChange) -> DynamicsChange:
        joint = jnp.stack([gradient.dynamics, gradient.dynamics.T, 2 * gradient.dynamics_noise])
        joint = stacks.applied(by_pair, (axes.T @ joint @ axes).reshape(3, -1))
        joint = axes @ joint.reshape(3, *axes.shape) @ axes.T
        return DynamicsChange(
            joint[0],
            of_drive @ gradient.drive @ by_regressor,
            symmetric(joint[2]),
            of_start @ gradient.initial_mean / num_trials,
            2 * of_start @ gradient.initial_covariance @ of_start / num_trials,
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
