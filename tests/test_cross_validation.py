from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxneuro as jn
from jaxneuro.evaluation import cross_validation

DATA = jn.datasets.simulated_population(num_trials=11, num_neurons=8, bin_width=0.1).data
HELD_OUT = [3, 7]


def by_scipy(expected, counts):
    model, null = (stats.poisson.logpmf(counts, r).sum() for r in (expected, counts.mean((0, 1))))
    return (model - null) / counts.sum() / np.log(2)


def counting(model_class, method):
    """A subclass that notes each time this method is traced."""
    traces = []

    def noted(self, *args, **kwargs):
        traces.append(method)
        return getattr(model_class, method)(self, *args, **kwargs)

    return type("Counting", (model_class,), {method: noted}), traces


@pytest.fixture(scope="module")
def mixture():
    model = jn.PoissonMixture(num_states=2)
    return model, jn.fit(model, DATA).params


def test_co_smoothing_equals_bayes_rule_on_the_other_neurons(mixture):
    model, params = mixture
    counts, means = np.asarray(DATA.counts, float), np.asarray(params.rates, float) * 0.1
    likelihoods = np.delete(stats.poisson.pmf(counts[:, :, None], means), HELD_OUT, -1).prod(-1)
    posterior = likelihoods * np.asarray(params.weights)
    expected = posterior / posterior.sum(-1, keepdims=True) @ means
    exact = pytest.approx(by_scipy(expected[..., HELD_OUT], counts[..., HELD_OUT]), abs=1e-5)
    for held_out in (HELD_OUT, np.arange(8) % 4 == 3):
        assert jn.co_smoothing(model, params, DATA, held_out) == exact
        assert jax.jit(jn.co_smoothing)(model, params, DATA, held_out) == exact


def test_held_out_spikes_cannot_reach_inference():
    class Cheat(jn.GammaPoisson):
        def predict(self, params, data, *, key=None):
            return 1 + data.counts

    counts = np.asarray(DATA.counts)[..., HELD_OUT]
    blind = by_scipy(np.ones(counts.shape), counts)
    assert jn.co_smoothing(Cheat(), None, DATA, HELD_OUT) == pytest.approx(blind, abs=1e-5)


def test_missing_entries_are_not_scored(mixture):
    counts = np.array(DATA.counts)
    counts[5:] = np.nan
    gappy = jn.co_smoothing(*mixture, jn.trials(counts, bin_width=0.1), HELD_OUT)
    assert gappy == pytest.approx(float(jn.co_smoothing(*mixture, DATA[:5], HELD_OUT)), abs=1e-5)


def test_any_held_out_shares_one_compilation(mixture):
    model_class, traces = counting(jn.PoissonMixture, "predict")
    for held_out in ([0], [1, 2, 5], np.arange(8) > 0):
        jn.co_smoothing(model_class(num_states=2), mixture[1], DATA, held_out)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("held_out", "message"),
    [([8], "out of range"), ([1, 1], "repeated"), ([], "no neurons"), (range(8), "all 8")],
)
def test_bad_held_out_is_refused(mixture, held_out, message):
    with pytest.raises(ValueError, match=message):
        jn.co_smoothing(*mixture, DATA, held_out)


def test_bad_traced_held_out_scores_nan(mixture):
    choices = jnp.array([[3, 7], [3, 8], [3, 3]])
    scores = jax.vmap(lambda held_out: jn.co_smoothing(*mixture, DATA, held_out))(choices)
    assert np.isnan(scores).tolist() == [False, True, True]


NUMBERED = jn.trials(DATA.counts, bin_width=0.1, trial_info={"index": np.arange(11)})
TESTED = [np.isin(range(11), test.trial_info["index"]) for _, test in jn.folds(NUMBERED, 3)]


def constant_rate_scores(concentration, rate):
    counts = np.asarray(DATA.counts, float)
    for tested in TESTED:
        train = counts[~tested]
        rates = (concentration - 1 + train.sum((0, 1))) / (rate + 0.1 * train[..., 0].size)
        yield by_scipy(0.1 * rates, counts[tested])


def test_unequal_folds_match_the_closed_form():
    result = jn.cross_validate(jn.GammaPoisson(concentration=1, rate=0), DATA, num_folds=3)
    exact = list(constant_rate_scores(1, 0))
    np.testing.assert_allclose(result.scores, exact, atol=1e-5)
    assert result.mean == pytest.approx(np.mean(exact), abs=1e-5)
    assert result.standard_error == pytest.approx(stats.sem(exact), abs=1e-5)


