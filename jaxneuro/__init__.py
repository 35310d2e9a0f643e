"""Fast, differentiable probabilistic models of neural spike trains."""

import importlib
from typing import Any

from jaxneuro.data import datasets
from jaxneuro.data.arrays import trials
from jaxneuro.data.bases import Basis, BSpline, Cyclic, RaisedCosine
from jaxneuro.data.curves import Curve
from jaxneuro.data.design import Design, design
from jaxneuro.data.operations import concatenate
from jaxneuro.data.readers.files import read_counts, read_spikes
from jaxneuro.data.resampling import resample
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.terms import Covariate, Events, Filter, Tuning
from jaxneuro.data.trains import spikes
from jaxneuro.data.trials import Trials
from jaxneuro.data.triggered import spike_triggered_average
from jaxneuro.evaluation.comparison import Comparison, compare
from jaxneuro.evaluation.cross_validation import CrossValidation, cross_validate
from jaxneuro.evaluation.decoding import Decoding, decode
from jaxneuro.evaluation.designs import split_design
from jaxneuro.evaluation.goodness import TimeRescaling, deviance_explained, time_rescaling
from jaxneuro.evaluation.held_out import co_smoothing
from jaxneuro.evaluation.scores import bits_per_spike
from jaxneuro.evaluation.splits import folds, split
from jaxneuro.fitting.driver import fit
from jaxneuro.fitting.populations import Population, fit_population
from jaxneuro.fitting.restarts import best, fit_restarts
from jaxneuro.fitting.result import ConvergenceWarning, Fit, FitError, Status
from jaxneuro.fitting.sharding import shard
from jaxneuro.models.ensemble import Ensemble
from jaxneuro.models.gamma_poisson import GammaPoisson, GammaPoissonParams
from jaxneuro.models.glm.model import GLM
from jaxneuro.models.glm.params import GLMParams
from jaxneuro.models.glm.posterior import GLMPosterior
from jaxneuro.models.glm.priors import GroupLasso, Lasso, Ridge, Smooth, WeakRidge
from jaxneuro.models.glm.simulation import RunawayError
from jaxneuro.models.gpfa.model import GPFA
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.models.lfads.model import LFADS
from jaxneuro.models.lfads.params import LFADSLatents, LFADSParams
from jaxneuro.models.plds.model import PLDS
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.models.protocol import Info, Model, Params, State
from jaxneuro.models.states.hmm import HMMParams, PoissonHMM
from jaxneuro.models.states.mixture import MixtureParams, PoissonMixture
from jaxneuro.storage.files import load, save, saved_design, saved_unit_ids

__all__ = [
    "GLM",
    "GPFA",
    "LFADS",
    "PLDS",
    "BSpline",
    "Basis",
    "Comparison",
    "ConvergenceWarning",
    "Covariate",
    "CrossValidation",
    "Curve",
    "Cyclic",
    "Decoding",
    "Design",
    "Ensemble",
    "Events",
    "Filter",
    "Fit",
    "FitError",
    "GLMParams",
    "GLMPosterior",
    "GPFAParams",
    "GammaPoisson",
    "GammaPoissonParams",
    "GroupLasso",
    "HMMParams",
    "Info",
    "LFADSLatents",
    "LFADSParams",
    "Lasso",
    "MixtureParams",
    "Model",
    "PLDSParams",
    "Params",
    "PoissonHMM",
    "PoissonMixture",
    "Population",
    "RaisedCosine",
    "Ridge",
    "RunawayError",
    "Smooth",
    "Spikes",
    "State",
    "Status",
    "TimeRescaling",
    "Trials",
    "Tuning",
    "WeakRidge",
    "best",
    "bits_per_spike",
    "co_smoothing",
    "compare",
    "concatenate",
    "cross_validate",
    "datasets",
    "decode",
    "design",
    "deviance_explained",
    "fit",
    "fit_population",
    "fit_restarts",
    "folds",
    "load",
    "read_counts",
    "read_spikes",
    "resample",
    "save",
    "saved_design",
    "saved_unit_ids",
    "shard",
    "spike_triggered_average",
    "spikes",
    "split",
    "split_design",
    "time_rescaling",
    "trials",
]


def __getattr__(name: str) -> Any:
    """`jn.plot` waits for its first use, since matplotlib is slow to import."""
    if name == "plot":
        return importlib.import_module("jaxneuro.plot")
    raise AttributeError(f"module 'jaxneuro' has no attribute {name!r}")
