"""The models under contract, and the data that they are tested on. A new model adds one `Case`.

Compilation is nearly all that these tests cost, so every dataset has one shape and one kind of
mask, and each model's tests run in one worker.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import fft, linalg, special, stats

import jaxneuro as jn

SHAPE = NUM_TRIALS, NUM_BINS, NUM_NEURONS = 40, 50, 6
BIN_WIDTH = 0.1
INPUTS = np.random.default_rng(7).normal(size=(NUM_TRIALS, NUM_BINS, 2))


@dataclass(frozen=True)
class Case:
    """All that the shared suites know about a model.

    Attributes:
        name: The id of its tests.
        build: The model, from one scalar hyperparameter that may be traced.
        default: That hyperparameter's default value. Larger values must be valid too.
        truth: Makes the parameters to sample from, for `NUM_NEURONS` and `BIN_WIDTH`.
        log_joint: `(model, params, latents, data)` to a sum of scipy log densities.
        assert_recovered: `(fitted, truth)`, for a fit to a sample of `SHAPE`.
        log_rates: `(truth, latents)` to log rates, for a model whose own samples are not counts.
        brief: For a model trained by noisy gradients, `build` with only a few steps. Rounding
            grows over a whole training, so different programs are compared on these.
        variant: Another family or readout of a model, which only the contract suite runs.
    """

    name: str
    build: Callable[[Any], jn.Model]
    default: float
    truth: Callable[[], Any]
    log_joint: Callable[..., float]
    assert_recovered: Callable[[Any, Any], None]
    log_rates: Callable[[Any, Any], Any] | None = None
    brief: Callable[[Any], jn.Model] | None = None
    variant: bool = False

    @property
    def model(self):
        return self.build(self.default)

    @property
    def real_valued(self):
        return self.log_rates is None and self.model.accepts_real_values

    @property
    def briefly(self):
        return self if self.brief is None else replace(self, build=self.brief)


RATES = np.array([[4.0, 8, 30, 5, 12, 6], [35, 6, 8, 40, 14, 20], [12, 55, 45, 10, 30, 50]])
WEIGHTS = np.array([0.45, 0.3, 0.25])
TRANSITIONS = np.array([[0.9, 0.07, 0.03], [0.05, 0.8, 0.15], [0.15, 0.05, 0.8]])


def log_likelihood(model, params, predictor, data):
    """In the model's family. The predictor is in log spikes per second, or is the mean."""
    family, seen = getattr(model, "family", "poisson"), np.asarray(data.observed)
    values, exposure = (
        np.asarray(data.counts, float),
        np.where(seen, data.exposure, 1).astype(float),
    )
    if family == "gaussian":
        return stats.norm.logpdf(values, predictor, np.sqrt(params.noise / exposure))[seen].sum()
    means = np.exp(predictor) * BIN_WIDTH * exposure
    if family == "poisson":
        return stats.poisson.logpmf(values, means)[seen].sum()
    sizes = np.asarray(params.dispersion, float)
    return stats.nbinom.logpmf(values, sizes, sizes / (sizes + means))[seen].sum()


def dispersion_log_prior(params, scales):
    if params.noise is not None:
        return -0.005 * (scales**2 / params.noise + np.log(params.noise / scales**2)).sum()
    return 0 if params.dispersion is None else stats.expon.logpdf(params.dispersion, 0, 1e6).sum()


def levels_and_scales(data):
    values, weights = np.asarray(data.counts, float), np.asarray(data.exposure, float)
    levels = np.average(values, (0, 1), weights)
    return levels, np.sqrt(np.average((values - levels) ** 2, (0, 1), weights))


