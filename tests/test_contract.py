"""What every model promises, whatever it is."""

import functools
import re
from dataclasses import replace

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
    arguments,
    assert_close,
    assert_same_fit,
    awkward,
    differentiated,
    each_case,
    probe,
    sample,
)
from scipy import special

import jaxneuro as jn

pytestmark = each_case(variants=True)

# Enough steps to include extrapolated ones.
UNROLLED = {"unroll": True, "max_steps": 15, "tol": 0.0}
both_gradients = pytest.mark.parametrize("options", [{}, UNROLLED], ids=["implicit", "unrolled"])


def test_parameters_are_recovered_from_a_sample(case):
    fit = jn.fit(case.model, awkward(case).trials())
    case.assert_recovered(fit.params, case.truth())


def test_a_sample_keeps_the_layout_and_labels_of_like(case):
    like = awkward(case).trials(unit_ids=list("abcdef"))
    _, data = case.model.sample(case.truth(), key=jax.random.key(1), like=like)
    assert_close((data.observed, data.exposure), (like.observed, like.exposure))
    assert not np.asarray(data.counts)[~np.asarray(like.observed)].any()
    assert (data.bin_width, list(data.unit_ids)) == (BIN_WIDTH, list("abcdef"))


def test_log_joint_is_a_sum_of_scipy_log_densities(case):
    model, truth = case.build(2.5 * case.default), case.truth()
    latents, data = model.sample(truth, key=jax.random.key(1), like=awkward(case).trials())
    on_host = jax.tree.map(
        lambda leaf: np.asarray(leaf, float if leaf.dtype.kind == "f" else None),
        (model, truth, latents),
    )
    expected = case.log_joint(*on_host, data)
    assert model.log_joint(truth, latents, data) == pytest.approx(expected, rel=2e-6)


def test_the_objective_is_log_joint_with_the_latents_summed_out(case):
    """In trials of one bin, each of which takes only a sum over states or over a grid."""
    if case.brief is not None:
        pytest.skip("its objective is a sampled bound")
    model, recording = case.model, sample(case)
    arrays = {"inputs": INPUTS[:, :1], "real_valued": case.real_valued}
    data = jn.trials(recording.counts[:, :1], bin_width=BIN_WIDTH, **arrays)
    state = model.resume(case.truth(), data)
    objective, params = model.step(state, data)[1].objective, state.params
    if hasattr(model, "num_states"):
        points, volume = np.arange(model.num_states), 1
    elif hasattr(model, "num_latents"):
        points, volume = np.stack(np.mgrid[-6:6:0.25, -6:6:0.25], -1).reshape(-1, 2), 0.25**2
    else:
        return assert_close(objective, model.log_joint(params, None, data), rtol=2e-6)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None))
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def with_one_latent(trial, point):
        latents = jax.numpy.zeros((NUM_TRIALS, 1, *point.shape), point.dtype)
        return model.log_joint(params, latents.at[trial].set(point), data)

    table = np.float64(with_one_latent(np.arange(NUM_TRIALS), points))
    base = table[0, abs(points).reshape(len(points), -1).sum(1).argmin()]
    hard = getattr(model, "method", "") == "coordinate_ascent"
    gains = (table - base).max(1) if hard else special.logsumexp(table - base, 1, volume)
    variational = hasattr(model, "num_latents") and not model.accepts_real_values
    assert -0.01 < base + gains.sum() - objective < (0.3 if variational else 0.01)


def test_a_hidden_neuron_is_predicted_as_it_is_sampled(case):
    """If predictions are conditional means, the line from them to the values is the identity."""
    if case.brief is not None or case.name == "gpfa":
        pytest.skip("its true parameters do not include what it predicts with")
    data, recording = sample(case).trials(), sample(case)
    # An encoding model needs the neuron's own past, and never reads the bin that it predicts.
    visible = data if case.model.is_encoding else recording.with_unit(1, observed=False).trials()
    expected = np.ravel(case.model.predict(case.truth(), visible)[..., 1])
    errors = recording.counts[..., 1].ravel() - expected
    for weights in (1, expected - expected.mean(dtype=float)):
        by_trial = (weights * errors).reshape(NUM_TRIALS, -1).sum(1)
        assert abs(by_trial.sum()) <= 3.5 * np.linalg.norm(by_trial)


def test_predictions_are_positive_even_where_nothing_was_observed(case):
    expected = case.model.predict(case.truth(), awkward(case).trials())
    assert expected.shape == SHAPE
    assert np.isfinite(expected).all() and np.min(expected) > 0


@pytest.mark.parametrize("tol", [None, 0.1], ids=["converged", "stopped early"])
def test_the_objective_belongs_to_the_parameters(case, tol):
    model, data = case.model, awkward(case).trials()
    fit = jn.fit(model, data, tol=tol)
    state = model.resume(fit.params, data)
    noisy = case.brief is not None
    objective = (
        model.validation_score(state, data) if noisy else model.step(state, data)[1].objective
    )
    assert_close(fit.objective, objective, rtol=5e-7)
    assert fit.objective == fit.trace[fit.num_steps] == fit.trace[-1]


