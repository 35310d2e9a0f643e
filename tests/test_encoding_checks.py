import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxneuro as jn

FAMILIES = {
    "poisson": ({}, lambda rng, mean: rng.poisson(mean), sm.families.Poisson()),
    "bernoulli": ({}, lambda rng, mean: rng.binomial(1, mean), sm.families.Binomial()),
    "negative_binomial": (
        {"dispersion": 2.0},
        lambda rng, mean: rng.negative_binomial(2, 2 / (2 + mean)),
        sm.families.NegativeBinomial(alpha=0.5),
    ),
}


def cosine(left, right):
    return left @ right / np.linalg.norm(left) / np.linalg.norm(right)


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_the_average_aligns_with_the_mle_if_isotropic_or_whitened(correlation):
    rng = np.random.default_rng(0)
    covariance = correlation ** abs(np.subtract.outer(np.arange(5), np.arange(5)))
    stimulus = rng.multivariate_normal(np.zeros(5), covariance, 20_000)
    counts = rng.poisson(np.exp(stimulus @ [0.5, -0.4, 0.3, 0.3, -0.3] - 1))
    mle = sm.GLM(counts, sm.add_constant(stimulus), sm.families.Poisson()).fit().params[1:]
    data = jn.trials(counts, inputs=stimulus + 275)
    plain = cosine(jn.spike_triggered_average(data)[:, 0], mle)
    assert plain < 0.7 if correlation else plain > 0.99
    np.testing.assert_allclose(jn.spike_triggered_average(data, whiten=True)[:, 0], mle, atol=0.02)


def test_the_average_honours_masks_exposure_and_trial_starts():
    rng = np.random.default_rng(1)
    stimulus, counts = rng.normal(size=(4, 30, 2)), rng.poisson(1, (4, 30, 3)) * [[[1, 1, 0]]]
    observed, exposure = rng.random(counts.shape) < 0.7, rng.uniform(0.2, 1, counts.shape)
    observed[..., 2] = True
    options = {"observed": observed, "exposure": exposure, "lengths": [30, 2, 17, 30]}
    data = jn.trials(counts, bin_width=0.1, inputs=stimulus, **options)
    plain = jn.spike_triggered_average(data, lags=(0.1, 0.2))
    whitened = jn.spike_triggered_average(data, lags=(0.1, 0.2), whiten=True)
    windows = np.concatenate([stimulus[:, 1:-1], stimulus[:, :-2]], -1).reshape(-1, 4)
    for neuron in range(2):
        spikes, time = (np.ravel(array[:, 2:, neuron]) for array in (data.counts, data.exposure))
        expected = np.average(windows, 0, spikes) - np.average(windows, 0, time)
        np.testing.assert_allclose(plain[..., neuron].ravel(), expected, atol=1e-5)
        expected = np.linalg.solve(np.cov(windows.T, aweights=time, ddof=0), expected)
        np.testing.assert_allclose(whitened[..., neuron].ravel(), expected, atol=1e-5)
    assert np.isnan(plain[..., 2]).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_deviance_explained_matches_statsmodels(family):
    options, draw, oracle = FAMILIES[family]
    rng = np.random.default_rng(2)
    expected, exposure = rng.uniform(0.02, 0.95, (300, 2)), rng.uniform(0.5, 1, (300, 2))
    counts, seen = draw(rng, expected * exposure), rng.random((300, 2)) < 0.8
    null = (counts * seen).sum(0) / (exposure * seen).sum(0)
    model, baseline = (
        np.array(
            [oracle.deviance(*arrays[:, seen[:, n], n]) for n, arrays in enumerate([pair] * 2)]
        )
        for pair in (np.stack([counts, expected * exposure]), np.stack([counts, null * exposure]))
    )
    data = jn.trials(counts, observed=seen, exposure=exposure)
    expected[~seen] = np.nan

    def score(expected, per_neuron=False):
        return jn.deviance_explained(
            expected, data, family=family, per_neuron=per_neuron, **options
        )

    np.testing.assert_allclose(score(expected, True), 1 - model / baseline, atol=1e-5)
    pooled, slope = jax.value_and_grad(score)(expected)
    np.testing.assert_allclose(pooled, 1 - model.sum() / baseline.sum(), atol=1e-5)
    assert np.isfinite(slope).all()


@pytest.mark.parametrize(
    ("family", "peak"),
    [("poisson", 0.05), ("poisson", 5), ("bernoulli", 0.95), ("negative_binomial", 5)],
)
def test_rescaling_is_calibrated_on_short_masked_trials(family, peak):
    options, draw, _ = FAMILIES[family]
    rng, shape = np.random.default_rng(3), (150, 6, 200)
    expected, exposure = rng.uniform(0, peak, shape), rng.uniform(0.5, 1, shape)
    data = jn.trials(
        draw(rng, expected * exposure),
        exposure=exposure,
        observed=rng.random(shape) < 0.8,
        lengths=rng.integers(1, 7, 150),
    )
    result = jn.time_rescaling(expected, data, key=jax.random.key(0), family=family, **options)
    assert stats.kstest(result.p_value, "uniform").pvalue > 0.01
    assert stats.kstest(np.concatenate(result.uniforms), "uniform").pvalue > 0.01


def test_rescaling_accepts_a_refractory_model_and_rejects_its_mean_rate():
    rng, counts = np.random.default_rng(4), np.zeros((3000, 20))
    expected = np.zeros_like(counts)
    for time in range(3, 3000):
        expected[time] = np.where(counts[time - 3 : time].any(0), 0.01, 0.4)
        counts[time] = rng.random(20) < expected[time]
    right = jn.time_rescaling(expected, counts, family="bernoulli")
    wrong = jn.time_rescaling(expected * 0 + counts.mean(0), counts, family="bernoulli")
    assert stats.kstest(right.p_value, "uniform").pvalue > 0.01
    assert wrong.p_value.max() < 1e-6


def test_silent_and_unobserved_neurons():
    counts = np.tile([0, np.nan], (50, 1))
    result = jn.time_rescaling(np.ones((50, 2)), counts)
    assert result.p_value[0] < 1e-6
    assert np.isnan(result.p_value[1])
    assert np.isnan(jn.deviance_explained(np.ones((50, 2)), counts, per_neuron=True)).all()


@pytest.mark.parametrize("check", [jn.deviance_explained, jn.time_rescaling])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "gamma"}, "one of poisson"),
        ({"dispersion": 2}, "go together"),
        ({"family": "negative_binomial", "dispersion": -1}, "positive"),
        ({"family": "bernoulli"}, "counts is 2.0 at trial 0, bin 2"),
    ],
)
def test_bad_families_are_refused(check, options, message):
    with pytest.raises(ValueError, match=message):
        check(np.full(3, 0.5), np.arange(3), **options)