def known_effects(params, data):
    """Their part of the predictor, and their log prior."""
    effects, log_prior = 0, 0
    if params.covariate_weights is not None:
        inputs = np.asarray(data.inputs, float)
        effects += (inputs - params.input_mean) @ params.covariate_weights.T
        used = stats.moment(inputs[np.asarray(data.observed).any(-1)], [2, 4])
        standard = params.covariate_weights * np.sqrt(used[1] / used[0]) / 2
        log_prior += stats.norm.logpdf(standard[:, params.covariate_weights.any(0)]).sum()
    if params.time_locked_mean is not None:  # With a timescale of one bin.
        effects += params.time_locked_mean
        power = np.sqrt(2 * np.pi) * np.exp(-((np.pi * np.arange(NUM_BINS) / NUM_BINS) ** 2) / 2)
        cosines = fft.dct(params.time_locked_mean, axis=0, norm="ortho")
        log_prior += stats.norm.logpdf((cosines / (0.5 * np.sqrt(power))[:, None])[1:]).sum()
    return effects, log_prior


def readout_terms(model, params, latents, data, covariance):
    """The log-likelihood given continuous latents of this covariance, and the readout's prior."""
    effects, total = known_effects(params, data)
    total += log_likelihood(
        model, params, latents @ params.loadings.T + params.offset + effects, data
    )
    loadings, offset, scales = params.loadings, params.offset, None
    if model.family == "gaussian":
        levels, scales = levels_and_scales(data)
        loadings = loadings / scales[:, None]
        total -= 0.005 * (((offset - levels) / scales) ** 2).sum()
    else:
        total += (0.1 * offset - 0.01 * np.exp(offset)).sum()
    precision = model.num_latents / model.loading_scale**2
    total -= precision * np.trace(loadings @ covariance @ loadings.T) / 2
    return total + dispersion_log_prior(params, scales)


def poisson_terms(model, params, rates_by_bin, data):
    effects, total = known_effects(params, data) if hasattr(model, "covariates") else (0, 0)
    total += stats.gamma.logpdf(params.rates, model.concentration, scale=1 / model.rate).sum()
    return total + log_likelihood(model, params, np.log(rates_by_bin) + effects, data)


def gamma_poisson_log_joint(model, params, latents, data):
    return poisson_terms(model, params, params.rates, data)


def mixture_log_joint(model, params, states, data):
    of_states = np.log(params.weights[states[np.asarray(data.in_trial)]])
    return poisson_terms(model, params, params.rates[states], data) + of_states.sum()


def hmm_log_joint(model, params, states, data):
    total = poisson_terms(model, params, params.rates[states], data)
    for row in (params.initial, *params.transitions):
        concentration = np.full(len(row), model.transition_concentration)
        total += stats.dirichlet.logpdf(row / row.sum(), concentration)
    for path, length in zip(states, np.asarray(data.lengths), strict=True):
        total += np.log(params.initial[path[0]])
        total += np.log(params.transitions[path[: length - 1], path[1:length]]).sum()
    return total


def filtered_past(data, mean_counts, basis):
    """`(trial, time, neuron, function)`. What was not seen of a bin stands at the mean."""
    filled = np.asarray(data.counts) + (1 - np.asarray(data.exposure, float)) * mean_counts
    features = np.zeros((*data.shape, basis.shape[1]))
    for time in range(data.num_bins):
        for lag, row in enumerate(basis, start=1):
            past = filled[:, time - lag] if time >= lag else np.asarray(mean_counts)
            features[:, time] += past[..., None] * row
    return features


def suppression(model, params, data):
    """What unknown counts in the last 8 bins add to the linear drive, and its slopes."""
    basis, means = np.asarray(model.history, float)[:8], np.asarray(params.mean_counts)
    values = np.minimum(basis @ np.asarray(params.weights)[-basis.shape[1] :], 0)
    unknown = filtered_past(replace(data, counts=0 * data.counts), means, np.eye(len(basis)))
    # The log of E[exp(value × count)], for a Poisson count.
    drive = (unknown * (np.exp(values) - 1 - values).T).sum(-1)
    return drive, (unknown * (np.exp(values) - 1).T) @ basis


