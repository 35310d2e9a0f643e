"""Covariates, time-locked means, frozen parameters and orthonormal axes, across the models."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from cases import (
    EFFECTS,
    INPUTS,
    SHAPE,
    WITH_EFFECTS,
    Recording,
    assert_close,
    gpfa_truth,
    named,
    sample,
)

import jaxneuro as jn


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixture-em", "gpfa", "gpfa-poisson"])
def test_known_effects_are_recovered_and_improve_predictions(name):
    """Those of the HMM, the PLDS and LFADS are in the contract suite."""
    plain, drawn = named(name).model, named("gpfa-poisson" if name == "gpfa" else name)
    like, truth = Recording(np.zeros(SHAPE)).trials(), replace(drawn.truth(), **EFFECTS)
    train, test = (
        replace(drawn.model, **WITH_EFFECTS).sample(truth, key=jax.random.key(seed), like=like)[1]
        for seed in (0, 1)
    )
    model = replace(jn.GPFA(2) if name == "gpfa" else plain, **WITH_EFFECTS)
    params = jn.fit(model, train).params
    found = params.readout_effects if name == "gpfa" else params
    assert_close(found.covariate_weights, truth.covariate_weights, atol=0.07)
    assert np.corrcoef(found.time_locked_mean.ravel(), truth.time_locked_mean.ravel())[0, 1] > 0.8
    without = jn.co_smoothing(plain, jn.fit(plain, train).params, test, [0, 3])
    assert jn.co_smoothing(model, params, test, [0, 3]) > without + 0.02


@pytest.mark.slow
def test_gaussian_gpfa_with_known_effects_is_gpfa_of_what_they_leave():
    model, truth = (
        jn.GPFA(2, **WITH_EFFECTS),
        replace(gpfa_truth(), readout_weights=None, readout_bias=None),
    )
    _, data = model.sample(
        replace(truth, **EFFECTS), key=jax.random.key(0), like=Recording(np.zeros(SHAPE)).trials()
    )
    left = data.with_counts(
        data.counts - INPUTS @ EFFECTS["covariate_weights"].T - EFFECTS["time_locked_mean"][None]
    )
    for method in ("log_likelihood", "infer", "leave_neuron_out_errors"):
        found = getattr(model, method)(replace(truth, **EFFECTS), data)
        assert_close(found, getattr(jn.GPFA(2), method)(truth, left), rtol=1e-4, atol=1e-4)
    state, objectives = model.init(data, key=jax.random.key(0)), []
    for _ in range(40):
        state, info = model.step(state, data)
        objectives.append(float(info.objective))
    assert np.diff(objectives).min() > -0.01
    assert objectives[-1] == pytest.approx(float(jn.fit(model, data).objective), abs=1)


@pytest.mark.slow
def test_a_forecast_carries_on_the_known_effects():
    case, ahead = named("plds-negative_binomial"), 4
    recording = sample(case)
    past = recording._replace(lengths=np.full(SHAPE[0], 20))
    forecast = case.model.forecast(case.truth(), past.trials(), ahead, inputs=INPUTS[:, 20:24])
    hidden = recording._replace(observed=past.in_trial & past.observed).trials()
    assert_close(forecast.expected_counts, case.model.predict(case.truth(), hidden)[:, 20:24], 1e-3)
    filtered = case.model.filter(case.truth(), hidden)
    assert_close(filtered.expected_counts[:, 20:24], forecast.expected_counts, rtol=0.1)


def test_a_time_locked_mean_needs_trials_that_line_up():
    spikes = jn.spikes(np.sort(np.random.default_rng(0).uniform(0, 20, 300)))
    model = jn.PoissonHMM(2, time_locked=True)
    aligned = spikes.bin(0.1, align=[2.0, 8.0], window=(-1, 1))
    aligned = jn.concatenate([aligned, aligned.window(0, 1)])
    with pytest.raises(ValueError, match="needs several trials"):
        jn.fit(model, spikes.bin(0.1))
    with pytest.raises(ValueError, match="start at different times from their event"):
        jn.fit(model, aligned)
    with pytest.raises(ValueError, match="above the limit"):
        jn.fit(model, jn.trials(np.ones((2, 5000, 1)), bin_width=0.02))
    with pytest.raises(ValueError, match="has covariates, but data has no inputs"):
        jn.fit(jn.GPFA(1, covariates=True), spikes.bin(0.1))
    with pytest.raises(ValueError, match="covariates has 2, which is out of range for 2 inputs"):
        jn.fit(jn.PLDS(1, covariates=[2]), Recording(np.ones(SHAPE)).trials())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        ("gamma-poisson", "rates"),
        ("mixture-em", "rates"),
        slow("hmm", "transitions initial"),
        slow("hmm-effects", "covariate_weights rates"),
        slow("glm", "weights"),
        slow("glm", "bias"),
        slow("glm-gaussian", "noise weights"),
        slow("gpfa", "timescales offset"),
        slow("gpfa", "loadings noise"),
        slow("gpfa-negative_binomial", "dispersion timescales"),
        slow("plds-gaussian", "noise offset"),
    ],
)
def test_frozen_parameters_stay_and_the_rest_reach_their_optimum(name, frozen):
    """Frozen at another fit's values, so that the rest must make up for them."""
    case, names = named(name), frozen.split()
    other, data = (sample(case, seed).trials() for seed in (1, 0))
    first = jn.fit(case.model, other).params
    model = case.model.freeze(first, *names)
    fit = jn.fit(model, data, tol=0)
    assert fit.converged
    assert_close(*([getattr(params, name) for name in names] for params in (fit.params, first)))

    # Plain steps go by another route, and find nothing more.
    state = model.resume(fit.params, data)
    for _ in range(4):
        state, info = model.step(state, data)
        assert float(info.objective) == pytest.approx(float(fit.objective), abs=0.03)
    assert_close(
        *([getattr(each, name) for name in names] for each in (state.params, first)), rtol=1e-5
    )
    at_first = model.step(model.resume(first, data), data)[1].objective
    assert at_first - 0.03 <= fit.objective < jn.fit(case.model, data).objective


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "frozen"), [("hmm", "rates"), ("glm", "bias"), ("gpfa", "timescales")]
)
def test_gradients_reach_frozen_values(name, frozen, float64):
    case = named(name)
    data, values = sample(case).trials(), np.float64(getattr(case.truth(), frozen))

    @jax.jit
    @jax.value_and_grad
    def score(factor):
        model = replace(case.model, frozen={frozen: factor * values})
        return model.predict(jn.fit(model, data).params, data).std()

    above, below = (float(score(factor)[0]) for factor in (1.1001, 1.0999))
    assert float(score(1.1)[1]) == pytest.approx((above - below) / 2e-4, rel=1e-3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.GPFA(2, frozen={"dispersion": 1}), "Cannot freeze 'dispersion'.*timescales"),
        (
            lambda: jn.GPFA(2, frozen={"timescales": [0.1, 0]}),
            "timescales in frozen is not positive",
        ),
        (lambda: jn.PoissonHMM(2, frozen={"initial": [1, 1]}), "not probabilities that sum to 1"),
        (lambda: jn.GLM(frozen={"bias": np.full(6, np.nan)}), "bias in frozen is not finite"),
        (lambda: jn.GLM(frozen={"weights": np.ones((3, 6))}), r"frozen.weights .* need \(2, 6\)"),
        (lambda: jn.PoissonMixture(2, frozen={"rates": np.ones((2, 5))}), r"= \(2, 6\)"),
    ],
)
def test_values_that_cannot_be_frozen_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        jn.fit(build(), Recording(np.ones(SHAPE)).trials())


