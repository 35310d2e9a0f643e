"""How often each kind of error finds tuning at p < 0.05, where there is none.

python experiments/glm_calibration.py

Stevenson et al.'s (2011) motor cortex recording is read from the folder in JAXNEURO_DATA.
"""

import math
import os
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.io
import scipy.signal

import jaxneuro as jn

KINDS = ("plain", "cluster", "robust")
NUM_SHIFTS, NUM_BINS, NUM_NEURONS = 10, 2000, 1000


def false_positives(data):
    """Percentages as (kind, test), of single weights and then of whole groups."""
    model = jn.GLM()
    posterior = model.infer(jn.fit(model, data).params, data)
    kinds = [replace(posterior, errors=kind) for kind in KINDS]
    p_values = [(kind.p_values[:-1], kind.wald_test("inputs").p_value) for kind in kinds]
    return 100 * np.array([[np.mean(p < 0.05) for p in pair] for pair in p_values])


def report(name, rates):
    cells = [
        f"{kind} {one:.1f} / {all_:.1f}" for kind, (one, all_) in zip(KINDS, rates, strict=True)
    ]
    print(f"{name}: {', '.join(cells)}", flush=True)


def by_condition(random, condition, gains, effect):
    """40 trials with about ten spikes each."""
    inputs = np.broadcast_to(condition[:, None, None], (40, 50, 1))
    return jn.trials(random.poisson(0.2 * np.exp(gains + effect * inputs)), inputs=inputs)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Some p-values")  # NaN counts as not significant.
    recording = scipy.io.loadmat(Path(os.environ["JAXNEURO_DATA"]) / "m1_stevenson_2011.mat")
    data, velocity = jn.trials(recording["spikes"].T, bin_width=0.05), recording["handVel"][:2].T
    shifts = np.arange(1, NUM_SHIFTS + 1) * data.num_bins // (NUM_SHIFTS + 1)
    rates = [false_positives(data.with_inputs(np.roll(velocity, shift, 0))) for shift in shifts]
    for summary in np.mean, np.min, np.max:
        report(f"Shifted hand velocity, {summary.__name__}", summary(rates, 0))

    random, shape = np.random.default_rng(1), (NUM_BINS, NUM_NEURONS)
    for name, means, num_features in [
        ("5 spikes", 5 / NUM_BINS, 2),
        ("20 spikes", 20 / NUM_BINS, 2),
        ("1,000 spikes", 1000 / NUM_BINS, 2),
        ("1,000 spikes", 1000 / NUM_BINS, 100),
        ("Overdispersed", random.gamma(0.5, 2, shape), 100),
    ]:
        inputs = random.normal(size=(NUM_BINS, num_features))
        data = jn.trials(random.poisson(means, shape), inputs=inputs)
        report(f"{name}, {num_features} features", false_positives(data))

    noise, trial = random.normal(size=(140, 1, NUM_NEURONS)), np.arange(40)
    drift = 0.3 * scipy.signal.lfilter([0.312], [1, -0.95], noise, axis=0)[100:]
    for name, condition, gains in [
        ("Gains by trial, a condition on 4 of 40", trial < 4, 0.4 * noise[100:]),
        ("Drift, four blocks", trial // 10 % 2, drift),
        ("Drift, two blocks", trial < 20, drift),
    ]:
        for effect in (0, math.log(2)):
            data = by_condition(random, condition, gains, effect)
            report(f"{name}, rate × {math.exp(effect):g}", false_positives(data))
