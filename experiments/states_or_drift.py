"""Does a recording jump between states, or drift? Give a Phy folder and its sample rate.

The numbers of states and of latents are chosen by cross-validation. An HMM gains from states even
when rates only drift, so all is repeated on a surrogate: Poisson spikes at each unit's own rate,
smoothed over 10 s, which keeps the drift and has no jumps.
"""

import sys

import numpy as np
from scipy import ndimage

import jaxneuro as jn

BIN_WIDTH = 0.2
MODELS = {f"HMM, {n} states": (jn.PoissonHMM(n), 3) for n in (2, 4, 8, 16, 32)}
MODELS |= {f"PLDS, {n} latents": (jn.PLDS(n), 1) for n in (1, 2, 4, 8)}

data = jn.read_spikes(sys.argv[1], sample_rate=float(sys.argv[2]), groups="good").bin(BIN_WIDTH)
rates = ndimage.gaussian_filter1d(np.asarray(data.counts), 10 / BIN_WIDTH, axis=1)
surrogate = data.with_counts(np.random.default_rng(0).poisson(rates))

print("| | Recording | Drifting surrogate |\n|---|---|---|")
for name, (model, num_restarts) in MODELS.items():
    results = [
        jn.cross_validate(model, each, num_folds=3, num_restarts=num_restarts)
        for each in (data, surrogate)
    ]
    cells = [f"{result.mean:.3f} ± {result.standard_error:.3f}" for result in results]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)

for name, each in (("recording", data), ("surrogate", surrogate)):
    model = jn.PoissonHMM(4)
    params = jn.best(jn.fit_restarts(model, each, num_restarts=4)).params
    visits = model.state_intervals(params, each)
    seconds = np.median(visits["stop"] - visits["start"])
    print(f"Of 4 states, the {name}'s median visit is {seconds:.1f} s.")