def test_a_step_never_lowers_the_objective(case):
    model, data = case.model, awkward(case).trials()
    # Starting from other data leaves a long way to climb.
    other = np.random.default_rng(0).poisson(2.0, SHAPE)
    start = model.init(data.with_counts(other), key=jax.random.key(0))
    state, objectives = model.resume(start.params, data), []
    for _ in range(30 if case.brief is None else 100):
        state, info = model.step(state, data)
        objectives.append(float(info.objective))
    if case.brief is not None:  # Only on average, since each step sees one batch.
        objectives = np.reshape(objectives, (2, -1)).mean(1)
    assert np.diff(objectives).min() >= -5e-7 * abs(objectives[0])
    assert objectives[-1] > objectives[0] + 100


def test_jit_equals_eager(case):
    recording = awkward(case)
    (_, (fit, expected)), _ = differentiated(case)(*arguments(case, recording))
    eager = jn.fit(case.briefly.model, recording.trials())
    assert_same_fit(fit, eager)
    assert_close(expected, case.model.predict(fit.params, recording.trials()), rtol=1e-4)


def test_vmap_equals_a_loop(case):
    def fit(hyperparameter, data, key):
        return jn.fit(case.briefly.build(hyperparameter), data, key=key)

    lanes = [(case.default * 3**n, awkward(case, n).trials(), jax.random.key(n)) for n in range(3)]
    fits = jax.vmap(fit)(*jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *lanes))
    for n, lane in enumerate(lanes):
        assert_same_fit(jax.tree.map(lambda leaf, n=n: np.asarray(leaf)[n], fits), fit(*lane))


@pytest.mark.parametrize("filler", [np.nan, 1e6])
def test_padding_and_hidden_values_change_nothing(case, filler):
    clean = awkward(case)
    seen = clean.observed & clean.in_trial
    dirty = clean._replace(
        counts=np.where(seen, clean.counts, filler),
        exposure=np.where(clean.in_trial, clean.exposure, filler),
        inputs=np.where(clean.in_trial, clean.inputs, filler),
    )
    assert_close(jn.fit(case.model, dirty.trials()), jn.fit(case.model, clean.trials()))

    outputs, gradients = differentiated(case)(*arguments(case, dirty))
    assert_close((outputs, gradients), differentiated(case)(*arguments(case, clean)))
    np.testing.assert_array_equal(np.asarray(gradients[1]) != 0, seen)


def test_empty_trials_and_idle_masks_change_nothing(case):
    lengths = np.where(np.arange(NUM_TRIALS) % 4, NUM_BINS, 0)
    recording = sample(case, lengths=lengths)
    counts, inputs = recording.counts[lengths > 0], INPUTS[lengths > 0]
    plain = jn.trials(counts, bin_width=BIN_WIDTH, inputs=inputs, real_valued=case.real_valued)
    assert_same_fit(*(jn.fit(case.briefly.model, data) for data in (recording.trials(), plain)))


def free_of_units(model):
    """A GLM's prior of one's own is in one's own units."""
    return replace(model, prior=jn.WeakRidge()) if isinstance(model, jn.GLM) else model


def assert_same_predictions(case, recording, changed):
    """Also on other trials, whose inputs have other means."""
    model = free_of_units(case.model) if case.brief is None else replace(case.model, num_steps=20)
    other = recording._replace(inputs=0.9 * recording.inputs[::-1] + 0.2)
    expected, found = (
        np.asarray(model.predict(jn.fit(model, build(recording)).params, build(other)))
        for build in (type(recording).trials, changed)
    )
    assert_close(*(each * recording.in_trial for each in (found, expected)), rtol=2e-3)


@pytest.mark.parametrize(
    ("scale", "shift"),
    [
        ([5, 1], [275, -5]),
        ([1e-12, 1e9], 0),
        pytest.param([10, 1], [1e7, 1.7e9], marks=pytest.mark.slow),
    ],
    ids=["shifted", "rescaled", "far from zero"],
)
def test_the_units_and_origins_of_inputs_and_clocks_change_no_prediction(case, scale, shift):
    def changed(recording):
        recording = recording._replace(inputs=recording.inputs * scale + shift)
        return recording.trials(start_times=1.7e9 + 10 * np.arange(NUM_TRIALS))

    recording = awkward(case)
    recording.observed[:, 10:13] = False  # A gap, in which the inputs are unknown too.
    inputs = np.where(recording.observed.any((0, 2))[:, None], INPUTS, np.nan)
    assert_same_predictions(case, recording._replace(inputs=inputs), changed)


