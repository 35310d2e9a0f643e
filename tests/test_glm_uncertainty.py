import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.io
import scipy.special
import scipy.stats
import statsmodels.api as sm

import jaxneuro as jn
from jaxneuro.regression import design as chunking

TRIALS, BINS = 12, 50


class Softplus(sm.families.links.Link):
    def __call__(self, mean):
        return np.log(np.expm1(mean))

    def inverse(self, drive):
        return np.logaddexp(0, drive)

    def deriv(self, mean):
        return -1 / np.expm1(-mean)

    def deriv2(self, mean):
        return -np.exp(-mean) / np.expm1(-mean) ** 2


def alarms(p_values):
    return np.mean(np.asarray(p_values) < 0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The Softplus link")
@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("poisson", "exp"),
        ("poisson", "softplus"),
        ("bernoulli", "exp"),
        ("negative_binomial", "exp"),
    ],
)
def test_errors_match_statsmodels(family, link):
    rng = np.random.default_rng(0)
    scores, seen = rng.normal(size=(TRIALS, BINS, 2)), rng.random((TRIALS, BINS)) < 0.9
    seen[:, :] = seen[0]  # Equal clusters, which statsmodels' correction assumes.
    exposed = link == "exp" and family != "bernoulli"
    exposure = rng.uniform(0.5, 1, seen.shape) if exposed else np.ones(seen.shape)
    counts = rng.poisson(exposure * np.exp(scores @ [0.2, -0.1]) * rng.gamma(3, 0.5, seen.shape))
    counts = counts.clip(0, 1) if family == "bernoulli" else counts
    inputs = scores * [5, 1] + [275, 0]
    data = jn.trials(
        counts[..., None], inputs=inputs, observed=seen[..., None], exposure=exposure[..., None]
    )
    columns = np.c_[inputs[seen], np.ones(seen.sum())]
    options = {"exposure": exposure[seen]} if exposed else {}
    if family == "negative_binomial":
        oracle = sm.NegativeBinomial(counts[seen], columns, **options)
        start = oracle.fit(method="bfgs", maxiter=500, disp=0).params
    else:
        poisson = sm.families.Poisson(Softplus() if link == "softplus" else None, check_link=False)
        kind = sm.families.Binomial() if family == "bernoulli" else poisson
        oracle = sm.GLM(counts[seen], columns, kind, **options)
        start = oracle.fit().params

    def fitted(**how):
        return oracle.fit(start, method="newton", disp=0, **how)

    plain = fitted()
    dispersion = 1 / plain.params[3:] if family == "negative_binomial" else None
    params = jn.GLMParams(plain.params[:2, None], plain.params[2:3], dispersion)
    model = jn.GLM(None, family=family, link=link)
    by_trial = {"groups": seen.nonzero()[0]}
    clustered = fitted(cov_type="cluster", cov_kwds=by_trial).bse
    default = model.infer(params, data)
    for covariance, errors in (
        (default.covariance, plain.bse),
        (default.robust_covariance, clustered),
    ):
        np.testing.assert_allclose(np.diagonal(covariance[0]) ** 0.5, errors[:3], rtol=1e-3)
    by_block = model.infer(params, data, errors="cluster")
    np.testing.assert_allclose(by_block.standard_errors[:, 0], clustered[:3], rtol=1e-3)
    larger = np.maximum(plain.bse, clustered)[:3]
    assert (0.999 * larger < default.standard_errors[:, 0]).all()
    assert (default.standard_errors[:, 0] < 1.1 * larger).all()
    by_bin = model.infer(params, data, errors="hc0").standard_errors[:, 0]
    np.testing.assert_allclose(by_bin, fitted(cov_type="HC0").bse[:3], rtol=1e-3)

    of_blocks = 2 * scipy.stats.t.sf(abs(plain.params / clustered), TRIALS - 1)
    np.testing.assert_allclose(by_block.p_values[:, 0], of_blocks[:3], rtol=2e-2)
    assert (default.p_values[:, 0] >= 0.98 * np.maximum(plain.pvalues, of_blocks)[:3]).all()
    weights = plain.params[:2]
    statistic = weights @ np.linalg.solve(plain.cov_params()[:2, :2], weights)
    np.testing.assert_allclose(default.wald_test("inputs").statistic, statistic, rtol=2e-3)


