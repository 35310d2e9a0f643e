"""A fit to folded rows against the same fit to padded trials."""

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxneuro as jn

pytestmark = pytest.mark.filterwarnings("ignore::jaxneuro.ConvergenceWarning")
LENGTHS = [700, 3, 0, 96, 1, 41, 250, 17, 64, 9, 30, 12]
MODELS = {
    "mixture": lambda: jn.PoissonMixture(2),
    "hmm": lambda: jn.PoissonHMM(3, covariates=True),
    "left_to_right": lambda: jn.PoissonHMM(2, allowed_transitions=np.triu(np.ones((2, 2))) > 0),
    "glm": lambda: jn.GLM(history=3, coupling=11),
    "gpfa": lambda: jn.GPFA(2, covariates=True),
    "plds": lambda: jn.PLDS(2),
}


def recording(model, gaps=False):
    rng, shape = np.random.default_rng(0), (len(LENGTHS), max(LENGTHS))
    latents = 5 * ndimage.gaussian_filter1d(rng.normal(size=(*shape, 2)), 8, axis=1)
    counts = rng.poisson(np.exp(latents @ rng.normal(0, 0.5, (2, 5))))
    observed = None
    if gaps:  # Of 1 to 300 bins, one of them first in its trial, and with an absent neuron.
        observed = np.ones(counts.shape, bool)
        observed[0, 90:91] = observed[0, 200:500] = observed[6, :7] = observed[6, 99:110] = False
        observed[..., 3] = False
    inputs = rng.normal(3, 1, (*shape, 1)) if model.takes_inputs else None
    return jn.trials(counts, lengths=LENGTHS, observed=observed, inputs=inputs)


def fitted_both_ways(model, data):
    rows = model.arranged(data)
    assert rows.counts.size < data.counts.size / 2 and rows.num_observed == data.num_observed
    # Under jit the lengths are traced, and so the trials stay as they are.
    padded = jax.jit(lambda data: jn.fit(model, data, max_steps=4))(data)
    found = jn.fit(model, data, max_steps=4)
    assert found.trace[-1] > found.trace[0]
    np.testing.assert_allclose(found.trace[0], padded.trace[0], rtol=1e-9)
    return found, padded


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name != "plds"])
def test_folding_changes_no_step(name, float64):
    found, padded = fitted_both_ways(model := MODELS[name](), recording(model))
    np.testing.assert_allclose(found.trace, padded.trace, rtol=1e-7)


@pytest.mark.slow
def test_a_folded_plds_reaches_the_same_bound(float64):
    """Its E-steps are inexact on the way, and linked rows share a step length, so steps differ."""
    data = recording(model := jn.PLDS(2))
    found, padded = jn.fit(model, data), jax.jit(lambda data: jn.fit(model, data))(data)
    assert len(model.arranged(data)) > len(data)
    np.testing.assert_allclose(found.objective, padded.objective, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hmm", "gpfa", "plds"])
def test_folding_changes_neither_the_optimum_nor_its_gradient(name, float64):
    data = recording(model := MODELS[name](), gaps=True)
    assert model.arranged(data).counts.size < data.counts.size / 2

    def predicted(counts, data):
        fit = jn.fit(model, data.with_counts(counts))
        return (model.predict(fit.params, data) ** 2 * data.observed).mean(), fit.objective

    gradient = jax.value_and_grad(predicted, has_aux=True)
    found = gradient(data.counts, data)
    for ours, padded in zip(
        *map(jax.tree.leaves, (found, jax.jit(gradient)(data.counts, data))), strict=True
    ):
        np.testing.assert_allclose(ours, padded, atol=1e-4 * abs(padded).max())


@pytest.mark.slow
def test_gpfa_crosses_gaps_exactly(float64):
    model = jn.GPFA(2)
    data = recording(model, gaps=True)
    fit = jn.fit(model, data)
    assert model.arranged(data).mask.ndim == 1
    np.testing.assert_allclose(fit.objective, model.log_likelihood(fit.params, data), rtol=1e-9)


def test_blocks_in_time_restart_where_trials_do(monkeypatch, float64):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    model = jn.PoissonHMM(4)
    found, padded = fitted_both_ways(model, recording(model))
    np.testing.assert_allclose(found.trace, padded.trace, rtol=1e-9)
