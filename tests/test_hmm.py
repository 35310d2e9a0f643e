import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxneuro as jn
from jaxneuro.latents.states.ordering import canonical_order

MODEL = jn.PoissonHMM(3)
RATES = np.array([[0.5, 2.0], [3.0, 1.0], [4.0, 6.0]])
CHAINS = {
    "dense": ([0.5, 0.3, 0.2], [[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.05, 0.15, 0.8]]),
    "left to right": ([1.0, 0, 0], [[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1.0]]),
}
LENGTHS = (1, 2, 3, 6)


def params_of(chain, scale=1):
    return jn.HMMParams(RATES * scale, *CHAINS[chain])


def short_trials(scale=1):
    """Counts that follow no chain, so at a large scale they contradict the structural zeros."""
    rng = np.random.default_rng(0)
    counts = [rng.poisson(scale * RATES[rng.integers(3, size=n)]).astype(float) for n in LENGTHS]
    counts[3][2] = counts[3][4, 0] = np.nan
    return counts


def enumerate_paths(params, counts):
    paths = np.array(list(itertools.product(range(3), repeat=len(counts))))
    rates, initial, transitions = (np.float64(leaf) for leaf in jax.tree.leaves(params))
    with np.errstate(divide="ignore"):
        prior = np.log(initial[paths[:, 0]] * transitions[paths[:, :-1], paths[:, 1:]].prod(1))
    return paths, prior + np.nansum(stats.poisson.logpmf(counts, rates[paths]), (1, 2))


def marginals(paths, log_joints):
    return np.einsum("p,ptk->tk", special.softmax(log_joints), np.eye(3)[paths])


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize("chain", CHAINS)
def test_inference_and_update_match_enumeration(chain, scale):
    params, counts = params_of(chain, scale), short_trials(scale)
    data = jn.trials(counts)
    smoothed = MODEL.infer(params, data).probabilities
    filtered = MODEL.filter(params, data).probabilities
    viterbi = np.asarray(MODEL.most_likely_states(params, data))

    total, switches = 0, np.zeros((3, 3))
    for trial, length in enumerate(LENGTHS):
        paths, log_joints = enumerate_paths(params, counts[trial])
        total += special.logsumexp(log_joints)
        np.add.at(switches, (paths[:, :-1], paths[:, 1:]), special.softmax(log_joints)[:, None])
        np.testing.assert_allclose(
            smoothed[trial, :length], marginals(paths, log_joints), atol=2e-4
        )
        assert list(viterbi[trial]) == [*paths[log_joints.argmax()], *[-1] * (6 - length)]
        for now in range(length):
            causal = marginals(*enumerate_paths(params, counts[trial][: now + 1]))[-1]
            np.testing.assert_allclose(filtered[trial, now], causal, atol=2e-4)
    assert MODEL.log_likelihood(params, data) == pytest.approx(total, rel=1e-4)

    sticky = jn.PoissonHMM(3, transition_concentration=1.5, stickiness=4)
    expected = (switches + 0.5 + 4 * np.eye(3)) * (np.asarray(params.transitions) > 0)
    found = sticky.step(sticky.resume(params, data), data)[0].params.transitions
    np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), rtol=1e-3)


@pytest.mark.parametrize("chain", CHAINS)
def test_sampled_paths_follow_the_joint_posterior(chain):
    params, counts = params_of(chain), short_trials()
    draws = MODEL.sample_paths(params, jn.trials(counts), key=jax.random.key(0), num_samples=8000)
    paths, log_joints = enumerate_paths(params, counts[2])
    frequencies = (np.asarray(draws)[:, None, 2, :3] == paths).all(-1).mean(0)
    np.testing.assert_allclose(frequencies, special.softmax(log_joints), atol=0.02)
    assert not frequencies[np.isinf(log_joints)].any()


