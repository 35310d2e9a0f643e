"""Distributions of counts and of rates."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import stats

from jaxneuro.data.trials import Trials
from jaxneuro.models.gamma_poisson import GammaPoisson, spikes_and_seconds
from jaxneuro.plot import style
from jaxneuro.plot.style import BLUE, ORANGE, RULE


def counts(
    data: Trials,
    expected: Any = None,
    *,
    weights: Any = None,
    neuron: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """One neuron's histogram of counts, against the Poisson mixture that a fit implies.

    Args:
        expected: Counts in a fully exposed bin: `model.predict`'s `(trial, time, neuron)`, or
            `(state, neuron)` with the states' `weights`. A mixture's parameters give both.
    """
    ax, neuron = style.axes_or_new(ax), style.one_neuron(neuron, data.num_neurons)
    exposure = np.asarray(data.exposure[..., neuron])
    seen = exposure > 0
    shares = np.bincount(np.asarray(data.counts)[seen, neuron].astype(int), minlength=4)
    values = np.arange(len(shares))
    entries: dict = {
        "Data": ax.bar(values, shares / max(int(seen.sum()), 1), color=RULE, alpha=0.5)
    }
    if hasattr(expected, "rates"):
        expected, weights = expected.rates * data.bin_width, getattr(expected, "weights", weights)
    if np.ndim(expected) == 3:
        means = style.expected_counts(expected, data, neuron)[seen, None]
    elif expected is not None:
        if np.atleast_2d(expected).shape[1] != data.num_neurons:
            raise ValueError(
                f"expected has shape {np.shape(expected)}, but data has {data.num_neurons} neurons."
            )
        means = exposure[seen, None] * np.atleast_2d(expected)[:, neuron]
        if weights is None and means.shape[1] > 1:
            raise ValueError("expected has several states. Give the share of each as weights=.")
    if expected is not None and seen.any():
        pmf = [
            np.average(stats.poisson.pmf(value, means).mean(0), weights=weights) for value in values
        ]
        (entries["Model"],) = ax.plot(values, pmf, "o-", color=ORANGE, markersize=4, linewidth=1)
        style.legend(ax, entries)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=f"Spikes in a bin of {data.bin_width:g} s", ylabel="Probability")
    style.name_unit(ax, data, neuron)
    return ax


def prior_and_posterior(
    model: GammaPoisson, data: Trials, *, neuron: int = 0, ax: Axes | None = None
) -> Axes:
    """The densities of one neuron's rate before and after the data, and its mean rate in them."""
    ax, neuron = style.axes_or_new(ax), style.one_neuron(neuron, data.num_neurons)
    shape, rate, spikes, seconds = (
        float(np.broadcast_to(each, data.num_neurons)[neuron])
        for each in (model.concentration, model.rate, *spikes_and_seconds(data))
    )
    posterior = stats.gamma(shape + spikes, scale=1 / (rate + seconds))
    low, high = posterior.ppf([1e-4, 1 - 1e-4])
    # A vague prior reaches far beyond the data, and would squeeze the posterior to a line.
    reach = np.clip(stats.gamma.ppf(0.99, shape) / max(rate, 1e-30), 1.2 * high, 3 * high)
    grid = np.sort(np.r_[np.linspace(0, reach, 300)[1:], np.linspace(low, high, 200)])
    entries: dict = {}
    if rate > 0:
        (entries["Prior"],) = ax.plot(
            grid, stats.gamma.pdf(grid, shape, scale=1 / rate), color=RULE
        )
    (entries["Posterior"],) = ax.plot(grid, posterior.pdf(grid), color=BLUE)
    if seconds > 0:
        entries["Spikes / time"] = ax.axvline(spikes / seconds, color=ORANGE, linestyle=":")
    style.legend(ax, entries)
    ax.set(
        xlabel="Rate (spikes/s)", ylabel="Density (per spike/s)", xlim=(0, reach), ylim=(0, None)
    )
    style.name_unit(ax, data, neuron)
    return ax