@pytest.mark.slow
def test_a_clock_in_other_units_changes_no_prediction(case):
    assert_same_predictions(
        case, awkward(case), lambda each: replace(each.trials(), bin_width=100.0)
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (np.logspace(-12, 9, 6), 0), (5, 275)])
def test_the_units_and_origins_of_real_values_change_no_prediction(case, scale, shift):
    recording, model = awkward(case), free_of_units(case.model)

    def predicted(scale, shift):
        values = np.sqrt(recording.counts) * scale + shift
        data = recording._replace(counts=values).trials(real_valued=True)
        expected = model.predict(jn.fit(model, data).params, data)
        return (np.asarray(expected, float) - shift) / scale

    if case.model.accepts_real_values:
        assert_close(predicted(scale, shift), predicted(1, 0), atol=1e-3)
    else:
        with pytest.raises(ValueError, match="models counts"):
            predicted(scale, shift)


def test_inputs_are_used_or_the_user_is_told(case):
    recording, model = awkward(case), case.briefly.model
    if not model.takes_inputs:
        with pytest.warns(UserWarning, match=f"{type(model).__name__} ignores data.inputs"):
            jn.fit(model, recording.trials())
        return
    params, other = jn.fit(model, recording.trials()).params, recording._replace(inputs=-INPUTS)
    before, after = (model.predict(params, each.trials()) for each in (recording, other))
    assert abs(after / before - 1).max() > 1e-3


@both_gradients
@pytest.mark.parametrize(
    "varied", ["hyperparameter", "counts", "zero counts", "exposure", "inputs"]
)
def test_gradients_match_finite_differences(case, options, varied, float64):
    recording, rng = awkward(case), np.random.default_rng(0)
    position, direction = {
        "hyperparameter": (0, 100.0),
        "counts": (1, rng.random(SHAPE) * (recording.counts > 0)),
        "zero counts": (1, rng.random(SHAPE) * (recording.counts == 0)),
        "exposure": (2, rng.random(recording.exposure.shape)),
        "inputs": (3, rng.random(INPUTS.shape)),
    }[varied]

    def moved_by(distance):
        moved = list(arguments(case, recording))
        moved[position] = moved[position] + distance * direction
        return differentiated(case, **options)(*moved)

    slope = np.sum(np.asarray(moved_by(0.0)[1][position]) * direction)
    above, below = (float(moved_by(distance)[0][0]) for distance in (1e-6, -1e-6))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-4)


@pytest.mark.slow
def test_the_gradient_of_the_best_lane_is_right_though_another_failed(case, float64):
    recording, keys = awkward(case), jax.random.split(jax.random.key(0), 2)

    def lane(value, key):
        unroll = case.brief is not None
        return jn.fit(case.briefly.build(value), recording.trials(), key=key, unroll=unroll)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def of_best(value):
        fits = jax.vmap(lane)(value + np.array([np.nan, 0]), keys)
        return sum(map(probe, jax.tree.leaves(jn.best(fits).params))), fits

    (_, fits), slope = of_best(case.default)
    assert fits.objective[1] == jn.best(fits).objective and not fits.failed[1]
    step = 1e-3 if case.brief is None else 1e-5  # Training is sharply curved, and has no noise.
    above, below = (of_best(case.default + distance)[0][0] for distance in (step, -step))
    assert float(slope) == pytest.approx(float(above - below) / (2 * step), rel=1e-3)


def test_float32_agrees_with_float64(case):
    recording = awkward(case)
    (_, (single, _)), gradients = differentiated(case)(*arguments(case, recording))
    with jax.enable_x64(True):
        result = differentiated(case)(*arguments(case, recording))
        (_, (double, _)), exact_gradients = jax.device_get(result)
    assert (single.objective.dtype, double.objective.dtype) == (np.float32, np.float64)
    assert_same_fit(single, double)
    for gradient, exact in zip(gradients, exact_gradients, strict=True):
        assert_close(gradient, exact, atol=5e-3 * np.abs(exact).max())


def test_a_second_call_does_not_trace(case, compilations):
    def use(seed):
        model, recording = case.build(case.default + seed), awkward(case, seed)
        data = recording.trials(unit_ids=np.arange(NUM_NEURONS) + seed)
        fit = jn.fit(model, data, key=jax.random.key(seed), tol=1e-7 * (1 + seed))
        if case.real_valued:
            model.predict(fit.params, data.hide_units(np.arange(NUM_NEURONS) == seed))
        else:
            jn.co_smoothing(model, fit.params, data, [seed])
        differentiated(case)(case.default + seed, *arguments(case, recording, seed)[1:])

    use(0)
    compilations.clear()
    use(1)
    assert not compilations


@both_gradients
def test_the_program_has_full_precision_and_no_callback(case, options, float64):
    program = differentiated(case, **options).lower(*arguments(case, awkward(case))).as_text()
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", program)
    if case.brief is None:  # A network runs at the device's own precision.
        assert [line for line in products if line.count("HIGHEST") != 2] == []
    assert "stablehlo.while" in program and "callback" not in program