def glm_drive(model, params, data):
    own, coupled = (
        filtered_past(data, np.asarray(params.mean_counts), np.asarray(basis))
        for basis in (model.history, model.coupling)
    )
    coupled = coupled[:, :, list(model.sources)].reshape(*data.shape[:2], -1)
    shared = np.concatenate([data.inputs, coupled], -1)
    of_shared, of_own = np.split(np.asarray(params.weights), [shared.shape[-1]])
    linear = shared @ of_shared + (own * of_own.T).sum(-1) + np.asarray(params.bias)
    return linear + suppression(model, params, data)[0]


def glm_log_joint(model, params, latents, data):
    means = np.exp(glm_drive(model, params, data)) * BIN_WIDTH * np.asarray(data.exposure)
    of_counts = stats.poisson.logpmf(data.counts, means)[np.asarray(data.observed)]
    scale = model.prior[""][0].precision ** -0.5
    return of_counts.sum() + stats.norm.logpdf(params.weights, scale=scale).sum()


def glm_truth():
    of_inputs = [[0.4, -0.3, 0.2, 0.0, 0.3, -0.2], [0.1, 0.3, -0.3, 0.3, 0.0, 0.2]]
    of_sources = [[0.1, -0.1, 0.0, 0.05, -0.1, 0.0], [-0.1, 0.1, 0.05, 0.0, 0.0, 0.1]]
    weights = np.vstack([of_inputs, of_sources, np.full((2, NUM_NEURONS), [[-0.1], [-0.03]])])
    rates = np.array([30.0, 25, 20, 30, 35, 20])
    return jn.GLMParams(weights, np.log(rates), mean_counts=0.08 * rates, bin_width=BIN_WIDTH)


def gpfa_truth():
    weights = 0.4 * np.array([[1.5, 1, 0.9, -0.3, 0.2, 1], [0.3, -0.9, 0.7, 1.4, 1.1, -0.5]]).T
    rates = RATES[2] / 2 + 15
    roots = np.sqrt(rates * BIN_WIDTH)
    arrays = (weights * roots[:, None] / 2, roots, np.full(NUM_NEURONS, 0.3), [0.15, 0.5])
    return jn.GPFAParams(*arrays, weights, np.log(rates), bin_width=BIN_WIDTH)


def kernel_matrix(timescale, num_bins, bin_width=BIN_WIDTH):
    lags = bin_width * np.subtract.outer(np.arange(num_bins), np.arange(num_bins))
    return 0.999 * np.exp(-(lags**2) / (2 * timescale**2)) + 0.001 * np.eye(num_bins)


def gpfa_log_joint(model, params, latents, data):
    if model.family == "gaussian":
        total = log_likelihood(model, params, latents @ params.loadings.T + params.offset, data)
    else:
        total = readout_terms(model, params, latents, data, np.eye(2))
    for trial, length in zip(latents, np.asarray(data.lengths), strict=True):
        for path, timescale in zip(trial[:length].T, params.timescales, strict=True):
            total += stats.multivariate_normal.logpdf(path, cov=kernel_matrix(timescale, length))
    return total


def plds_truth():
    """In canonical form: a damped rotation with identity stationary covariance."""
    dynamics = 0.9 * np.array([[np.cos(0.3), -np.sin(0.3)], [np.sin(0.3), np.cos(0.3)]])
    loadings = 0.4 * np.array([[1.5, 1, 0.9, -0.3, 0.2, 1], [0.3, -0.6, 0.5, 1.0, 0.8, -0.16]]).T
    return jn.PLDSParams(
        dynamics,
        0.19 * np.eye(2),
        loadings,
        np.log(RATES[2] / 2 + 15),
        input_weights=[[0.2, 0.0], [-0.1, 0.15]],
        bin_width=BIN_WIDTH,
    )