@pytest.mark.slow
def test_shifted_hand_velocity_rarely_looks_like_tuning(recordings):
    recording = scipy.io.loadmat(recordings / "m1_stevenson_2011.mat")
    data, model = jn.trials(recording["spikes"].T, bin_width=0.05), jn.GLM()
    rates = []
    for shift in np.arange(1, 5) * data.num_bins // 5:
        shifted = data.with_inputs(np.roll(recording["handVel"][:2].T, shift, 0))
        posterior = model.infer(jn.fit(model, shifted).params, shifted)
        test = posterior.wald_test("inputs")
        rates.append([alarms(scipy.stats.chi2.sf(test.statistic, 2)), alarms(test.p_value)])
    plain, robust = np.mean(rates, 0)
    assert 0.12 < plain < 0.27
    assert 0.03 < robust < 0.07


@pytest.mark.slow
def test_default_is_calibrated_for_few_spikes_and_many_features():
    rng = np.random.default_rng(0)
    means = np.repeat([0.005, 0.5], 150)  # Ten spikes, and a thousand.
    data = jn.trials(rng.poisson(means, (2000, 300)), inputs=rng.normal(size=(2000, 60)))
    model = jn.GLM()
    for part in data.select_units(slice(150, None)), data.with_inputs(data.inputs[..., :2]):
        posterior = model.infer(jn.fit(model, part).params, part)
        assert 0.02 < alarms(posterior.p_values[:-1, :150]) < 0.07
        assert 0.005 < alarms(posterior.wald_test("inputs").p_value[:150]) < 0.09


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These weights ran away")
def test_only_what_is_identified_gets_an_error_bar():
    rng = np.random.default_rng(0)
    speed, other, twin = rng.uniform(-1, 1, (3, 3000))
    cue = np.arange(3000) % 10 == 0
    counts = rng.poisson(np.exp(speed)[:, None], (3000, 3)) * np.c_[cue | True, ~cue, cue & False]
    features = {
        "speed": jn.Tuning(speed, jn.BSpline(5, (-1, 1))),
        "flat": np.c_[twin, twin, np.full(3000, 275.3)],
        "pair": np.c_[other, other + cue],  # Their difference runs away in neuron 1.
        "usual": 275 + 5 * rng.normal(size=3000),
    }
    design, data = jn.design(jn.trials(counts), features, standardize=False)
    model = jn.GLM(None, groups=design.groups)
    posterior = model.infer(jn.fit(model, data).params, data, errors="plain")
    finite = [np.flatnonzero(np.isfinite(row)).tolist() for row in posterior.standard_errors.T]
    assert finite == [[8, 9, 10], [10], []]
    assert np.isnan(posterior.p_values[:8]).all()
    assert posterior.wald_test("speed").num_tested.tolist() == [4, 4, 0]
    assert np.isinf(design.filter("flat", posterior).standard_error[..., 0]).all()
    with pytest.raises(ValueError, match="no density"):
        posterior.distribution()

    columns = np.asarray(data.inputs[0], float)[:, [0, 1, 2, 3, 4, 5, 8, 9, 10]]
    oracle = sm.GLM(counts[:, 0], columns, sm.families.Poisson()).fit()
    curve = design.tuning_curve("speed", posterior, num_errors=1.959964)
    rows = np.tile(columns.mean(0), (101, 1))
    rows[:, :5] = features["speed"].basis(curve.points)
    found = np.c_[curve.values[:, 0], curve.lower[:, 0], curve.upper[:, 0]]
    expected = oracle.get_prediction(rows).summary_frame().to_numpy()[:, [0, 2, 3]]
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    equal = oracle.wald_test(np.diff(np.eye(9)[:5], axis=0), scalar=True).statistic
    np.testing.assert_allclose(posterior.wald_test("speed").statistic[0], equal, rtol=1e-3)


def small():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(400, 2))
    return jn.trials(rng.poisson(3 * np.exp(inputs @ [0.3, 0.1])), inputs=inputs)


