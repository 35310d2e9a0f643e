import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxneuro as jn

COUNTS = np.array([[[0, 1], [2, 0], [1, np.nan]]])
EXPECTED = np.array([[[0.5, 0.8], [1.5, 0.2], [1, 0.4]]])


def by_scipy(expected, counts, exposure=1.0, axis=None):
    exposure = np.where(np.isnan(counts), np.nan, exposure)
    mean = np.nansum(counts, (0, 1)) / np.nansum(exposure, (0, 1))
    model, null = (
        np.nansum(stats.poisson.logpmf(counts, np.where(rate == 0, 1e-9, rate) * exposure), axis)
        for rate in (expected, mean)
    )
    return (model - null) / np.nansum(counts, axis) / np.log(2)


def population(shape=(6, 9, 4)):
    random = np.random.default_rng(0)
    expected = random.gamma(2, 0.5, shape)
    counts = random.poisson(expected).astype(float)
    counts[random.random(shape) < 0.2] = np.nan
    return expected, counts


@pytest.mark.parametrize("score", [jn.bits_per_spike, jax.jit(jn.bits_per_spike)])
def test_the_benchmarks_worked_example(score):
    for counts in (COUNTS, COUNTS[0], jn.trials(COUNTS), list(COUNTS)):
        assert score(EXPECTED, counts) == pytest.approx(0.4619992, abs=1e-6)


def test_pooled_and_per_neuron_scores_match_scipy_with_exposure():
    expected, counts = population()
    exposure = np.random.default_rng(1).uniform(0.3, 1, counts.shape)
    data = jn.trials(counts, exposure=exposure, bin_width=0.02)
    for per_neuron, axis in ((False, None), (True, (0, 1))):
        ours = jn.bits_per_spike(expected, data, per_neuron=per_neuron)
        np.testing.assert_allclose(ours, by_scipy(expected, counts, exposure, axis), atol=2e-6)


def test_ragged_lists_score_as_their_concatenation():
    expected, counts = ([v[0, :2], v[1], v[2, :5]] for v in population())
    joined = by_scipy(np.concatenate(expected)[None], np.concatenate(counts)[None])
    assert jn.bits_per_spike(expected, counts) == pytest.approx(joined, abs=2e-6)


@pytest.mark.parametrize("junk", [np.nan, np.inf, -1.0, 0.0])
def test_hidden_predictions_change_neither_score_nor_gradient(junk):
    expected, counts = population()
    counts[..., 0] = np.nan
    spoilt = np.where(np.isnan(counts), junk, expected)
    assert jn.bits_per_spike(spoilt, counts) == jn.bits_per_spike(expected, counts)
    gradients = jax.jit(jax.grad(jn.bits_per_spike, (0, 1)))(spoilt, counts)
    by_hand = np.nan_to_num(counts / expected - 1) / np.nansum(counts) / np.log(2)
    np.testing.assert_allclose(gradients[0], by_hand, rtol=1e-4, atol=1e-8)
    assert np.isfinite(gradients[1]).all()


def test_vmap_equals_a_loop():
    expected, counts = population((3, 2, 9, 4))
    looped = [by_scipy(*pair) for pair in zip(expected, counts, strict=True)]
    np.testing.assert_allclose(jax.vmap(jn.bits_per_spike)(expected, counts), looped, atol=2e-6)


def test_silent_neurons_and_zero_predictions_follow_the_benchmark():
    expected, counts = population()
    counts[..., 1] = 0
    expected[0] = 0
    assert jn.bits_per_spike(expected, counts) == pytest.approx(by_scipy(expected, counts), 1e-5)
    each = jn.bits_per_spike(expected, counts, per_neuron=True)
    assert np.isnan(each).tolist() == [False, True, False, False]
    pooled = jax.grad(jn.bits_per_spike)(jnp.asarray(expected), counts)
    assert np.isfinite(pooled).all()


@pytest.mark.parametrize("shape", [(1, 2_000_000, 1), (100, 500, 40)])
def test_a_small_gain_on_millions_of_entries_survives_float32(shape):
    random = np.random.default_rng(0)
    expected = (20 * np.exp(0.01 * random.normal(size=shape))).astype(np.float32)
    counts = random.poisson(expected)
    exact = by_scipy(expected.astype(float), counts)
    assert exact < 1e-4
    assert jn.bits_per_spike(expected, counts) == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(
    ("expected", "counts", "message"),
    [
        (EXPECTED[..., :1], COUNTS, r"shape \(1, 3, 1\), but the counts have shape \(1, 3, 2\)"),
        (EXPECTED[0].T, COUNTS, "one prediction for each count"),
        (np.log(EXPECTED), COUNTS, "trial 0, bin 0, neuron 0.*logarithms"),
        (EXPECTED * [1, np.nan], COUNTS, "nan at trial 0, bin 0, neuron 1"),
        (EXPECTED, jn.trials(EXPECTED, real_valued=True), "real-valued"),
        (EXPECTED, 0 * COUNTS, "no spikes"),
        (COUNTS, EXPECTED, "whole"),
    ],
)
def test_bad_input_is_refused(expected, counts, message):
    with pytest.raises(ValueError, match=message):
        jn.bits_per_spike(expected, counts)
