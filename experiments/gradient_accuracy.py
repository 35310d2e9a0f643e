"""Gradients through default float32 fits, beside float64 finite differences, on real recordings.

python experiments/gradient_accuracy.py [MODEL ...]

Each is the slope of a co-smoothing score in the log of one hyperparameter, from four keys. For
GPFA it is the slope in the scale of every other training trial.
"""

import sys
from functools import partial

import jax
import numpy as np

import jaxneuro as jn

STEP, NUM_KEYS = 1e-3, 4
MODELS = {
    "gamma-poisson": lambda value: jn.GammaPoisson(concentration=1.1 * value),
    "mixture": lambda value: jn.PoissonMixture(4, concentration=1.1 * value),
    "hmm": lambda value: jn.PoissonHMM(4, concentration=1.1 * value),
    "glm": lambda value: jn.GLM(jn.Ridge(30 * value), coupling=2),
    "gpfa": lambda value: jn.GPFA(6),
    "plds": lambda value: jn.PLDS(6, loading_scale=value),
}


def maze():
    return jn.datasets.mc_maze_small().bin(0.02).select_units(slice(40))


def stevenson():
    counts = np.asarray(jn.datasets.stevenson_m1().data.counts)
    return jn.trials(counts[0, :4000, :40].reshape(80, 50, -1), bin_width=0.05)


def score(build, train, test, value, key, tol=None):
    model = build(value)
    if isinstance(model, jn.GPFA):  # Its one hyperparameter is a floor, which does not bind.
        train = train.with_counts(
            train.counts * value ** (np.arange(len(train)) % 2)[:, None, None]
        )
    params = jn.fit(model, train, key=key, tol=tol).params
    return jn.co_smoothing(model, params, test, np.arange(3, test.num_neurons, 4))


def slopes(build, load):
    keys = [jax.random.key(seed) for seed in range(NUM_KEYS)]
    gradient = jax.jit(jax.grad(partial(score, build), 2))
    parts = jn.split(load(), test_fraction=0.2)
    found = [float(gradient(*parts, 1.0, key)) for key in keys]
    with jax.enable_x64(True):
        at = partial(score, build, *jn.split(load(), test_fraction=0.2), tol=1e-18)
        exact = [float(at(1 + STEP, key) - at(1 - STEP, key)) / (2 * STEP) for key in keys]
    return np.array(found), np.array(exact)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        for load in (maze, stevenson):
            found, exact = slopes(MODELS[name], load)
            errors = ", ".join(f"{error:.2%}" for error in abs(found / exact - 1))
            print(f"{name}, {load.__name__}: slopes {exact.round(6)}, off by {errors}", flush=True)
