"""Resampling a signal onto the bins, and decoding it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxneuro as jn

BINS = jn.trials(np.zeros((2, 10, 1)), bin_width=0.1, start_times=[1.7e9, 1.7e9 + 2])


@pytest.mark.parametrize("rate", [3.0, 1000.0])
def test_a_ramp_resamples_to_its_value_at_the_middle_of_each_bin(rate):
    seconds = np.arange(-1, 4, 1 / rate)
    resampled = jn.resample(np.column_stack([seconds, -seconds]), 1.7e9 + seconds, BINS)
    assert_allclose(resampled, (BINS.times - 1.7e9 + 0.05)[..., None] * [1, -1], atol=1e-5)


def test_a_fast_signal_does_not_alias():
    seconds = np.arange(0, 3, 1e-3)
    assert abs(jn.resample(np.cos(2 * np.pi * 20 * seconds), 1.7e9 + seconds, BINS)).max() < 1e-3


def test_held_frames_gaps_and_nans():
    like = jn.trials(np.zeros(8), bin_width=0.1)
    held = jn.resample([1, 3, 5], [0, 0.25, 0.5], like, method="hold")
    assert_allclose(held.ravel(), [1, 1, 2, 3, 3, 5, 5, 5])
    seconds = np.r_[0:0.2:0.01, 0.4:0.8:0.01]
    values = np.where(abs(seconds - 0.65) < 0.045, np.nan, 2.0)
    values[5] = np.nan
    assert_allclose(
        jn.resample(values, seconds, like).ravel(), [2, 2, np.nan, np.nan, 2, 2, np.nan, 2]
    )


@pytest.mark.parametrize(
    ("values", "times", "message"),
    [
        ([1, 2, 3], [0, 1], "a row of values for each time"),
        ([1, 2, 3], [0, 2, 1], "times is 1.0 at sample 2"),
        ([1, 2], [0, 1], "covers none of the bins"),
    ],
)
def test_bad_signals_are_named(values, times, message):
    with pytest.raises(ValueError, match=message):
        jn.resample(values, times, BINS)


def test_decoding_equals_scikit_learn_and_finds_the_lag():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20, 30, 3)) * [1, 100, 0] + [0, 500, 2]
    behavior = np.roll(features[..., :2], 2, 1) + rng.normal(size=(20, 30, 2)) * [1, 50]
    behavior[3, 10] = np.nan
    like = jn.trials(np.zeros((20, 30, 1)), bin_width=0.05, lengths=[30] * 19 + [12])
    result = jn.decode(features, behavior, like, lags=[0, 0.1])
    assert_allclose(result.r_squared, [0.5, 0.8], atol=0.06)

    used = np.isfinite(result.predictions[..., 0])
    assert used.sum() == 19 * 28 + 10 - 1
    rows = np.concatenate([features, np.roll(features, 2, 1)], -1)[used]
    oracle = make_pipeline(StandardScaler(), Ridge(result.penalty * len(rows)))
    expected = oracle.fit(rows, behavior[used]).predict(rows)
    assert_allclose(
        rows @ result.weights.reshape(6, 2) + result.bias, expected, rtol=1e-6, atol=1e-8
    )


def test_unrelated_slow_signals_do_not_decode():
    rng = np.random.default_rng(0)
    kernel = np.hanning(40)
    *features, behavior = (np.convolve(rng.normal(size=6000), kernel, "same") for _ in range(60))
    like = jn.trials(np.zeros(6000), bin_width=0.05)
    assert -0.05 < jn.decode(np.transpose(features), behavior, like).r_squared[0] < 0.02


def test_sample_times_in_milliseconds_are_converted_or_refused():
    like, milliseconds = jn.trials(np.zeros(8), bin_width=0.1), np.arange(0.0, 900, 10)
    with pytest.raises(ValueError, match="not milliseconds"):
        jn.resample(milliseconds, milliseconds, like)
    resampled = jn.resample(milliseconds, milliseconds * pytest.importorskip("quantities").ms, like)
    assert_allclose(resampled.ravel(), np.arange(50, 800, 100))


def test_unrecorded_bins_are_not_decoded_as_silence():
    counts = np.random.default_rng(0).poisson(5.0, (10, 20, 1)).astype(float)
    behavior = np.roll(counts, 1, 1)
    counts[:, 5:10] = np.nan
    data = jn.trials(counts, bin_width=0.1)
    for features in (data.counts, counts):
        decoding = jn.decode(features, behavior, data, lags=[0.1])
        assert_allclose(decoding.r_squared, 1, atol=1e-6)
        assert np.flatnonzero(np.isnan(decoding.predictions[0])).tolist() == [0, 6, 7, 8, 9, 10]
