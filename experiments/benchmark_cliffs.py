"""What a step of `jn.fit` costs on untidy data, beside as many bins in equal, complete trials.

Command-line words choose models.
"""

import sys

import jax
import numpy as np
from benchmark_latents import simulated

import jaxneuro as jn
from jaxneuro.fitting.driver import problem_of
from jaxneuro.fitting.interactive import Run
from jaxneuro.fitting.lanes import Lanes

NUM_NEURONS = 40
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
    """Of a whole default fit, less its start and its end. LFADS takes only some of its steps."""
    data = jn.trials(**arguments, bin_width=0.02)
    max_steps = 60 if isinstance(model, jn.LFADS) else None
    problem = problem_of(model, data, None, max_steps, None, True, False)
    times = []
    while len(times) < 2 or sum(times[1:]) < 1:
        with Run(Lanes(problem), jax.random.key(0), progress=False) as run:
            jax.block_until_ready(run.carry)
            if not times:  # Only compile.
                run.take_chunk()
            while times and run.running:
                run.take_chunk()
        times.append(run.elapsed)
    return min(times[1:]) / int(run.carry.num_tried)


if __name__ == "__main__":
    cases = layouts()
    print(f"| | {' | '.join(cases)} |\n{'|---' * (len(cases) + 1)}|")
    for name in sys.argv[1:] or MODELS:
        times = ([seconds_a_step(MODELS[name], each) for each in pair] for pair in cases.values())
        cells = (f"{untidy / tidy:.1f}× {1e3 * tidy:.2g} ms" for tidy, untidy in times)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
