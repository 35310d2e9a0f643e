"""What `GLM()` and its tests do with the data that labs have: sparse, uneven and drifting."""

import warnings

import numpy as np
import pytest
import scipy.io
import statsmodels.api as sm
from cases import assert_close, is_finite
from scipy import signal

import jaxneuro as jn

pytestmark = pytest.mark.xdist_group("glm defaults")
TRIALS, BINS, NEURONS = 40, 30, 300
INDEX = np.arange(TRIALS)


def held_out(model, train, test):
    fit = jn.fit(model, train)
    assert is_finite(fit.params)
    return float(jn.bits_per_spike(model.predict(fit.params, test), test))


def sparse_cells(field):
    """Cells with 2, 5, 10, 30 and 200 spikes."""
    rng = np.random.default_rng(0)
    place = rng.uniform(0, 1, 2000)
    shape = 1 + field * np.exp(-((place - 0.4) ** 2) / 0.01)
    counts = rng.poisson(np.outer(shape / shape.sum(), np.repeat([2, 5, 10, 30, 200], 40)))
    features = {"place": jn.Tuning(place, jn.BSpline(16, (0, 1)))}
    return jn.split_design(jn.trials(counts, bin_width=0.1), features, test_fraction=0.2)[1:]


def group_test(model, data, **options):
    return model.infer(jn.fit(model, data, **options).params, data).wald_test("inputs")


@pytest.mark.slow
def test_sparse_cells_get_sensible_predictions_and_calibrated_tests():
    train, test = sparse_cells(field=0)
    assert held_out(jn.GLM(), train, test) > held_out(jn.GLM(jn.Ridge(1.0)), train, test) - 0.02
    null, tuned = (group_test(jn.GLM(), sparse_cells(field)[0]).p_value for field in (0, 6))
    assert np.mean(null < 0.05) <= 0.05 and not (null < 0.001).any()
    assert np.mean(tuned[-40:] < 0.001) > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These weights ran away", "ignore::jaxneuro.ConvergenceWarning")
def test_maximum_likelihood_gives_sparse_cells_no_p_value_and_says_why():
    with pytest.warns(UserWarning, match="under five spikes for each weight"):
        test = group_test(jn.GLM(None), sparse_cells(field=0)[0], max_steps=60)
    assert np.isnan(test.p_value[:160]).all() and all(test.reasons[:160])
    assert np.mean(test.p_value[160:] > 0.05) > 0.85 and not any(test.reasons[160:])


@pytest.mark.slow
def test_real_place_cells_score_as_under_a_ridge(recordings):
    tetrodes = scipy.io.loadmat(recordings / "w_maze/spikes.mat", squeeze_me=True)["spikes"]

    def trains(cell):
        if cell.dtype.names:
            return [cell["time"].item()]
        return [train for each in cell.flat for train in trains(each)] if cell.size else []

    data = jn.spikes([np.atleast_1d(each) for each in trains(tetrodes)]).bin(
        0.1, start=100, stop=1100
    )
    layout = np.dtype([("time", "u4"), ("pixels", "u2", 4)])
    video = np.fromfile(recordings / "w_maze/trajectory.videoPositionTracking", layout, offset=197)
    x, y = (np.interp(data.times[0], video["time"] / 3e4, video["pixels"][:, i]) for i in (0, 1))
    features = {
        name: jn.Tuning(each, jn.BSpline(16, (each.min(), each.max())))
        for name, each in (("x", x), ("y", y))
    }
    across, along = (jn.BSpline(8, (each.min(), each.max()))(each) for each in (x, y))
    grid = data.with_inputs((across[:, :, None] * along[:, None]).reshape(len(x), -1))
    for parts in (
        jn.split_design(data, features, test_fraction=0.2)[1:],
        jn.split(grid, test_fraction=0.2),
    ):
        assert held_out(jn.GLM(), *parts) > held_out(jn.GLM(jn.Ridge(1.0)), *parts) - 0.01 > 0


