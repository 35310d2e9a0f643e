"""PLDS against quadrature, direct optimisation and simulations with known dynamics."""

import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest
from cases import BIN_WIDTH, SHAPE, Recording, assert_close, awkward, named, plds_truth, sample
from scipy import linalg, optimize, special, stats

import jaxneuro as jn
from jaxneuro.numerics.eigenvalues import by_qr_iteration

pytestmark = pytest.mark.xdist_group("plds")
CASE = named("plds")
VARIATIONAL, LAPLACE = jn.PLDS(2), jn.PLDS(2, method="laplace")

TINY = {"dynamics": 0.8, "noise": 0.3, "initial": 0.7, "start": 0.4}
TINY_LOADINGS, TINY_OFFSET = np.array([0.9, -0.6]), np.array([0.3, 0.8])
TINY_COUNTS = np.array([[3.0, 0], [0, 2], [5, 1]])


def tiny(method):
    """One latent for three bins: the model, its parameters, the data and the latents' prior."""
    dynamics, noise, initial, start = TINY.values()
    params = jn.PLDSParams(
        [[dynamics]], [[noise]], TINY_LOADINGS[:, None], TINY_OFFSET, [start], [[initial]]
    )
    response = np.linalg.inv(np.eye(3) - dynamics * np.eye(3, k=-1))
    prior = stats.multivariate_normal(
        start * response[:, 0], response * [initial, noise, noise] @ response.T
    )
    return jn.PLDS(1, method), params, jn.trials(TINY_COUNTS), prior


def tiny_log_joint(paths, prior):
    means = np.exp(paths[..., None] * TINY_LOADINGS + TINY_OFFSET)
    return stats.poisson.logpmf(TINY_COUNTS, means).sum((-2, -1)) + prior.logpdf(paths)


def quadrature(mean, root, order=14):
    """Points and weights for expectations under a Gaussian in three dimensions."""
    nodes, weights = special.roots_hermitenorm(order)
    grid = np.stack(np.meshgrid(nodes, nodes, nodes), -1).reshape(-1, 3)
    return mean + grid @ root.T, np.einsum(
        "i,j,k", weights, weights, weights
    ).ravel() / weights.sum() ** 3


def bound_by_quadrature(mean, root, prior):
    points, weights = quadrature(mean, root)
    return (
        weights @ tiny_log_joint(points, prior)
        + stats.multivariate_normal(cov=root @ root.T).entropy()
    )


def assert_posterior_is(posterior, mean, covariance, atol):
    assert_close(posterior.mean.ravel(), mean, atol=atol)
    assert_close(posterior.covariance.ravel(), np.diagonal(covariance), atol=atol)
    assert_close(posterior.lag_one_covariance.ravel(), np.diagonal(covariance, 1), atol=atol)


def test_the_variational_posterior_is_the_best_gaussian_and_its_bound_holds():
    model, params, data, prior = tiny("variational")

    def gaussian(vector):
        root = np.zeros((3, 3))
        root[np.tril_indices(3)] = vector[3:]
        return vector[:3], root

    start = [0, 0, 0, 0.4, 0, 0.4, 0, 0, 0.4]
    best = optimize.minimize(lambda vector: -bound_by_quadrature(*gaussian(vector), prior), start)
    mean, root = gaussian(best.x)
    posterior, bound = model.infer(params, data), model.lower_bound(params, data)
    assert_posterior_is(posterior, mean, root @ root.T, atol=1e-4)
    assert bound == pytest.approx(-best.fun, abs=1e-4)

    points, weights = quadrature(mean, root, order=30)
    weights *= np.exp(tiny_log_joint(points, prior)) / stats.multivariate_normal.pdf(
        points, mean, root @ root.T
    )
    assert 0 < np.log(weights.sum()) - bound < 0.01
    exact = np.average(points, 0, weights), np.cov(points.T, aweights=weights, ddof=0)
    assert_posterior_is(posterior, *exact, atol=5e-3)


def test_the_laplace_posterior_has_the_mode_and_its_curvature():
    model, params, data, prior = tiny("laplace")
    mode = optimize.minimize(lambda path: -tiny_log_joint(path, prior), np.zeros(3)).x
    curvature = np.exp(mode[:, None] * TINY_LOADINGS + TINY_OFFSET) @ TINY_LOADINGS**2
    covariance = np.linalg.inv(np.linalg.inv(prior.cov) + np.diag(curvature))
    assert_posterior_is(model.infer(params, data), mode, covariance, atol=1e-4)
    expected = bound_by_quadrature(mode, np.linalg.cholesky(covariance), prior)
    assert model.lower_bound(params, data) == pytest.approx(expected, abs=1e-4)


