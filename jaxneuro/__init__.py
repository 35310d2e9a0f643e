"""Fast, differentiable probabilistic models of neural spike trains."""

from jaxneuro.data import datasets
from jaxneuro.data.arrays import trials
from jaxneuro.data.readers import read_spikes
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.trains import spikes
from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.scores import bits_per_spike
from jaxneuro.evaluation.splits import folds, split

__all__ = [
    "Spikes",
    "Trials",
    "bits_per_spike",
    "datasets",
    "folds",
    "read_spikes",
    "spikes",
    "split",
    "trials",
]
