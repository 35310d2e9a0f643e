"""How each model's step grows with the data, and whether an hour of 300 units fits in 4 GB.

Command-line words choose workloads. An hour's process is ended if it passes the cap.
"""

import os
import resource
import threading
import time
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import timing
from benchmark_latents import simulated

import jaxneuro as jn

CAP_BYTES = 8e9
MODELS = {
    "GammaPoisson": jn.GammaPoisson(),
    "Mixture": jn.PoissonMixture(8),
    "HMM": jn.PoissonHMM(8),
    "GLM": jn.GLM(jn.Ridge(1.0), history=3),
    "GPFA": jn.GPFA(8),
    "PLDS": jn.PLDS(8),
    "LFADS": jn.LFADS(),
}
SIZES = [(50, 200, 30), (500, 200, 30), (50, 2000, 30), (50, 200, 300)]


def five_steps(model, size):
    """Of the default search, and the working memory that XLA plans."""
    data = jn.trials(simulated(*size), bin_width=0.02)
    # A GLM's neurons stop costing anything once they converge, so its first steps are timed.
    under_way = not isinstance(model, jn.GLM)

    def advance(state, remembered, data):
        def once(_, carry):
            moving = replace(carry[0], cache=state.cache)
            following, remembered, _ = model.solver.step(model, moving, carry[1], data, 0.0)
            return replace(following, cache=None), remembered

        return jax.lax.fori_loop(0, 5, once, (replace(state, cache=None), remembered))

    state = model.init(data, key=jax.random.key(0))
    remembered = model.solver.init(state, data)
    steps = jax.jit(advance).lower(state, remembered, data).compile()
    if under_way:
        moved, remembered = steps(state, remembered, data)
        state = replace(moved, cache=state.cache)
    memory = f"{steps.memory_analysis().temp_size_in_bytes / 1e6:.1f} MB of working memory"
    return lambda: jax.block_until_ready(steps(state, remembered, data)) and (lambda: memory)


def an_hour(model):
    def watch():
        while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < CAP_BYTES:
            time.sleep(0.2)
        os.write(2, f"{model!r} passed the cap of {CAP_BYTES / 1e9:g} GB.".encode())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    counts = simulated(1, 180_000, 300)

    def call():
        data = jn.trials(counts, bin_width=0.02)
        fit = jn.fit(model, data)
        assert np.isfinite(model.predict(fit.params, data)).all()
        return lambda: repr(fit)

    return call


WORKLOADS = {
    f"Steps of {name}": {
        "{} trials × {} bins × {} units".format(*size): partial(five_steps, model, size)
        for size in SIZES
    }
    for name, model in MODELS.items()
} | {
    f"Hour of {name}": {"Fit and predict": timing.once(partial(an_hour, model))}
    for name, model in MODELS.items()
}

if __name__ == "__main__":
    timing.main(WORKLOADS)
