"""The block-tridiagonal engine, against one dense Gaussian."""

import jax
import numpy as np
import pytest
from cases import assert_close
from scipy import linalg

from jaxneuro.latents.linear_dynamics.blocks import Cut
from jaxneuro.latents.linear_dynamics.smoother import Chain, smooth
from jaxneuro.latents.linear_dynamics.stationary import stationary_covariance
from jaxneuro.numerics import stacks


def dense(dynamics, initial_root, drive, precisions, shifts):
    """The moments of one trial, from its whole precision matrix."""
    num_bins, size = shifts.shape
    whitening = np.eye(num_bins * size) - np.kron(np.eye(num_bins, k=-1), dynamics)
    whitening[:size, :size] = np.linalg.inv(initial_root)
    offset = np.concatenate([np.linalg.solve(initial_root, drive[0]), drive[1:].ravel()])
    covariance = np.linalg.inv(whitening.T @ whitening + linalg.block_diag(*precisions))
    mean = covariance @ (whitening.T @ offset + shifts.ravel())
    noise, of_noise = whitening @ mean - offset, whitening @ covariance @ whitening.T
    divergence = noise @ noise + np.trace(of_noise) - len(noise) - np.linalg.slogdet(of_noise)[1]

    def blocks(matrix, lag=0):
        cut = matrix.reshape(num_bins, size, num_bins, size)
        return cut[np.arange(lag, num_bins), :, np.arange(num_bins - lag)]

    resolved = np.eye(size) - blocks(of_noise)
    return {
        "mean": mean.reshape(-1, size),
        "covariance": blocks(covariance),
        "lagged": blocks(covariance, 1),
        "noise": noise.reshape(-1, size),
        "divergence": divergence / 2,
        "noise_by_state": blocks(whitening @ covariance, 1).sum(0),
        "resolved": np.stack([resolved[0], resolved[1:].sum(0)]),
    }


@pytest.mark.parametrize("num_bins", [1, 2, 3, 20, 263])
def test_the_engine_matches_a_dense_solve(num_bins, float64):
    assert (Cut.of(num_bins, 2).num_blocks > 1) == (num_bins == 263)
    rng, size = np.random.default_rng(num_bins), 3
    dynamics, root = 0.45 * rng.normal(size=(size, size)), np.tril(rng.random((size, size)) + 0.5)
    drive, shifts = rng.normal(size=(2, 2, num_bins, size))
    # Sites of rank 2, and none at all in a third of the bins.
    factors = rng.normal(size=(2, num_bins, size, 2)) * (rng.random((2, num_bins, 1, 1)) > 0.3)
    precisions = factors @ factors.mT
    found = jax.jit(smooth)(
        Chain(dynamics, root[..., None], drive.T), stacks.packed(precisions.T), shifts.T
    )

    trials = [dense(dynamics, root, *each) for each in zip(drive, precisions, shifts, strict=True)]
    exact = {name: np.stack([trial[name] for trial in trials]) for name in trials[0]}
    assert_close(found.mean.T, exact["mean"], atol=1e-9)
    assert_close(stacks.unpacked(found.covariance).T, exact["covariance"], atol=1e-9)
    assert_close(found.lagged[:, :, :-1].T.mT, exact["lagged"], atol=1e-9)
    assert_close(found.noise.T, exact["noise"], atol=1e-9)
    assert_close(found.divergence, exact["divergence"], rtol=1e-9)
    assert_close(found.noise_by_state, exact["noise_by_state"].sum(0), atol=1e-8)
    assert_close(found.resolved, exact["resolved"].sum(0), atol=1e-8)


def test_an_accelerator_takes_about_the_root_of_the_bins_in_sequence(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert Cut.of(1_000_000, 4).num_blocks == 1000
    assert Cut.of(1000, 5000).num_blocks == 1


def test_the_stationary_covariance_matches_scipy_and_reports_instability(float64):
    dynamics, noise = np.array([[0.9999, 0.5], [0, -0.7]]), np.array([[2.0, 0.3], [0.3, 1]])
    covariance, stable = stationary_covariance(dynamics, noise)
    assert stable
    assert_close(covariance, linalg.solve_discrete_lyapunov(dynamics, noise), rtol=1e-9)
    assert not stationary_covariance(1.001 * dynamics, noise)[1]
    assert not stationary_covariance(np.eye(2), noise)[1]
