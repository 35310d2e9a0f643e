"""The models' other families, against least squares and dense Gaussians."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from cases import BIN_WIDTH, assert_close, kernel_matrix, named, sample
from scipy import linalg, optimize, signal, stats

import jaxneuro as jn
from jaxneuro.latents.gaussian_process import posteriors
from jaxneuro.latents.gaussian_process.filtering import Evidence
from jaxneuro.models.gpfa import variational

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(600, 3)) * [1, 20, 0.1] + [0, 100, 0]
TRACES = (INPUTS @ RNG.normal(size=(3, 2)) + 5 * RNG.normal(size=(600, 2))) * [1e3, 1e-3]


def traces(values=TRACES):
    return jn.trials(values, inputs=INPUTS, real_valued=True, bin_width=0.1)


def test_the_gaussian_glm_is_least_squares_with_its_errors():
    model = jn.GLM(None, family="gaussian")
    fit = jn.fit(model, traces())
    plain, robust = (model.infer(fit.params, traces(), errors=kind) for kind in ("plain", "hc0"))
    oracles = [sm.OLS(each, np.c_[INPUTS, np.ones(600)]).fit() for each in TRACES.T]
    for neuron, oracle in enumerate(oracles):
        assert_close((plain.mean[neuron] - oracle.params) / oracle.bse, np.zeros(4), atol=5e-3)
        assert_close(plain.standard_errors[:, neuron], oracle.bse, rtol=0.01)
        assert_close(robust.standard_errors[:, neuron], oracle.HC0_se, rtol=0.01)
        assert_close(fit.params.noise[neuron], oracle.ssr / 600, rtol=0.01)
    assert_close(model.log_likelihood(fit.params, traces()), sum(o.llf for o in oracles), 1e-4)


@pytest.mark.slow
def test_a_gaussian_glm_s_priors_and_evidence_are_in_the_data_s_units():
    precisions, noise = np.array([1e-4, 1e8]), np.array([2e7, 3e-5])
    model = jn.GLM(jn.Ridge(precisions[None]), family="gaussian", frozen={"noise": noise})
    params = jn.fit(model, traces()).params
    centered, expected = INPUTS - INPUTS.mean(0), []
    for values, precision, variance, found in zip(
        TRACES.T, precisions, noise, params.weights.T, strict=True
    ):
        gram = centered.T @ centered + variance * precision * np.eye(3)
        errors = found - np.linalg.solve(gram, centered.T @ values)
        assert errors @ gram @ errors / variance < 1e-4
        # The flat prior on the bias integrates out the mean.
        gaussian = stats.multivariate_normal(
            cov=centered @ centered.T / precision + variance * np.eye(600)
        )
        expected.append(
            gaussian.logpdf(values - values.mean()) + np.log(2 * np.pi * variance / 600) / 2
        )
    assert_close(model.log_evidence(params, traces(), per_neuron=True), np.array(expected), 1e-5)


@pytest.mark.slow
def test_tests_on_slowly_decaying_traces_are_calibrated_and_powerful():
    rng = np.random.default_rng(1)
    inputs = signal.lfilter([0.44], [1, -0.9], rng.normal(size=(40, 50, 1)), axis=1)
    values = signal.lfilter([0.44], [1, -0.9], rng.normal(size=(40, 50, 400)), axis=1)
    values[..., :100] += 0.3 * inputs
    data, model = (
        jn.trials(300 + 40 * values, inputs=inputs, real_valued=True),
        jn.GLM(family="gaussian"),
    )
    rejected = np.asarray(model.infer(jn.fit(model, data).params, data).p_values[0]) < 0.05
    assert rejected[:100].mean() > 0.8 and 0.01 < rejected[100:].mean() < 0.08


def test_real_values_are_cross_validated_by_r_squared():
    found = jn.cross_validate(jn.GLM(family="gaussian"), traces(TRACES[:, :1]))
    assert found.mean == pytest.approx(
        sm.OLS(TRACES[:, 0], np.c_[INPUTS, np.ones(600)]).fit().rsquared, abs=0.05
    )


def test_the_gaussian_plds_is_the_kalman_smoother():
    case = named("plds-gaussian")
    params, values = jax.device_get(case.truth()), sample(case).counts[:1, :6]
    data = jn.trials(values, bin_width=BIN_WIDTH, inputs=np.zeros((1, 6, 2)), real_valued=True)
    response = np.linalg.inv(np.eye(12) - np.kron(np.eye(6, k=-1), params.dynamics))
    prior = response @ linalg.block_diag(np.eye(2), *[params.dynamics_noise] * 5) @ response.T
    readout = np.kron(np.eye(6), params.loadings)
    total = readout @ prior @ readout.T + np.diag(np.tile(params.noise, 6))
    errors = (values - params.offset).ravel()
    assert_close(
        case.model.lower_bound(params, data),
        stats.multivariate_normal(cov=total).logpdf(errors),
        1e-5,
    )
    mean = prior @ readout.T @ np.linalg.solve(total, errors)
    assert_close(case.model.infer(params, data).mean.ravel(), mean, atol=1e-4)


def test_poisson_gpfa_infers_the_best_gaussian():
    case = named("gpfa-poisson")
    params, counts = jax.device_get(case.truth()), sample(case).counts[0, :3]
    rows = zip(params.timescales, np.eye(2), strict=True)
    prior = sum(np.kron(kernel_matrix(timescale, 3), np.diag(row)) for timescale, row in rows)
    readout, whitening = np.kron(np.eye(3), params.loadings), np.linalg.cholesky(prior)

    def gaussian(vector):
        root = np.zeros((6, 6))
        root[np.tril_indices(6)] = vector[6:]
        return vector[:6], root

    def loss(vector):
        mean, root = gaussian(vector)
        location = readout @ whitening @ mean + np.tile(params.offset, 3) + np.log(BIN_WIDTH)
        variance, values = ((readout @ whitening @ root) ** 2).sum(1), counts.ravel()
        terms = (
            stats.poisson.logpmf(values, np.exp(location + variance / 2)) - values * variance / 2
        )
        return (
            (mean @ mean + (root**2).sum() - 6) / 2 - np.log(abs(np.diag(root))).sum() - terms.sum()
        )

    best = optimize.minimize(loss, np.r_[np.zeros(6), 0.5 * np.eye(6)[np.tril_indices(6)]])
    (mean, root), data = gaussian(best.x), jn.trials(counts, bin_width=BIN_WIDTH)
    covariance = (whitening @ root @ root.T @ whitening.T).reshape(3, 2, 3, 2)
    posterior = case.model.infer(params, data)
    assert_close(case.model.lower_bound(params, data), -best.fun, atol=1e-3)
    assert_close(posterior.mean.ravel(), whitening @ mean, atol=1e-3)
    assert_close(posterior.covariance[0], np.einsum("titj->tij", covariance), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("deviation", "overlap"), [(0.4, 0), (0.8, 0), (0.4, 0.4)])
def test_independent_latents_change_a_fit_little_and_inference_not_at_all(
    deviation, overlap, monkeypatch
):
    """With long gaps, loadings that are alike, and rates over three orders of magnitude."""
    model, observed = jn.GPFA(2, family="poisson"), np.ones((60, 50, 30), bool)
    observed[::2, 10:35] = False
    loadings = deviation * np.random.default_rng(0).normal(size=(30, 2))
    loadings = loadings @ [[1, overlap], [0, np.sqrt(1 - overlap**2)]]
    truth = jn.GPFAParams(loadings, np.full(30, 2.0), None, [0.06, 0.3], bin_width=0.02)
    like = jn.trials(np.zeros(observed.shape), bin_width=0.02, observed=observed)
    _, data = model.sample(truth, key=jax.random.key(0), like=like)

    def fitted():
        jax.clear_caches()
        return jn.fit(model, data), model.predict(truth, data)

    exact, expected = fitted()
    monkeypatch.setattr(variational, "_MOST_EXACT", 0)
    rough, found = fitted()
    jax.clear_caches()
    assert rough.objective < exact.objective
    assert_close(rough.params.timescales, exact.params.timescales, rtol=0.05)
    errors = np.asarray(rough.params.loadings - exact.params.loadings)
    assert np.linalg.norm(errors) < 0.1 * np.linalg.norm(loadings)
    assert_close(found, expected, rtol=2e-3)


@pytest.mark.parametrize(
    "num_bins", [9, pytest.param(70, marks=pytest.mark.slow)], ids=["dense", "filter"]
)
def test_both_posteriors_of_a_gaussian_process_match_dense_algebra(num_bins, float64):
    rng, timescales = np.random.default_rng(0), np.array([1.5, 6.0])
    loadings = rng.normal(size=(num_bins, 3, 2)) * (rng.random((num_bins, 1, 1)) > 0.2)
    precisions, shifts = loadings.mT @ loadings, loadings.sum(1) * rng.normal(size=(num_bins, 1))
    evidence = Evidence(shifts[None], precisions[None], np.ones((1, num_bins), bool))

    def prior_of(timescales):
        rows = zip(timescales, np.eye(2), strict=True)
        return sum(np.kron(kernel_matrix(each, num_bins, 1), np.diag(row)) for each, row in rows)

    inverse = np.linalg.inv(prior_of(timescales))
    mean = np.linalg.solve(inverse + linalg.block_diag(*precisions), shifts.ravel())
    for condition, kept in ((posteriors.exact, 1), (posteriors.factorized, np.eye(2))):
        covariance = np.linalg.inv(inverse + linalg.block_diag(*(precisions * kept)))

        def divergence(factors, covariance=covariance):
            prior = prior_of(timescales * np.exp(factors))
            ratio = np.linalg.solve(prior, covariance)
            squares = mean @ np.linalg.solve(prior, mean)
            return (squares + np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1]) / 2

        gradient = [(divergence(-step) - divergence(step)) / 2e-5 for step in 1e-5 * np.eye(2)]
        marginals = np.einsum("titj->tij", covariance.reshape(num_bins, 2, num_bins, 2))
        expected = mean.reshape(1, -1, 2), marginals[None], divergence(0), np.array(gradient)
        assert_close(jax.jit(condition)(timescales, evidence), expected, atol=1e-5)


def test_what_only_one_family_has_is_refused_in_the_others():
    case = named("gpfa-poisson")
    data = sample(case).trials()
    with pytest.raises(ValueError, match=r"needs the Gaussian family\. Use lower_bound"):
        case.model.log_likelihood(case.truth(), data)
    with pytest.raises(ValueError, match=r"needs params\.noise"):
        jn.GPFA(2).predict(case.truth(), data)
    with pytest.raises(ValueError, match=r"has no use for params\.dispersion"):
        case.model.predict(replace(case.truth(), dispersion=np.ones(6)), data)
    with pytest.raises(ValueError, match="partly exposed bin"):
        jn.fit(jn.GLM(family="gaussian"), jn.trials([1, 2], exposure=0.5))
    with pytest.raises(ValueError, match="Leave out link"):
        jn.GLM(family="gaussian", link="softplus")
