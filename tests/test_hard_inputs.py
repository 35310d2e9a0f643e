"""Awkward but ordinary inputs, which every model takes in float32 with its default settings."""

import gc

import jax
import numpy as np
import pytest
from cases import (
    BIN_WIDTH,
    INPUTS,
    NUM_BINS,
    NUM_NEURONS,
    NUM_TRIALS,
    SHAPE,
    Recording,
    arguments,
    assert_alike,
    assert_close,
    awkward,
    differentiated,
    each_case,
    is_finite,
    sample,
)

import jaxneuro as jn

LAST = NUM_NEURONS - 1


def fitted(case, recording):
    fit = jn.fit(case.model, recording.trials())
    assert is_finite(fit)
    return fit.params


def predicted(case, params, recording):
    return np.asarray(case.model.predict(params, recording.trials()))


def mean_rates(case, recording):
    return predicted(case, fitted(case, recording), recording).mean((0, 1)) / BIN_WIDTH


def score_of_others(case, train):
    """How well a fit predicts units 0 and 1, with no help from the last unit."""
    test = sample(case, seed=1).with_unit(LAST, observed=False)
    return float(jn.co_smoothing(case.model, fitted(case, train), test.trials(), [0, 1]))


def poisson(mean, seed=0):
    return np.random.default_rng(seed).poisson(mean, SHAPE).astype(float)


@each_case()
@pytest.mark.parametrize("filler", [np.nan, 1e6])
def test_trials_of_1_7_and_50_bins(case, filler):
    recording = sample(case, lengths=np.resize([1, 7, 50], NUM_TRIALS))
    padded = recording._replace(counts=np.where(recording.in_trial, recording.counts, filler))
    assert_close(fitted(case, padded), fitted(case, recording))
    assert_close(*(differentiated(case)(*arguments(case, one)) for one in (padded, recording)))


@each_case()
@pytest.mark.parametrize(
    "missing",
    [np.random.default_rng(0).random(SHAPE) < 0.3, np.s_[:, 20], np.s_[3], np.s_[::2, :, 2]],
    ids=["scattered", "a bin", "a trial", "a unit in half the trials"],
)
def test_missing_entries_leave_rates_unbiased(case, missing):
    complete, observed = sample(case), np.ones(SHAPE, bool)
    observed[missing] = False
    params = fitted(case, complete._replace(observed=observed))
    as_nan = Recording(np.where(observed, complete.counts, np.nan))
    assert_close(fitted(case, as_nan), params)
    means = predicted(case, params, complete).mean((0, 1))
    # A small network's rates vary by 5% with its key. Gaps read as silence would cost 30%.
    assert_close(means, complete.counts.mean((0, 1)), rtol=0.05 if case.brief is None else 0.1)


@each_case()
def test_a_wholly_missing_unit(case):
    recording = sample(case)
    hidden = recording.with_unit(LAST, observed=False)
    params = fitted(case, hidden)
    assert_close(fitted(case, hidden.with_unit(LAST, counts=7, observed=False)), params)
    others = jn.trials(recording.counts[..., :LAST], bin_width=BIN_WIDTH, inputs=INPUTS)
    model = jax.tree.map(lambda a: a[:LAST] if a.shape == (NUM_NEURONS,) else a, case.model)
    without = model.predict(jn.fit(model, others).params, others)
    assert_alike(case, predicted(case, params, hidden)[..., :LAST], without, rtol=0.01)
    assert is_finite(differentiated(case)(*arguments(case, hidden)))


@each_case()
def test_a_unit_that_is_silent_in_training_and_fires_in_the_test_set(case):
    train, test = sample(case), sample(case, seed=1)
    silent = train.with_unit(2, counts=0)
    params = fitted(case, silent)
    assert np.isfinite(jn.co_smoothing(case.model, params, test.trials(), [2]))
    assert is_finite(differentiated(case)(*arguments(case, silent)))

    expected = predicted(case, params, test)
    assert 0 < expected[..., 2].min() <= expected[..., 2].max() < 0.01
    without = fitted(case, train.with_unit(2, observed=False))
    reference = predicted(case, without, test.with_unit(2, observed=False))
    assert_alike(case, np.delete(expected, 2, -1), np.delete(reference, 2, -1), rtol=0.02)


