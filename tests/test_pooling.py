"""Large fits begin on a cheaper objective. They must end where the exact search does."""

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxneuro as jn
from jaxneuro.latents.linear_dynamics.smoother import Chain, smooth
from jaxneuro.models.gpfa.observations import observations_of
from jaxneuro.numerics import stacks


def recording(modulation, missing=None, shape=(60, 30, 24)):
    """The first latent moves all neurons together, by this standard deviation in log rate."""
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(shape[0], shape[1] + 40, 3))
    latents = np.dstack([ndimage.gaussian_filter1d(latents[..., i], 6 / 2**i) for i in range(3)])
    latents = latents[:, 20:-20] / latents.std((0, 1))
    loadings = rng.normal(0, 0.4, (3, shape[2]))
    loadings[0] = modulation * (1 + loadings[0])
    counts = rng.poisson(np.exp(latents @ loadings - 1))
    observed = {
        None: None,
        "entries": rng.random(shape) > 0.1,
        "gaps": np.repeat(rng.random((shape[0], 3, 1)) > 0.3, shape[1] // 3, 1),
    }[missing]
    return jn.trials(counts, observed=observed)


def test_one_precision_for_all_trials_is_that_precision_in_each(float64):
    rng = np.random.default_rng(0)
    root = np.tril(rng.normal(size=(3, 3)))[..., None]
    chain = Chain(rng.normal(0, 0.4, (3, 3)), root, rng.normal(size=(3, 7, 5)))
    precision, shift = stacks.packed_outer(rng.normal(size=(3, 7, 1))), rng.normal(size=(3, 7, 5))
    shared, each = (jax.jit(smooth)(chain, p, shift) for p in (precision, precision.repeat(5, 2)))
    for found, expected in zip(shared, each, strict=True):
        np.testing.assert_allclose(np.broadcast_to(found, expected.shape), expected, atol=1e-10)


def test_pooled_gpfa_differs_from_the_exact_one_only_in_its_determinant(float64):
    """The determinant does not depend on the values, so it cancels between two sets of them."""
    first = recording(0.5, "entries", (4, 12, 6))
    arrays = np.random.default_rng(1).normal(0, 0.3, (6, 2)), np.ones(6), np.full(6, 0.3), [2.0, 5]

    @jax.jit
    def gap(data, params):
        observations = observations_of(data)
        return observations.log_likelihood(params) - observations.pooled_log_likelihood(params)

    second = first.with_counts(3 * first.counts[::-1])
    gaps = [gap(data, jn.GPFAParams(*arrays)) for data in (first, second)]
    assert 0 < gaps[0] < 1
    np.testing.assert_allclose(*gaps, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "modulation", "missing"),
    [("poisson", 1.5, None), ("poisson", 0.7, "gaps"), ("negative_binomial", 0.7, "entries")],
)
def test_a_pooled_plds_ends_at_the_exact_optimum(monkeypatch, family, modulation, missing):
    data, model = recording(modulation, missing), jn.PLDS(3, family=family)
    exact = jn.fit(model, data)
    monkeypatch.setattr(jn.PLDS, "_pools", lambda self, data: True)
    jax.clear_caches()
    pooled = jn.fit(model, data)
    jax.clear_caches()
    assert pooled.converged and pooled.trace[0] < exact.trace[0]
    assert abs(pooled.objective - exact.objective) < 3e-5 * data.num_observed
    sizes = [np.linalg.norm(fit.params.loadings, axis=0) for fit in (pooled, exact)]
    np.testing.assert_allclose(*sizes, rtol=0.04)


@pytest.mark.slow
def test_a_pooled_gpfa_ends_at_the_exact_optimum_also_in_a_batch():
    data, model = recording(0.7, "entries", (250, 30, 24)), jn.GPFA(3)
    state = model.init(data, key=jax.random.key(0))
    assert state.cache.starts_rough
    exact = jn.fit(model, data, init=state.params)
    fits = jn.fit_restarts(model, data, key=jax.random.key(0), num_restarts=2, batch_size=2)
    assert fits.converged.all()
    np.testing.assert_allclose(fits.objective, exact.objective, atol=0.2)
    np.testing.assert_allclose(jn.best(fits).params.timescales, exact.params.timescales, rtol=0.01)
