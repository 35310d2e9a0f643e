import jax
import numpy as np
from scipy import stats

from jaxneuro.numerics.sampling import sample_poisson


def test_poisson_draws_follow_scipys_distribution():
    means = np.array([0, 1e-3, 0.4, 5, 59, 61, 1e4], np.float32)
    draws = np.asarray(jax.jit(sample_poisson)(jax.random.key(0), np.tile(means, (40_000, 1))))
    assert not draws[:, 0].any()
    for mean, column in zip(means[1:], draws.T[1:], strict=True):
        values = np.unique(column)
        found = np.searchsorted(np.sort(column), values, side="right") / len(column)
        assert abs(found - stats.poisson.cdf(values, mean)).max() < 0.01  # p < 0.001 by DKW.
