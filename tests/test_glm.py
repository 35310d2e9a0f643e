"""The GLM against other libraries, optimality conditions and plain loops.

Each new shape or setting costs a compilation, so different cases share a fit as its neurons.
"""

from dataclasses import replace

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from cases import assert_close, filtered_past, glm_drive, suppression
from scipy import integrate, ndimage, optimize, special, stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import jaxneuro as jn
from jaxneuro.models.distributions import distributions
from jaxneuro.regression import design

SHAPE = NUM_TRIALS, NUM_BINS, NUM_NEURONS = 30, 70, 4
BIN_WIDTH = 0.02
GROUPS = {"a": 4, "b": 4, "c": 4}

_rng = np.random.default_rng(0)
INPUTS = _rng.normal(size=(NUM_TRIALS, NUM_BINS, 12))
WEIGHTS = 0.25 * _rng.normal(size=(12, NUM_NEURONS)) * np.repeat([1, 0.5, 0], 4)[:, None]
MEANS = np.exp(INPUTS @ WEIGHTS) * [0.2, 0.5, 1, 3]
OBSERVED = _rng.random(SHAPE) > 0.1
EXPOSURE = np.where(np.arange(NUM_NEURONS) == 0, 1, _rng.uniform(0.5, 1, SHAPE))
COUNTS = {
    "poisson": _rng.poisson(MEANS * EXPOSURE),
    "negative_binomial": _rng.poisson(MEANS * EXPOSURE * _rng.gamma(2, 1 / 2, SHAPE)),
    "bernoulli": _rng.random(SHAPE) < EXPOSURE * MEANS / (1 + MEANS),
}


def recording(counts=COUNTS["poisson"], inputs=INPUTS):
    return jn.trials(
        counts, bin_width=BIN_WIDTH, observed=OBSERVED, exposure=EXPOSURE, inputs=inputs
    )


def columns(data, neuron):
    """A neuron's observed counts, inputs with a last column of ones, and exposure."""
    seen = np.asarray(data.observed)[..., neuron]
    counts, exposure = (np.asarray(a, float)[seen, neuron] for a in (data.counts, data.exposure))
    inputs = np.asarray(data.inputs, float)[seen]
    return counts, np.column_stack([inputs, np.ones(len(inputs))]), exposure


def coefficients(params):
    return np.vstack([params.weights, params.bias]).T.astype(float)


def statsmodels_poisson(data, neuron):
    counts, features, exposure = columns(data, neuron)
    return sm.GLM(counts, features, sm.families.Poisson(), exposure=BIN_WIDTH * exposure).fit()


def log_likelihood(row, counts, features, exposure, link=np.exp, family="poisson"):
    intensity = link(features @ row) * BIN_WIDTH
    if family == "bernoulli":
        return stats.bernoulli.logpmf(counts, exposure * intensity / (1 + intensity)).sum()
    means = exposure * intensity
    return (special.xlogy(counts, means) - means - special.gammaln(counts + 1)).sum()


def assert_scipy_optimum(model, data, log_prior=lambda weights, neuron: 0, **likelihood):
    """Both the fit and its log joint, constants included."""
    fit, total = jn.fit(model, data), 0
    for neuron, row in enumerate(coefficients(fit.params)):
        arrays = columns(data, neuron)

        def loss(row, neuron=neuron, arrays=arrays):
            return -log_likelihood(row, *arrays, **likelihood) - log_prior(row[:-1], neuron)

        best = optimize.minimize(loss, 1.02 * row, jac="3-point", options={"gtol": 1e-4})
        assert_close(row, best.x, atol=1e-3 * np.sqrt(1 + 100 * best.hess_inv.max()))
        total -= loss(row)
    assert fit.objective == pytest.approx(total, rel=2e-6)
    assert model.log_joint(fit.params, None, data) == pytest.approx(total, rel=2e-6)
    return fit


def assert_remaining_gain_is_slight(expected, data, features_of, nats=1e-4):
    """Half the squared Newton decrement, in float64, of each neuron's Poisson likelihood."""
    means = np.asarray(expected, float) * np.asarray(data.exposure)
    for neuron in range(data.num_neurons):
        seen = means[..., neuron] > 0
        root, counts = np.sqrt(means[seen, neuron]), np.asarray(data.counts)[seen, neuron]
        features = np.column_stack([features_of(neuron)[seen], np.ones(len(root))])
        basis = np.linalg.qr(root[:, None] * features)[0]
        assert ((basis.T @ (counts / root - root)) ** 2).sum() / 2 < nats


