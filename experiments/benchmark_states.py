"""The HMM and the mixture beside dynamax, hmmlearn and the arithmetic floor."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import timing

import jaxneuro as jn

NUM_STATES = 8
STEPS = 20


def simulate(num_trials=200, num_bins=250, num_neurons=60, num_states=8):
    """Counts from a sticky chain, and a perturbed start that every contender shares."""
    rng = np.random.default_rng(0)
    rates = rng.gamma(2, 0.25, (num_states, num_neurons))
    visits = np.cumsum(rng.random((num_trials, num_bins)) < 0.05).reshape(num_trials, num_bins)
    states = rng.integers(num_states, size=visits.max() + 1)[visits]
    counts = rng.poisson(rates[states]).astype(np.float32)
    initial = np.full(num_states, 1 / num_states)
    transitions = 0.8 * np.eye(num_states) + 0.2 * initial
    start = rates * rng.lognormal(0, 0.5, rates.shape), initial, transitions
    return counts, start


def repeated(step, state, data, quality):
    """Twenty steps in one compiled loop, as a fit runs them, so constants can leave the loop."""
    run = jax.jit(
        lambda state, data: jax.lax.fori_loop(0, STEPS, lambda _, s: step(s, data), state)
    )

    def call():
        final = jax.block_until_ready(run(state, data))
        return lambda: f"log-likelihood {float(quality(final)):,.0f}"

    return call


def our_step(kind, **sizes):
    counts, (rates, initial, transitions) = simulate(**sizes)
    data = jn.trials(counts)
    if kind == "hmm":
        model, params = jn.PoissonHMM(len(rates)), jn.HMMParams(rates, initial, transitions)
    else:
        model, params = jn.PoissonMixture(NUM_STATES), jn.MixtureParams(rates, initial)
    return repeated(
        lambda state, data: model.step(state, data)[0],
        jax.jit(model.resume)(params, data),
        data,
        lambda state: model.log_likelihood(state.params, data),
    )


def dynamax_model(start, num_neurons):
    from dynamax.hidden_markov_model import PoissonHMM

    rates, initial, transitions = map(jnp.asarray, start)
    model = PoissonHMM(len(rates), num_neurons)
    return model, *model.initialize(
        initial_probs=initial, transition_matrix=transitions, emission_rates=rates
    )


def dynamax_step(**sizes):
    """The body of its `fit_em`, compiled once, which `fit_em` itself does on every call."""
    counts, start = simulate(**sizes)
    model, params, properties = dynamax_model(start, counts.shape[-1])
    counts, unused = jnp.asarray(counts), model.initialize_m_step_state(params, properties)

    def step(params, counts):
        statistics, log_likelihoods = jax.vmap(partial(model.e_step, params))(counts)
        return model.m_step(params, properties, statistics, unused)[0], log_likelihoods.sum()

    return repeated(lambda *args: step(*args)[0], params, counts, lambda p: step(p, counts)[1])


@timing.blas_bound
def hmmlearn_step():
    from hmmlearn.hmm import PoissonHMM

    counts, start = simulate()
    rows, lengths = counts.reshape(-1, 60).astype(int), [250] * 200

    def call():
        model = PoissonHMM(
            NUM_STATES, n_iter=STEPS, tol=-np.inf, init_params="", implementation="scaling"
        )
        model.lambdas_, model.startprob_, model.transmat_ = start
        model.fit(rows, lengths)
        return lambda: f"log-likelihood {model.score(rows, lengths):,.0f}"

    return call


def two_products(neurons_first):
    """The products alone, in both layouts, because a library's speed depends on that."""
    counts, (rates, _, _) = simulate()

    def step(weights, rows):
        return 1e-6 * (rows.T @ (rows @ weights) if neurons_first else (weights @ rows.T) @ rows)

    weights = jnp.asarray(rates.T if neurons_first else rates)
    call = repeated(step, weights, jnp.asarray(counts.reshape(-1, 60)), None)
    return lambda: call() and (lambda: "")


def our_fit():
    counts, _ = simulate()
    model = jn.PoissonHMM(NUM_STATES)

    def call():
        data = jn.trials(counts)
        fit = jax.block_until_ready(jn.fit(model, data))
        return lambda: (
            f"log-likelihood {model.log_likelihood(fit.params, data):,.0f}; {fit.num_steps} steps"
        )

    return call


def dynamax_fit():
    counts, start = simulate()
    model, params, properties = dynamax_model(start, 60)

    def call():
        trace = model.fit_em(params, properties, counts, verbose=False)[1].block_until_ready()
        return lambda: f"log joint {trace[-1]:,.0f}; its default {len(trace)} steps"

    return call


SECOND = {"num_trials": 180, "num_bins": 300, "num_neurons": 50, "num_states": 6}
LONG = {"num_trials": 1, "num_bins": 1_000_000, "num_neurons": 20}
WORKLOADS = {
    "HMM, 20 EM steps: 200 trials × 250 bins × 60 units, 8 states": {
        "jaxneuro": partial(our_step, "hmm"),
        "dynamax": dynamax_step,
        "hmmlearn": hmmlearn_step,
    },
    "HMM, 20 EM steps: 180 trials × 300 bins × 50 units, 6 states": {
        "jaxneuro": partial(our_step, "hmm", **SECOND),
        "dynamax": partial(dynamax_step, **SECOND),
    },
    "Mixture, 20 EM steps: the same data": {
        "its two matrix products": partial(two_products, True),
        "the same, transposed": partial(two_products, False),
        "jaxneuro": partial(our_step, "mixture"),
    },
    "HMM, a whole default fit: the same data": {"jaxneuro": our_fit, "dynamax": dynamax_fit},
    "HMM, 20 EM steps on one long recording: 1,000,000 bins × 20 units, 8 states": {
        "jaxneuro": partial(our_step, "hmm", **LONG),
        "dynamax": partial(dynamax_step, **LONG),
    },
}

if __name__ == "__main__":
    timing.main(WORKLOADS)
