"""Fast, differentiable probabilistic models of neural spike trains."""

import importlib
from typing import Any

from jaxneuro import datasets
from jaxneuro.data.arrays import trials
from jaxneuro.data.joining import concatenate
from jaxneuro.data.resampling import resample
from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.comparison import Comparison, compare
from jaxneuro.evaluation.cross_validation import CrossValidation, cross_validate
from jaxneuro.evaluation.decoding import Decoding, decode
from jaxneuro.evaluation.designs import split_design
from jaxneuro.evaluation.goodness import TimeRescaling, deviance_explained, time_rescaling
from jaxneuro.evaluation.held_out import co_smoothing
from jaxneuro.evaluation.scores import bits_per_spike
from jaxneuro.evaluation.splits import folds, split
from jaxneuro.features.bases import Basis, BSpline, Cyclic, RaisedCosine
from jaxneuro.features.curves import Curve
from jaxneuro.features.design import Design, design
from jaxneuro.features.terms import Covariate, Events, Filter, Tuning
from jaxneuro.features.triggered import spike_triggered_average
from jaxneuro.fitting.driver import fit
from jaxneuro.fitting.populations import Population, fit_population
from jaxneuro.fitting.restarts import best, fit_restarts
from jaxneuro.fitting.sharding import shard
from jaxneuro.io.readers.files import read_counts, read_spikes
from jaxneuro.io.readers.trains import spikes
from jaxneuro.io.storage.files import load, save, saved_design, saved_unit_ids
from jaxneuro.likelihoods import Likelihood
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
from jaxneuro.models.protocol import Model, Params
from jaxneuro.models.states.hmm import HMMParams, PoissonHMM
from jaxneuro.models.states.mixture import MixtureParams, PoissonMixture
from jaxneuro.solvers.em import EM
from jaxneuro.solvers.protocol import Info, Solver, State
from jaxneuro.solvers.result import ConvergenceWarning, Fit, FitError, Status
from jaxneuro.spike_times.spikes import Spikes

__all__ = [
    "EM",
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
    "Likelihood",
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
    "Solver",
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
