"""Data to try the models on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxneuro.data.arrays import trials
from jaxneuro.data.checks import checked_bin_width
from jaxneuro.data.trials import Trials

NUM_STATES = 3
DWELL_SECONDS = 0.4
ROTATION_HERTZ = 1.2
DECAY_SECONDS = 1.5


class Simulation(NamedTuple):
    """Simulated counts, and the truth behind them. Rates are in spikes per second."""

    data: Trials
    states: Int[np.ndarray, "trial time"]
    latents: Float[np.ndarray, "trial time 2"]
    rates: Float[np.ndarray, "trial time neuron"]


def simulated_population(
    *,
    seed: int = 0,
    num_trials: int = 150,
    num_neurons: int = 48,
    duration: float = 1.5,
    bin_width: float = 0.02,
) -> Simulation:
    """Poisson neurons driven by both switching states and smooth latent dynamics.

        log rate = baseline + pattern[state] + loadings · latents

    Three states switch as a Markov chain, and two latents of unit variance rotate and drift. No
    model of the library matches this exactly, and each has something to find. Trials last
    `duration` seconds. A seed gives the same data on every device and in either precision.
    """
    bin_width = checked_bin_width(bin_width)
    num_bins = int(round(duration / bin_width, 6))
    if num_bins < 1:
        raise ValueError(
            f"bin_width is {bin_width:g} s, longer than the simulated trials of {duration:g} s. "
            "Give a shorter one, in seconds."
        )
    random = np.random.default_rng(seed)
    baselines = random.normal(np.log(9), 0.4, num_neurons)
    patterns = random.normal(0, 0.6, (NUM_STATES, num_neurons))
    loadings = random.normal(0, 0.3, (2, num_neurons))

    states = _switching_states(random, num_trials, num_bins, bin_width)
    latents = _rotating_latents(random, num_trials, num_bins, bin_width)
    rates = np.exp(baselines + patterns[states] + latents @ loadings)
    data = trials(random.poisson(rates * bin_width), bin_width=bin_width)
    return Simulation(data, states, latents, rates)


def _switching_states(
    random: np.random.Generator, num_trials: int, num_bins: int, bin_width: float
) -> Int[np.ndarray, "trial time"]:
    switches = random.random((num_trials, num_bins)) > np.exp(-bin_width / DWELL_SECONDS)
    jumps = switches * random.integers(1, NUM_STATES, switches.shape)
    return (random.integers(NUM_STATES, size=(num_trials, 1)) + jumps.cumsum(1)) % NUM_STATES


def _rotating_latents(
    random: np.random.Generator, num_trials: int, num_bins: int, bin_width: float
) -> Float[np.ndarray, "trial time 2"]:
    """A stationary damped rotation, held as one complex number."""
    turn = np.exp(bin_width * (2j * np.pi * ROTATION_HERTZ - 1 / DECAY_SECONDS))
    path = random.normal(size=(num_trials, num_bins, 2)) @ np.array([1, 1j])
    for time in range(1, num_bins):
        path[:, time] = turn * path[:, time - 1] + np.sqrt(1 - abs(turn) ** 2) * path[:, time]
    return np.stack([path.real, path.imag], -1)