def plds_log_prior(model, params, data):
    size = model.num_latents
    stationary = linalg.solve_discrete_lyapunov(params.dynamics, params.dynamics_noise)
    noise, initial = (
        np.linalg.solve(stationary, each)
        for each in (params.dynamics_noise, params.initial_covariance)
    )
    total = np.log(np.linalg.det(noise @ initial)) - np.trace(initial)
    total *= size * model.stability
    pushes = [params.initial_mean]
    if params.input_weights.size:
        inputs = np.asarray(data.inputs)[np.asarray(data.in_trial)]
        pushes += list((params.input_weights * np.sqrt((inputs**2).mean(0))).T)
    total -= sum(push @ np.linalg.solve(stationary, push) for push in pushes)
    return total / 2


def plds_log_joint(model, params, latents, data):
    stationary = linalg.solve_discrete_lyapunov(params.dynamics, params.dynamics_noise)
    total = readout_terms(model, params, latents, data, stationary)
    drives = np.asarray(data.inputs) @ params.input_weights.T
    for path, drive, length in zip(latents, drives, np.asarray(data.lengths), strict=True):
        first = stats.multivariate_normal(params.initial_mean, params.initial_covariance)
        total += first.logpdf(path[0] - drive[0])
        for noise in (path[1:] - path[:-1] @ params.dynamics.T - drive[1:])[: length - 1]:
            total += stats.multivariate_normal.logpdf(noise, cov=params.dynamics_noise)
    return total + plds_log_prior(model, params, data)


def assert_plds_recovered(fitted, truth):
    """In terms that no basis changes."""
    assert_close(fitted.modes.eigenvalues, truth.modes.eigenvalues, atol=0.03)
    assert_close(*(p.loadings @ p.input_weights for p in (fitted, truth)), atol=0.04)
    assert_close(*(p.loadings @ p.loadings.T for p in (fitted, truth)), atol=0.09)
    assert_close(fitted.offset, truth.offset, atol=0.15)


def small_lfads(input_kl_weight=0.6, **settings):
    sizes = {"encoder_size": 8, "controller_size": 4, "generator_size": 8, "batch_size": 12}
    settings = sizes | {"num_steps": 250, "learning_rate": 0.02, "num_samples": 4} | settings
    return jn.LFADS(2, num_inferred_inputs=1, input_kl_weight=input_kl_weight, **settings)


@functools.cache
def lfads_truth(**settings):
    """An untrained network with a random readout. Its known inputs drive it hardest."""
    with jax.enable_x64(False):
        counts = np.random.default_rng(0).poisson((RATES[2] / 2 + 15) * BIN_WIDTH, SHAPE)
        params = (
            small_lfads(**settings).init(Recording(counts).trials(), key=jax.random.key(3)).params
        )
    weights = 1.5 * np.float32([[1.5, 1, 0.9, -0.3, 0.2, 1], [0.3, -0.9, 0.7, 1.4, 1.1, -0.5]])
    return eqx.tree_at(lambda p: p.network.readout.weights, jax.device_get(params), weights)


def lfads_rates(params, latents, data):
    """The generator, one bin at a time in NumPy."""
    network, scales, state = params.network, params.scales, np.asarray(latents.initial_state)
    known = (np.asarray(data.inputs) - scales.input_mean) * scales.input_gains
    direct = 0
    if params.covariates:
        direct = known[..., params.covariates] @ network.covariate_weights
        known = known * ~np.isin(np.arange(known.shape[-1]), params.covariates)
    drives = known @ network.generator.project.weights + network.generator.project.bias
    drives += np.asarray(latents.inferred_inputs) @ network.controller.injection
    states = []
    for drive in drives.swapaxes(0, 1):
        driven, recurred = (
            np.split(drive, 3, 1),
            np.split(state @ network.generator.recurrent, 3, 1),
        )
        reset, update = (special.expit(driven[gate] + recurred[gate]) for gate in (0, 1))
        state = update * state + (1 - update) * np.tanh(driven[2] + reset * recurred[2])
        states.append(state)
    weights = network.raw_factor_weights / np.linalg.norm(network.raw_factor_weights, axis=0)
    linear = np.stack(states, 1) @ weights @ network.readout.weights + network.readout.bias
    return scales.mean_counts / BIN_WIDTH * np.exp((linear + direct) * scales.spread)