def test_the_default_prior_is_the_ridge_that_the_manual_states():
    rng = np.random.default_rng(0)
    inputs = np.c_[275 + 5 * rng.normal(size=500), rng.random(500) < 0.02]
    data = jn.trials(rng.poisson(0.05, (500, 3)), inputs=inputs)
    centered = inputs - inputs.mean(0)
    precisions = (centered**4).sum(0) / (centered**2).sum(0) / 2**2
    default, stated = (jn.fit(model, data) for model in (jn.GLM(), jn.GLM(jn.Ridge(precisions))))
    assert_close(default.params.weights, stated.params.weights, rtol=1e-3, atol=1e-5)

    # An input is extrapolated by its training range, and no further.
    rates = jn.GLM().predict(default.params, data.with_inputs(inputs * 0 + [275, 0]))
    for value, effect in ((1.5, 1.5), (1e3, 2), (-1e3, -1)):
        moved = jn.GLM().predict(default.params, data.with_inputs(inputs * 0 + [275, value]))
        assert_close(
            moved / rates,
            np.exp(effect * default.params.weights[1]) + 0 * np.asarray(rates),
            rtol=1e-3,
        )


def gains(kind, rng):
    noise = rng.normal(size=(TRIALS + 100, 1, NEURONS))
    drift = signal.lfilter([0.312], [1, -0.95], noise, axis=0)[100:]
    trend = np.linspace(-1.7, 1.7, TRIALS)[:, None, None] * noise[:1]
    kinds = {"steady": 0 * drift, "by trial": 0.4 * noise[100:], "drift": 0.3 * drift}
    return np.exp((kinds | {"trend": 0.3 * trend})[kind])


def posterior_for(kind, condition, effect):
    rng = np.random.default_rng(0)
    inputs = np.broadcast_to(condition[:, None, None], (TRIALS, BINS, 1))
    counts = rng.poisson(gains(kind, rng) * np.exp(effect * inputs) / 3)
    data, model = jn.trials(counts, bin_width=0.02, inputs=inputs), jn.GLM()
    return model.infer(jn.fit(model, data).params, data)


@pytest.mark.parametrize(
    ("kind", "condition", "effect"),
    [
        ("steady", INDEX < 20, 0.5),
        ("by trial", INDEX < 20, 0.7),
        ("by trial", INDEX < 4, 1.3),
        ("by trial", INDEX % 20 == 7, 1.6),
        ("drift", INDEX % 2, 0.6),
        ("drift", INDEX // 10 % 2, 0.8),
    ],
    ids=["steady", "halves", "4 of 40", "2 of 40", "drift, alternating", "drift, four blocks"],
)
def test_conditions_are_calibrated_and_found(kind, condition, effect):
    null, real = (posterior_for(kind, condition, each) for each in (0, effect))
    with warnings.catch_warnings(action="ignore"):  # A few neurons may seem to drift.
        for read in (lambda p: p.p_values[0], lambda p: p.wald_test("inputs").p_value):
            assert np.mean(read(null) < 0.05) < 0.08 and np.mean(read(null) < 0.001) < 0.01
            assert np.mean(read(real) < 0.05) > 0.85


@pytest.mark.parametrize("kind", ["drift", "trend"])
def test_two_blocks_cannot_be_told_from_drift(kind):
    posterior = posterior_for(kind, INDEX < 20, 0)
    with pytest.warns(UserWarning, match="cannot be told apart"):
        p_values = posterior.p_values[0]
    assert np.mean(p_values < 0.05) < 0.05 and np.isnan(p_values).mean() > 0.3
    np.testing.assert_array_equal(
        ["drifts" in each for each in posterior.reasons[0]], np.isnan(p_values)
    )
    assert np.mean(abs(posterior.params.weights[0]) > 2 * posterior.standard_errors[0]) < 0.1


@pytest.mark.slow
def test_one_trial_of_each_condition_gets_no_p_value():
    inputs = np.broadcast_to(np.arange(2)[:, None, None], (2, 200, 1))
    data = jn.trials(np.random.default_rng(0).poisson(1 + inputs), inputs=inputs)
    with pytest.warns(UserWarning, match="too few trials"):
        assert np.isnan(group_test(jn.GLM(), data).p_value).all()


def unequal(lengths, effect):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(12, 600, 1))
    counts = rng.poisson(0.5 * np.exp(effect * inputs), (12, 600, 200))
    return jn.trials(counts, inputs=inputs, lengths=lengths)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[62] * 12, [590] + [14] * 11, [590] + [19] * 8 + [0] * 3])
def test_unequal_trials_keep_their_power(lengths):
    null, real = (group_test(jn.GLM(), unequal(lengths, each)).p_value for each in (0, 0.2))
    assert np.mean(null < 0.05) < 0.08 and np.mean(real < 0.05) > 0.88


