"""The GLM beside scikit-learn, glum and NeMoS."""

from functools import partial

import numpy as np
import scipy.io
import scipy.signal
import timing


def simulated(num_bins, num_features, num_neurons):
    """Features whose neighbours correlate at 0.8, and about 0.2 spikes a bin."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((num_bins, num_features), np.float32)
    features = scipy.signal.lfilter([0.6], [1, -0.8], noise).astype(np.float32)
    weights = rng.normal(0, 0.6 / np.sqrt(num_features), (num_features, num_neurons))
    return features, rng.poisson(np.exp(features @ weights - 1.8)).astype(np.float32), 0.0


def stevenson_m1():
    """Hand position and velocity, each unit's last bin, and the sum of its four before that."""
    from jaxneuro import datasets

    data, position, velocity = datasets.stevenson_m1()
    counts = np.asarray(data.counts[0])
    counts = np.ascontiguousarray(counts[:, counts.sum(0) > 200])
    past = [np.pad(counts[:-lag], ((lag, 0), (0, 0))) for lag in range(1, 6)]
    features = np.hstack([position, velocity, past[0], sum(past[1:])])
    features = ((features - features.mean(0)) / features.std(0)).astype(np.float32, order="C")
    return features, counts, 1e-3 * len(counts)


def shortfall(features, counts, precision, weights, bias):
    """How far the worst neuron is from its optimum, by one exact Newton step in float64."""
    rows = np.c_[features.astype(float), np.ones(len(features))]
    penalty = np.r_[np.full(features.shape[1], precision), 0]
    gaps = []
    for spikes, point in zip(counts.T, np.c_[np.transpose(weights), bias], strict=True):
        means = np.exp(rows @ point)
        gradient = rows.T @ (spikes - means) - penalty * point
        scaled = rows * np.sqrt(means)[:, None]
        gaps.append(gradient @ np.linalg.solve(scaled.T @ scaled + np.diag(penalty), gradient) / 2)
    return f"worst neuron {max(gaps):.1g} nats short"


def contender(make_fitter, problem):
    def prepare():
        fitter, arrays = make_fitter(), problem()
        return lambda: partial(shortfall, *arrays, *fitter(*arrays))

    return prepare


def ours():
    import jaxneuro as jn

    def fit(features, counts, precision):
        model = jn.GLM(jn.Ridge(precision) if precision else None)
        params = jn.fit(model, jn.trials(counts, inputs=features)).params
        return np.asarray(params.weights), np.asarray(params.bias)

    return fit


def one_by_one(regressor):
    def fit(features, counts, precision):
        fits = [regressor(alpha=precision / len(counts)).fit(features, y) for y in counts.T]
        return np.transpose([one.coef_ for one in fits]), [one.intercept_ for one in fits]

    return fit


def scikit_learn(solver):
    from sklearn.linear_model import PoissonRegressor

    return one_by_one(partial(PoissonRegressor, solver=solver, max_iter=1000))


def glum():
    from glum import GeneralizedLinearRegressor

    return one_by_one(partial(GeneralizedLinearRegressor, family="poisson", l1_ratio=0))


def nemos():
    from nemos.glm import PopulationGLM

    def fit(features, counts, precision):
        ridge = {"regularizer": "Ridge", "regularizer_strength": precision / len(counts)}
        model = PopulationGLM(solver_name="LBFGS", **(ridge if precision else {}))
        model.fit(features, counts)
        return np.asarray(model.coef_), np.asarray(model.intercept_)

    return fit


def beside_peers(problem):
    def threaded(make_fitter):
        return timing.blas_bound(contender(make_fitter, problem))

    return {
        "jaxneuro": contender(ours, problem),
        "scikit-learn, newton-cholesky": threaded(partial(scikit_learn, "newton-cholesky")),
        "scikit-learn, lbfgs": threaded(partial(scikit_learn, "lbfgs")),
        "glum": threaded(glum),
        "NeMoS, L-BFGS": contender(nemos, problem),
    }


def coupled_hour():
    import jaxneuro as jn

    rng = np.random.default_rng(0)
    gain = np.exp(scipy.signal.lfilter([0.1], [1, -0.98], rng.standard_normal(3_600_000)))
    counts = np.stack([rng.poisson(0.01 * gain).astype(np.uint8) for _ in range(100)], 1)
    model = jn.GLM(jn.Ridge(1.0), coupling=jn.RaisedCosine(5, (0.001, 0.05), stretch=10))

    def call():
        fit = jn.fit(model, jn.trials(counts, bin_width=0.001))
        return lambda: repr(fit)

    return call


WORKLOADS = {
    "One neuron: 144,000 bins × 48 features": beside_peers(partial(simulated, 144_000, 48, 1)),
    "40 neurons: 100,000 bins × 160 features": beside_peers(partial(simulated, 100_000, 160, 40)),
    "Coupled, Stevenson M1: 146 units, 296 features": beside_peers(stevenson_m1),
    "An hour of 100 coupled units in 1 ms bins, 500 features": {
        "jaxneuro": timing.once(coupled_hour)
    },
}

if __name__ == "__main__":
    timing.main(WORKLOADS)