def test_all_folds_share_one_compilation():
    model_class, traces = counting(jn.PoissonMixture, "step")
    model, options = model_class(num_states=2), {"num_restarts": 2, "key": jax.random.key(0)}
    jn.fit_restarts(model, jn.folds(DATA, 3, pad=True)[0][0], **options)
    for_one_fold = len(traces)
    result = jn.cross_validate(model, DATA, num_folds=3, **options)
    assert len(traces) == for_one_fold and result.mean > 0


@pytest.mark.parametrize(
    ("status", "unscored"),
    [(jn.Status.NON_FINITE, [False, True, False]), (jn.Status.INTERRUPTED, [False, True, True])],
)
def test_a_failed_or_interrupted_fold_keeps_the_others(monkeypatch, recwarn, status, unscored):
    fits = []

    def second_goes_wrong(*args, **kwargs):
        fits.append(jn.fit(*args, **kwargs))
        return replace(fits[-1], status=jnp.asarray(status)) if len(fits) == 2 else fits[-1]

    monkeypatch.setattr(cross_validation, "fit", second_goes_wrong)
    result = jn.cross_validate(jn.GammaPoisson(), DATA, num_folds=3)
    assert np.isnan(result.scores).tolist() == unscored
    assert result.fits[1].status == status


def test_a_fold_with_nothing_to_score_is_named():
    counts = np.array(DATA.counts)
    counts[TESTED[1]] = 0
    with pytest.raises(ValueError, match="fold 1 have no spikes"):
        jn.cross_validate(jn.GammaPoisson(), jn.trials(counts), num_folds=3)


def test_a_latent_model_has_every_quarter_held_out_in_turn():
    model = jn.PoissonMixture(num_states=2)
    result = jn.cross_validate(model, DATA, num_folds=3)
    test, quarters = DATA[TESTED[0]], [np.arange(8) % 4 == quarter for quarter in range(4)]
    scores = [jn.co_smoothing(model, result.fits[0].params, test, each) for each in quarters]
    spikes = [np.asarray(test.counts)[..., each].sum() for each in quarters]
    assert result.scores[0] == pytest.approx(np.average(scores, weights=spikes), abs=1e-5)
    chosen = jn.cross_validate(model, DATA, num_folds=3, held_out=quarters[1])
    assert chosen.scores[0] == pytest.approx(float(scores[1]), abs=1e-5)


@pytest.mark.parametrize("num_neurons", [1, 3, 8])
def test_a_model_that_copies_the_counts_gains_nothing(num_neurons):
    class Cheat(jn.GammaPoisson):
        is_encoding = False

        def predict(self, params, data, *, key=None):
            return super().predict(params, data) + data.counts

    data = DATA.select_units(slice(num_neurons))
    cheating, honest = (
        jn.cross_validate(m, data, num_folds=3) for m in (Cheat(), jn.GammaPoisson())
    )
    np.testing.assert_allclose(cheating.scores, honest.scores, atol=1e-6)


def test_an_encoding_model_sees_each_units_own_past():
    rng, counts = np.random.default_rng(0), np.zeros((50, 50, 20))
    for time in range(50):
        counts[:, time] = rng.random((50, 20)) < np.where(counts[:, time - 1], 0.6, 0.05)
    data = jn.trials(counts, bin_width=0.02)
    assert jn.cross_validate(jn.GammaPoisson(), data).mean < 0
    assert jn.cross_validate(jn.GLM(history=1), data).mean == pytest.approx(1, abs=0.1)


def test_any_score_serves_also_for_real_values():
    def score(model, params, test):
        return model.log_likelihood(params, test)

    model, data = jn.GPFA(1), jn.trials(np.sqrt(DATA.counts[:9]), real_valued=True)
    result = jn.cross_validate(model, data, num_folds=3, score=score)
    assert result.scores[2] == score(model, result.fits[2].params, jn.folds(data, 3)[2][1])
    with pytest.raises(ValueError, match="no use for held_out"):
        jn.cross_validate(model, data, score=score, held_out=[1])


def test_overlapping_noise_gains_nothing_under_jit():
    rng = np.random.default_rng(0)
    spikes = jn.spikes(list(rng.uniform(0, 14, (20, 280))), obs_intervals=[(0, 14)])
    data = spikes.bin(0.02, align=0.24 * np.arange(50), window=(0, 1))
    assert (
        jax.jit(lambda data: jn.cross_validate(jn.PoissonMixture(30), data, num_folds=3).mean)(data)
        < 0
    )
