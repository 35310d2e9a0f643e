import jax
import numpy as np
import pytest
from scipy import integrate, stats

import jaxneuro as jn
from jaxneuro.numerics.densities import poisson_log_pmf

COUNTS = np.r_[np.full(978, 5), np.full(22, 4)]


@pytest.fixture(autouse=True)
def lenient_broadcasting():
    """TensorFlow Probability relies on rank promotion."""
    with jax.numpy_rank_promotion("allow"):
        yield


def test_maximum_likelihood_and_map_of_the_textbook_example():
    data = jn.trials(COUNTS)
    assert jn.fit(jn.GammaPoisson(1, 0), data).params.rates == pytest.approx(4.978, rel=1e-6)
    assert jn.fit(jn.GammaPoisson(10, 1), data).params.rates == pytest.approx(4987 / 1001, rel=1e-6)


def test_the_mode_is_zero_below_unit_concentration():
    fit = jn.fit(jn.GammaPoisson(0.5, 1), jn.trials(np.zeros(1000)))
    assert fit.converged
    assert fit.params.rates == 0


def test_posterior_interval_and_predictive_match_scipy():
    counts = np.array([[0, 3], [1, np.nan], [0, 5]])
    data = jn.trials(counts, bin_width=0.1, exposure=np.array([[1], [1], [0.5]]))
    model = jn.GammaPoisson(concentration=[2.0, 3.0], rate=0.2)
    shape, rate = np.array([3.0, 11.0]), np.array([0.45, 0.35])
    exact = stats.gamma(shape, scale=1 / rate)

    posterior = model.infer(jn.fit(model, data).params, data)
    np.testing.assert_allclose(posterior.log_prob([4.0, 30.0]), exact.logpdf([4, 30]), rtol=1e-5)
    np.testing.assert_allclose(model.credible_interval(data, 0.9), exact.interval(0.9), rtol=1e-4)
    predictive = stats.nbinom(shape, rate / (rate + 0.1)).logpmf([2, 4])
    np.testing.assert_allclose(model.predictive(data).log_prob([2.0, 4.0]), predictive, rtol=1e-5)


def test_interval_of_a_long_recording_matches_scipy():
    data = jn.trials(np.full(1000, 900))
    exact = stats.gamma(900_001, scale=1 / 1000).interval(0.95)
    interval = np.ravel(jn.GammaPoisson(1, 0).credible_interval(data))
    np.testing.assert_allclose(interval - 900, np.array(exact) - 900, rtol=1e-2)


@pytest.mark.slow
def test_evidence_matches_quadrature():
    counts = np.array([3, 0, 7, 2])

    def joint(rate):
        return stats.poisson.pmf(counts, rate / 2).prod() * stats.gamma.pdf(rate, 2.5, scale=4)

    evidence = jn.GammaPoisson(2.5, 0.25).log_evidence(jn.trials(counts, bin_width=0.5))
    assert evidence == pytest.approx(np.log(integrate.quad(joint, 0, 60)[0]), rel=1e-5)
    with pytest.raises(ValueError, match="improper"):
        jn.GammaPoisson(1, 0).log_evidence(jn.trials(counts))


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 2e-5), (True, 1e-10)])
def test_poisson_log_pmf_is_accurate_at_every_size(x64, tolerance):
    means = np.repeat(np.float32([1e-4, 0.1, 1, 7, 300, 1e4]), 50)
    counts = np.r_[np.random.default_rng(0).poisson(means), 500, 0, 1]
    means = np.r_[means, np.float32([0.1, 1e4, 1e-9])].astype(float)
    with jax.enable_x64(x64):
        found = jax.jit(poisson_log_pmf)(counts.astype(float), means)
    np.testing.assert_allclose(found, stats.poisson.logpmf(counts, means), tolerance, tolerance)


def test_a_sum_of_two_million_terms_keeps_float32_s_digits():
    rng = np.random.default_rng(0)
    rates = rng.gamma(2, 0.3, 137)
    counts = rng.poisson(rates, (460, 35, 137))
    found = jn.GammaPoisson().log_likelihood(jn.GammaPoissonParams(rates), jn.trials(counts))
    assert float(found) == pytest.approx(stats.poisson.logpmf(counts, rates).sum(), rel=1e-6)
