"""Do LFADS's inferred inputs find a pulse that it was never told of?

Two latents rotate and decay from a random start. Once in each trial, at a random bin, they are
kicked in a fixed direction. The estimate of that bin is where the inferred input is furthest from
its median over trials, after the first three bins, in which it only refines the start.
Chance is the same estimate from another trial.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import jaxneuro as jn

NUM_TRIALS, NUM_BINS, NUM_NEURONS, BIN_WIDTH = 500, 50, 50, 0.02

random = np.random.default_rng(0)
pulses = random.integers(10, 40, NUM_TRIALS)
path = 2.5 * (np.arange(NUM_BINS) == pulses[:, None]).astype(complex)
path[:, 0] = np.exp(2j * np.pi * random.random(NUM_TRIALS))
for time in range(1, NUM_BINS):
    path[:, time] += np.exp(BIN_WIDTH * (2j * np.pi * 1.5 - 1 / 0.8)) * path[:, time - 1]
rates = 10 * np.exp(np.stack([path.real, path.imag], -1) @ random.normal(0, 0.35, (2, NUM_NEURONS)))
data = jn.trials(
    random.poisson(rates * BIN_WIDTH), bin_width=BIN_WIDTH, trial_info={"pulse": pulses}
)
train, test = jn.split(data, test_fraction=0.2)

model = jn.LFADS(num_inferred_inputs=1)
inputs = np.asarray(model.infer(jn.fit(model, train).params, test).inferred_inputs)[..., 0]
departures, pulses = abs(inputs - np.median(inputs, 0)), test.trial_info["pulse"]
departures[:, :3] = 0
for name, found in {
    "LFADS": departures.argmax(1),
    "Chance": np.roll(departures.argmax(1), 1),
}.items():
    errors = abs(found - pulses)
    print(
        f"{name}: median error {1e3 * BIN_WIDTH * np.median(errors):.0f} ms; "
        f"{np.mean(errors <= 2):.0%} of {len(test)} test trials within 40 ms"
    )

if sys.argv[1:]:
    figure = Figure((4.5, 3), dpi=130, layout="constrained")
    axes, order = figure.subplots(), np.argsort(pulses)
    extent = (0, NUM_BINS * BIN_WIDTH, 0, len(test))
    image = axes.imshow(
        inputs[order],
        "RdBu_r",
        "linear",
        aspect="auto",
        origin="lower",
        extent=extent,
        vmin=-abs(inputs).max(),
        vmax=abs(inputs).max(),
    )
    axes.plot((pulses[order] + 0.5) * BIN_WIDTH, np.arange(len(test)) + 0.5, "k.", markersize=2)
    axes.set(xlabel="Time (s)", ylabel="Test trials, by pulse time (dots)")
    figure.colorbar(image, label="Inferred input")
    figure.savefig(sys.argv[1])