def lfads_log_joint(model, params, latents, data):
    total = log_likelihood(model, params, np.log(lfads_rates(params, latents, data)), data)
    total += stats.norm.logpdf(latents.initial_state, params.network.initial_mean, 0.1**0.5).sum()
    controller = params.network.controller
    for path, length in zip(latents.inferred_inputs, np.asarray(data.lengths), strict=True):
        decays = np.exp(-np.arange(length) / np.exp(controller.log_timescale))
        covariance = np.exp(controller.log_variance) * linalg.toeplitz(decays)
        total += stats.multivariate_normal.logpdf(path[:length, 0], cov=covariance)
    return total


def assert_lfads_recovered(fitted, truth, unexplained=0.25):
    """Rates on new trials, since many weights give the same ones."""
    model = small_lfads(family=truth.family, covariates=truth.covariates)
    like = Recording(np.zeros(SHAPE)).trials()
    latents, data = model.sample(truth, key=jax.random.key(5), like=like)
    true, found = lfads_rates(truth, latents, data), np.asarray(model.infer(fitted, data).rates)
    assert ((found - true) ** 2).mean() < unexplained * true.var((0, 1)).mean()


def within(**tolerances):
    """Recovery of the named parameters, each to about four standard errors."""

    def assert_recovered(fitted, truth):
        for name, tolerance in tolerances.items():
            np.testing.assert_allclose(getattr(fitted, name), getattr(truth, name), **tolerance)

    return assert_recovered


def mixture_case(method):
    return Case(
        f"mixture-{method}",
        lambda value: jn.PoissonMixture(3, method=method, concentration=value),
        default=1.1,
        truth=lambda: jn.MixtureParams(RATES, WEIGHTS, bin_width=BIN_WIDTH),
        log_joint=mixture_log_joint,
        assert_recovered=within(rates={"rtol": 0.07, "atol": 1.5}, weights={"atol": 0.05}),
    )


CASES = [
    Case(
        "gamma-poisson",
        lambda value: jn.GammaPoisson(concentration=value),
        default=1.1,
        truth=lambda: jn.GammaPoissonParams(RATES[1], bin_width=BIN_WIDTH),
        log_joint=gamma_poisson_log_joint,
        assert_recovered=within(rates={"rtol": 0.04, "atol": 0.7}),
    ),
    mixture_case("em"),
    mixture_case("coordinate_ascent"),
    Case(
        "hmm",
        lambda value: jn.PoissonHMM(3, concentration=value),
        default=1.1,
        truth=lambda: jn.HMMParams(RATES, WEIGHTS, TRANSITIONS, bin_width=BIN_WIDTH),
        log_joint=hmm_log_joint,
        assert_recovered=within(
            rates={"rtol": 0.07, "atol": 1.5}, initial={"atol": 0.3}, transitions={"atol": 0.08}
        ),
    ),
    Case(
        "glm",
        lambda value: jn.GLM(jn.Ridge(value), history=2, coupling=[[1.0], [0.5]], sources=[2, 3]),
        default=2.0,
        truth=glm_truth,
        log_joint=glm_log_joint,
        assert_recovered=within(weights={"atol": 0.07}, bias={"atol": 0.3}),
    ),
    Case(
        "gpfa",
        # One neuron's floor binds, so that the hyperparameter matters.
        lambda value: jn.GPFA(
            2, variance_floor=0.01 + (0.66 + value / 500) * np.eye(NUM_NEURONS)[2]
        ),
        default=1.0,
        truth=gpfa_truth,
        log_joint=gpfa_log_joint,
        assert_recovered=within(timescales={"rtol": 0.15}, readout_weights={"atol": 0.15}),
        log_rates=lambda truth, latents: latents @ truth.readout_weights.T + truth.readout_bias,
    ),
    Case(
        "plds",
        lambda value: jn.PLDS(2, stability=value),
        default=1.0,
        truth=plds_truth,
        log_joint=plds_log_joint,
        assert_recovered=assert_plds_recovered,
    ),
    Case(
        "lfads",
        small_lfads,
        default=0.6,
        truth=lfads_truth,
        log_joint=lfads_log_joint,
        assert_recovered=assert_lfads_recovered,
        brief=functools.partial(small_lfads, num_steps=4),
    ),
]


