import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxneuro as jn

UP = np.random.default_rng(0).random(1000) < 0.3
COUNTS = np.random.default_rng(1).poisson(np.where(UP, 10, 1))
PARAMS = jn.MixtureParams([[1.0], [8.0]], [0.6, 0.4])
SCORES = stats.poisson.logpmf(COUNTS[:, None], [1, 8]) + np.log([0.6, 0.4])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["em", "coordinate_ascent"])
@pytest.mark.parametrize("weights", [None, (0.7, 0.3), (0.3, 0.7), (0.5, 0.5)])
def test_down_and_up_rates_are_recovered(method, weights):
    model, data = jn.PoissonMixture(2, method, weights), jn.trials(COUNTS)
    params = jn.fit(model, data).params
    # Unequal fixed weights name the states, so those keep the user's order.
    order = [1, 0] if weights == (0.3, 0.7) else [0, 1]
    standard_errors = np.sqrt([1 / 700, 10 / 300])
    assert (abs(np.ravel(params.rates)[order] - [1, 10]) < 3 * standard_errors).all()
    np.testing.assert_allclose(
        params.weights, weights or (0.7, 0.3), atol=1e-7 if weights else 0.04
    )
    assert np.mean((model.most_likely_states(params, data)[0] == order[1]) == UP) > 0.97


@pytest.mark.parametrize("method", ["em", "coordinate_ascent"])
def test_one_step_is_the_conjugate_update(method):
    model, data = jn.PoissonMixture(2, method, concentration=3, rate=2), jn.trials(COUNTS)
    state, info = model.step(model.resume(PARAMS, data), data)

    soft = method == "em"
    shares = special.softmax(SCORES, 1) if soft else np.eye(2)[SCORES.argmax(1)]
    likelihood = special.logsumexp(SCORES, 1) if soft else SCORES.max(1)
    prior = stats.gamma.logpdf([1, 8], 3, scale=1 / 2).sum()
    assert info.objective == pytest.approx(likelihood.sum() + prior, rel=1e-5)
    rates = (3 + COUNTS @ shares - 1) / (2 + shares.sum(0))
    np.testing.assert_allclose(state.params.rates[:, 0], rates, rtol=1e-5)
    np.testing.assert_allclose(state.params.weights, shares.mean(0), rtol=1e-5)


def test_posterior_likelihood_and_marginal_match_enumeration():
    model, data = jn.PoissonMixture(2), jn.trials(COUNTS)
    marginal = special.logsumexp(SCORES, 1)
    found = model.infer(PARAMS, data).probabilities[0]
    np.testing.assert_allclose(found, special.softmax(SCORES, 1), atol=1e-5)
    assert model.log_likelihood(PARAMS, data) == pytest.approx(marginal.sum(), rel=1e-5)
    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_allclose(model.marginal(PARAMS).log_prob(data.counts[0]), marginal, 1e-5)


def test_priors_for_each_state_keep_their_states():
    model = jn.PoissonMixture(2, concentration=[[101.0], [11.0]], rate=10.0)
    rates = jn.fit(model, jn.trials(COUNTS)).params.rates
    np.testing.assert_allclose(rates[:, 0], [10, 1], rtol=0.08)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"num_states": 0}, "num_states"),
        ({"num_states": 2, "method": "gibbs"}, "method"),
        ({"num_states": 2, "weights": [0.5, 0.2]}, "sum to 1"),
        ({"num_states": 2, "weights": [1.0]}, "weights has shape"),
        ({"num_states": 2, "concentration": 0.5}, "concentration"),
        ({"num_states": 2, "rate": -1}, "rate"),
    ],
)
def test_bad_settings_are_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        jn.PoissonMixture(**arguments)