def textbook_recursions(counts, initial, transitions):
    """One trial's log-likelihood, marginals and best path, bin by bin in float64 logarithms."""
    emissions = stats.poisson.logpmf(counts[:, None], RATES).sum(-1)
    with np.errstate(divide="ignore"):
        initial, transitions = np.log(initial), np.log(transitions)
    forward, backward, best = np.zeros((3, *emissions.shape))
    forward[0] = best[0] = initial + emissions[0]
    for t in range(1, len(counts)):
        forward[t] = np.logaddexp.reduce(forward[t - 1][:, None] + transitions) + emissions[t]
        best[t] = (best[t - 1][:, None] + transitions).max(0) + emissions[t]
        backward[-t - 1] = np.logaddexp.reduce(transitions + emissions[-t] + backward[-t], 1)
    path = [best[-1].argmax()]
    for scores in best[-2::-1]:
        path.append((scores + transitions[:, path[-1]]).argmax())
    return special.logsumexp(forward[-1]), special.softmax(forward + backward, 1), path[::-1]


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_long_ragged_recordings_match_the_textbook_recursions(chain, backend, monkeypatch):
    """Accelerators cut time into blocks. Each backend needs its own shape to retrace."""
    lengths = [3001 if backend == "cpu" else 3002, 1234]
    params, model = params_of(chain), jn.PoissonHMM(3, concentration=1, rate=0)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    like = jn.trials([np.zeros((length, 2)) for length in lengths])
    _, data = model.sample(params, key=jax.random.key(1), like=like)
    rows = np.asarray(data.in_trial)
    counts = np.asarray(data.counts, int)[rows]

    by_trial = [textbook_recursions(part, *CHAINS[chain]) for part in np.split(counts, lengths[:1])]
    totals, marginals, paths = zip(*by_trial, strict=True)
    marginals = np.concatenate(marginals)
    assert model.log_likelihood(params, data) == pytest.approx(sum(totals), 1e-5)
    found = np.asarray(model.infer(params, data).probabilities)[rows]
    np.testing.assert_allclose(found, marginals, atol=1e-4)
    path = np.asarray(model.most_likely_states(params, data))[rows]
    np.testing.assert_array_equal(path, np.concatenate(paths))
    rates = model.step(model.resume(params, data), data)[0].params.rates
    np.testing.assert_allclose(rates, marginals.T @ counts / marginals.sum(0)[:, None], rtol=1e-3)


def test_hard_zeros_stay_zero_and_keep_gradients_finite():
    params, data = params_of("left to right", 300), jn.trials(short_trials(300))
    gradient = jax.grad(lambda p: (MODEL.infer(p, data).probabilities ** 2).sum())(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))

    # The rates descend, so sorting the states would move the zeros.
    params = replace(params_of("left to right"), rates=RATES[::-1])
    _, data = MODEL.sample(params, key=jax.random.key(0), like=jn.trials(np.zeros((200, 12, 2))))
    fitted = jn.fit(MODEL, data, init=params).params
    np.testing.assert_array_equal(fitted.transitions > 0, params.transitions > 0)
    np.testing.assert_allclose(fitted.rates, params.rates, rtol=0.25)


def test_allowed_transitions_shape_a_fit_from_scratch():
    params = replace(params_of("left to right"), rates=RATES[[2, 0, 1]])
    _, data = MODEL.sample(params, key=jax.random.key(0), like=jn.trials(np.zeros((200, 12, 2))))
    model = jn.PoissonHMM(
        3, allowed_transitions=params.transitions > 0, allowed_initial=params.initial > 0
    )
    fitted = jn.fit(model, data).params
    np.testing.assert_array_equal(fitted.transitions > 0, params.transitions > 0)
    np.testing.assert_allclose(fitted.transitions, params.transitions, atol=0.06)
    np.testing.assert_allclose(fitted.rates, params.rates, rtol=0.25)


def test_state_intervals_are_in_seconds_on_the_recordings_clock():
    counts = [np.array([[0, 0, 90, 90, 90, 0]]).T, np.array([[90, 90]]).T]
    data = jn.trials(counts, bin_width=0.5, start_times=[10, 20])
    params = jn.HMMParams([[1.0], [180.0]], [0.5, 0.5], np.full((2, 2), 0.5), bin_width=0.5)
    table = jn.PoissonHMM(2).state_intervals(params, data)
    assert {name: list(column) for name, column in table.items()} == {
        "trial": [0, 0, 0, 1],
        "state": [0, 1, 0, 1],
        "start": [10, 11, 12.5, 20],
        "stop": [11, 12.5, 13, 21],
    }


@pytest.mark.parametrize(
    ("traits", "links", "expected"),
    [
        ([0, 0, 0, 0], np.ones((4, 4)), [2, 1, 3, 0]),
        ([0, 1, 1, 0], np.ones((4, 4)), [3, 2, 1, 0]),
        ([0, 0, 0, 0], np.triu(np.ones((4, 4))), [0, 1, 2, 3]),
        ([0, 0, 0, 0], np.eye(4) + np.roll(np.eye(4), 1, 1), [2, 3, 0, 1]),
    ],
    ids=["free", "two kinds", "left to right", "ring"],
)
def test_states_are_sorted_only_within_the_models_symmetry(traits, links, expected):
    order = jax.jit(canonical_order)(np.array([4.0, 2, 1, 3]), np.c_[traits], links)
    assert list(order) == expected