@each_case()
def test_identical_units_are_named_and_harm_no_other(case):
    train = sample(case)
    before = score_of_others(case, train.with_unit(LAST, observed=False))
    with pytest.warns(UserWarning, match=f"identical counts: 4 and {LAST}") as caught:
        after = score_of_others(case, train.with_unit(LAST, counts=train.counts[..., 4]))
    assert after == pytest.approx(before, abs=0.02)
    assert {warning.filename for warning in caught} == {__file__}


@each_case()
def test_a_constant_unit_harms_no_other(case):
    train = sample(case)
    before = score_of_others(case, train.with_unit(LAST, observed=False))
    after = score_of_others(case, train.with_unit(LAST, counts=2))
    assert after == pytest.approx(before, abs=0.005)


@each_case()
@pytest.mark.parametrize("kind", ["one bin of 500", "near 10,000"])
def test_extreme_counts_agree_with_float64(case, kind):
    if kind == "one bin of 500":
        recording = Recording(poisson(0.1))
        recording.counts[3, 20, 1] = 500
    else:
        recording = Recording(poisson(9_000 + 300 * predicted(case, case.truth(), sample(case))))
    single = jn.fit(case.model, recording.trials())
    expected = predicted(case, single.params, recording)
    with jax.enable_x64(True):  # A warm start, since there may be many local optima.
        double = jn.fit(case.model, recording.trials(), init=single, tol=1e-9)
        exact = predicted(case, double.params, recording)
    assert_close(single.objective, double.trace[0], rtol=1e-5)
    assert_close(single.objective, double.objective, rtol=1e-5)
    # Each precision has its own floor on predictions, far below this one.
    assert np.mean(np.abs(expected - exact) / exact.clip(1e-12)) < 0.01


@each_case()
@pytest.mark.parametrize("dtype", [np.uint8, bool])
def test_small_integer_types_equal_int64(case, dtype):
    counts = (sample(case).counts // 2 * 20).clip(max=255).astype(dtype)
    assert_close(fitted(case, Recording(counts)), fitted(case, Recording(counts.astype(np.int64))))


@each_case()
def test_one_jitted_function_never_mixes_up_labels(case, compilations):
    @jax.jit
    def predict(params, data):
        return case.model.predict(params, data), data

    monday = awkward(case, 0).trials(unit_ids=list("abcdef"))
    tuesday = awkward(case, 1).trials(unit_ids=list("uvwxyz"))
    predict(case.truth(), monday)
    compilations.clear()
    expected, returned = predict(case.truth(), tuesday)
    assert not compilations
    assert returned.unit_ids is None
    assert_close(expected, case.model.predict(case.truth(), tuesday), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Training never improved", "ignore:.*objective stopped rising")
@each_case()
def test_more_structure_than_the_data_support(case):
    assert_close(mean_rates(case, Recording(poisson(2.0))), np.full(NUM_NEURONS, 20), rtol=0.06)


@each_case(having="most_likely_states")
def test_empty_states_are_visible(case):
    two_bins = Recording(np.zeros(SHAPE), lengths=np.pad([2], (0, NUM_TRIALS - 1)))
    two_bins.counts[0, :2] = [[9, 8, 7, 0, 1, 2], [0, 1, 2, 30, 20, 10]]
    posterior = case.model.infer(fitted(case, two_bins), two_bins.trials())
    occupancy = np.asarray(posterior.probabilities)[0, :2].sum(0)
    assert_close(np.sort(occupancy), np.pad([1, 1], (len(occupancy) - 2, 0)), atol=0.01)


@each_case()
@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 9, 5), {"bin_width": BIN_WIDTH}, "data has 5 neurons, but params has 6.*observed="),
        ((2, 9, 6), {"bin_width": 0.05}, "data has bin_width 0.05, but params has 0.1.*Bin the"),
    ],
    ids=["neurons", "bin width"],
)
def test_mismatched_test_data_is_refused_before_compiling(
    case, shape, options, message, compilations
):
    model, params, data = case.model, case.truth(), jn.trials(np.ones(shape), **options)
    key = jax.random.key(0)
    compilations.clear()
    for use in (
        lambda: model.infer(params, data),
        lambda: model.predict(params, data),
        lambda: model.sample(params, key=key, like=data),
        lambda: jn.co_smoothing(model, params, data, [0]),
        lambda: jn.fit(model, data, init=params),
    ):
        with pytest.raises(ValueError, match=message):
            use()
    assert not compilations


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("counts", -1, "counts is -1.0 at trial 1, bin 2, neuron 0.*not negative"),
        ("counts", np.inf, "counts is inf at trial 1, bin 2, neuron 0.*Use NaN"),
        ("counts", 0.5, "counts is 0.5 at trial 1, bin 2, neuron 0.*real_valued=True"),
        ("inputs", np.nan, "inputs is nan at trial 1, bin 2, feature 0"),
    ],
)
def test_bad_values_never_reach_a_model(name, value, message, compilations):
    arrays = {"counts": np.ones((2, 9, 3)), "inputs": np.ones((2, 9, 1))}
    arrays[name][1, 2, 0] = value
    with pytest.raises(ValueError, match=message):
        jn.trials(**arrays)
    assert not compilations