def test_a_lasso_pins_weights_and_has_no_evidence():
    model, params = jn.GLM(prior=jn.Lasso(200.0)), jn.GLMParams([[0.2], [0.0]], [1.1])
    assert np.isnan(model.infer(params, small()).standard_errors[:, 0]).tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="no Laplace evidence"):
        model.log_evidence(params, small())
    with pytest.raises(ValueError, match="errors must be one of"):
        model.infer(params, small(), errors="hac")
    with pytest.raises(ValueError, match="no less than one bin"):
        model.infer(params, small(), block_duration=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("ridge", [0.0, 20.0])
def test_evidence_matches_quadrature(ridge):
    data, model = small(), jn.GLM(prior=[jn.Ridge(ridge), jn.Smooth(50.0)])
    params = jn.fit(model, data).params
    steps = np.linspace(-0.18, 0.18, 19)
    grid = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, 3) + params.coefficients()
    weights, precision = np.asarray(grid[:, :2], float), np.array([[50, -50], [-50, 50]])
    precision = precision + ridge * np.eye(2)
    rates = np.exp(weights @ np.asarray(data.inputs[0]).T + np.asarray(grid[:, 2:]))
    joint = scipy.stats.poisson.logpmf(np.asarray(data.counts[..., 0]), rates).sum(1)
    values = np.linalg.eigvalsh(precision)
    joint += np.log(values[values > 1e-9] / (2 * np.pi)).sum() / 2
    joint -= (weights @ precision * weights).sum(1) / 2
    expected = scipy.special.logsumexp(joint) + 3 * np.log(steps[1] - steps[0])
    np.testing.assert_allclose(model.log_evidence(params, data), expected, atol=5e-3)
    covariance = np.cov(np.asarray(grid).T, aweights=np.exp(joint - joint.max()), ddof=0)
    found = model.infer(params, data).distribution().covariance()[0]
    np.testing.assert_allclose(found, covariance, atol=5e-6)


@pytest.mark.slow
def test_history_reads_back_in_chunks_and_under_vmap(monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK_ENTRIES", 1)
    monkeypatch.setattr(chunking, "_STORED_ENTRIES", 1)
    rng = np.random.default_rng(0)
    counts, speed = rng.poisson(1, (13, 175, 2)), rng.normal(size=(13, 175, 1))
    design, data = jn.design(jn.trials(counts, bin_width=0.1), {"speed": speed})
    basis, means = np.array([[1.0, 0], [0.5, 1], [0, 0.5]]), counts.mean((0, 1))
    padded = np.concatenate([np.tile(means, (13, 3, 1)), counts], 1)
    past = np.stack([padded[:, 3 - lag : -lag] for lag in (1, 2, 3)], -1).reshape(-1, 2, 3)
    columns = np.c_[data.inputs.ravel(), past[:, 1, 0], past[:, 0] @ basis, np.ones(len(past))]
    by_trial = {"groups": np.arange(len(past)) // 175}
    oracle = sm.GLM(
        counts[..., 0].ravel(), columns, sm.families.Poisson(), offset=np.log(0.1) * columns[:, -1]
    )
    oracle = oracle.fit(cov_type="cluster", cov_kwds=by_trial)
    weights = np.c_[np.insert(oracle.params[:-1], 1, 0), np.zeros(5)]
    params = jn.GLMParams(weights, oracle.params[[-1, -1]], mean_counts=means, bin_width=0.1)
    model = jn.GLM(None, history=basis, coupling=1)

    @jax.jit
    @jax.vmap
    def curves(params):
        posterior = model.infer(params, data, errors="cluster")
        tuning = design.tuning_curve("speed", posterior, points=[speed.mean()])
        return model.filter("history", posterior), model.filter("coupling", posterior), tuning

    own, coupled, tuning = curves(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), params))
    expected = oracle.t_test(np.pad(basis, ((0, 0), (2, 1))))
    np.testing.assert_allclose(own.points[1], [0.1, 0.2, 0.3])
    np.testing.assert_allclose(own.values[1, :, 0], expected.effect, atol=1e-6)
    np.testing.assert_allclose(own.standard_error[1, :, 0], expected.sd, rtol=1e-3)
    errors = [np.nan, oracle.bse[1]]
    np.testing.assert_allclose(coupled.standard_error[1, 0, :, 0], errors, rtol=1e-3)
    typical = np.exp(columns.mean(0) @ oracle.params)
    np.testing.assert_allclose(tuning.values[1, 0, 0], typical, rtol=1e-3)


@pytest.mark.slow
def test_history_helps_to_predict_the_grasshopper_receptor():
    pytest.importorskip("nitime")
    script = Path(__file__).parents[1] / "experiments" / "grasshopper.py"
    results = runpy.run_path(str(script))["analyse"](precision=30.0)
    assert results["GLM"]["bits"] > results["LNP"]["bits"] + 0.3 > 0.6
    sound = results["GLM"]["sound"]
    peak = sound.values.argmax()
    assert 0.0055 < sound.points[peak] < 0.0075
    assert sound.lower[peak] > 0
    assert results["GLM"]["history"].upper[0] < 0
