"""Fast, differentiable probabilistic models of neural spike trains."""

from jaxneuro.data.arrays import trials
from jaxneuro.data.trials import Trials

__all__ = [
    "Trials",
    "trials",
]