# Families and links


def test_poisson_matches_statsmodels():
    data = recording()
    fit = jn.fit(jn.GLM(None), data)
    peers = [statsmodels_poisson(data, neuron) for neuron in range(NUM_NEURONS)]
    assert_close(coefficients(fit.params), np.array([peer.params for peer in peers]), atol=2e-4)
    assert fit.objective == pytest.approx(sum(peer.llf for peer in peers), rel=2e-6)


def test_negative_binomial_matches_statsmodels_and_tends_to_poisson():
    counts = COUNTS["negative_binomial"].copy()
    counts[..., 3] = np.random.default_rng(0).binomial(4, 0.5 * EXPOSURE[..., 3])
    model, data = jn.GLM(None, family="negative_binomial"), recording(counts)
    params = jn.fit(model, data).params
    underdispersed = statsmodels_poisson(data, 3)
    assert_close(coefficients(params)[3], underdispersed.params, atol=2e-4)
    total = underdispersed.llf
    for neuron in range(3):
        counts, features, exposure = columns(data, neuron)
        peer = sm.NegativeBinomial(counts, features, exposure=BIN_WIDTH * exposure)
        peer = peer.fit(method="newton", start_params=[*coefficients(params)[neuron], 0.5], disp=0)
        assert_close(coefficients(params)[neuron], peer.params[:-1], atol=2e-4)
        assert params.dispersion[neuron] == pytest.approx(1 / peer.params[-1], rel=2e-3)
        total += peer.llf
    assert model.log_likelihood(params, data) == pytest.approx(total, abs=0.1)


def test_bernoulli_is_logistic_regression():
    data = recording(COUNTS["bernoulli"])
    fit = assert_scipy_optimum(jn.GLM(None, family="bernoulli"), data, family="bernoulli")
    counts, features, _ = columns(data, 0)  # The one neuron that is fully exposed.
    log_odds = coefficients(fit.params)[0] + np.log(BIN_WIDTH) * (np.arange(13) == 12)
    assert_close(log_odds, sm.Logit(counts, features).fit(disp=0).params, atol=3e-4)
    peer = LogisticRegression(alpha=0.0, fit_intercept=False, tol=1e-9).fit(features, counts)
    assert_close(log_odds, peer.coef_[0], atol=3e-4)


def test_softplus_matches_scipy():
    rates = special.softplus(12 * INPUTS @ WEIGHTS + [0, 3, 10, 40])
    counts = np.random.default_rng(0).poisson(rates * BIN_WIDTH * EXPOSURE)
    assert_scipy_optimum(jn.GLM(None, link="softplus"), recording(counts), link=special.softplus)


@pytest.mark.parametrize("link", ["exp", "softplus"])
def test_a_bias_only_fit_returns_means_from_1e_minus_4_to_1e3(link):
    counts = np.random.default_rng(0).poisson(np.logspace(-4, 3, 8), (40_000, 8))
    model, data = jn.GLM(None, link=link), jn.trials(counts, bin_width=BIN_WIDTH)
    expected = np.asarray(model.predict(jn.fit(model, data).params, data))
    assert_close(expected[0, 0], counts.mean(0), rtol=1e-5)


# Priors


def test_ridge_matches_scikit_learn_and_a_huge_one_leaves_the_mean_rate():
    data, precisions = recording(), np.array([0, 30, 1000, 1e12])
    params = jn.fit(jn.GLM(jn.Ridge(precisions)), data).params
    for neuron, row in enumerate(coefficients(params)[:3]):
        counts, features, exposure = columns(data, neuron)
        seconds = BIN_WIDTH * exposure
        peer = PoissonRegressor(alpha=precisions[neuron] / seconds.sum(), tol=1e-9)
        peer.fit(features[:, :-1], counts / seconds, sample_weight=seconds)
        assert_close(row, np.r_[peer.coef_, peer.intercept_], atol=2e-4)
    counts, _, exposure = columns(data, 3)
    mean_rate = counts.sum() / exposure.sum() / BIN_WIDTH
    assert_close(coefficients(params)[3], np.r_[np.zeros(12), np.log(mean_rate)], 1e-6, 1e-8)


