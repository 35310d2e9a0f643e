"""Which trials of MC_Maze_Small move GPFA's slowest timescale? One gradient ranks them all.

A trial pulls on a Gaussian model through its second moments. Scaling its departure from the mean
by s scales that pull by s², and the pulls balance at the optimum, so to first order leaving a
trial out changes the timescale by −½ (its slope in s − the mean slope). Refits check that.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxneuro as jn

BIN_WIDTH, MODEL = 0.02, jn.GPFA(4)
roots = np.sqrt(np.asarray(jn.datasets.mc_maze_small().bin(BIN_WIDTH).counts))
roots = roots[..., (roots > 0).sum((0, 1)) > 50]
departures = roots - roots.mean((0, 1))


def fitted(values, init=None):
    return jn.fit(MODEL, jn.trials(values, bin_width=BIN_WIDTH, real_valued=True), init=init)


@jax.jit
@jax.grad
def slopes(scales, departures):
    return fitted(scales[:, None, None] * departures).params.timescales[-1]


def timed(function):
    function()
    started = time.perf_counter()
    return np.asarray(function()), time.perf_counter() - started


whole = fitted(departures)
slope, gradient_seconds = timed(lambda: slopes(jnp.ones(len(roots)), departures))
predicted = -1e3 * (slope - slope.mean()) / 2
refitted, refit_seconds = timed(
    lambda: [
        fitted(np.delete(departures, n, 0), whole).params.timescales[-1] for n in range(len(roots))
    ]
)
actual = 1e3 * (refitted - float(whole.params.timescales[-1]))

print(f"The slowest timescale is {1e3 * whole.params.timescales[-1]:.1f} ms.")
print("\n| Trial | Predicted change (ms) | On refitting (ms) |\n|---|---|---|")
for trial in np.argsort(-abs(predicted))[:5]:
    print(f"| {trial} | {predicted[trial]:+.2f} | {actual[trial]:+.2f} |")
print(
    f"\nOver {len(roots)} trials: rank correlation {stats.spearmanr(predicted, actual)[0]:.3f}. "
    f"Warm, the gradient took {gradient_seconds:.2f} s and the refits {refit_seconds:.1f} s."
)
