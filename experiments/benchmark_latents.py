"""Models with continuous latents: speed beside Elephant, and accuracy."""

import contextlib
import io
from functools import partial

import jax
import maze
import numpy as np
import timing
from scipy import ndimage

import jaxneuro as jn


def held_in_counts():
    return np.asarray(maze.split()[0].counts)[..., ~maze.HELD_OUT]


def our_fit(model, counts_of):
    counts = counts_of()

    def call():
        fit = jn.fit(model, jn.trials(counts, bin_width=maze.BIN_WIDTH))
        status = jn.Status(int(fit.status)).name.lower()
        return lambda: f"objective {fit.objective:,.0f}; {status} after {fit.num_steps} steps"

    return call


@timing.blas_bound
def elephant():
    """From binned root counts, which spares it its own binning."""
    from elephant.gpfa import gpfa_core

    roots = np.sqrt(held_in_counts().astype(float))
    trials = np.array([(len(one), one.T) for one in roots], [("T", int), ("y", object)])

    def call():
        with contextlib.redirect_stdout(io.StringIO()):
            params, _ = gpfa_core.fit(trials, x_dim=16, bin_width=1e3 * maze.BIN_WIDTH)
        return partial(describe, params)

    def describe(theirs):
        """Its likelihood on whole trials, and how far our inference is from its own."""
        inferred, objective = gpfa_core.exact_inference_with_ll(trials, theirs)
        timescales = maze.BIN_WIDTH / np.sqrt(theirs["gamma"])
        arrays = theirs["C"], theirs["d"], np.diag(theirs["R"]), timescales
        params, model = jn.GPFAParams(*arrays, bin_width=maze.BIN_WIDTH), jn.GPFA(16)
        data = jn.trials(held_in_counts(), bin_width=maze.BIN_WIDTH)
        gap = abs(model.infer(params, data).mean.mT - np.stack(inferred["latent_variable"])).max()
        return (
            f"objective {objective:,.0f}; at its parameters ours is "
            f"{model.log_likelihood(params, data):,.0f}, with means within {gap:.0e}"
        )

    return call


def co_smoothed(model):
    train, test = maze.split()

    def call():
        fit = jax.block_until_ready(jn.fit(model, train))
        score = partial(jn.co_smoothing, model, fit.params, test, maze.HELD_OUT)
        return lambda: f"{score():.4f} bits per spike; {fit!r}"

    return call


def simulated(num_trials, num_bins, num_neurons):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((8, num_trials, num_bins), np.float32)
    latents = np.stack(
        [ndimage.gaussian_filter1d(row, 2 * 1.6**i) for i, row in enumerate(noise)], -1
    )
    loadings = rng.normal(0, 0.25, (8, num_neurons)).astype(np.float32)
    return rng.poisson(np.exp(latents / latents.std((0, 1)) @ loadings - 1.8)).astype(np.uint8)


WORKLOADS = {
    "Speed: 16 latents, MC_Maze training trials, the 103 held-in units": {
        "jaxneuro GPFA": partial(our_fit, jn.GPFA(16), held_in_counts),
        "jaxneuro PLDS, all 137 units": partial(co_smoothed, jn.PLDS(16)),
        "The same with 40 latents": partial(co_smoothed, jn.PLDS(40)),
        "Elephant GPFA": elephant,
    },
    "Accuracy: 16 latents, the MC_Maze split": {
        "GPFA": partial(co_smoothed, jn.GPFA(16)),
        "GPFA, time-locked": partial(co_smoothed, jn.GPFA(16, time_locked=True)),
        "GPFA, Poisson": partial(co_smoothed, jn.GPFA(16, family="poisson")),
        "PLDS": partial(co_smoothed, jn.PLDS(16)),
        "PLDS, time-locked": partial(co_smoothed, jn.PLDS(16, time_locked=True)),
        "PLDS, overdispersed": partial(co_smoothed, jn.PLDS(16, family="negative_binomial")),
    },
}

if __name__ == "__main__":
    timing.main(WORKLOADS)