@pytest.mark.parametrize("weak", [0, 1e-3])
def test_a_huge_precision_on_some_weights_only_removes_them(weak):
    mixed = INPUTS + 0.9 * np.roll(INPUTS, 1, -1)
    pinned = np.arange(12)[:, None] % np.array([2, 3, 5, 13]) == 1
    model, data = jn.GLM(jn.Ridge(np.where(pinned, 1e12, weak))), recording(inputs=mixed)
    for neuron, row in enumerate(coefficients(jn.fit(model, data).params)):
        kept, expected = ~pinned[:, neuron], np.zeros(13)
        peer = statsmodels_poisson(recording(inputs=mixed[..., kept]), neuron)
        expected[np.r_[kept, True]] = peer.params
        assert_close(row, expected, atol=5e-4)


def test_quadratic_priors_by_group_weight_and_neuron():
    by_weight, by_neuron = np.array([1.0, 1e4, 100, 10]), np.array([3000.0, 1, 300, 30])
    prior = {
        "a": jn.Ridge(by_weight[:, None]),
        "b": [jn.Ridge(by_neuron[None]), jn.Smooth(200.0)],
        "c": [jn.Smooth(50.0, order=2), jn.Smooth(by_neuron[None], cyclic=True)],
    }

    def log_prior(weights, neuron):
        a, b, c = np.split(weights, 3)
        ridges = stats.norm.logpdf([a, b], scale=[by_weight**-0.5, [by_neuron[neuron] ** -0.5] * 4])
        roughness = 200 * (np.diff(b) ** 2).sum() + 50 * (np.diff(c, 2) ** 2).sum()
        return ridges.sum() - (roughness + by_neuron[neuron] * ((c - np.roll(c, 1)) ** 2).sum()) / 2

    assert_scipy_optimum(jn.GLM(prior, groups=GROUPS), recording(), log_prior)


@pytest.mark.slow
def test_tensorflow_probability_priors():
    tfd, single = distributions(), np.float32
    covariance = 0.003 * (np.eye(4) + 2)
    prior = {
        "a": tfd.StudentT(3.0, 0.0, single([0.02, 0.05, 0.1, 0.01])),  # Not log-concave.
        "b": tfd.MultivariateNormalTriL(single([0.1] * 4), single(np.linalg.cholesky(covariance))),
        "c": tfd.Gamma(3.0, 40.0),  # Zero is outside its support.
    }

    def log_prior(weights, neuron):
        a, b, c = np.split(weights, 3)
        return (
            stats.t.logpdf(a, 3, scale=[0.02, 0.05, 0.1, 0.01][neuron]).sum()
            + correlated.logpdf(b)
            + stats.gamma.logpdf(c.clip(1e-12), 3, scale=1 / 40).sum()
        )

    correlated = stats.multivariate_normal([0.1] * 4, covariance)
    assert_scipy_optimum(jn.GLM(prior, groups=GROUPS), recording(), log_prior)


def sparse_model(strength):
    prior = {"a": jn.Lasso(strength), "b": jn.GroupLasso(strength), "c": jn.GroupLasso(strength)}
    return jn.GLM(prior, groups=GROUPS)


def test_lassos_meet_their_optimality_conditions_with_exact_zeros():
    mixed = INPUTS + 0.7 * np.roll(INPUTS, 1, -1) + 3
    strengths = np.array([50.0, 90, 150, 1e9])
    model, data = sparse_model(strengths[None]), recording(inputs=mixed)
    fit, total = jn.fit(model, data), 0
    for neuron, row in enumerate(coefficients(fit.params)):
        counts, features, exposure = arrays = columns(data, neuron)
        slopes = features.T @ (counts - np.exp(features @ row) * BIN_WIDTH * exposure)
        assert abs(slopes[-1]) < 0.05
        slopes, strength = (slopes - 3 * slopes[-1]) / strengths[neuron], strengths[neuron]
        total += log_likelihood(row, *arrays)
        for block in ([0], [1], [2], [3], [4, 5, 6, 7], [8, 9, 10, 11]):
            if norm := np.linalg.norm(row[block]):
                assert_close(slopes[block], row[block] / norm, atol=3e-3)
            else:
                assert np.linalg.norm(slopes[block]) <= 1
            size = len(block)
            sphere = {1: 2, 4: 2 * np.pi**2}[size]
            mass = sphere * integrate.quad(lambda r, d=size: r ** (d - 1) / np.exp(r), 0, 60)[0]
            total += size * np.log(strength) - np.log(mass) - strength * norm
    zeros = np.asarray(fit.params.weights) == 0
    assert all(0 < part.mean() < 1 for part in (zeros[:4, :3], zeros[4:, :3])) and zeros[:, 3].all()
    assert fit.objective == pytest.approx(total, rel=2e-6)
    assert model.log_joint(fit.params, None, data) == pytest.approx(total, rel=2e-6)