def test_sampled_paths_have_the_posterior_moments():
    data = jn.trials(sample(CASE).counts[:2, :4], bin_width=BIN_WIDTH, inputs=np.ones((2, 4, 2)))
    posterior = VARIATIONAL.infer(plds_truth(), data, key=jax.random.key(0), num_samples=20_000)
    errors = np.asarray(posterior.samples) - np.asarray(posterior.mean)
    assert_close(errors.mean(0), np.zeros((2, 4, 2)), atol=0.015)
    same = np.einsum("sbti,sbtj->btij", errors, errors) / len(errors)
    lagged = np.einsum("sbti,sbtj->btij", errors[:, :, 1:], errors[:, :, :-1]) / len(errors)
    assert_close((same, lagged), (posterior.covariance, posterior.lag_one_covariance), atol=0.01)


@pytest.mark.parametrize("model", [VARIATIONAL, LAPLACE], ids=["variational", "laplace"])
def test_eigenvalues_and_the_subspace_are_recovered(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jn.ConvergenceWarning)
        fit = jn.fit(model, sample(CASE).trials())
    truth, modes = plds_truth(), fit.params.modes
    assert_close(modes.decay_times, np.full(2, -BIN_WIDTH / np.log(0.9)), rtol=0.2)
    assert_close(modes.frequencies, np.full(2, 0.3 / (2 * np.pi * BIN_WIDTH)), rtol=0.08)
    assert np.degrees(linalg.subspace_angles(fit.params.loadings, truth.loadings).max()) < 5


@pytest.mark.slow
def test_laplace_em_that_goes_downhill_returns_its_best_state_and_says_so():
    data = sample(CASE).trials()
    with pytest.warns(jn.ConvergenceWarning, match="stopped rising.*best state"):
        fit = jn.fit(LAPLACE, data)
    state, objectives = LAPLACE.init(data, key=jax.random.key(0)), []
    for _ in range(fit.num_steps + 1):
        state, info = LAPLACE.step(state, data)
        objectives.append(float(info.objective))
    assert fit.status == jn.Status.STALLED and objectives[-1] < max(objectives)
    assert fit.objective == pytest.approx(max(objectives), rel=5e-7)
    _, info = LAPLACE.step(LAPLACE.resume(fit.params, data), data)
    assert_close(info.objective, fit.objective, rtol=5e-7)


def test_restarts_reach_one_canonical_form_and_never_fall():
    fits = jn.fit_restarts(VARIATIONAL, awkward(CASE).trials(), num_restarts=3, tol=0)
    assert len(set(np.asarray(fits.trace)[:, 0])) == 3
    assert np.diff(fits.trace).min() >= -5e-7 * np.abs(fits.objective).max()
    first, *others = (jax.tree.map(lambda a, n=n: np.asarray(a)[n], fits.params) for n in range(3))
    assert_close(others, [first, first], atol=5e-3)
    stationary = linalg.solve_discrete_lyapunov(first.dynamics, first.dynamics_noise)
    gram = first.loadings.T @ first.loadings
    assert_close((stationary, gram), (np.eye(2), np.diag(np.diag(gram))), atol=1e-4)
    assert gram[0, 0] > gram[1, 1]


def test_growing_activity_still_gives_stable_dynamics_and_bounded_forecasts():
    ramp = 0.02 * 1.1 ** np.arange(SHAPE[1])[:, None] * [1, 0.8, -0.5, 0.6, 0.2, -1]
    counts = np.random.default_rng(0).poisson(np.exp(ramp), SHAPE)
    data = Recording(counts.astype(float)).trials()
    params = jn.fit(VARIATIONAL, data).params
    assert np.abs(params.modes.eigenvalues).max() < 1
    assert np.linalg.eigvalsh([params.initial_covariance, params.dynamics_noise]).min() > 1e-5
    ahead = VARIATIONAL.forecast(params, data, 5000)
    assert np.max(ahead.expected_counts) < 100 * counts.max()


