"""What is particular to LFADS: its recurrence, windows, training and populations."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import SHAPE, assert_close, awkward, is_finite, lfads_truth, named, sample, small_lfads

import jaxneuro as jn
from jaxneuro.fitting import interactive
from jaxneuro.models.lfads import windows
from jaxneuro.models.lfads.losses import Corruption, training_terms
from jaxneuro.models.lfads.network import DiagonalNormal
from jaxneuro.models.lfads.recurrence import recur

pytestmark = pytest.mark.xdist_group("lfads")

CASE = named("lfads")
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def data():
    return awkward(CASE).trials()


@pytest.fixture(scope="module")
def whole(data):
    return jn.fit(CASE.model, data)


@pytest.mark.parametrize("reverse", [False, True])
def test_deferred_weight_gradients_equal_those_of_a_plain_scan(reverse):
    def step(times, state, drive):
        state = jnp.tanh(times("second", jnp.sin(times("first", state) + drive)))
        return state, state**2

    def plain(step, reverse, weights, *rest):
        def times(name, values):
            return values @ weights[name]

        return jax.lax.scan(lambda *args: step(times, *args), *rest, reverse=reverse)

    normal = np.random.default_rng(0).normal
    weights = {"first": normal(size=(3, 5)) / 2, "second": normal(size=(5, 3)) / 2}
    given = weights, normal(size=(2, 3)), normal(size=(7, 2, 5))

    def gradients(scan):
        total = lambda *args: sum(each.sum() for each in scan(step, reverse, *args))  # noqa: E731
        return jax.jit(jax.grad(total, (0, 1, 2)))(*given)

    assert_close(gradients(recur), gradients(plain), atol=2e-5)


def test_the_divergence_is_the_mean_log_ratio():
    posterior, prior = DiagonalNormal(0.7, 0.2), DiagonalNormal(-0.1, 0.5)
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    ratios = posterior.log_density(posterior.drawn(nodes)) - prior.log_density(
        posterior.drawn(nodes)
    )
    assert_close(posterior.divergence_from(prior), ratios @ weights / weights.sum(), rtol=1e-5)


def test_no_scored_spike_reaches_the_encoder(data, whole):
    """If it did, the likelihood would curve in that count."""
    batch = windows.windows_of(data, jnp.arange(4), jnp.zeros(4, int), data.num_bins)

    @jax.jit
    def terms(added):
        changed = batch._replace(counts=batch.counts + added)
        return training_terms(whole.params, changed, Corruption(0.2, 0.3, 0.25), KEY)

    seen = jax.grad(lambda added: terms(added).input_divergence)(0 * batch.counts) != 0
    assert 0.3 < seen.sum() / (batch.exposure > 0).sum() < 0.7
    values = [terms(size * ~seen * (batch.exposure > 0)) for size in (0, 3, 6)]
    assert values[0].input_divergence == values[2].input_divergence
    first, middle, last = (float(each.likelihood) for each in values)
    assert first != middle and middle - first == pytest.approx(last - middle, rel=1e-3)


def test_validation_trials_never_train():
    recording = sample(CASE)
    model, state = CASE.model, CASE.model.init(recording.trials(), key=KEY)
    withheld = np.asarray(state.cache.withheld)[:, 0]
    assert withheld.sum() == 4
    other = recording._replace(counts=recording.counts + 5 * withheld[:, None, None])
    states = [state, state]
    for _ in range(8):
        states = [
            model.step(s, r.trials())[0] for s, r in zip(states, (recording, other), strict=True)
        ]
    assert_close(states[0].params, states[1].params)


def test_the_best_weights_are_returned_and_patience_ends_training():
    gains = np.random.default_rng(1).choice([0.8, 1.2], (SHAPE[0], 1, 1))  # Soon learned.
    data = awkward(CASE).trials().with_counts(np.random.default_rng(0).poisson(2 * gains, SHAPE))
    fit = jn.fit(small_lfads(patience=0.1), data)
    assert fit.converged and 0 < fit.diagnostics["best_step"] < fit.num_steps < 250
    assert fit.objective == fit.trace[fit.diagnostics["best_step"]] == fit.trace.max()


def test_the_posterior_has_every_field_and_is_repeatable(data, whole):
    posterior = CASE.model.infer(whole.params, data)
    assert posterior.mean.shape == (40, 50, 2) and posterior.inferred_inputs.shape == (40, 50, 1)
    assert posterior.initial_state.shape == (40, 8) and np.min(posterior.rates_std) > 0
    assert_close(posterior.rates * data.bin_width, CASE.model.predict(whole.params, data), 1e-6)
    assert_close(CASE.model.infer(whole.params, data[7]).rates[0], posterior.rates[7], rtol=1e-5)


def test_an_input_acts_on_its_own_bin():
    quiet = sample(CASE)._replace(inputs=np.zeros((40, 50, 2)))
    pulsed = quiet._replace(inputs=quiet.inputs + 3.0 * (np.arange(50) == 20)[None, :, None])
    counts = [
        CASE.model.sample(lfads_truth(), key=KEY, like=r.trials())[1].counts
        for r in (quiet, pulsed)
    ]
    assert np.flatnonzero((counts[0] != counts[1]).any((0, 2)))[0] == 20


@pytest.mark.parametrize(("num_bins", "length"), [(50, 50), (51, 50), (1000, 50), (7, 1)])
def test_merging_windows_gives_back_the_signal(num_bins, length):
    signal = np.random.default_rng(0).normal(size=(2, num_bins, 3)).astype(np.float32)
    starts = windows.overlapping_starts(num_bins, length)
    cut = jnp.asarray(signal[:, starts[:, None] + np.arange(length)])
    assert_close(windows.merged(cut, starts, num_bins), signal, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulate", "settings"),
    [
        (partial(jn.datasets.simulated_population, num_trials=1, duration=100), {"window": 20}),
        (jn.datasets.rotating_latents, {"num_inferred_inputs": 0}),
    ],
    ids=["a continuous recording", "no controller"],
)
def test_rates_are_recovered(simulate, settings):
    truth = simulate(num_neurons=30)
    sizes = {"encoder_size": 16, "controller_size": 12, "generator_size": 16, "batch_size": 16}
    model = jn.LFADS(8, num_steps=300, learning_rate=0.02, **sizes | settings)
    rates = np.asarray(model.infer(jn.fit(model, truth.data).params, truth.data).rates)
    assert ((rates - truth.rates) ** 2).mean() < 0.5 * truth.rates.var((0, 1)).mean()


def interrupt_after(monkeypatch, num_steps):
    original = interactive._run_until

    def cut_short(lanes, constants, search, target):
        if search.num_tried.max() >= num_steps:
            raise KeyboardInterrupt
        return original(lanes, constants, search, np.minimum(target, num_steps)[...])

    monkeypatch.setattr(interactive, "_run_until", cut_short)


def test_an_interrupted_fit_goes_on_exactly_through_a_file(data, whole, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.warns(jn.ConvergenceWarning, match="interrupted"):
        interrupt_after(patch, 77)
        jn.save(tmp_path / "half.npz", CASE.model, jn.fit(CASE.model, data))
    model, half = jn.load(tmp_path / "half.npz")
    assert half.num_steps == 76
    rest = jn.fit(model, data, init=half)
    assert_close((rest.params, rest.checkpoint), (whole.params, whole.checkpoint))


def test_a_checkpoint_resumes_exactly_and_serves_no_other_fit(data, whole, monkeypatch, tmp_path):
    path = tmp_path / "run.npz"
    with monkeypatch.context() as patch, pytest.warns(jn.ConvergenceWarning, match="interrupted"):
        interrupt_after(patch, 77)
        jn.fit(CASE.model, data, checkpoint=path)
    for _ in range(2):
        assert_close(jn.fit(CASE.model, data, checkpoint=path), whole)
    for model, other in ((small_lfads(0.5), data), (CASE.model, awkward(CASE, 1).trials())):
        with pytest.raises(ValueError, match="not a checkpoint of this model"):
            jn.fit(model, other, checkpoint=path)
    assert_close(jn.load(path)[1], whole)


def test_a_finished_fit_stays_as_it_is(data, whole):
    again = jn.fit(CASE.model, data, init=whole)
    assert_close((again.params, again.checkpoint.params), (whole.params, whole.checkpoint.params))


def test_a_fit_continued_on_other_data_gets_a_whole_schedule(whole):
    assert jn.fit(CASE.model, awkward(CASE, 1).trials(), init=whole).num_steps > 100


@pytest.mark.parametrize("changed", ["inputs", "exposure"])
def test_the_same_counts_with_other_covariates_are_other_data(whole, changed):
    recording = awkward(CASE)
    other = recording._replace(**{changed: getattr(recording, changed)[::-1]})
    assert jn.fit(CASE.model, other.trials(), init=whole).num_steps > 100


def test_a_learning_rate_100_times_too_high_leaves_the_best_weights(data):
    fit = jn.fit(small_lfads(learning_rate=2.0), data)
    assert is_finite(fit.params) and fit.objective >= fit.trace[0]
    assert is_finite(CASE.model.predict(fit.params, data))


def test_one_count_of_1000(data):
    recording = awkward(CASE)
    recording.counts[4, 0, :1] = 1000
    recording.observed[4, 0, 0] = True
    fit = jn.fit(CASE.model, recording.trials())
    assert fit.diagnostics["num_skipped"] == 0
    assert jn.co_smoothing(CASE.model, fit.params, awkward(CASE, 1).trials(), [1, 2]) > 0


@pytest.mark.slow
def test_any_optimiser_serves_and_non_finite_updates_are_skipped(data, tmp_path):
    def spoil(updates, params):
        """In about a third of the steps."""
        spoiled = jnp.sin(1e5 * updates.readout.bias[0]) > 0.5
        return jax.tree.map(lambda update: jnp.where(spoiled, jnp.nan, update), updates)

    model = small_lfads(optimizer=optax.chain(optax.stateless(spoil), optax.adamw(0.02)))
    with pytest.warns(UserWarning, match=r"\d+ updates were not finite"):
        fit = jn.fit(model, data)
    assert 30 < fit.diagnostics["num_skipped"] < 140 and fit.objective > fit.trace[0] + 20

    jn.save(tmp_path / "fit.npz", model, fit)
    loaded, fit = jn.load(tmp_path / "fit.npz")
    assert_close(loaded.predict(fit.params, data), model.predict(fit.params, data))
    with pytest.raises(ValueError, match="give it again"):
        jn.fit(loaded, data, init=fit)


def test_an_implicit_gradient_is_refused(data):
    with pytest.raises(TypeError, match="unroll=True"):
        jax.make_jaxpr(jax.grad(lambda weight: jn.fit(CASE.brief(weight), data).objective))(0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dropout": 1.0}, "dropout must be at most 0.99"),
        ({"num_steps": 0}, "num_steps must be a whole number"),
        ({"learning_rate": -1.0}, "learning_rate must be finite and above 0"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        jn.LFADS(**settings)


@pytest.mark.slow
def test_a_population_abandons_bad_settings_and_its_ensemble_averages(data):
    model, ranges = small_lfads(learning_rate=1e-6), {"learning_rate": (1e-4, 0.05)}
    population = jn.fit_population(model, data, size=6, ranges=ranges, num_rounds=5, batch_size=3)
    rates, parents = (
        np.asarray(population.settings["learning_rate"]),
        np.asarray(population.parents),
    )
    assert rates[0, 0] == np.float32(1e-6) and rates[-1].min() > rates[0, 1:].min()
    for turn, member in np.argwhere(parents != np.arange(6)):
        scores, parent = np.asarray(population.scores)[turn - 1], parents[turn, member]
        assert (scores > scores[parent]).sum() < 2 and (scores < scores[member]).sum() < 2
        assert 1 / 1.51 < rates[turn, member] / rates[turn - 1, parent] < 1.51

    tuned, fit = population.best()
    assert fit.objective == population.fits.objective.max()
    assert fit.objective > jn.fit(model, data).objective + 20
    assert_close(tuned.validation_score(tuned.resume(fit.params, data), data), fit.objective, 1e-6)
    ensemble, params = population.ensemble(3)
    members = [model.predict(jax.tree.map(lambda a, n=n: a[n], params), data) for n in range(3)]
    assert_close(ensemble.predict(params, data), np.mean(members, 0), rtol=1e-5)
    assert jn.co_smoothing(ensemble, params, awkward(CASE, 1).trials(), [1, 2]) > 0


@pytest.mark.parametrize(
    ("model", "ranges", "message"),
    [
        (jn.GPFA(2), None, "cross_validate"),
        (jn.LFADS(), {"num_factors": (1, 5)}, "Choose from"),
        (jn.LFADS(), {"dropout": (0, 0.5)}, "both above 0"),
        (replace(jn.LFADS(), num_steps=3), {"dropout": (0.1, 2)}, "at most 0.99"),
    ],
)
def test_bad_searches_are_refused(data, model, ranges, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.fit_population(model, data, ranges=ranges)


@pytest.mark.slow
def test_ten_stimuli_in_a_cycle_are_learned():
    rng = np.random.default_rng(1)
    rates = 0.3 * np.exp(rng.normal(0, 0.8, (10, 1, 20)))
    train, test = (
        jn.trials(rng.poisson(rates[np.arange(size) % 10], (size, 50, 20)), bin_width=0.02)
        for size in (40, 10)
    )
    sizes = {"encoder_size": 16, "controller_size": 8, "generator_size": 16}
    model = jn.LFADS(
        8, num_inferred_inputs=2, num_steps=1500, batch_size=16, num_samples=4, **sizes
    )
    assert jn.co_smoothing(model, jn.fit(model, train).params, test, [3, 7, 11, 15, 19]) > 0.3


@pytest.mark.xdist_group("lfads")
def test_a_run_that_never_improves_has_not_converged():
    data = awkward(named("lfads")).trials()
    with pytest.warns(UserWarning) as caught:
        fit = jn.fit(small_lfads(learning_rate=10.0), data)
    assert fit.status == jn.Status.STALLED and fit.diagnostics["best_step"] == 0
    assert any("never improved" in str(each.message) for each in caught)


def test_validation_is_the_test_set_of_a_split():
    data = jn.trials(np.ones((57, 4, 1)), trial_info={"index": np.arange(57)})
    expected = jn.split(data, test_fraction=0.1)[1].trial_info["index"]
    np.testing.assert_array_equal(windows.tiling_of(data, 4).validation, expected)


@pytest.mark.parametrize("window", [50, 20])
def test_no_validated_moment_is_trained_on_through_an_overlapping_trial(window):
    starts = 12 * np.arange(60)
    data = jn.trials(1 + starts[:, None, None] + np.arange(50)[:, None], start_times=starts)

    @jax.jit
    def moments(data):
        tiling = windows.tiling_of(data, window)
        batch = partial(tiling.training_batch, data, window, 16, key=jax.random.key(0))
        return jax.vmap(batch)(np.arange(40)).counts, tiling.validation_batch(data, window).counts

    trained, validated = ({*np.ravel(each)} - {0} for each in moments(data))
    assert not trained & validated and len(trained | validated) > 0.95 * (starts[-1] + 50)
