from types import SimpleNamespace

import jax
import numpy as np
import pytest
import statsmodels.api as sm

import jaxneuro as jn

WIDTH = 0.01
COSINES = jn.RaisedCosine(3, (-0.02, 0.04))
SPLINES = jn.BSpline(4, (-2, 2))


def silence(*shape, **options):
    return jn.trials(np.zeros((*shape, 1)), bin_width=WIDTH, **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def lagged(values, lag, fill):
    sources = np.arange(len(values)) - lag
    return np.array([values[at] if 0 <= at < len(values) else fill for at in sources])


def test_features_match_loops_over_ragged_trials_with_a_gap():
    trials = [normal(length, 2, seed=length) + 5 for length in (12, 3, 8)]
    counts = [np.zeros((len(trial), 1)) for trial in trials]
    trials[0][4] = counts[0][4] = np.nan
    features = {
        "lead": jn.Covariate(trials, lag=-0.02),
        "raw": jn.Filter(trials, (0.01, 0.03)),
        "smooth": jn.Filter(trials, COSINES),
        "tuned": jn.Tuning([trial[:, 0] - 5 for trial in trials], SPLINES, lag=0.01),
    }
    design, data = jn.design(jn.trials(counts, bin_width=WIDTH), features, standardize=False)
    assert list(design.groups.items()) == [("lead", 2), ("raw", 6), ("smooth", 6), ("tuned", 4)]

    mean = np.nanmean(np.concatenate(trials), 0)
    mean_spline = np.nanmean(SPLINES(np.concatenate(trials)[:, 0] - 5), 0)
    for trial, inputs in zip(trials, np.asarray(data.inputs), strict=True):
        filled = np.where(np.isnan(trial), mean, trial)
        window = np.stack([lagged(filled, lag, mean) for lag in range(-2, 5)], -1)
        splines = np.where(np.isnan(trial[:, :1]), mean_spline, SPLINES(trial[:, 0] - 5))
        smooth = window @ COSINES(np.arange(-2, 5) * WIDTH)
        blocks = [window[..., 0], window[..., 3:6], smooth, lagged(splines, 1, mean_spline)]
        expected = np.hstack([block.reshape(len(trial), -1) for block in blocks])
        np.testing.assert_allclose(inputs[: len(trial)], expected, atol=1e-5)
        assert not inputs[len(trial) :].any()


@pytest.mark.parametrize(
    ("values", "per_bin"),
    [
        ([100.07, 100.0, 100.1, np.nan, 100.19, 7.0], False),
        ([[100.0, 100.07], [100.1, 100.19]], False),
        (np.isin(np.arange(20), [0, 7, 10, 19]).reshape(2, 10), False),
        (np.isin(np.arange(20), [0, 7, 10, 19]).reshape(2, 10) * 1.0, True),
    ],
)
def test_event_kernels_stay_in_their_trial(values, per_bin):
    features = {"cue": jn.Events(values, (-0.01, 0.01), per_bin=per_bin)}
    _, data = jn.design(silence(2, 10, start_times=[100, 100.1]), features, standardize=False)
    found = [np.flatnonzero(np.asarray(data.inputs)[..., column]).tolist() for column in range(3)]
    assert found == [[6, 18], [0, 7, 10, 19], [1, 8, 11]]


def test_a_split_recording_learns_from_training_bins_and_keeps_context():
    data, stimulus = silence(1, 203), 275 + 5 * normal(203)

    def prepared(values):
        features = {"stimulus": jn.Filter(values, (0, 0.01)), "flat": np.full(203, 275.3)}
        return jn.split_design(data, features, test_fraction=0.2)

    design, train, test = prepared(stimulus)
    inputs = np.asarray(train.inputs)[np.asarray(train.in_trial)]
    np.testing.assert_allclose(inputs.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(inputs[:, :2].var(0).mean(), 1, rtol=1e-4)
    assert not inputs[:, 2].any()

    whole = design.inputs(data, stimulus=stimulus, flat=np.full(203, 275.3))
    starts = np.rint(test.times[:, 0] / WIDTH).astype(int)
    np.testing.assert_array_equal(test.inputs[:, 0], whole[0, starts])
    stimulus[starts] += 1000
    np.testing.assert_array_equal(prepared(stimulus)[1].inputs, train.inputs)


@pytest.mark.parametrize("standardize", [True, False])
def test_curves_match_statsmodels_in_the_users_units(standardize):
    stimulus, speed = 3 + 2 * normal(600, 2), normal(600, seed=1)
    bumps = jn.RaisedCosine(4, (-2, 2))
    counts = np.random.default_rng(2).poisson(np.exp(0.2 * stimulus[:, 0] - 0.3 * speed**2))
    features = {"stimulus": jn.Filter(stimulus, COSINES), "speed": jn.Tuning(speed, bumps)}
    design, data = jn.design(jn.trials(counts, bin_width=WIDTH), features, standardize=standardize)

    def fitted(columns):
        columns = np.column_stack([columns, normal(600, seed=3), np.ones(600)])
        return sm.GLM(counts, columns, sm.families.Poisson(), exposure=np.full(600, WIDTH)).fit()

    fit = fitted(data.inputs[0])
    params = SimpleNamespace(weights=fit.params[:-1, None], bias=fit.params[-1:])
    lags = np.arange(-2, 5)
    kernels = COSINES(lags * WIDTH)
    window = np.stack([lagged(stimulus, lag, stimulus.mean(0)) for lag in lags], -1)
    raw = np.hstack([(window @ kernels).reshape(600, -1), bumps(speed)])
    oracle = fitted(raw)

    curve = design.filter("stimulus", params, fit.cov_params()[None])
    second = oracle.t_test(np.pad(kernels, ((0, 0), (3, 6))))
    np.testing.assert_allclose(curve.points, lags * WIDTH, atol=1e-8)
    np.testing.assert_allclose(curve.values[:, 1, 0], second.effect, atol=1e-5)
    np.testing.assert_allclose(curve.standard_error[:, 1, 0], second.sd, rtol=1e-3)

    with pytest.raises(ValueError, match="1 rows after the design's"):
        design.tuning_curve("speed", params)
    options = {"history_means": np.array([[0.7]]), "num_errors": 1.959964}
    curve = design.tuning_curve("speed", params, fit.cov_params()[None], **options)
    rows = np.tile(np.r_[raw.mean(0), 0.7, 1], (101, 1))
    rows[:, 6:10] = bumps(np.linspace(-2, 2, 101))
    expected = oracle.get_prediction(rows, exposure=np.ones(101)).summary_frame().to_numpy()
    found = np.hstack([curve.values, curve.standard_error, curve.lower, curve.upper])
    np.testing.assert_allclose(found, expected, rtol=2e-3)


def test_a_plain_covariate_reads_back_under_any_link_and_past_an_unidentified_weight():
    speed = 10 + 3 * normal(50)
    design, _ = jn.design(silence(1, 50), {"speed": speed})
    params = SimpleNamespace(weights=np.array([[0.5], [9.0]]), bias=np.array([1.0]))
    covariance = np.diag([0.04, np.inf, 0.09])[None]
    options = {"points": [4, 12], "link": jax.nn.softplus, "history_means": 0}
    curve = design.tuning_curve("speed", params, covariance, **options)
    scores = (np.array([4, 12]) - speed.mean()) / speed.std()
    upper = 1 + 0.5 * scores + np.hypot(0.2 * scores, 0.3)
    np.testing.assert_allclose(curve.upper[:, 0], np.logaddexp(0, upper), rtol=1e-5)
    covariance[0, 0, 0] = np.nan
    assert np.isnan(design.filter("speed", params, covariance).standard_error).all()


def test_gradients_reach_covariates(float64):
    data, values, direction = silence(1, 30), normal(30), normal(30, seed=1)

    @jax.jit
    def summary(values):
        features = {"a": jn.Filter(values, COSINES), "b": jn.Tuning(values, SPLINES)}
        return (jn.split_design(data, features, test_fraction=0.5)[2].inputs ** 3).sum()

    expected = (summary(values + 1e-6 * direction) - summary(values - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(jax.grad(summary)(values) @ direction, expected, rtol=1e-5)
    assert np.isnan(summary(np.where(np.arange(30) == 4, np.nan, values)))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (np.where(np.arange(10) == 4, np.nan, 1), "'x'.*nan at trial 0, bin 4"),
        (np.ones(9), "'x'.*2 trials of 10 bins"),
        (jn.Covariate(np.ones(10), lag=0.015), "multiple of the bin width"),
        (jn.Covariate(np.ones(10), lag=3), "lags in seconds"),
        (jn.Filter(np.ones(10), (0.02, 0.01)), "smaller first"),
        (jn.Filter(np.ones(10), jn.BSpline(8, (0, 0.03))), "fewer functions"),
        (jn.Events(np.eye(10)[3], (0, 0.02)), "per_bin=True"),
        (jn.Events([0.01, 0.05], (0, 0.02)), "row of times for each trial"),
    ],
)
def test_bad_features_are_refused(term, message):
    with pytest.raises(ValueError, match=message):
        jn.design(silence(2, 10), {"x": term})


def test_a_design_refuses_what_it_was_not_fixed_on():
    data = silence(1, 50)
    design, _ = jn.design(data, {"speed": normal(50)})
    with pytest.raises(ValueError, match="needs the covariates speed"):
        design.inputs(data, sped=normal(50))
    with pytest.raises(ValueError, match="2 channels"):
        design.inputs(data, speed=normal(50, 2))
    with pytest.raises(ValueError, match="Bin both alike"):
        design.inputs(jn.trials(np.zeros(50)), speed=normal(50))
    with pytest.warns(UserWarning, match="0 in every bin"):
        jn.design(data, {"cue": jn.Events([120.0, 340.0], (0, 0.02))})