# The same blocks, put together in other ways.

DISPERSIONS = np.array([3.0, 5, 2, 4, 3, 6])
NOISE = np.array([0.3, 0.5, 0.2, 0.4, 0.3, 0.6])
EFFECTS = {
    "covariate_weights": np.outer([0.3, -0.2, 0.0, 0.25, -0.3, 0.1], [0, 1]),
    "time_locked_mean": 0.3
    * np.cos(np.pi * np.outer(np.arange(NUM_BINS) + 0.5, range(1, 7)) / NUM_BINS),
    "input_mean": np.zeros(2),
}
WITH_EFFECTS = {"covariates": [1], "time_locked": True}
OVERDISPERSED_LFADS = {"family": "negative_binomial", "covariates": (1,)}


def gaussian_glm_log_joint(model, params, latents, data):
    past = filtered_past(
        data.with_counts(data.counts * data.exposure), params.mean_counts, np.eye(2)
    )
    means = np.asarray(data.inputs) @ params.weights[:2] + (past * params.weights[2:].T).sum(-1)
    total = log_likelihood(model, params, means + params.bias, data)
    total += stats.norm.logpdf(params.weights, scale=model.prior[""][0].precision ** -0.5).sum()
    return total + dispersion_log_prior(params, levels_and_scales(data)[1])


def gaussian_glm_truth():
    weights = np.vstack([glm_truth().weights[:2], np.full((2, NUM_NEURONS), [[0.4], [-0.1]])])
    means = np.arange(8.0, 14)
    return jn.GLMParams(weights, 0.7 * means, noise=NOISE, mean_counts=means, bin_width=BIN_WIDTH)


def count_gpfa_truth(**more):
    truth = gpfa_truth()
    arrays = truth.readout_weights, truth.readout_bias, None, truth.timescales
    return jn.GPFAParams(*arrays, bin_width=BIN_WIDTH, **more)


def overdispersed_lfads_truth():
    truth = lfads_truth(**OVERDISPERSED_LFADS)
    direct, logs = np.float32(EFFECTS["covariate_weights"].T[1:]), np.log(np.float32(DISPERSIONS))
    return replace(
        truth, network=replace(truth.network, covariate_weights=direct, log_dispersion=logs)
    )


def with_effects_recovered(assert_recovered):
    def assert_all(fitted, truth):
        assert_recovered(fitted, truth)
        within(covariate_weights={"atol": 0.08})(fitted, truth)
        errors = fitted.time_locked_mean - truth.time_locked_mean
        assert np.sqrt((errors**2).mean()) < 0.6 * truth.time_locked_mean.std()

    return assert_all


def together(*checks):
    return lambda fitted, truth: [check(fitted, truth) for check in checks]


def named(name):
    return next(case for case in CASES if case.name == name)


def variant(base, name, **changes):
    return replace(named(base), name=f"{base}-{name}", variant=True, **changes)


dispersions_recovered = within(dispersion={"rtol": 0.4})
count_gpfa_recovered = within(timescales={"rtol": 0.2}, loadings={"atol": 0.15})

