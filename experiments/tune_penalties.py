"""One ridge for each feature group of a GLM on Stevenson M1: gradients against a grid.

Both searches minimise the same validation loss. The grid gets the wall time that the gradient
search took, compilation included, and visits coarse points first. Test blocks judge both.
"""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxneuro as jn

reaching = jn.datasets.stevenson_m1()
counts = np.asarray(reaching.data.counts[0])
active = np.flatnonzero(counts.sum(0) > 200)
fitted, others = active[::4], np.delete(active, np.s_[::4])
past = [np.pad(counts[:-lag, others], ((lag, 0), (0, 0))) for lag in range(1, 6)]
knots = jn.RaisedCosine(6, (-2.5, 2.5))


def standardised(values):
    return (values - values.mean(0)) / values.std(0)


def surface(values):
    x, y = knots(standardised(values).T)
    return (x[:, :, None] * y[:, None]).reshape(len(x), -1)


FEATURES = {
    "position": surface(reaching.position),
    "velocity": surface(reaching.velocity),
    "same bin": counts[:, others],
    "last bin": past[0],
    "four before": sum(past[1:]),
}
inputs = standardised(np.hstack(list(FEATURES.values())))
rest, test = jn.split(reaching.data.select_units(fitted).with_inputs(inputs), test_fraction=0.2)
train, validation = jn.split(rest, test_fraction=0.25)
GROUPS = {name: columns.shape[1] for name, columns in FEATURES.items()}
LOWEST, HIGHEST = 0.0, 5.0


def score(log_precisions, train, scored):
    ridges = {name: jn.Ridge(10**value) for name, value in zip(GROUPS, log_precisions, strict=True)}
    model = jn.GLM(ridges, groups=GROUPS)
    return jn.bits_per_spike(model.predict(jn.fit(model, train).params, scored), scored)


def by_gradient():
    slope = jax.jit(jax.value_and_grad(score))

    def loss(point):
        return [
            -1e3 * np.asarray(each, float) for each in slope(jnp.asarray(point), train, validation)
        ]

    start, bounds = np.full(len(GROUPS), 2.5), [(LOWEST, HIGHEST)] * len(GROUPS)
    found = optimize.minimize(loss, start, jac=True, bounds=bounds, options={"ftol": 1e-5})
    return found.x, found.nfev


def by_grid(seconds):
    """The midpoints of 1, 2, 3, … equal cells along each axis, each grid in random order."""
    deadline, scores, compiled = time.perf_counter() + seconds, {}, jax.jit(score)
    for size in itertools.count(1):
        axis = LOWEST + (HIGHEST - LOWEST) * (np.arange(size) + 0.5) / size
        grid = np.array(list(itertools.product(axis, repeat=len(GROUPS))))
        for point in np.random.default_rng(0).permutation(grid):
            scores[tuple(point)] = float(compiled(jnp.asarray(point), train, validation))
            if time.perf_counter() > deadline:
                return np.array(max(scores, key=scores.get)), len(scores)


def report(name, search, *arguments):
    started = time.perf_counter()
    point, num_fits = search(*arguments)
    seconds = time.perf_counter() - started
    scores = [f"{score(point, train, scored):.5f}" for scored in (validation, test)]
    print(f"| {name} | {seconds:.0f} | {num_fits} | {' | '.join(scores)} | {point.round(1)} |")
    return seconds


if __name__ == "__main__":
    print(f"{train!r}, with groups {GROUPS}\n")
    print(f"| | Seconds | Fits | Validation | Test | log10 precisions |\n{'|---' * 6}|")
    report("Grid", by_grid, report("Gradient", by_gradient))
