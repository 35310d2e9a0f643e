"""Every model through every interface, cold and warm. Command-line words choose rows.

Each row is a new process, and each cell is the first call and then the fastest later one. Cells
run from left to right, so a later one may reuse what an earlier one traced.
"""

import os
import subprocess
import sys
import tempfile
import time

SIZES = {"small": (12, 23, 9), "large": (310, 90, 71)}
MODELS = {
    "GammaPoisson": lambda jn, value: jn.GammaPoisson(1 + value),
    "Mixture": lambda jn, value: jn.PoissonMixture(3, concentration=1 + value),
    "HMM": lambda jn, value: jn.PoissonHMM(3, concentration=1 + value),
    "GLM": lambda jn, value: jn.GLM(jn.Ridge(value)),
    "GPFA": lambda jn, value: jn.GPFA(3, variance_floor=0.01 * value),
    "PLDS": lambda jn, value: jn.PLDS(3, loading_scale=value),
    "LFADS, 20 steps": lambda jn, value: jn.LFADS(input_kl_weight=value, num_steps=20),
}
COLUMNS = ("fit", "infer", "predict", "sample", "score", "save, load", "jit", "vmap of 4", "grad")


def measure(name, size):
    import jax
    import numpy as np

    import jaxneuro as jn

    num_trials, num_bins, num_neurons = SIZES[size]
    sizes = {"num_trials": num_trials, "num_neurons": num_neurons, "duration": 0.02 * num_bins}
    data, key = jn.datasets.simulated_population(**sizes).data, jax.random.key(0)
    if name == "GLM":
        data = data.with_inputs(np.random.default_rng(0).normal(size=(*data.shape[:2], 13)))
    model, cells = MODELS[name](jn, 1.0), []

    def timed(call, *arguments):
        times = []
        while len(times) < 2 or sum(times[1:]) < 0.3:
            started = time.perf_counter()
            result = jax.block_until_ready(call(*arguments))
            times.append(time.perf_counter() - started)
        cells.append(f"{times[0]:.1f} s, {float(f'{1e3 * min(times[1:]):.2g}'):g} ms")
        return result

    def score(value, data, unroll=False):
        model = MODELS[name](jn, value)
        return jn.co_smoothing(model, jn.fit(model, data, unroll=unroll).params, data, [0])

    fit = timed(jn.fit, model, data)
    timed(lambda: jax.tree.leaves(model.infer(fit.params, data)))
    timed(model.predict, fit.params, data)
    timed(lambda: model.sample(fit.params, key=key, like=data))
    timed(jn.co_smoothing, model, fit.params, data, [0])
    with tempfile.TemporaryDirectory() as folder:
        timed(lambda: jn.save(f"{folder}/fit", model, fit) or jn.load(f"{folder}/fit"))
    timed(jax.jit(score), 1.0, data)
    timed(jax.jit(jax.vmap(score, (0, None))), np.linspace(1, 2, 4), data)
    timed(jax.jit(jax.grad(score), static_argnums=2), 1.0, data, name.startswith("LFADS"))
    print(f"| {name}, {size} | {' | '.join(cells)} |", flush=True)


def measure_data():
    def timed(name, call):
        started = time.perf_counter()
        result = call()
        print(f"| {name} | {time.perf_counter() - started:.2f} s |", flush=True)
        return result

    timed("Import JAX", lambda: __import__("jax"))
    jn = timed("Then import jaxneuro", lambda: __import__("jaxneuro"))
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    times, units = np.sort(rng.integers(0, 108e6, 10**7)), rng.integers(0, 300, 10**7)
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame({"unit": units, "time": times / 3e4}).to_csv(f"{folder}/a.csv", index=False)
        for _ in range(2):
            timed("pandas.read_csv of 10 million spikes", lambda: pd.read_csv(f"{folder}/a.csv"))
            spikes = timed("jn.read_spikes of that file", lambda: jn.read_spikes(f"{folder}/a.csv"))
    timed("Their summary", spikes.summary)
    data = timed("Binning them: an hour of 300 units at 20 ms", lambda: spikes.bin(0.02))
    timed("Splitting that", lambda: jn.split(data, test_fraction=0.2))
    clock = np.arange(3_600_000) / 1e3
    signal = timed("Resampling an hour at 1 kHz", lambda: jn.resample(np.sin(clock), clock, data))
    timed("Decoding it from the 300 units", lambda: jn.decode(data.counts, signal, data))


def measure_command():
    """Each run is a new process, and the first of each size has an empty cache."""
    import numpy as np

    import jaxneuro as jn

    def timed(name, *words):
        command, started = [sys.executable, "-m", "jaxneuro.cli", *words], time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=os.environ | cache)
        print(f"| {name} | {time.perf_counter() - started:.1f} s |", flush=True)

    cache = {}
    timed("jaxneuro --help", "--help")
    for size, (trials, bins, neurons) in SIZES.items():
        sizes = {"num_trials": trials, "num_neurons": neurons, "duration": 0.02 * bins}
        with tempfile.TemporaryDirectory() as folder:
            np.save(f"{folder}/a.npy", jn.datasets.simulated_population(**sizes).data.counts)
            cache["XDG_CACHE_HOME"] = folder
            words = ["compare", f"{folder}/a.npy", "--out", folder, "--bin-width", "0.02"]
            words += ["--axes", "trial,time,neuron"]
            timed(f"jaxneuro compare, {size}", *words)
            timed("The same again", *words)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.exit(measure(*sys.argv[2:]) if sys.argv[2:] else measure_data())
    if not sys.argv[1:] or "data" in sys.argv:
        print("| | First call |\n|---|---|", flush=True)
        subprocess.run([sys.executable, __file__, "--child"], check=True)
    if not sys.argv[1:] or "command" in sys.argv:
        print("\n| | Time |\n|---|---|", flush=True)
        measure_command()
    print(f"\n| | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|", flush=True)
    for name in MODELS:
        for size in SIZES:
            if not sys.argv[1:] or any(word in f"{name}, {size}" for word in sys.argv[1:]):
                subprocess.run([sys.executable, __file__, "--child", name, size], check=True)
