"""Poisson neurons with known truth. A seed gives the same data on every device and precision.

Durations are the seconds that each trial lasts.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxneuro.data.arrays import trials
from jaxneuro.data.checks import checked_bin_width
from jaxneuro.data.times import as_time
from jaxneuro.data.trials import Trials

NUM_STATES = 3
DWELL_SECONDS = 0.4
ROTATION_HERTZ = 1.2
DECAY_SECONDS = 1.5
LORENZ_TIME_PER_SECOND = 2.4


class Simulation(NamedTuple):
    """Simulated counts, and the truth behind them. Rates are in spikes per second."""

    data: Trials
    states: Int[np.ndarray, "trial time"] | None
    latents: Float[np.ndarray, "trial time latent"] | None
    rates: Float[np.ndarray, "trial time neuron"]


class LNPSimulation(NamedTuple):
    """`data.inputs` holds the stimulus at each lag, and `weights` and `bias` are a GLM's."""

    data: Trials
    stimulus: Float[np.ndarray, "trial time"]
    weights: Float[np.ndarray, "lag neuron"]
    bias: Float[np.ndarray, " neuron"]
    rates: Float[np.ndarray, "trial time neuron"]


def simulated_population(
    *,
    seed: int = 0,
    num_trials: int = 150,
    num_neurons: int = 48,
    duration: float = 1.5,
    bin_width: float = 0.02,
) -> Simulation:
    """Neurons driven by both switching states and smooth latent dynamics.

        log rate = baseline + pattern[state] + loadings · latents

    Three states switch as a Markov chain, and two latents of unit variance rotate and drift. No
    model of the library matches this exactly, and each has something to find.
    """
    bin_width = checked_bin_width(bin_width)
    random, shape = np.random.default_rng(seed), (num_trials, _num_bins(duration, bin_width))
    baselines = random.normal(np.log(9), 0.4, num_neurons)
    patterns = random.normal(0, 0.6, (NUM_STATES, num_neurons))
    loadings = random.normal(0, 0.3, (2, num_neurons))

    switches = random.random(shape) > np.exp(-bin_width / DWELL_SECONDS)
    jumps = switches * random.integers(1, NUM_STATES, shape)
    states = (random.integers(NUM_STATES, size=(num_trials, 1)) + jumps.cumsum(1)) % NUM_STATES
    latents = _rotation(random.normal(size=(*shape, 2)) @ np.array([1, 1j]), bin_width)
    rates = np.exp(baselines + patterns[states] + latents @ loadings)
    return Simulation(_spiking(random, rates, bin_width), states, latents, rates)


def up_down(
    *,
    seed: int = 0,
    num_trials: int = 1,
    num_neurons: int = 20,
    duration: float = 60.0,
    bin_width: float = 0.02,
) -> Simulation:
    """A Markov chain between DOWN (0) and UP (1), which last 0.2 s and 0.5 s on average.

    Neurons fire at about 12 spikes per second in UP, and at a tenth of that in DOWN.
    """
    bin_width = checked_bin_width(bin_width)
    random, num_bins = np.random.default_rng(seed), _num_bins(duration, bin_width)
    up_rates = np.exp(random.normal(np.log(12), 0.5, num_neurons))
    # At exponential intervals the state is drawn afresh from its stationary distribution.
    redrawn = random.random((num_trials, num_bins)) > np.exp(-bin_width * (1 / 0.2 + 1 / 0.5))
    latest = np.maximum.accumulate(redrawn * np.arange(num_bins), 1)
    states = np.take_along_axis(random.random(redrawn.shape) < 0.5 / 0.7, latest, 1).astype(int)
    rates = np.stack([up_rates / 10, up_rates])[states]
    return Simulation(_spiking(random, rates, bin_width), states, None, rates)


def lnp(
    *,
    seed: int = 0,
    num_trials: int = 1,
    num_neurons: int = 4,
    duration: float = 200.0,
    bin_width: float = 0.01,
    num_lags: int = 20,
) -> LNPSimulation:
    """Biphasic filters of white noise, through an exponential. Lag 0 is the bin itself."""
    bin_width = checked_bin_width(bin_width)
    random, num_bins = np.random.default_rng(seed), _num_bins(duration, bin_width)
    phases = np.arange(num_lags)[:, None] / num_lags * random.uniform(8, 14, num_neurons)
    weights = np.sin(phases + 0.2) * np.exp(-phases / 3)
    weights *= random.choice([-0.8, 0.8], num_neurons) / np.linalg.norm(weights, axis=0)
    bias = random.normal(np.log(15), 0.3, num_neurons)
    noise = random.normal(size=(num_trials, num_bins + num_lags - 1))
    lagged = np.lib.stride_tricks.sliding_window_view(noise, num_lags, 1)[..., ::-1]
    rates = np.exp(lagged @ weights + bias)
    data = _spiking(random, rates, bin_width, inputs=lagged)
    return LNPSimulation(data, lagged[..., 0], weights, bias, rates)