CASES += [
    variant(
        "hmm",
        "effects",
        build=lambda value: jn.PoissonHMM(3, concentration=value, rate=1e-4, **WITH_EFFECTS),
        truth=lambda: replace(named("hmm").truth(), **EFFECTS),
        assert_recovered=with_effects_recovered(named("hmm").assert_recovered),
    ),
    variant(
        "glm",
        "gaussian",
        build=lambda value: jn.GLM(jn.Ridge(value), history=2, family="gaussian"),
        truth=gaussian_glm_truth,
        log_joint=gaussian_glm_log_joint,
        assert_recovered=within(weights={"atol": 0.1}, noise={"rtol": 0.2}),
    ),
    variant(
        "gpfa",
        "poisson",
        build=lambda value: jn.GPFA(2, family="poisson", loading_scale=value),
        truth=count_gpfa_truth,
        assert_recovered=count_gpfa_recovered,
        log_rates=None,
    ),
    variant(
        "gpfa",
        "negative_binomial",
        build=lambda value: jn.GPFA(2, family="negative_binomial", loading_scale=value),
        truth=lambda: count_gpfa_truth(dispersion=DISPERSIONS),
        assert_recovered=together(count_gpfa_recovered, dispersions_recovered),
        log_rates=None,
    ),
    variant(
        "plds",
        "negative_binomial",
        build=lambda value: jn.PLDS(2, stability=value, family="negative_binomial", **WITH_EFFECTS),
        truth=lambda: replace(
            plds_truth(), dispersion=DISPERSIONS, input_weights=[[0.2, 0], [-0.1, 0]], **EFFECTS
        ),
        assert_recovered=with_effects_recovered(
            together(assert_plds_recovered, dispersions_recovered)
        ),
    ),
    variant(
        "plds",
        "gaussian",
        build=lambda value: jn.PLDS(2, stability=value, family="gaussian"),
        truth=lambda: replace(plds_truth(), noise=NOISE, offset=np.arange(8.0, 14)),
        assert_recovered=together(assert_plds_recovered, within(noise={"rtol": 0.15})),
    ),
    variant(
        "lfads",
        "negative_binomial",
        build=functools.partial(small_lfads, **OVERDISPERSED_LFADS),
        brief=functools.partial(small_lfads, num_steps=4, **OVERDISPERSED_LFADS),
        truth=overdispersed_lfads_truth,
        assert_recovered=together(
            # These counts are about twice as noisy as Poisson ones.
            functools.partial(assert_lfads_recovered, unexplained=0.5),
            dispersions_recovered,
            within(covariate_weights={"atol": 0.08}),
        ),
    ),
]


def each_case(having="step", variants=False):
    """Run a test for every model that has this method."""
    chosen = [case for case in CASES if hasattr(case.model, having) and variants >= case.variant]
    return pytest.mark.parametrize(
        "case",
        [pytest.param(c, id=c.name, marks=pytest.mark.xdist_group(c.name)) for c in chosen],
    )


class Recording(NamedTuple):
    """Raw arrays, as a user holds them. Hidden entries keep their values."""

    counts: Any
    lengths: Any = np.full(NUM_TRIALS, NUM_BINS)
    observed: Any = np.ones(SHAPE, bool)
    exposure: Any = np.ones((NUM_TRIALS, NUM_BINS, 1))
    inputs: Any = INPUTS

    @property
    def in_trial(self):
        return np.arange(NUM_BINS)[None, :, None] < self.lengths[:, None, None]

    def trials(self, **labels):
        """`Trials` with the most general kind of mask, even where a cheaper one would do."""
        data = jn.trials(**self._asdict(), bin_width=BIN_WIDTH, **labels)
        exposure = data.partial_exposure
        exposure = jax.numpy.ones(self.exposure.shape) if exposure is None else exposure
        general = {"ragged_lengths": data.lengths, "exposure_pattern": "any"}
        return replace(data, mask=data.observed, partial_exposure=exposure, **general)

    def with_unit(self, unit, *, counts=None, observed=True):
        changed = self._replace(counts=self.counts.copy(), observed=self.observed.copy())
        changed.observed[..., unit] = observed
        if counts is not None:
            changed.counts[..., unit] = counts
        return changed


