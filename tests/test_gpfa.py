"""GPFA against one dense Gaussian over all the entries of a trial."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from cases import BIN_WIDTH, assert_close, kernel_matrix
from scipy import linalg, stats

import jaxneuro as jn
from jaxneuro.latents.gaussian_process import filtering
from jaxneuro.latents.gaussian_process.kernel import state_change
from jaxneuro.models.gpfa.observations import transformed

MODEL = jn.GPFA(3)
_rng = np.random.default_rng(0)
ARRAYS = _rng.normal(size=(4, 3)), _rng.normal(size=4), _rng.uniform(0.3, 1, 4), [0.03, 0.4, 30.0]


def params():
    return jn.GPFAParams(*ARRAYS, bin_width=BIN_WIDTH)


def dense(values, exposure=1):
    """The log-likelihood, posterior mean and marginal covariances of one trial with NaN gaps."""
    loadings, offset, noise, timescales = ARRAYS
    num_bins, seen = len(values), ~np.isnan(values).ravel()
    prior = sum(
        np.kron(kernel_matrix(timescale, num_bins), np.diag(row))
        for timescale, row in zip(timescales, np.eye(3), strict=True)
    )
    readout = np.kron(np.eye(num_bins), loadings)[seen]
    variances = np.tile(noise, (num_bins, 1)) / exposure
    total = readout @ prior @ readout.T + np.diag(variances.ravel()[seen])
    errors, gain = (values - offset).ravel()[seen], linalg.solve(total, readout @ prior).T
    covariance = (prior - gain @ readout @ prior).reshape(num_bins, 3, num_bins, 3)
    gaussian = stats.multivariate_normal(
        cov=stats.Covariance.from_cholesky(np.linalg.cholesky(total))
    )
    return (
        gaussian.logpdf(errors),
        (gain @ errors).reshape(-1, 3),
        np.einsum("titj->tij", covariance),
    )


def trials_of(lengths, missing=None):
    rng = np.random.default_rng(1)
    trials = [1.5 * rng.normal(size=(length, 4)) for length in lengths]
    for trial in trials:
        if missing == "neurons":  # Fewer neurons remain than there are latents.
            trial[:, [0, 2]] = np.nan
        elif missing == "entries":
            trial[1:][rng.random(trial[1:].shape) < 0.3] = trial[5:9] = np.nan
    return trials, jn.trials(trials, bin_width=BIN_WIDTH, real_valued=True)


@pytest.mark.parametrize(
    ("lengths", "missing", "x64"),
    [
        ((1, 2, 3, 20), "neurons", False),
        ((20, 20), None, True),
        ((3, 140), None, False),
        ((300, 171, 2), "neurons", False),
        ((1, 2, 290), "entries", True),
    ],
    ids=["short and ragged", "short and equal", "longer", "in segments", "scattered"],
)
def test_likelihood_and_posterior_match_a_dense_gaussian(lengths, missing, x64, monkeypatch):
    if missing == "entries":  # As a large recording would be: in pieces, two trials at a time.
        monkeypatch.setattr(filtering, "_STORED_ENTRIES", 50_000)
    tolerance = 1e-7 if x64 else 1e-4
    with jax.enable_x64(x64):
        trials, data = trials_of(lengths, missing)
        found = float(MODEL.log_likelihood(params(), data))
        posterior = jax.device_get(MODEL.infer(params(), data))
    exact = [dense(trial) for trial in trials]
    assert found == pytest.approx(sum(one[0] for one in exact), rel=tolerance / 10)
    for trial, (_, mean, covariance) in enumerate(exact):
        assert_close(posterior.mean[trial, : len(mean)], mean, atol=tolerance)
        assert_close(posterior.covariance[trial, : len(mean)], covariance, atol=tolerance)


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 2e-6), (True, 1e-10)])
def test_the_linear_system_has_the_squared_exponential_covariance(x64, tolerance):
    timescales = np.array([0.1, 0.7, 12, 5000])
    with jax.enable_x64(x64):
        change = np.float64(jax.jit(state_change)(timescales))
    for lag in (1, 2, 9, 40, 3000, 12_000, 40_000):
        covariance = np.linalg.matrix_power(np.eye(len(change)) + change, lag)[:4, :4]
        assert_close(covariance, np.diag(np.exp(-((lag / timescales) ** 2) / 2)), atol=tolerance)


def test_an_em_step_is_the_closed_form_update():
    trials, data = trials_of((1, 2, 3, 20))
    stepped = MODEL.step(MODEL.resume(params(), data), data)[0].params
    _, means, covariances = zip(*map(dense, trials), strict=True)
    values, rows = np.vstack(trials), np.c_[np.vstack(means), np.ones(26)]
    squares = rows.T @ rows + linalg.block_diag(np.vstack(covariances).sum(0), 0)
    solution = linalg.solve(squares, rows.T @ values).T
    noise = np.diag(values.T @ values - solution @ rows.T @ values) / 26
    assert_close(np.c_[stepped.loadings, stepped.offset], solution, atol=1e-3)
    assert_close(stepped.noise, noise, atol=1e-3)


def test_orthonormal_trajectories_and_leaving_neurons_out():
    trials, data = trials_of((20, 20))
    loadings, offset = ARRAYS[:2]
    axes, variances = map(np.asarray, MODEL.orthonormal_loadings(params()))
    assert_close(axes.T @ axes, np.eye(3), atol=1e-5)
    assert_close(variances, np.linalg.eigvalsh(loadings.T @ loadings)[::-1], rtol=1e-5)
    shared = np.array([dense(trial)[1] for trial in trials]) @ loadings.T
    assert_close(MODEL.trajectories(params(), data) @ axes.T, shared, atol=1e-4)

    others = [[np.where(hidden, np.nan, trial) for trial in trials] for hidden in np.eye(4)]
    without = np.array([[dense(trial)[1] for trial in hidden] for hidden in others]) @ loadings.T
    reduced = [
        np.einsum("nbtn->btn", without @ axes[:, :k] @ axes[:, :k].T) + offset for k in (1, 2, 3)
    ]
    assert_close(MODEL.leave_neuron_out(params(), data, num_dimensions=2), reduced[1], atol=1e-4)
    errors = ((np.array(reduced) - trials) ** 2).sum((1, 2, 3))
    assert_close(MODEL.leave_neuron_out_errors(params(), data), errors, rtol=1e-4)


@pytest.mark.slow
def test_fast_and_slow_timescales_are_recovered_from_one_long_recording():
    rng = np.random.default_rng(2)
    arrays = rng.normal(size=(12, 3)), np.full(12, 300.0), np.full(12, 4.0), [0.2, 1.5, 20.0]
    truth = jn.GPFAParams(*arrays, bin_width=BIN_WIDTH)
    like = jn.trials(np.zeros((20_000, 12)), bin_width=BIN_WIDTH)
    _, traces = MODEL.sample(truth, key=jax.random.key(0), like=like)
    fit = jn.fit(MODEL, traces)
    assert_close(fit.params.timescales, truth.timescales, rtol=0.15)
    assert_close(fit.params.noise, truth.noise, rtol=0.05)
    assert fit.objective > MODEL.log_likelihood(truth, traces)
    assert_close(
        MODEL.predict(fit.params, traces).mean((0, 1)), traces.counts.mean((0, 1)), atol=0.1
    )


@pytest.mark.slow
def test_the_drifting_phy_session_converges_with_default_settings(recordings):
    times, clusters = (
        np.load(recordings / "phy_session" / f"spike_{name}.npy").ravel()
        for name in ("times", "clusters")
    )
    data = jn.spikes(times, clusters, sample_rate=20_000).bin(0.1)
    fit = jn.fit(MODEL, data)
    assert fit.converged
    assert jn.co_smoothing(MODEL, fit.params, data, np.arange(data.num_neurons) % 4 == 3) > 0
    assert np.sum(MODEL.predict(fit.params, data)) == pytest.approx(len(times), rel=0.05)


def test_impossible_sizes_are_refused_before_compiling(compilations):
    data, wider = trials_of((20, 20))[1], replace(params(), loadings=np.ones((4, 4)))
    compilations.clear()
    with pytest.raises(ValueError, match="num_latents is 5, but data has only 4 neurons"):
        jn.fit(jn.GPFA(5), data)
    with pytest.raises(ValueError, match="num_latents is 3"):
        MODEL.infer(wider, data)
    assert not compilations


@pytest.mark.slow
def test_a_lone_sparse_neuron_is_not_predicted_from_its_own_bin():
    """Rare bursts of two or three bins make the latent nearly a copy of the spikes."""
    rng = np.random.default_rng(0)
    rates = 0.002 + 0.5 * np.convolve(rng.random(40_000) < 0.004, np.ones(3), "same")
    data = jn.trials(rng.poisson(rates), bin_width=0.005)
    row = jn.compare(data, "gpfa")["gpfa"]
    assert row.bits_per_spike > 0.3
    expected = np.asarray(row.model.predict(row.fit.params, data))
    assert np.median(expected) > 0.002 and expected.mean() < 2 * data.counts.mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "lengths"),
    [
        ("steady", (20, 12)),
        ("any", (20, 12)),
        ("ends", (20, 12)),
        ("ends", (140, 12)),
        ("ends", (300, 49)),  # The second trial's last bin is the first of a segment.
    ],
)
def test_partial_exposure_matches_a_dense_gaussian(pattern, lengths):
    trials, _ = trials_of(lengths)
    exposure = np.ones((2, lengths[0], 4))
    if pattern == "ends":
        exposure[0, -1], exposure[1, lengths[1] - 1] = 0.01, 0.5
    else:
        exposure *= [0.6, 1, 0.3, 0.9]
        exposure[0, 5] *= 0.5 if pattern == "any" else 1
    data = jn.trials(trials, exposure=exposure, bin_width=BIN_WIDTH, real_valued=True)
    assert data.exposure_pattern == pattern
    if pattern == "ends":
        trials[0][-1] = trials[1][-1] = np.nan
    exact = [dense(trial, own[: len(trial)]) for trial, own in zip(trials, exposure, strict=True)]
    assert_close(MODEL.log_likelihood(params(), data), exact[0][0] + exact[1][0], rtol=1e-5)
    posterior = jax.device_get(MODEL.infer(params(), data))
    for trial, (_, mean, covariance) in enumerate(exact):
        assert_close(posterior.mean[trial, : len(mean)], mean, atol=1e-4)
        assert_close(posterior.covariance[trial, : len(mean)], covariance, atol=1e-4)


def test_blanking_keeps_the_mean_root_count_at_every_rate():
    counts, means = np.arange(120), np.geomspace(0.01, 50, 30)[:, None]
    roots = transformed(jn.trials(counts, exposure=0.6))[0, :, 0]
    whole = stats.poisson.pmf(counts, means) @ np.sqrt(counts)
    assert_close(stats.poisson.pmf(counts, 0.6 * means) @ roots, whole, rtol=0.02)
