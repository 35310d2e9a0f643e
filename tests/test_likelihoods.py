"""Each family against scipy, and a user's own family in the models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from scipy import integrate, stats

import jaxneuro as jn
from jaxneuro.likelihoods import likelihood_of

WIDTH, EXPOSURE, DISPERSION = 0.1, 0.8, 2.5
ORACLES = {
    "poisson": lambda z: stats.poisson(EXPOSURE * WIDTH * np.exp(z)),
    "negative_binomial": lambda z: stats.nbinom(
        DISPERSION, DISPERSION / (DISPERSION + EXPOSURE * WIDTH * np.exp(z))
    ),
    "bernoulli": lambda z: stats.bernoulli(EXPOSURE / (1 + np.exp(-z) / WIDTH)),
    "gaussian": lambda z: stats.norm(z, np.sqrt(DISPERSION / EXPOSURE)),
}
each_family = pytest.mark.parametrize("family", ORACLES)


def log_density(family, z, value):
    oracle = ORACLES[family](z)
    return oracle.logpdf(value) if family == "gaussian" else oracle.logpmf(value)


def setting(family):
    likelihood = likelihood_of(family, WIDTH)
    logs = None if likelihood.parameter is None else jnp.log(DISPERSION)
    return likelihood, jnp.array(1.0 if family == "bernoulli" else 3.0), jnp.array(EXPOSURE), logs


@each_family
def test_log_prob_and_its_two_parts_match_scipy(family):
    likelihood, value, exposure, logs = setting(family)
    z, reference = jnp.linspace(-3, 6, 7), jnp.array(0.4)
    expected = log_density(family, np.float64(z), float(value))
    assert_close(likelihood.log_prob(value, likelihood.mean(z), exposure, logs), expected, 1e-5)
    parts = likelihood.log_ratio(value, exposure, reference, z, logs)
    assert_close(parts + likelihood.constant(value, exposure, reference), expected, 1e-5)
    assert_close(likelihood.predictor_for(likelihood.mean(z)), z, atol=1e-4)
    assert not likelihood.observed_log_prob(0 * value, likelihood.mean(z), 0 * exposure, logs).any()


@pytest.mark.parametrize("dispersion", [0.05, 3.0, 1e6])
@pytest.mark.parametrize("mean", [1e-3, 2.0, 1e6])
def test_the_negative_binomial_keeps_its_digits_at_any_size(mean, dispersion):
    oracle = stats.nbinom(dispersion, dispersion / (dispersion + mean))
    counts = oracle.ppf([0.1, 0.5, 0.9999])
    arguments = jnp.float32(counts), jnp.float32(mean), jnp.float32(1), jnp.log(dispersion)
    found = likelihood_of("negative_binomial").log_prob(*arguments)
    assert_close(found, oracle.logpmf(counts), rtol=1e-4, atol=2e-4)


@each_family
def test_expectations_under_a_gaussian_match_quadrature(family, float64):
    likelihood, value, exposure, logs = setting(family)
    location, variance = jnp.array(2.0), jnp.array(0.5)

    def expect(function, mean=2.0, variance=0.5):
        density = stats.norm(mean, np.sqrt(variance)).pdf
        return integrate.quad(lambda z: function(z) * density(z), -5, 9, epsabs=1e-12)[0]

    def objective(*moments):
        return expect(lambda z: log_density(family, z, float(value)), *moments)

    arguments = value, exposure, location, variance, logs
    assert_close(likelihood.expected_log_prob(*arguments), objective(), rtol=1e-5)
    # The sites are the gradient of that expectation in the mean and in the variance.
    by_mean = (objective(2.001, 0.5) - objective(1.999, 0.5)) / 0.002
    by_variance = (objective(2, 0.501) - objective(2, 0.499)) / 0.002
    assert_close(likelihood.expected_derivatives(*arguments), (by_mean, -2 * by_variance), 1e-3)
    mean = expect(lambda z: ORACLES[family](z).mean()) / (1 if family == "gaussian" else EXPOSURE)
    assert_close(likelihood.expected_mean(location, variance), mean, rtol=1e-5)


@each_family
def test_samples_have_the_mean_and_variance_of_scipy(family):
    likelihood, _, exposure, logs = setting(family)
    z, exposures = jnp.array(2.5), jnp.full(200_000, exposure)
    draws = likelihood.sample(jax.random.key(0), likelihood.mean(z), exposures, logs)
    assert_close((draws.mean(), draws.var()), ORACLES[family](2.5).stats(), rtol=0.02)


class Geometric(jn.Likelihood):
    """A family of one's own, which is the negative binomial with a dispersion of 1."""

    def log_prob(self, values, mean, exposure, log_dispersion):
        expected = mean * exposure
        return jax.scipy.special.xlogy(values, expected) - (values + 1) * jnp.log1p(expected)

    def variance(self, mean, log_dispersion):
        return mean + mean**2

    def sample(self, key, mean, exposure, log_dispersion):
        return jax.random.geometric(key, 1 / (1 + mean * exposure)) - 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [lambda **more: jn.GLM(**more), lambda **more: jn.PLDS(1, **more)],
    ids=["glm", "plds"],
)
def test_a_family_of_three_methods_fits_as_the_built_in_one_does(build, tmp_path):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(30, 20, 1))
    counts = rng.negative_binomial(1, 1 / (1 + np.exp(inputs * [0.5, -0.4, 0.3, 0.6])))
    data = jn.trials(counts, inputs=inputs, observed=rng.random(counts.shape) > 0.1)
    own, known = (
        build(family=Geometric()),
        build(family="negative_binomial", frozen={"dispersion": np.ones(4)}),
    )
    jn.save(tmp_path / "fit", own, jn.fit(own, data, tol=0))
    own, fit = jn.load(tmp_path / "fit")
    expected = known.predict(jn.fit(known, data, tol=0).params, data)
    assert_close(own.predict(fit.params, data), expected, rtol=2e-3)


def test_an_unknown_family_is_named():
    for model in (jn.GLM, lambda **given: jn.PLDS(1, **given), lambda **given: jn.GPFA(1, **given)):
        with pytest.raises(ValueError, match=r"family must be one of.*'gamma'"):
            model(family="gamma")
    with pytest.raises(ValueError, match="LFADS models counts"):
        jn.LFADS(family="gaussian")
