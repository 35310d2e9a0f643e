"""Awkward units in complete data, which takes each model's fast path, with default priors."""

import functools
import warnings

import numpy as np
import pytest
from cases import BIN_WIDTH, CASES, INPUTS, NUM_NEURONS, SHAPE, assert_close, is_finite, sample

import jaxneuro as jn

BY_NAME = {case.name: case for case in CASES if not case.variant}
MODELS = {name: case.model for name, case in BY_NAME.items()} | {
    "glm": jn.GLM(history=2, coupling=[[1.0], [0.5]], sources=[2, 3]),
    "gpfa": jn.GPFA(2),
    "plds-laplace": jn.PLDS(2, method="laplace"),
}


def marks_of(name):
    slow = name in ("gpfa", "plds", "plds-laplace", "lfads")
    return [pytest.mark.xdist_group(name), *[pytest.mark.slow] * slow]


pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks_of(name)) for name in MODELS]
)


def counts_of(name, seed=0):
    return sample(BY_NAME[name.removesuffix("-laplace")], seed).counts


def complete(counts):
    data = jn.trials(counts, bin_width=BIN_WIDTH, inputs=INPUTS)
    assert data.mask is None and data.partial_exposure is None and data.ragged_lengths is None
    return data


def fitted(name, data):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Duplicate units")
        if name == "plds-laplace":  # It climbs no objective, and returns its best state.
            warnings.filterwarnings("ignore", ".*stopped rising", jn.ConvergenceWarning)
        fit = jn.fit(MODELS[name], data)
    assert is_finite(fit.params) and np.isfinite(fit.objective)
    return fit.params


def score_of_others(name, params):
    """Of units 0 and 1, with no help from the last unit."""
    test = complete(counts_of(name, seed=1)).hide_units(np.arange(NUM_NEURONS) == NUM_NEURONS - 1)
    return float(jn.co_smoothing(MODELS[name], params, test, [0, 1]))


@functools.cache
def usual_score(name):
    return score_of_others(name, fitted(name, complete(counts_of(name))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["silent", "constant", "identical"])
def test_an_awkward_unit_keeps_its_rate_and_harms_no_other(name, kind):
    counts = counts_of(name)
    counts[..., -1] = {"silent": 0, "constant": 2, "identical": counts[..., 4]}[kind]
    params = fitted(name, data := complete(counts))
    means = np.asarray(MODELS[name].predict(params, data)).mean((0, 1))
    assert_close(means, counts.mean((0, 1)), rtol=0.05, atol=0.01)
    assert score_of_others(name, params) == pytest.approx(usual_score(name), abs=0.02)
    assert np.isfinite(jn.co_smoothing(MODELS[name], params, complete(counts_of(name, 1)), [5]))


def test_one_bin_of_500_leaves_the_other_units_their_rates(name):
    counts = np.random.default_rng(0).poisson(0.1, SHAPE)
    counts[3, 20, 1] = 500
    data = complete(counts)
    model, params = MODELS[name], fitted(name, data)
    expected = np.asarray(model.predict(params, data))
    assert np.isfinite(expected).all() and expected.min() > 0
    if name == "mixture-coordinate_ascent":  # Its rates balance the counts along its own path.
        expected = BIN_WIDTH * np.asarray(params.rates)[model.most_likely_states(params, data)]
    assert_close(*(np.delete(each, 1, -1).mean((0, 1)) for each in (expected, counts)), rtol=0.1)


def test_counts_near_10_000_keep_their_means(name):
    counts = np.random.default_rng(0).poisson(9_000 + 100 * counts_of(name))
    data = complete(counts)
    expected = np.asarray(MODELS[name].predict(fitted(name, data), data), float)
    assert_close(expected.mean((0, 1)), counts.mean((0, 1)), rtol=0.01)