class RealRecording(Recording):
    def trials(self, **labels):
        return super().trials(**labels | {"real_valued": True})


def sample(case, seed=0, **layout):
    """A recording drawn from the true parameters. By default it is complete."""
    blank = (RealRecording if case.real_valued else Recording)(np.zeros(SHAPE), **layout)
    with jax.enable_x64(False):  # The draws depend on the precision.
        like = Recording(blank.counts, exposure=blank.exposure).trials()
        latents, data = case.model.sample(case.truth(), key=jax.random.key(seed), like=like)
        counts = data.counts
        if case.log_rates is not None:
            rates = np.exp(case.log_rates(*jax.device_get((case.truth(), latents))))
            counts = np.random.default_rng(seed).poisson(rates * BIN_WIDTH * blank.exposure)
    return blank._replace(counts=np.array(counts, float))


def awkward(case, seed=0):
    """A sample with trials of 1, 7 and 50 bins, scattered missing entries and partial exposure."""
    rng = np.random.default_rng(seed)
    return sample(
        case,
        seed,
        lengths=rng.permutation([1, 1, 7, 7, *[NUM_BINS] * (NUM_TRIALS - 4)]),
        observed=rng.random(SHAPE) > 0.1,
        exposure=rng.uniform(0.7, 0.99, (NUM_TRIALS, NUM_BINS, 1)),
    )


def fit_and_score(case, hyperparameter, counts, exposure, inputs, recording, key, **options):
    """One number that depends on every output of a fit, and the outputs themselves."""
    model = case.build(hyperparameter)
    data = recording._replace(counts=counts, exposure=exposure, inputs=inputs).trials()
    fit = jn.fit(model, data, key=key, **options)
    expected = model.predict(fit.params, data)
    errors = (data.exposure * (expected - data.counts) ** 2).mean()
    score = -errors if case.real_valued else jn.bits_per_spike(expected, data)
    score += fit.objective / data.num_observed
    for leaf in jax.tree.leaves(fit.params):
        score += probe(leaf)
    return score, (fit, expected)


def probe(leaf):
    """Uneven weights, so that parameters which sum to one still count."""
    return 0.01 * (leaf.ravel() * np.cos(np.arange(leaf.size))).sum()


@functools.cache
def differentiated(case, **options):
    """The compiled value and gradients of `fit_and_score`. Call it on `arguments`."""
    if case.brief is not None and options != {"unroll": True}:
        return differentiated(case, unroll=True)
    score = functools.partial(fit_and_score, case.briefly, **options)
    return jax.jit(jax.value_and_grad(score, (0, 1, 2, 3), has_aux=True))


def arguments(case, recording, seed=0):
    varied = case.default, recording.counts, recording.exposure, recording.inputs
    return *varied, recording, jax.random.key(seed)


def assert_close(actual, desired, rtol=0.0, atol=0.0):
    """Two pytrees are finite and agree, by default exactly."""
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(desired), strict=True):
        assert np.isfinite(left).all()
        np.testing.assert_allclose(left, right, rtol, atol)


def assert_same_fit(actual, desired):
    """Two programs reached one optimum, to within what float32 and the stopping rule resolve."""
    assert actual.converged and desired.converged
    assert_close(actual.objective, desired.objective, rtol=2e-6)
    assert_close(actual.params, desired.params, rtol=2e-3, atol=1e-4)


def assert_alike(case, actual, desired, rtol):
    """Predictions of fits that differ in what should not matter.

    Two small networks that differ only in their keys are already 6 to 8% apart.
    """
    if case.brief is None:
        assert_close(actual, desired, rtol=rtol)
    else:
        assert np.mean(abs(actual - np.asarray(desired)) / np.asarray(desired)) < 0.12


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