def rotating_latents(
    *,
    seed: int = 0,
    num_trials: int = 120,
    num_neurons: int = 40,
    duration: float = 1.0,
    bin_width: float = 0.02,
    num_conditions: int = 4,
) -> Simulation:
    """Two latents that turn at 1.2 Hz and decay in 1.5 s, under noise, through an exponential.

    Each condition starts at its own phase. `data.trial_info["condition"]` holds them.
    """
    bin_width = checked_bin_width(bin_width)
    random, num_bins = np.random.default_rng(seed), _num_bins(duration, bin_width)
    baselines = random.normal(np.log(12), 0.4, num_neurons)
    loadings = random.normal(0, 0.4, (2, num_neurons))
    conditions = np.arange(num_trials) % num_conditions
    pushes = 0.4 * random.normal(size=(num_trials, num_bins, 2)) @ np.array([1, 1j])
    pushes[:, 0] = pushes[:, 0] / 2 + 2 * np.exp(2j * np.pi * conditions / num_conditions)
    latents = _rotation(pushes, bin_width)
    rates = np.exp(baselines + latents @ loadings)
    data = _spiking(random, rates, bin_width, trial_info={"condition": conditions})
    return Simulation(data, None, latents, rates)


def lorenz(
    *,
    seed: int = 0,
    num_trials: int = 600,
    num_neurons: int = 30,
    duration: float = 1.0,
    bin_width: float = 0.01,
) -> Simulation:
    """The Lorenz system (σ = 10, ρ = 28, β = 8/3), 2.4 of whose time units pass each second.

        log rate = log 5 + loadings · latents,    loadings ~ Normal(0, 0.6²)

    Every trial starts at its own point of the attractor. Latents are x, y and z, standardised.
    """
    from scipy.integrate import solve_ivp

    def velocity(time: float, flat: np.ndarray) -> np.ndarray:
        x, y, z = flat.reshape(3, -1)
        return np.concatenate([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    bin_width = checked_bin_width(bin_width)
    random, num_bins = np.random.default_rng(seed), _num_bins(duration, bin_width)
    loadings = random.normal(0, 0.6, (3, num_neurons))
    starts = random.normal([[0], [0], [24]], 8, (3, num_trials)).ravel()
    times = 5 + LORENZ_TIME_PER_SECOND * bin_width * np.arange(num_bins)  # After it has settled.
    paths = solve_ivp(velocity, (0, times[-1]), starts, t_eval=times, rtol=1e-7, atol=1e-7).y
    latents = (np.moveaxis(paths.reshape(3, num_trials, -1), 0, -1) - [0, 0, 23.5]) / [7.9, 9, 8.6]
    rates = 5 * np.exp(latents @ loadings)
    return Simulation(_spiking(random, rates, bin_width), None, latents, rates)


def _num_bins(duration: float, bin_width: float) -> int:
    duration = as_time("duration", duration)
    num_bins = int(round(duration / bin_width, 6))
    if num_bins < 1:
        raise ValueError(
            f"bin_width is {bin_width:g} s, longer than the simulated trials of {duration:g} s. "
            "Give a shorter one, in seconds."
        )
    return num_bins


def _spiking(random: np.random.Generator, rates: np.ndarray, width: float, **more: Any) -> Trials:
    return trials(random.poisson(rates * width), bin_width=width, **more)


def _rotation(pushes: np.ndarray, bin_width: float) -> Float[np.ndarray, "trial time 2"]:
    """A damped rotation, held as one complex number. Pushes of one variance keep it stationary."""
    turn = np.exp(bin_width * (2j * np.pi * ROTATION_HERTZ - 1 / DECAY_SECONDS))
    path = pushes.copy()
    for time in range(1, path.shape[1]):
        path[:, time] = turn * path[:, time - 1] + np.sqrt(1 - abs(turn) ** 2) * path[:, time]
    return np.stack([path.real, path.imag], -1)
