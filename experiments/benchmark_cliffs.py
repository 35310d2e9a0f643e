"""What a step of `jn.fit` costs on untidy data, beside as many bins in equal, complete trials.

Command-line words choose models. A step is the difference between a longer and a shorter fit.
"""

import sys
import warnings

import jax
import numpy as np
import timing
from benchmark_latents import simulated

import jaxneuro as jn

NUM_NEURONS, FEW, MANY = 40, 3, 13
MODELS = {
    "Mixture": jn.PoissonMixture(6),
    "HMM": jn.PoissonHMM(6),
    "GLM": jn.GLM(history=3),
    "GPFA": jn.GPFA(6),
    "PLDS": jn.PLDS(6),
    "LFADS": jn.LFADS(),
}


def layouts():
    """Pairs of tidy and untidy data, as arguments of `jn.trials`."""
    rng, counts = np.random.default_rng(0), simulated(200, 50, NUM_NEURONS)
    tidy, long = {"counts": counts}, simulated(1, 10_000, NUM_NEURONS)
    edges = np.cumsum(np.geomspace(10, 600, 60).astype(int))
    gaps = np.repeat(rng.random((200, 10, 1)) > 0.1, 5, 1)
    long_gaps = np.repeat(rng.random((1, 100, 1)) > 0.1, 100, 1)
    return {
        "1 × 2,000 + 100 × 20": (
            {"counts": long[0, :4000].reshape(200, 20, -1)},
            {"counts": np.split(long[0, :4000], range(2000, 4000, 20))},
        ),
        "10 to 600 bins": (
            {"counts": long[0, :9000].reshape(60, 150, -1)},
            {"counts": np.split(long[0], edges)[:-1]},
        ),
        "Gaps": (tidy, tidy | {"observed": gaps}),
        "Gaps, one trial": ({"counts": long}, {"counts": long, "observed": long_gaps}),
        "5% missing": (tidy, tidy | {"observed": rng.random(counts.shape) > 0.05}),
        "Exposure": (tidy, tidy | {"exposure": rng.uniform(0.5, 1, (200, 50, 1))}),
    }


def seconds_a_step(model, arguments):
    data = jn.trials(**arguments, bin_width=0.02)

    def fitted(max_steps):
        def call():
            return jax.block_until_ready(jn.fit(model, data, max_steps=max_steps, tol=0))

        steps = int(call().num_steps)
        return np.array([min(timing.seconds_of(call)[0] for _ in range(5)), steps])

    seconds, steps = fitted(MANY) - fitted(FEW)
    return seconds / steps


if __name__ == "__main__":
    warnings.simplefilter("ignore", jn.ConvergenceWarning)
    cases = layouts()
    print(f"| | {' | '.join(cases)} |\n{'|---' * (len(cases) + 1)}|")
    for name in sys.argv[1:] or MODELS:
        times = ([seconds_a_step(MODELS[name], each) for each in pair] for pair in cases.values())
        cells = (f"{untidy / tidy:.1f}× {1e3 * tidy:.2g} ms" for tidy, untidy in times)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