def test_a_group_lasso_over_features_of_unlike_scales():
    scales = np.resize([400, 5, 0.1, 1], 12)
    data = recording(inputs=INPUTS * scales)
    fit = jn.fit(sparse_model(np.full((1, NUM_NEURONS), 2.0)), data)
    for neuron, row in enumerate(coefficients(fit.params)):
        counts, features, exposure = columns(data, neuron)
        slopes = features.T @ (counts - np.exp(features @ row) * BIN_WIDTH * exposure)
        for block in (np.s_[4:8], np.s_[8:12]):
            pull = 2 * row[block] / np.linalg.norm(row[block])
            assert_close(slopes[block] / scales[block], pull / scales[block], atol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "build"),
    [
        ("poisson", sparse_model),
        ("negative_binomial", lambda value: jn.GLM(jn.Ridge(value), family="negative_binomial")),
    ],
    ids=["lassos", "negative binomial"],
)
def test_implicit_gradients_match_finite_differences(family, build, float64):
    @jax.jit
    @jax.value_and_grad
    def score(arguments):
        strength, counts, inputs = arguments
        fit = jn.fit(build(strength), recording(counts, inputs))
        return 1e-3 * fit.objective + jax.numpy.sin(fit.params.coefficients() + 1).sum()

    rng, start = np.random.default_rng(0), [np.array(70.0), COUNTS[family] * 1.0, INPUTS]
    for position, gradient in enumerate(score(start)[1]):
        direction = rng.random(gradient.shape) * start[position]
        above, below = (
            float(
                score([a + step * direction if n == position else a for n, a in enumerate(start)])[
                    0
                ]
            )
            for step in (1e-4, -1e-4)
        )
        slope = np.sum(np.asarray(gradient) * direction)
        assert slope == pytest.approx((above - below) / 2e-4, rel=1e-3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.GLM(jn.Ridge(-1.0)), "precision must be finite and at least 0"),
        (lambda: jn.GLM(jn.Ridge(np.ones(5))), r"precision has shape \(5,\)"),
        (lambda: jn.GLM({"a": jn.Ridge(np.ones(4))}, groups=GROUPS), "as many weights as neurons"),
        (lambda: jn.GLM({"d": jn.Ridge()}, groups=GROUPS), "names the group 'd'"),
        (lambda: jn.GLM(groups={"a": 3}), "groups names 3 columns, but data.inputs has 12"),
        (lambda: jn.GLM(family="bernoulli"), "needs 0 or 1"),
        (lambda: jn.GLM(coupling=1, sources=[4]), "sources"),
        (lambda: jn.GLM(history=jn.RaisedCosine(3, (0, 0.01))), "ends within one bin"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        jn.fit(build(), recording())


# Awkward designs


def predictions(inputs):
    data = recording(inputs=inputs)
    return jn.GLM(None).predict(jn.fit(jn.GLM(None), data).params, data)


@pytest.mark.slow
def test_a_weak_lasso_on_lags_of_an_oversampled_stimulus():
    smooth = ndimage.gaussian_filter1d(np.random.default_rng(1).normal(size=2200), 4)
    lags = np.lib.stride_tricks.sliding_window_view(smooth / smooth.std(), 12)[:2100]
    inputs = lags.reshape(INPUTS.shape)
    means = np.exp(inputs @ np.sin(np.arange(12) / 2) / 5)[..., None] * EXPOSURE
    data, strength = recording(np.random.default_rng(2).poisson(means), inputs), 0.1
    params = jn.fit(jn.GLM(jn.Lasso(strength)), data).params
    for neuron in range(NUM_NEURONS):
        counts, rows, exposure = columns(data, neuron)
        signed = np.c_[rows[:, :-1], -rows[:, :-1], rows[:, -1]]
        penalties = np.r_[np.full(24, strength), 0]

        def loss(point, signed=signed, counts=counts, exposure=exposure, penalties=penalties):
            drive = signed @ point
            means = np.exp(drive) * exposure * BIN_WIDTH
            value = means.sum() - counts @ drive + penalties @ point
            return value, signed.T @ (means - counts) + penalties

        weights = np.float64(params.weights[:, neuron])
        found = np.r_[weights.clip(0), (-weights).clip(0), params.bias[neuron]]
        bounds, options = [(0, None)] * 24 + [(None, None)], {"ftol": 0, "gtol": 0, "maxcor": 30}
        best = optimize.minimize(loss, found, jac=True, bounds=bounds, options=options)
        assert loss(found)[0] - best.fun < 1e-3


def test_separable_bernoulli_data_is_fitted_to_its_supremum():
    data = jn.trials(INPUTS[..., :1] > 0, bin_width=BIN_WIDTH, inputs=INPUTS[..., :1])
    with pytest.warns(UserWarning, match="ran away"):
        assert jn.fit(jn.GLM(None, family="bernoulli"), data).objective > -0.01


def test_the_units_of_a_feature_change_no_prediction():
    scales, offsets = np.resize([400, 5, 1e-5, 1], 12), np.resize([1500, 275, 0, 0], 12)
    assert_close(predictions(INPUTS * scales + offsets), predictions(INPUTS), rtol=1e-3)


def test_duplicated_constant_and_summing_columns_change_no_prediction():
    spline = jn.BSpline(6, (-2, 2))(INPUTS[..., 0])
    constants = np.broadcast_to([0.0, 275.3], (*SHAPE[:2], 2))
    redundant = np.concatenate([spline[..., :1], INPUTS[..., [1, 2]], constants], -1)
    needed = np.concatenate([spline[..., 1:], INPUTS[..., 1:3]], -1)
    expected = np.asarray(predictions(np.concatenate([needed, redundant], -1)))
    for neuron in range(NUM_NEURONS):
        peer = statsmodels_poisson(recording(inputs=needed), neuron)
        means = (expected * EXPOSURE)[OBSERVED[..., neuron], neuron]
        assert_close(means, peer.fittedvalues, rtol=2e-3)


@pytest.mark.parametrize("smoothness", [2, 4, 10])
def test_lags_of_an_oversampled_stimulus_in_float32(smoothness):
    rng = np.random.default_rng(0)
    stimulus = ndimage.gaussian_filter1d(rng.normal(size=NUM_TRIALS * NUM_BINS + 11), smoothness)
    lagged = np.lib.stride_tricks.sliding_window_view(stimulus / stimulus.std(), 12)
    inputs = lagged.reshape(INPUTS.shape).astype(np.float32)
    data = recording(rng.poisson(np.exp(inputs @ WEIGHTS) * EXPOSURE), inputs)
    expected = jn.GLM(None).predict(jn.fit(jn.GLM(None), data).params, data)
    assert_remaining_gain_is_slight(expected, data, lambda neuron: inputs, nats=0.01)


def test_stragglers_get_exact_newton_steps():
    """Rates that span many decades make the shared geometry a poor guess at the curvature."""
    rng = np.random.default_rng(0)
    inputs = rng.exponential(size=INPUTS.shape) ** 3 * (rng.random(INPUTS.shape) < 0.3)
    counts = rng.poisson(np.exp(6 - inputs @ rng.uniform(0.5, 8, WEIGHTS.shape)) * EXPOSURE)
    data = recording(counts, inputs)
    fit = jn.fit(jn.GLM(None), data)
    assert 25 < fit.num_steps < 50
    assert_remaining_gain_is_slight(jn.GLM(None).predict(fit.params, data), data, lambda _: inputs)


@pytest.mark.slow
def test_a_neuron_has_the_same_weights_alone_and_among_seventy():
    rng = np.random.default_rng(0)
    drives = INPUTS @ (rng.normal(size=(12, 70)) * rng.uniform(0, 0.4, 70))
    counts = rng.poisson(np.exp(drives + rng.uniform(-3, 2, 70)))
    data = jn.trials(counts, bin_width=BIN_WIDTH, inputs=INPUTS)
    fit = jn.fit(jn.GLM(None), data)
    assert_remaining_gain_is_slight(jn.GLM(None).predict(fit.params, data), data, lambda _: INPUTS)
    alone = jn.fit(jn.GLM(None), data.select_units([69]))
    assert_close(coefficients(alone.params)[0], coefficients(fit.params)[69], atol=2e-4)


# History and coupling

# Own history is longer than some trials, and than the blocks in which it is filtered.
COUPLED = jn.GLM(
    None,
    history=np.column_stack([np.arange(40) == 0, 0.85 ** np.arange(40) * (np.arange(40) > 0)]),
    coupling=np.array([[1, 0], [0.5, 1], [0, 0.5]]),
    sources=[3, 1],
)
SELF_COUPLING = np.s_[[2, 3, 4, 5], [3, 3, 1, 1]]


def coupled_recording(counts=COUNTS["poisson"]):
    layout = {"observed": OBSERVED, "exposure": EXPOSURE, "inputs": INPUTS[..., :2]}
    lengths = np.resize([70, 1, 70, 7, 33, 70], NUM_TRIALS)
    return jn.trials(counts, bin_width=BIN_WIDTH, lengths=lengths, **layout)


def coupled_params(own=(-0.3, -0.05)):
    weights = 0.15 * np.random.default_rng(0).normal(size=(8, NUM_NEURONS))
    weights[SELF_COUPLING], weights[6:] = 0, np.array(own)[:, None]
    means = np.array([0.3, 0.5, 0.7, 0.9])
    return jn.GLMParams(weights, np.log(means / BIN_WIDTH), mean_counts=means, bin_width=BIN_WIDTH)


def looped_means(params, data):
    return np.exp(glm_drive(COUPLED, params, data)) * BIN_WIDTH


def assert_coupled_optimum(params, data):
    means = np.asarray(data.counts).sum((0, 1)) / np.asarray(data.exposure, float).sum((0, 1))
    assert_close(params.mean_counts, means, rtol=1e-5)
    own, coupled = (
        filtered_past(data, means, np.asarray(b)) for b in (COUPLED.history, COUPLED.coupling)
    )

    own += suppression(COUPLED, params, data)[1]

    def features_of(neuron):
        others = [coupled[:, :, source] for source in COUPLED.sources if source != neuron]
        return np.concatenate([data.inputs, *others, own[:, :, neuron]], -1)

    assert_remaining_gain_is_slight(looped_means(params, data), data, features_of)
    assert not np.asarray(params.weights)[SELF_COUPLING].any()


def test_features_of_past_spikes_match_a_loop():
    data, params = coupled_recording(), coupled_params()
    assert_close(COUPLED.predict(params, data), looped_means(params, data), rtol=2e-5)
    assert_coupled_optimum(jn.fit(COUPLED, data).params, data)


def test_a_basis_over_seconds_is_read_at_whole_lags():
    basis = jn.RaisedCosine(3, (0, 0.58))  # 0.58 / 0.02 rounds to just under 29.
    own, _ = jn.GLM(None, history=basis).bases(BIN_WIDTH)
    assert_close(own, basis(np.linspace(0.02, 0.58, 29)), atol=1e-12)


@pytest.mark.slow
def test_a_design_that_is_streamed_in_chunks_has_the_same_optimum(monkeypatch):
    monkeypatch.setattr(design, "_STORED_ENTRIES", 0)
    monkeypatch.setattr(design, "_CHUNK_ENTRIES", 0)
    # A shape of its own, so that nothing compiled is reused. Chunks overlap and cut trials.
    data, params = coupled_recording()[np.arange(61) % NUM_TRIALS], coupled_params()
    assert_close(COUPLED.predict(params, data), looped_means(params, data), rtol=2e-5)
    assert_coupled_optimum(jn.fit(COUPLED, data).params, data)


def test_a_strictly_refractory_neuron_converges_and_names_its_runaway_weight():
    data = coupled_recording()
    counts = np.array(data.counts)
    for time in range(1, NUM_BINS):
        counts[:, time, 0] *= counts[:, time - 1, 0] == 0
    data = coupled_recording(counts)
    with pytest.warns(UserWarning, match=r"ran away.*\(6, 0\)"):
        fit = jn.fit(COUPLED, data)
    assert fit.converged and np.argwhere(fit.diagnostics["runaway"]).tolist() == [[6, 0]]
    expected = np.asarray(COUPLED.predict(fit.params, data) * data.exposure)[..., 0]
    assert expected[:, 1:][counts[:, :-1, 0] > 0].max() < 1e-5
    assert expected.sum() == pytest.approx(np.asarray(data.counts)[..., 0].sum(), rel=1e-3)


def test_a_refractory_neuron_keeps_its_rate_where_its_past_is_unknown():
    spikes = np.random.default_rng(0).random((2000, 13, 1)) < 0.2
    for time in range(1, 13):
        spikes[:, time] &= ~spikes[:, time - 1]
    model, data = jn.GLM(None, history=1), jn.trials(spikes[:, 3:])
    with pytest.warns(UserWarning, match="ran away"):
        params = jn.fit(model, data).params
    expected = np.asarray(model.predict(params, data))
    assert expected[:, 1:][spikes[:, 3:-1]].max() < 1e-5
    hidden = np.asarray(model.predict(params, data.hide_units([True])))
    assert_close((expected[:, 0].mean(), hidden.mean()), (1 / 6, 1 / 6), rtol=0.05)


def test_co_smoothing_never_feeds_held_out_spikes_in():
    data, params = coupled_recording(), coupled_params()
    held_out = np.array([False, True, True, False])
    unseen = replace(data, counts=data.counts * ~held_out[None, None], mask=OBSERVED & ~held_out)
    scored = replace(data, counts=data.counts * held_out[None, None], mask=OBSERVED & held_out)
    exact = float(jn.bits_per_spike(looped_means(params, unseen), scored))
    assert jn.co_smoothing(COUPLED, params, data, held_out) == pytest.approx(exact, abs=1e-5)


def test_samples_are_poisson_about_the_means_that_their_own_past_implies():
    params, like = coupled_params(), coupled_recording()
    draws = [COUPLED.sample(params, key=jax.random.key(n), like=like)[1] for n in range(20)]
    means = np.array([looped_means(params, data) * np.asarray(data.exposure) for data in draws])
    counts = np.array([data.counts for data in draws])
    # Residuals owe nothing to any neuron's last count, nor to the means themselves.
    for probe in (means, *(np.roll(counts, 1, 2)[..., [n]] - 0.5 for n in range(NUM_NEURONS))):
        errors = np.sqrt((means * probe**2).sum((0, 1, 2)))
        assert abs(((counts - means) * probe).sum((0, 1, 2)) / errors).max() < 4


@pytest.mark.parametrize("family", ["negative_binomial", "bernoulli"])
def test_samples_have_their_family_s_variance(family):
    dispersion = np.array([0.5, 2, 10, 1e5]) if family == "negative_binomial" else None
    params = jn.GLMParams(np.zeros((0, 4)), np.zeros(4), dispersion=dispersion)
    like = jn.trials(np.zeros((100_000, 4)), exposure=0.8)
    counts = np.array(
        jn.GLM(None, family=family).sample(params, key=jax.random.key(0), like=like)[1].counts
    )
    mean, variance = (0.4, 0.24) if dispersion is None else (0.8, 0.8 + 0.64 / dispersion)
    assert_close((counts.mean((0, 1)), counts.var((0, 1))), (mean, variance), rtol=0.04)


def test_a_simulation_that_runs_away_says_so():
    with pytest.raises(jn.RunawayError, match=r"ran away in .* trials, first in trial"):
        COUPLED.sample(coupled_params((0.8, 0.3)), key=jax.random.key(0), like=coupled_recording())


def test_a_simulation_that_runs_away_under_jit_is_infinite_from_then_on():
    like, params = coupled_recording(), coupled_params((0.8, 0.3))
    draw = jax.jit(lambda key: COUPLED.sample(params, key=key, like=like)[1].counts)
    counts, seen = np.asarray(draw(jax.random.key(0))), np.asarray(like.observed)
    afterwards = np.isinf(counts).any(-1, keepdims=True).cumsum(1) > 0
    assert afterwards.any() and not np.isnan(counts).any()
    assert np.isinf(counts[afterwards & seen]).all()
