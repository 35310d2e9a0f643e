"""Check the claims of docs/coming-from.md by running the peers that it names.

python experiments/check_peers.py [nemos elephant dynamax ssm]

Needs the bench extra. ssm is checked only when named: it needs a compiler, and is installed apart.
"""

import contextlib
import io
import sys
import warnings
from dataclasses import replace

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxneuro as jn

RANDOM, WIDTH = np.random.default_rng(0), 0.02


def nemos():
    import nemos as nmo
    import pynapple as nap
    from sklearn.linear_model import PoissonRegressor

    X = RANDOM.normal(size=(2000, 3))
    y = RANDOM.poisson(np.exp(X @ RANDOM.normal(0, 0.4, (3, 4))))
    data, solver = jn.trials(y, inputs=X, bin_width=WIDTH), {"solver_name": "LBFGS"}
    ridge = {"regularizer": "Ridge", "regularizer_strength": 0.1}
    for prior, settings in ((None, {}), (jn.Ridge(0.1 * len(y)), ridge)):
        ours = jn.fit(jn.GLM(prior), data).params
        theirs = nmo.glm.GLM(**solver, **settings).fit(X, y[:, 0])
        assert_allclose(ours.weights[:, 0], theirs.coef_, atol=2e-3)
        theirs = nmo.glm.PopulationGLM(**solver, **settings).fit(X, y)
        assert_allclose(ours.weights, theirs.coef_, atol=2e-3)
        assert_allclose(ours.bias + np.log(WIDTH), theirs.intercept_, atol=2e-3)
    assert_allclose(
        ours.weights[:, 0], PoissonRegressor(alpha=0.1).fit(X, y[:, 0]).coef_, atol=2e-3
    )

    basis = nmo.basis.BSplineEval(6, bounds=(-5, 5))
    assert_allclose(jn.BSpline(6, (-5, 5))(X[:, 0]), basis.compute_features(X[:, 0]), atol=1e-5)
    basis = nmo.basis.RaisedCosineLogConv(3, window_size=10)
    kernels, past = basis.evaluate_on_grid(10)[1], basis.compute_features(y[:, 0])
    model, alone = jn.GLM(None, history=np.asarray(kernels)), jn.trials(y[:, 0])
    ours = jn.fit(model, alone).params
    theirs = nmo.glm.GLM(**solver).fit(past, y[:, 0])
    assert_allclose(ours.weights[:, 0], theirs.coef_, atol=0.01)

    group = nap.TsGroup({3: nap.Ts(np.sort(RANDOM.uniform(0, 9, 99)))}, nap.IntervalSet(0, 9))
    assert_allclose(jn.trials(group.count(WIDTH)).to_pynapple(), group.count(WIDTH))


def elephant():
    import neo
    import quantities as pq
    from elephant.gpfa import GPFA

    counts = np.array(jn.datasets.rotating_latents(num_trials=30).data.counts, int)
    counts[..., 0] = 0
    centres = WIDTH * (np.arange(counts.shape[1]) + 0.5)
    trials = [[neo.SpikeTrain(centres.repeat(n), 1.0, "s") for n in trial.T] for trial in counts]
    theirs = GPFA(bin_size=20 * pq.ms, x_dim=2, em_max_iters=20)
    with contextlib.redirect_stdout(io.StringIO()):
        theirs.fit(trials)
    data, model, found = jn.spikes(trials).bin(WIDTH), jn.GPFA(2), theirs.params_estimated
    assert_allclose(data.counts, counts)
    assert len(found["C"]) == data.num_neurons - 1 == len(jn.fit(model, data).params.noise) - 1
    timescales = WIDTH / np.sqrt(found["gamma"])
    params = jn.GPFAParams(found["C"], found["d"], np.diag(found["R"]), timescales, bin_width=WIDTH)
    ours = np.asarray(model.trajectories(params, data.select_units(slice(1, None))))
    latents = np.stack(list(theirs.transform(trials))).swapaxes(1, 2)
    assert_allclose(ours * np.sign((ours * latents).sum((0, 1))), latents, atol=2e-3)


def dynamax():
    from dynamax.hidden_markov_model import PoissonHMM

    data = jn.datasets.up_down(duration=10).data
    counts, model = np.asarray(data.counts[0], int), jn.PoissonHMM(2)
    theirs = PoissonHMM(2, data.num_neurons)
    found, _ = theirs.fit_em(*theirs.initialize(jax.random.key(0)), counts, verbose=False)
    params = replace(
        jn.fit(model, data).params,
        rates=found.emissions.rates / data.bin_width,
        initial=found.initial.probs,
        transitions=found.transitions.transition_matrix,
    )
    smoothed = theirs.smoother(found, counts).smoothed_probs
    assert_allclose(model.infer(params, data).probabilities[0], smoothed, atol=1e-4)
    assert_allclose(
        model.most_likely_states(params, data)[0], theirs.most_likely_states(found, counts)
    )
    assert_allclose(
        model.log_likelihood(params, data), theirs.marginal_log_prob(found, counts), rtol=1e-5
    )


def ssm():
    import ssm

    data = jn.datasets.up_down(duration=10).data
    trials = np.split(np.asarray(data.counts[0], int), [200])
    ragged, model = jn.trials(trials, bin_width=data.bin_width), jn.PoissonHMM(2)
    theirs = ssm.HMM(2, data.num_neurons, observations="poisson")
    theirs.fit(trials)
    params = replace(
        jn.fit(model, ragged).params,
        rates=np.exp(theirs.observations.log_lambdas) / data.bin_width,
        initial=np.exp(theirs.init_state_distn.log_pi0),
        transitions=theirs.transitions.transition_matrix,
    )
    smoothed = theirs.expected_states(trials[1])[0]
    assert_allclose(model.infer(params, ragged).probabilities[1], smoothed, atol=1e-4)
    assert_allclose(
        model.most_likely_states(params, ragged)[1], theirs.most_likely_states(trials[1])
    )
    assert_allclose(model.log_likelihood(params, ragged), theirs.log_likelihood(trials), rtol=1e-5)

    data, model = jn.datasets.rotating_latents(num_trials=20).data, jn.PLDS(2, method="laplace")
    params, counts = jn.fit(model, data).params, np.asarray(data.counts[0], int)
    theirs = ssm.LDS(data.num_neurons, 2, emissions="poisson", emission_kwargs={"link": "log"})
    dynamics, host = theirs.dynamics, jax.tree.map(lambda leaf: np.array(leaf, float), vars(params))
    dynamics.As, dynamics.bs = host["dynamics"][None], np.zeros((1, 2))
    dynamics.Sigmas, dynamics.mu_init = host["dynamics_noise"][None], host["initial_mean"][None]
    dynamics._sqrt_Sigmas_init = np.linalg.cholesky(host["initial_covariance"])[None]
    theirs.emissions.Cs = host["loadings"][None]
    theirs.emissions.ds = host["offset"][None] + np.log(data.bin_width)
    # Its release on PyPI has no public way to infer without learning.
    given = [counts], [np.zeros((len(counts), 0))], [np.ones(counts.shape, bool)], [None]
    posterior = theirs._make_variational_posterior("structured_meanfield", *given, "laplace_em")
    theirs._fit_laplace_em(
        posterior, *given, num_iters=2, continuous_tolerance=1e-12, learning=False
    )
    assert_allclose(
        model.infer(params, data).mean[0], posterior.mean_continuous_states[0], atol=0.01
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or ("nemos", "elephant", "dynamax"):
        globals()[name]()
        print(f"{name}: every claim holds", flush=True)
