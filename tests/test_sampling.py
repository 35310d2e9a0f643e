import jax
import numpy as np
from scipy import stats

from jaxneuro.numerics.sampling import _expanded_quantile, sample_poisson


def test_poisson_draws_follow_scipys_distribution():
    means = np.array([0, 1e-3, 0.4, 5, 59, 61, 1e4], np.float32)
    draws = np.asarray(jax.jit(sample_poisson)(jax.random.key(0), np.tile(means, (40_000, 1))))
    assert not draws[:, 0].any()
    for mean, column in zip(means[1:], draws.T[1:], strict=True):
        values = np.unique(column)
        found = np.searchsorted(np.sort(column), values, side="right") / len(column)
        assert abs(found - stats.poisson.cdf(values, mean)).max() < 0.01  # p < 0.001 by DKW.


def test_the_series_for_large_means_steps_where_the_distribution_does(float64):
    for mean in (60.0, 300.0, 1e5):
        counts = np.round(mean + np.sqrt(mean) * np.linspace(-3, 3, 50))
        levels = stats.poisson.cdf(counts, mean)
        for margin, expected in ((-1.1e-6, counts), (1.1e-6, counts + 1)):
            found = _expanded_quantile(levels + margin, np.full(50, mean))
            np.testing.assert_array_equal(found, expected)


def test_a_mean_that_is_not_finite_gives_nan():
    assert np.isnan(sample_poisson(jax.random.key(0), np.float32([np.inf, np.nan]))).all()