def test_a_forecast_is_inference_about_bins_that_were_not_seen():
    recording, ahead = sample(CASE), 5
    lengths = np.resize([0, 1, 7, 45], len(recording.counts))
    future = lengths[:, None] + np.arange(ahead), np.arange(len(lengths))[:, None]
    past = recording._replace(lengths=lengths)
    forecast = VARIATIONAL.forecast(
        plds_truth(), past.trials(), ahead, inputs=recording.inputs[future[::-1]]
    )
    hidden = VARIATIONAL.infer(
        plds_truth(), recording._replace(observed=past.in_trial & past.observed).trials()
    )
    for name in ("mean", "covariance", "expected_counts", "count_variance"):
        expected = np.asarray(getattr(hidden, name))[future[::-1]]
        assert_close(getattr(forecast, name), expected, rtol=1e-3, atol=1e-4)


def test_the_filter_is_causal_and_ends_near_the_smoother():
    recording = sample(CASE)
    changed = recording._replace(counts=np.where(np.arange(50)[:, None] < 20, recording.counts, 9))
    before, after = (VARIATIONAL.filter(plds_truth(), one.trials()) for one in (recording, changed))
    assert_close(*(jax.tree.map(lambda a: a[:, :20], one) for one in (before, after)))
    for length, atol in ((1, 1e-4), (50, 0.05)):
        cut = recording._replace(lengths=np.full(SHAPE[0], length)).trials()
        smoothed = VARIATIONAL.infer(plds_truth(), cut)
        assert_close(before.mean[:, length - 1], smoothed.mean[:, length - 1], atol=atol)
        assert_close(
            before.covariance[:, length - 1], smoothed.covariance[:, length - 1], atol=atol
        )


@pytest.mark.parametrize("when", [0, 20])
def test_sample_and_infer_agree_on_the_bin_where_a_pulse_acts(when):
    inputs = np.zeros((*SHAPE[:2], 2))
    inputs[:, when, 0] = 10
    quiet = replace(
        plds_truth(), dynamics_noise=1e-6 * np.eye(2), initial_covariance=1e-6 * np.eye(2)
    )
    like = Recording(np.zeros(SHAPE), inputs=inputs).trials()
    latents, data = VARIATIONAL.sample(quiet, key=jax.random.key(0), like=like)
    for path in (latents, VARIATIONAL.infer(quiet, data).mean):
        assert_close(path[:, when], np.tile([2.0, -1], (SHAPE[0], 1)), atol=0.02)
        assert np.abs(path[:, :when]).max(initial=0) < 0.02


@pytest.mark.slow
def test_covariances_factorise_at_radius_0_999_with_noise_1e_6_over_10_000_bins():
    truth = plds_truth()
    slow = jn.PLDSParams(
        truth.dynamics * 0.999 / 0.9,
        1e-6 * np.eye(2),
        truth.loadings,
        truth.offset,
        bin_width=BIN_WIDTH,
    )
    like = jn.trials(np.zeros((10_000, 6)), bin_width=BIN_WIDTH)
    latents, data = VARIATIONAL.sample(slow, key=jax.random.key(0), like=like)
    for beliefs in (VARIATIONAL.infer(slow, data), VARIATIONAL.filter(slow, data)):
        covariance = np.asarray(beliefs.covariance)
        assert_close(covariance, covariance.mT)
        errors = np.linalg.solve(
            np.linalg.cholesky(covariance), np.asarray(beliefs.mean - latents)[..., None]
        )
        assert 0.4 < (errors**2).mean() < 2.5


