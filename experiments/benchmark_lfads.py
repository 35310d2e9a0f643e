"""LFADS: its training step beside plain PyTorch, its scores on the MC_Maze split.

Workloads that start with "Card" are meant for an accelerator, and run only when named.
"""

from dataclasses import replace
from functools import partial

import benchmark_latents
import jax
import maze
import numpy as np
import timing

import jaxneuro as jn

NUM_STEPS = 10
COUNTS = np.random.default_rng(0).poisson(0.1, (80, 70, 137))
SIZES = {"encoder_size": 128, "controller_size": 128, "generator_size": 128, "batch_size": 64}
MODEL = jn.LFADS(32, num_inferred_inputs=2, **SIZES)


def our_steps(num_models=None):
    """With the batch drawn from the data in every step, which the baseline is spared."""
    data, key = jn.trials(COUNTS, bin_width=0.01), jax.random.key(0)

    def steps(state, data):
        def once(_, moving):
            return replace(MODEL.step(replace(moving, cache=state.cache), data)[0], cache=None)

        return jax.lax.fori_loop(0, NUM_STEPS, once, replace(state, cache=None))

    if num_models is None:
        state = MODEL.init(data, key=key)
    else:
        state = jax.vmap(lambda key: MODEL.init(data, key=key))(jax.random.split(key, num_models))
        steps = jax.vmap(steps, (0, None))
    steps = jax.jit(steps)
    return lambda: jax.block_until_ready(steps(state, data)) and (lambda: "")


def pytorch_steps():
    import torch_lfads

    step = torch_lfads.trainer(COUNTS[:64], 128, 32, 2)
    return lambda: [step() for _ in range(NUM_STEPS)] and (lambda: "")


def tuned(size):
    train, test = maze.split()

    def call():
        population = jax.block_until_ready(jn.fit_population(jn.LFADS(), train, size=size))
        return partial(describe, population)

    def describe(population):
        (model, fit), ensemble = population.best(), population.ensemble()
        single, averaged = (
            jn.co_smoothing(*each, test, maze.HELD_OUT) for each in ((model, fit.params), ensemble)
        )
        return f"{single:.4f} bits per spike from the best; {averaged:.4f} from the ensemble"

    return call


WORKLOADS = {
    f"Step: {NUM_STEPS} of them, on 64 trials × 70 bins × 137 units": {
        "jaxneuro": our_steps,
        "PyTorch": pytorch_steps,
    },
    "Accuracy: the MC_Maze split": {
        "Defaults": timing.once(partial(benchmark_latents.co_smoothed, jn.LFADS()))
    },
    "Population: 6 members on the MC_Maze split": {"jaxneuro": timing.once(partial(tuned, 6))},
    f"Card: {NUM_STEPS} steps": {"One model": our_steps, "64 models": partial(our_steps, 64)},
    "Card: 32 members on the MC_Maze split": {"jaxneuro": timing.once(partial(tuned, 32))},
}

if __name__ == "__main__":
    timing.main(WORKLOADS)