@pytest.mark.slow
def test_empty_trials_change_no_test():
    data = unequal([0, 590] + [19] * 8 + [0] * 2, 0.1)
    assert_close(*(group_test(jn.GLM(), each) for each in (data, data[1:10])), rtol=1e-2, atol=1e-4)


def test_a_silent_baseline_is_flagged_under_maximum_likelihood_and_bounded_by_default():
    rng = np.random.default_rng(0)
    level = rng.integers(0, 3, 900)
    counts = rng.poisson(np.array([[0, 1], [2, 1], [1, 2]])[level])
    data = jn.trials(counts, inputs=np.c_[np.eye(3)[level][:, 1:], rng.normal(size=900)])
    with pytest.warns(UserWarning, match=r"ran away.*\(0, 0\), \(1, 0\)\."):
        fit = jn.fit(jn.GLM(None), data)
    assert fit.diagnostics["runaway"].T.tolist() == [[True, True, False], [False] * 3]
    assert abs(jn.fit(jn.GLM(), data).params.weights).max() < 8


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These weights ran away", "ignore::jaxneuro.ConvergenceWarning")
@pytest.mark.parametrize("model", [jn.GLM(), jn.GLM(None)])
def test_a_tuning_curve_is_unknown_where_the_animal_never_went(model):
    rng = np.random.default_rng(1)
    place = np.r_[rng.uniform(0, 30, 3000), rng.uniform(70, 100, 3000)]
    data = jn.trials(rng.poisson(0.5, 6000), bin_width=0.05)
    design, data = jn.design(data, {"x": jn.Tuning(place, jn.BSpline(20, (0, 100)))})
    posterior = model.infer(jn.fit(model, data).params, data)
    errors = design.tuning_curve("x", posterior, points=[15, 40, 50, 60]).standard_error[:, 0]
    assert 0 < errors[0] < 2 and (errors[1:] > 100).all()


@pytest.mark.slow
def test_spike_filters_use_the_lags_that_a_filter_does():
    rng, basis = np.random.default_rng(0), jn.BSpline(4, (0.02, 0.05))
    source = rng.poisson(0.1, 8000)
    target = rng.poisson(0.1 * np.exp(1.2 * np.r_[0, source[:-1]]))
    data = jn.trials(np.c_[source, target], bin_width=0.005)
    model = jn.GLM(None, coupling=basis, sources=[0])
    curve = model.filter("coupling", jn.fit(model, data).params)
    design, filtered = jn.design(data, {"source": jn.Filter(source, basis)})
    expected = design.filter("source", jn.fit(jn.GLM(None), filtered).params)
    assert_close(curve, expected, atol=1e-3)
    assert curve.points[0] == pytest.approx(0.02)


@pytest.mark.parametrize("standardize", [True, False])
def test_unix_times_in_a_design_fit_as_standardised_values(standardize):
    rng, seconds = np.random.default_rng(0), 0.1 * np.arange(600)
    data = jn.trials(rng.poisson(np.exp(0.02 * seconds + np.cos(seconds))), bin_width=0.1)
    columns = np.c_[
        seconds, jn.Cyclic(4)(1.7e9 + seconds), jn.BSpline(2, (30, 60), 1)(seconds)[:, 1]
    ]
    oracle = sm.GLM(np.ravel(data.counts), columns, sm.families.Poisson()).fit()
    times, model = 1.7e9 + seconds, jn.GLM(None)
    features = {
        "time": times,
        "phase": jn.Tuning(times, jn.Cyclic(4)),
        "late": jn.Tuning(times, jn.BSpline(2, (1.7e9 + 30, 1.7e9 + 60), 1)),
    }
    design, data = jn.design(data, features, standardize=standardize)
    params = jn.fit(model, data).params
    assert_close(model.predict(params, data).ravel(), oracle.fittedvalues, rtol=1e-3)
    assert design.filter("time", params).values.item() == pytest.approx(oracle.params[0], rel=1e-2)
    curve = design.tuning_curve("time", params, points=times[[0, 10]])
    assert np.diff(curve.points) == 1
    assert curve.values[1] / curve.values[0] == pytest.approx(np.exp(oracle.params[0]), rel=1e-3)
    later = design.inputs(data, **dict.fromkeys(features, times[::-1]))
    assert_close(later, data.inputs[:, ::-1], atol=1e-5)
