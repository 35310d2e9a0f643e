"""Data to try the models on: simulations with their ground truth, and public recordings."""

from jaxneuro.datasets.recordings import Reaching, mc_maze, mc_maze_small, stevenson_m1
from jaxneuro.datasets.simulators import (
    LNPSimulation,
    Simulation,
    lnp,
    lorenz,
    rotating_latents,
    simulated_population,
    up_down,
)

__all__ = [
    "LNPSimulation",
    "Reaching",
    "Simulation",
    "lnp",
    "lorenz",
    "mc_maze",
    "mc_maze_small",
    "rotating_latents",
    "simulated_population",
    "stevenson_m1",
    "up_down",
]
