"""Awkward sequences: very short, very slow, with one pulse, or with forbidden transitions."""

import jax
import numpy as np
import pytest
from cases import BIN_WIDTH, CASES, SHAPE, Recording, assert_close, gpfa_truth, plds_truth
from scipy import linalg

import jaxneuro as jn


def dense_plds_posterior(params, counts, inputs, method):
    """One trial's mode or best Gaussian, from the conditions that define it."""
    params, num_bins = jax.tree.map(np.float64, params), len(counts)
    response = linalg.inv(np.eye(2 * num_bins) - np.kron(np.eye(num_bins, k=-1), params.dynamics))
    noise = linalg.block_diag(params.initial_covariance, *[params.dynamics_noise] * (num_bins - 1))
    drive = inputs @ params.input_weights.T
    drive[0] += params.initial_mean
    center, precision = response @ drive.ravel(), linalg.inv(response @ noise @ response.T)
    readout, offset = np.kron(np.eye(num_bins), params.loadings), np.tile(params.offset, num_bins)
    mean, covariance = center, 0 * precision
    for _ in range(200):
        spread = np.diag(readout @ covariance @ readout.T) * (method == "variational")
        means = BIN_WIDTH * np.exp(readout @ mean + offset + spread / 2)
        covariance = linalg.inv(precision + readout.T * means @ readout)
        slope = readout.T @ (counts.ravel() - means) - precision @ (mean - center)
        mean = mean + covariance @ slope / 2
    return mean.reshape(-1, 2), np.einsum("titj->tij", covariance.reshape(num_bins, 2, num_bins, 2))


@pytest.mark.xdist_group("plds")
@pytest.mark.parametrize("method", ["variational", "laplace"])
def test_plds_trials_of_1_2_and_3_bins_equal_a_dense_gaussian(method):
    counts = np.random.default_rng(0).poisson(3.0, SHAPE).astype(float)
    recording = Recording(counts, lengths=np.resize([1, 2, 3], SHAPE[0]))
    posterior = jax.device_get(jn.PLDS(2, method).infer(plds_truth(), recording.trials()))
    for trial, length in enumerate(recording.lengths[:6]):
        bins = np.s_[trial, :length]
        exact = dense_plds_posterior(plds_truth(), counts[bins], recording.inputs[bins], method)
        assert_close((posterior.mean[bins], posterior.covariance[bins]), exact, atol=1e-3)


@pytest.mark.slow
@pytest.mark.xdist_group("gpfa")
def test_gpfa_covariances_factorise_with_slow_latents_and_noise_1e_6_over_10_000_bins():
    truth, model = gpfa_truth(), jn.GPFA(2)
    timescales = BIN_WIDTH * np.array([100.0, 1000])
    arrays = truth.loadings, truth.offset, np.full(6, 1e-6), timescales
    params = jn.GPFAParams(*arrays, bin_width=BIN_WIDTH)
    like = jn.trials(np.zeros((10_000, 6)), bin_width=BIN_WIDTH)
    latents, data = model.sample(params, key=jax.random.key(0), like=like)
    posterior = jax.device_get(model.infer(params, data))
    assert_close(posterior.covariance, posterior.covariance.mT, rtol=1e-6)
    root = np.linalg.cholesky(posterior.covariance)
    errors = np.linalg.solve(root, (posterior.mean - np.asarray(latents))[..., None])
    assert (errors**2).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=pytest.mark.xdist_group(case.name))
        for case in CASES
        if case.name in ("glm", "plds", "lfads")
    ],
)
def test_samples_and_predictions_both_jump_at_the_bin_of_a_pulse(case):
    quiet = Recording(np.zeros(SHAPE), inputs=np.zeros((*SHAPE[:2], 2)))
    pulsed = quiet._replace(inputs=quiet.inputs + [5.0, 0] * (np.arange(50) == 20)[:, None])
    counts, expected = [], []
    for recording in (quiet, pulsed):
        _, data = case.model.sample(case.truth(), key=jax.random.key(0), like=recording.trials())
        counts.append(np.asarray(data.counts))
        expected.append(np.asarray(case.model.predict(case.truth(), data)))
    assert np.flatnonzero((counts[0] != counts[1]).any((0, 2)))[0] == 20
    effect = np.abs(np.log(expected[1] / expected[0]).mean(0)).sum(-1)
    assert np.diff(effect, prepend=0).argmax() == 20


@pytest.mark.slow
@pytest.mark.xdist_group("hmm")
def test_the_gradient_of_a_fit_with_hard_zeros_matches_finite_differences(float64):
    transitions = np.array([[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1]])
    truth = jn.HMMParams([[0.5, 2], [3, 1], [4, 6]], [1.0, 0, 0], transitions)
    like = jn.trials(np.zeros((200, 12, 2)))
    _, data = jn.PoissonHMM(3).sample(truth, key=jax.random.key(0), like=like)

    @jax.jit
    @jax.value_and_grad
    def summary(concentration):
        params = jn.fit(jn.PoissonHMM(3, concentration=concentration), data, init=truth).params
        return params.rates.sum() + (params.transitions**2).sum()

    above, below = (float(summary(2.0 + step)[0]) for step in (1e-2, -1e-2))
    assert float(summary(2.0)[1]) == pytest.approx((above - below) / 2e-2, rel=1e-3)