@pytest.mark.parametrize("name", ["gpfa", slow("plds"), slow("lfads")])
def test_trajectories_are_the_shared_activity_along_orthonormal_axes(name):
    case = named(name)
    model, params = case.model, jax.device_get(case.truth())
    data = sample(case, lengths=np.resize([50, 20], SHAPE[0])).trials()
    if name == "lfads":
        loadings = params.network.readout.weights.T * params.scales.spread[:, None]
    else:
        loadings = params.loadings
    shared = np.asarray(model.infer(params, data).mean) @ loadings.T
    axes = np.asarray(model.orthonormal_loadings(params, data)[0])
    trajectories = np.asarray(model.trajectories(params, data))
    assert_close(axes.T @ axes, np.eye(2), atol=1e-5)
    assert_close(trajectories @ axes.T, shared, atol=1e-4)
    used, shares = np.asarray(data.in_trial), model.variance_explained(params, data)
    assert_close(shares, trajectories[used].var(0) / shared[used].var(0).sum(), rtol=1e-3)
    assert shares[0] > shares[1]


def test_freezing_keeps_what_its_values_belong_to():
    data, truth = Recording(np.ones(SHAPE)).trials(), named("plds").truth()
    with pytest.raises(ValueError, match=r"frozen parameters were fitted at 0\.1"):
        jn.PLDS(2).freeze(truth, "dynamics").check(replace(data, bin_width=0.02))
    jn.GPFA(2, family="poisson").freeze(gpfa_truth(), "timescales").check(
        replace(data, bin_width=0.02)
    )
    with pytest.raises(ValueError, match="too far from zero"):
        jn.PLDS(2).freeze(replace(truth, input_origin=(1.7e9, 0.0)), "offset")
    with pytest.raises(ValueError, match="too far from zero"):
        jn.PLDS(2, frozen={"offset": truth.offset}).check(data.with_inputs(INPUTS + 1.7e9))
    narrow, model = data.with_inputs(INPUTS / 10), jn.GLM(frozen={"weights": np.ones((2, 6))})
    assert model.finalize(model.init(narrow), narrow).input_bounds is None


