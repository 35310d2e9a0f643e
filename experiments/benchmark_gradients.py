"""What an implicit gradient adds to its fit, and how its memory depends on the steps."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import maze
import numpy as np
import timing

import jaxneuro as jn

MODELS = {
    "Mixture": lambda value: jn.PoissonMixture(8, concentration=1 + value),
    "HMM": lambda value: jn.PoissonHMM(8, concentration=1 + value),
    "GLM": lambda value: jn.GLM(jn.Ridge(100 * value), coupling=np.ones((5, 1))),
    "GPFA": lambda value: jn.GPFA(8, variance_floor=0.01 * value),
    "PLDS": lambda value: jn.PLDS(6, loading_scale=value),
}


def score(build, max_steps, value, counts, test):
    """Its gradient is taken for the hyperparameter and for every training count."""
    model = build(value)
    fit = jn.fit(model, jn.trials(counts, bin_width=test.bin_width), max_steps=max_steps)
    return jn.co_smoothing(model, fit.params, test, maze.HELD_OUT)


def measured(function, *arguments):
    program = jax.jit(function).lower(*arguments).compile()
    result = jax.block_until_ready(program(*arguments))
    seconds = timing.fastest_of(lambda: jax.block_until_ready(program(*arguments)))
    return seconds, program.memory_analysis().temp_size_in_bytes / 1e6, result


if __name__ == "__main__":
    train, test = maze.split()
    arguments = jnp.array(1.0), train.counts, test
    print(f"| | Fit | Gradient | In fits | Memory | With 100× the steps |\n{'|---' * 6}|")
    for name in sys.argv[1:] or MODELS:
        fitted, _, _ = measured(partial(score, MODELS[name], 1000), *arguments)
        short, long = (
            jax.grad(partial(score, MODELS[name], steps), (0, 1)) for steps in (1000, 100_000)
        )
        both, memory, result = measured(short, *arguments)
        assert all(np.isfinite(leaf).all() for leaf in result), name
        more = jax.jit(long).lower(*arguments).compile().memory_analysis().temp_size_in_bytes / 1e6
        print(
            f"| {name} | {fitted:.2f} s | {both - fitted:.2f} s | {both / fitted - 1:.1f} "
            f"| {memory:.0f} MB | {more:.0f} MB |",
            flush=True,
        )
