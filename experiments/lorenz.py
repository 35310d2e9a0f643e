"""Which model recovers a Lorenz system from spikes? The generator is `jn.datasets.lorenz`.

Each model's latents are mapped to x, y and z by least squares on the training trials, and R² is
measured on the test trials. The smoothing's width is also chosen on the training trials.
"""

import time

import numpy as np
from scipy import ndimage

import jaxneuro as jn

truth = jn.datasets.lorenz()
tested = np.arange(len(truth.data)) % 5 == 4


def r_squared(features, scored):
    rows = np.concatenate([features, np.ones((*features.shape[:2], 1))], -1).astype(float)
    flat = np.vstack(rows[~tested]), np.vstack(truth.latents[~tested])
    errors = rows[scored] @ np.linalg.lstsq(*flat)[0] - truth.latents[scored]
    return 1 - (errors**2).mean((0, 1)) / truth.latents[scored].var((0, 1))


def smoothed():
    counts = np.asarray(truth.data.counts)
    options = [ndimage.gaussian_filter1d(counts, width, 1) for width in (1, 2, 3, 4, 6, 8)]
    return max(options, key=lambda option: r_squared(option, ~tested).mean())


def inferred(model):
    return np.asarray(model.infer(jn.fit(model, truth.data[~tested]).params, truth.data).mean)


if __name__ == "__main__":
    print("| | x | y | z | Seconds |\n|---|---|---|---|---|")
    for name, model in {
        "Smoothing": None,
        "GPFA, 3 latents": jn.GPFA(3),
        "GPFA, 8 latents": jn.GPFA(8),
        "PLDS, 3 latents": jn.PLDS(3),
        "PLDS, 8 latents": jn.PLDS(8),
        "LFADS, defaults": jn.LFADS(),
        "LFADS, 3 factors, no controller": jn.LFADS(3, num_inferred_inputs=0),
    }.items():
        started = time.perf_counter()
        scores = r_squared(smoothed() if model is None else inferred(model), tested)
        cells = [
            name,
            *(f"{score:.3f}" for score in scores),
            f"{time.perf_counter() - started:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