def test_empty_or_transposed_counts_never_reach_a_model_unremarked():
    with pytest.raises(ValueError, match="no trials"):
        jn.trials(np.ones((0, 9, 3)))
    with pytest.warns(UserWarning, match="looks transposed"):
        jn.trials(np.ones((6, 2000)))


@pytest.mark.slow
@each_case()
def test_many_fits_compile_once_and_keep_no_arrays(case, compilations):
    def fit_each(seeds):
        for seed in seeds:
            model = case.build(case.default + seed)
            jn.fit(model, awkward(case, seed).trials(), key=jax.random.key(seed))
        gc.collect()
        return len(jax.live_arrays())

    num_arrays = fit_each([0])
    compilations.clear()
    assert fit_each(range(1, 20)) <= num_arrays
    assert not compilations


@each_case()
def test_a_20_hz_unit_with_40_percent_of_each_bin_blanked(case):
    blanked = sample(case, exposure=np.full((NUM_TRIALS, NUM_BINS, 1), 0.6))
    blanked = blanked.with_unit(LAST, counts=poisson(20 * BIN_WIDTH * 0.6)[..., LAST])
    assert mean_rates(case, blanked)[LAST] == pytest.approx(20, rel=0.06)


@each_case()
def test_a_last_bin_that_is_1_percent_long_barely_moves_the_fit(case):
    counts = sample(case).counts.reshape(-1, NUM_NEURONS).astype(int)
    counts[-1] = np.arange(NUM_NEURONS) == 0  # The recording's very last spike.
    edges = BIN_WIDTH * np.arange(len(counts))
    spikes = jn.spikes([np.repeat(edges + 0.005 * BIN_WIDTH, unit) for unit in counts.T])
    data = spikes.bin(BIN_WIDTH, start=0, stop=edges[-1] + 0.01 * BIN_WIDTH)
    assert data.mask is None and data.partial_exposure.shape == (1, len(counts), 1)

    whole = Recording(
        np.reshape(data.counts, SHAPE), exposure=np.reshape(data.partial_exposure, (*SHAPE[:2], 1))
    )
    cut = whole._replace(lengths=whole.lengths - (np.arange(NUM_TRIALS) == NUM_TRIALS - 1))
    params = fitted(case, whole), fitted(case, cut)
    if case.brief is not None:  # A network's weights are not identified, so compare its rates.
        with_bin, without = (predicted(case, each, cut) for each in params)
        assert np.mean(abs(with_bin / without - 1)) < 0.01
    else:
        assert_close(*params, rtol=0.01, atol=0.003)


@each_case()
@pytest.mark.parametrize("seed", range(3))
def test_awkward_inputs_in_random_mixtures(case, seed):
    """Ragged trials, every kind of gap, blanking, and a silent and a constant unit, all at once."""
    rng = np.random.default_rng(100 + seed)
    observed = rng.random(SHAPE) > rng.uniform(0, 0.3)
    observed[rng.integers(NUM_TRIALS)] = observed[:, rng.integers(NUM_BINS)] = False
    silent, constant, halved, *ordinary = rng.permutation(NUM_NEURONS)
    observed[rng.random(NUM_TRIALS) < 0.5, :, halved] = False
    recording = sample(
        case,
        seed,
        lengths=rng.choice([0, 1, 7, 30, 50], NUM_TRIALS, p=[0.05, 0.1, 0.1, 0.25, 0.5]),
        observed=observed,
        exposure=rng.uniform(rng.uniform(0.3, 0.9), 1, (NUM_TRIALS, NUM_BINS, 1)),
    )
    recording.counts[..., [silent, constant]] = [0, 2]
    seen = observed & recording.in_trial
    params = fitted(case, recording._replace(counts=np.where(seen, recording.counts, np.nan)))
    assert_close(
        fitted(case, recording._replace(counts=np.where(seen, recording.counts, 1e6))), params
    )

    expected = predicted(case, params, recording)
    assert expected.min() > 0 and expected[..., silent][seen[..., silent]].max() < 0.01
    totals = (
        (each * seen).sum((0, 1))[ordinary]
        for each in (expected * recording.exposure, recording.counts)
    )
    assert_close(*totals, rtol=0.08)