def test_only_the_inputs_that_drive_an_integrator_keep_their_origin():
    model = jn.PLDS(1, covariates=[1], frozen={"dynamics": [[1.0]]})
    start = jn.PLDSParams(
        [[1.0]],
        [[0.1]],
        np.ones((6, 1)),
        np.zeros(6),
        input_weights=[[1.0, 1]],
        covariate_weights=np.zeros((6, 2)),
        bin_width=0.1,
    )
    params = jax.jit(model.resume)(
        start, Recording(np.ones(SHAPE), inputs=INPUTS + 20).trials()
    ).params
    assert_close(params.input_mean, np.array([0, 20 + INPUTS[..., 1].mean()]), atol=1e-4)
    assert_close(params.input_weights, np.array([[1.0, 0]]))


def test_settings_that_python_calls_equal_are_different_models():
    for first, second in (
        ({"time_locked": True}, {"time_locked": 1.0}),
        ({"covariates": [0, 1]}, {"covariates": [False, True]}),
    ):
        assert jax.tree.structure(jn.GPFA(1, **first)) != jax.tree.structure(jn.GPFA(1, **second))


def test_a_batch_of_fits_has_no_axes_but_predicts_as_an_ensemble():
    model, params = jn.PLDS(2), named("plds").truth()
    batch, data = (
        jax.tree.map(lambda leaf: jax.numpy.stack([leaf, leaf]), params),
        sample(named("plds")).trials(),
    )
    with pytest.raises(ValueError, match="batch of fits"):
        model.orthonormal_loadings(batch)
    assert_close(jn.Ensemble(model).predict(batch, data), model.predict(params, data), rtol=1e-4)


def test_axes_do_not_depend_on_the_basis_of_the_latents():
    model, params = jn.PLDS(2), named("plds").truth()
    skewed = params.in_basis(np.float32([[2, 1], [0.3, -1]]))
    assert_close(model.orthonormal_loadings(skewed), model.orthonormal_loadings(params), atol=1e-4)
