"""What drives a grasshopper's auditory receptor: the sound, and its own last spikes.

    python experiments/grasshopper.py

The recording is from Rokem et al. (2006), as shipped with nitime under the BSD licence.
"""

from importlib.resources import files
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jaxneuro as jn

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "grasshopper.png"
BIN_MICROSECONDS, SAMPLE_MICROSECONDS = 1000, 50
NUM_LAGS = 21
PRECISIONS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
HISTORIES = {"LNP": None, "GLM": jn.RaisedCosine(6, (0.001, 0.025), stretch=4)}


def recording():
    """Spikes in bins of 1 ms, and each bin's mean sound level in decibels."""
    folder = files("nitime") / "data"
    times, sound = (
        np.loadtxt((folder / f"grasshopper_{name}1.txt").read_text().splitlines())
        for name in ("spike_times", "stimulus")
    )
    level = 20 * np.log10(sound[:, 1]).reshape(-1, BIN_MICROSECONDS // SAMPLE_MICROSECONDS).mean(1)
    counts = np.bincount(times.astype(int) // BIN_MICROSECONDS, minlength=len(level))
    return jn.trials(counts, bin_width=BIN_MICROSECONDS / 1e6), level


def build(precision, history):
    priors = {"sound": jn.Ridge(precision)} | ({"history": jn.Ridge(0.1)} if history else {})
    return jn.GLM(prior=priors, groups={"sound": NUM_LAGS}, history=history)


def analyse(precision=None):
    """By model: held-out bits per spike, and its filters with bands of two standard errors."""
    data, level = recording()
    features = {"sound": jn.Filter(level, (0, (NUM_LAGS - 1) * data.bin_width))}
    design, train, test = jn.split_design(data, features, test_fraction=0.2)

    # The sound is low-passed at 200 Hz, so a prior must settle the filter's fast components.
    def evidence(precision):
        model = build(precision, None)
        return model.log_evidence(jn.fit(model, train).params, train)

    precision, results = precision or max(PRECISIONS, key=evidence), {}
    for name, history in HISTORIES.items():
        model = build(precision, history)
        params = jn.fit(model, train).params
        posterior = model.infer(params, train)
        results[name] = {
            "precision": precision,
            "bits": float(jn.bits_per_spike(model.predict(params, test), test)),
            "sound": design.filter("sound", posterior, num_errors=2),
        }
        if history is not None:
            results[name]["history"] = model.filter("history", posterior, num_errors=2)
    return results


def draw(results):
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    labels = {"sound": "Change in log rate per dB", "history": "Change in log rate per spike"}
    for axes, (group, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        axes.axhline(0, color="0.7", linewidth=0.8)
        for color, (name, result) in zip(("C0", "C1"), results.items(), strict=True):
            if curve := result.get(group):
                lags, legend = 1000 * curve.points, f"{name}: {result['bits']:.2f} bits/spike"
                axes.plot(lags, curve.values, color, label=legend)
                band = curve.lower[:, 0], curve.upper[:, 0]
                axes.fill_between(lags, *band, color=color, alpha=0.25, linewidth=0)
        axes.set(title=f"{group.capitalize()} filter", xlabel="Lag (ms)", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, fontsize="small")
    return figure


if __name__ == "__main__":
    results = analyse()
    print(f"The evidence chose a precision of {results['LNP']['precision']:g}")
    for name, result in results.items():
        peak = 1000 * result["sound"].points[result["sound"].values.argmax()]
        print(f"{name}: {result['bits']:.3f} held-out bits per spike, filter peak at {peak:.0f} ms")
    FIGURE.parent.mkdir(exist_ok=True)
    draw(results).savefig(FIGURE, dpi=100)