@pytest.mark.slow
@each_case()
def test_a_last_bin_that_is_1_percent_long_barely_moves_one_unmasked_recording(case):
    counts = sample(case).counts.reshape(-1, NUM_NEURONS)
    counts[-1] = np.arange(NUM_NEURONS) == 0
    inputs, exposure = INPUTS.reshape(len(counts), -1), np.ones((len(counts), 1))
    exposure[-1] = 0.01
    whole = jn.trials(counts, bin_width=BIN_WIDTH, inputs=inputs, exposure=exposure)
    cut = jn.trials(counts[:-1], bin_width=BIN_WIDTH, inputs=inputs[:-1])
    assert whole.mask is None and whole.ragged_lengths is None
    expected = [case.model.predict(jn.fit(case.model, each).params, cut) for each in (whole, cut)]
    assert_alike(case, *map(np.asarray, expected), rtol=0.03)


@pytest.mark.slow
@each_case(having="num_inferred_inputs")
@pytest.mark.parametrize("kind", ["one bin of 500", "near 10,000"])
@pytest.mark.filterwarnings("ignore:Training never improved", "ignore:.*objective stopped rising")
def test_training_from_scratch_on_extreme_counts_agrees_with_float64(case, kind):
    """A finished run is never trained on, so a warm start compares only its predictions."""
    recording = Recording(poisson(0.1 if kind == "one bin of 500" else 10_000))
    if kind == "one bin of 500":
        recording.counts[3, 20, 1] = 500
    results = []
    for x64 in (False, True):
        with jax.enable_x64(x64):
            fit = jn.fit(case.briefly.model, recording.trials())
            results.append(jax.device_get((fit.objective, fit.checkpoint.params.network)))
    assert_close(results[0][0], results[1][0], rtol=1e-4)
    assert_close(results[0][1], results[1][1], atol=1e-3)


@each_case(having="num_inferred_inputs")
def test_the_units_of_an_input_change_no_prediction_of_a_network(case):
    usual = sample(case)
    shifted = usual._replace(inputs=INPUTS * [400, 5] + [1500, 275])
    expected = [predicted(case, fitted(case, each), each) for each in (shifted, usual)]
    assert np.mean(abs(expected[0] / expected[1] - 1)) < 0.02


BLANKED = {"exposure": np.full((*SHAPE[:2], 1), 0.6)}


@each_case()
def test_a_trial_is_predicted_alike_whatever_the_other_trials_hold(case):
    recording = sample(case, **BLANKED)
    others = recording._replace(counts=recording.counts * 3)
    others.counts[7] = recording.counts[7]
    found = [case.model.predict(case.truth(), r.trials())[7] for r in (recording, others)]
    assert_close(*found, rtol=1e-3)


@each_case()
def test_a_fit_to_blanked_bins_predicts_whole_ones(case):
    test = sample(case, seed=1).trials()
    blanked, whole = (
        float(jn.co_smoothing(case.model, jn.fit(case.model, r.trials()).params, test, [0, 1]))
        for r in (sample(case, **BLANKED), sample(case))
    )
    assert blanked == pytest.approx(whole, rel=0.15, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", [jn.PoissonHMM(2), jn.GPFA(1), jn.PLDS(1)], ids=repr)
def test_slow_structure_is_found_in_a_sparse_refractory_unit(model):
    rng = np.random.default_rng(0)
    rates = rng.choice([0.005, 0.04], (60, 1, 1)).repeat(500, 1)
    spikes = rng.random(rates.shape) < rates
    for time in range(1, 500):
        spikes[:, time] &= ~spikes[:, max(time - 4, 0) : time].any(1)
    data = jn.trials(spikes, bin_width=0.005)
    found = np.asarray(model.predict(jn.fit(model, data).params, data))
    assert np.corrcoef(found.ravel(), rates.ravel())[0, 1] > 0.85