@pytest.mark.slow
def test_frozen_dynamics_stay_bit_identical_while_another_days_readout_is_fitted():
    first = jn.fit(VARIATIONAL, sample(CASE).trials()).params
    names = ("dynamics", "dynamics_noise", "input_weights")
    other = replace(plds_truth(), loadings=-plds_truth().loadings[:4, ::-1], offset=np.full(4, 3.0))
    like = jn.trials(np.zeros((*SHAPE[:2], 4)), bin_width=BIN_WIDTH, inputs=sample(CASE).inputs)
    _, data = VARIATIONAL.sample(other, key=jax.random.key(3), like=like)
    second = jn.fit(VARIATIONAL.freeze(first, *names), data).params
    assert_close(*([getattr(params, name) for name in names] for params in (second, first)))
    assert_close(*(p.loadings @ p.input_weights for p in (second, other)), atol=0.04)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda data: jn.fit(jn.PLDS(7), data), "num_latents is 7.*only 6 neurons"),
        (lambda data: jn.PLDS(2, "em"), 'method must be "variational" or "laplace"'),
        (lambda data: jn.PLDS(2, frozen={"A": 1}), "Cannot freeze 'A'.*dynamics"),
        (
            lambda data: jn.fit(jn.PLDS(2, frozen={"dynamics": np.eye(3)}), data),
            r"\(3, 3\).*\(2, 2\)",
        ),
        (lambda data: VARIATIONAL.infer(plds_truth(), replace(data, inputs=None)), "with_inputs"),
        (
            lambda data: VARIATIONAL.infer(replace(plds_truth(), dynamics_noise=-np.eye(2)), data),
            "dynamics_noise in params is not positive definite",
        ),
        (
            lambda data: VARIATIONAL.forecast(plds_truth(), data, 3, inputs=np.ones((4, 2))),
            "inputs has shape",
        ),
    ],
)
def test_misuse_is_named_before_compiling(use, message, compilations):
    data = Recording(np.ones(SHAPE)).trials()
    compilations.clear()
    with pytest.raises(ValueError, match=message):
        use(data)
    assert not compilations


def driven(shift):
    rng = np.random.default_rng(0)
    inputs, latents = rng.normal(size=(40, 40, 1)), np.zeros((40, 41))
    for t in range(40):
        latents[:, t + 1] = 0.8 * latents[:, t] + 0.5 * inputs[:, t, 0] + 0.2 * rng.normal(size=40)
    counts = rng.poisson(np.exp(latents[:, 1:, None] * np.linspace(-0.7, 0.7, 10)))
    return jn.trials(counts, inputs=5 * inputs + shift)


def test_an_input_with_a_large_mean_leaves_the_dynamics_and_forecasts_right():
    model, ahead = jn.PLDS(1), np.linspace(-5, 5, 4)[:, None]
    found = []
    for shift in (0, 25, 275):
        data = driven(shift)
        params = jn.fit(model, data).params
        assert params.dynamics[0, 0] == pytest.approx(0.8, abs=0.04)
        assert abs(params.loadings @ params.input_weights).max() == pytest.approx(0.07, abs=0.01)
        forecasts = (model.forecast(params, data, 4, inputs=each) for each in (ahead + shift, None))
        found.append([each.expected_counts for each in forecasts])
    assert_close(found[1:], found[:1] * 2, rtol=2e-3)

    # Parameters about another mean are the same model, and a frozen offset keeps its own.
    moved = params.about(params.input_mean + 3)
    assert_close(model.predict(moved, data), model.predict(params, data), rtol=1e-3)
    assert_close(model.resume(moved, data).params, params, rtol=1e-4, atol=1e-4)
    held = model.freeze(moved, "offset").init(data, key=jax.random.key(0)).params
    assert_close(held.input_mean, moved.input_mean)


def test_inputs_that_the_parameters_cannot_use_are_named():
    params = jn.PLDSParams([[0.8]], [[0.3]], np.ones((10, 1)), np.zeros(10))
    with pytest.warns(UserWarning, match="no weights for inputs"):
        jn.PLDS(1).check(driven(0), params)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 7])
def test_eigenvalues_for_tpus_match_lapack_with_their_derivatives(size):
    rng = np.random.default_rng(size)
    cycle = np.roll(np.eye(size), 1, 0) * np.linspace(0.8, 0.9, size)
    matrices = np.float32([*rng.normal(size=(20, size, size)), cycle, np.diag(rng.random(size))])
    direction = np.float32(rng.normal(size=matrices.shape))
    found, exact = (
        jax.jvp(each, (matrices,), (direction,))
        for each in (by_qr_iteration, jax.numpy.linalg.eigvals)
    )
    nearest = abs(found[0][:, :, None] - exact[0][:, None]).argmin(1)
    assert_close(np.take_along_axis(found[0], nearest, 1), exact[0], atol=1e-4)
    assert_close(np.take_along_axis(found[1], nearest, 1), exact[1], rtol=1e-2, atol=1e-2)


def test_modes_lower_for_tpu():
    params = jn.PLDSParams(0.5 * np.eye(3), np.eye(3), np.ones((4, 3)), np.zeros(4))
    export = jax.export.export(jax.jit(lambda params: params.modes), platforms=["tpu"])
    program = export(params).mlir_module()
    assert "callback" not in program and "lapack" not in program
