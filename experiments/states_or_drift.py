"""Does a recording jump between states, or drift? Give a Phy folder and its sample rate.

The numbers of states and of latents are chosen by cross-validation. An HMM gains from states even
when rates vary smoothly, so all is repeated on two surrogates with no jumps. One is Poisson spikes
at each unit's own rate, smoothed over 10 s, which keeps only the drift. The other follows a path
drawn from a PLDS's posterior, which keeps faster fluctuations too.
"""

import sys

import jax
import numpy as np
from scipy import ndimage

import jaxneuro as jn

BIN_WIDTH = 0.2
MODELS = {f"HMM, {n} states": (jn.PoissonHMM(n), 3) for n in (2, 4, 8, 16, 32)}
MODELS |= {f"PLDS, {n} latents": (jn.PLDS(n), 1) for n in (1, 2, 4, 8)}

data = jn.read_spikes(sys.argv[1], sample_rate=float(sys.argv[2]), groups="good").bin(BIN_WIDTH)
rates = ndimage.gaussian_filter1d(np.asarray(data.counts), 10 / BIN_WIDTH, axis=1)
continuous = jn.PLDS(8)
params = jn.fit(continuous, data).params
path = continuous.infer(params, data, key=jax.random.key(0)).samples[0]
faster = BIN_WIDTH * np.exp(path @ params.loadings.T + params.offset)
random = np.random.default_rng(0)
SETS = {"Recording": data}
SETS["Drift only"] = data.with_counts(random.poisson(rates))
SETS["Continuous"] = data.with_counts(random.poisson(faster))

print(f"| | {' | '.join(SETS)} |\n|---|---|---|---|")
for name, (model, num_restarts) in MODELS.items():
    results = [
        jn.cross_validate(model, each, num_folds=3, num_restarts=num_restarts)
        for each in SETS.values()
    ]
    cells = [f"{result.mean:.3f} ± {result.standard_error:.3f}" for result in results]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)

for name, each in SETS.items():
    model = jn.PoissonHMM(4)
    params = jn.best(jn.fit_restarts(model, each, num_restarts=4)).params
    visits = model.state_intervals(params, each)
    seconds = np.median(visits["stop"] - visits["start"])
    print(f"{name}: of 4 states, the median visit is {seconds:.1f} s.")
