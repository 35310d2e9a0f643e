"""Figures. Each function draws on `ax` and returns it. Only without one is pyplot used."""

from jaxneuro.plot.activity import psth, raster, states, trajectories
from jaxneuro.plot.fits import eigenvalues, filters, scores, traces
from jaxneuro.plot.probabilities import counts, prior_and_posterior

__all__ = [
    "counts",
    "eigenvalues",
    "filters",
    "prior_and_posterior",
    "psth",
    "raster",
    "scores",
    "states",
    "traces",
    "trajectories",
]
