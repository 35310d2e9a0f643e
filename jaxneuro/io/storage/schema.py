"""Every kind of thing that a file can hold, and its fields.

These names are the file format, so they stay when a class is renamed or moved. A stored field that
differs from its attribute is written `stored=attribute`. Any other change to this table needs a new
format and a step in `migrations.py`.
"""

from typing import NamedTuple

from jaxneuro.features import bases, curves, design, groups, terms
from jaxneuro.latents.readout import KnownEffects
from jaxneuro.likelihoods import FAMILIES
from jaxneuro.models.ensemble import Ensemble
from jaxneuro.models.gamma_poisson import GammaPoisson, GammaPoissonParams
from jaxneuro.models.glm import priors
from jaxneuro.models.glm.model import GLM
from jaxneuro.models.glm.params import GLMParams
from jaxneuro.models.gpfa.model import GPFA
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.models.lfads import network
from jaxneuro.models.lfads.model import LFADS
from jaxneuro.models.lfads.params import LFADSParams, Scales
from jaxneuro.models.plds.model import PLDS
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.models.states.hmm import HMMParams, PoissonHMM
from jaxneuro.models.states.mixture import MixtureParams, PoissonMixture
from jaxneuro.solvers.protocol import State
from jaxneuro.solvers.result import Fit
from jaxneuro.solvers.stochastic_gradient import Trainer


class Kind(NamedTuple):
    type: type
    fields: str

    @property
    def attributes(self) -> dict[str, str]:
        """By stored name."""
        return {each.partition("=")[0]: each.rpartition("=")[2] for each in self.fields.split()}


_FROZEN = "frozen frozen_bin_width"
_LATENT = f"{_FROZEN} covariates time_locked"
_STATES = f"{_LATENT} num_states concentration rate"
_CONTINUOUS = f"{_LATENT} num_latents family loading_scale"
_EFFECTS = "covariate_weights time_locked_mean input_mean"
_UNITS = "bin_width input_origin"
_READOUT = f"{_UNITS} {_EFFECTS} loadings offset dispersion noise"

KINDS = {
    "fit": Kind(Fit, "params objective trace num_steps status diagnostics checkpoint"),
    "fit/checkpoint": Kind(State, "params posterior optimizer cache"),
    "fit/trainer": Kind(
        Trainer, "moments key_data step due best best_step num_skipped fingerprint"
    ),
    "ensemble": Kind(Ensemble, "member"),
    "known_effects": Kind(KnownEffects, _EFFECTS),
    "gamma_poisson": Kind(GammaPoisson, f"{_FROZEN} concentration rate"),
    "gamma_poisson/params": Kind(GammaPoissonParams, "bin_width rates"),
    "mixture": Kind(PoissonMixture, f"{_STATES} method weights"),
    "mixture/params": Kind(MixtureParams, f"{_UNITS} {_EFFECTS} rates weights"),
    "hmm": Kind(
        PoissonHMM,
        f"{_STATES} transition_concentration stickiness allowed_transitions allowed_initial",
    ),
    "hmm/params": Kind(HMMParams, f"{_UNITS} {_EFFECTS} rates initial transitions"),
    "glm": Kind(GLM, f"{_FROZEN} prior link family groups history coupling sources"),
    "glm/params": Kind(
        GLMParams, f"{_UNITS} weights bias dispersion noise mean_counts input_bounds"
    ),
    "gpfa": Kind(GPFA, f"{_CONTINUOUS} variance_floor"),
    "gpfa/params": Kind(
        GPFAParams, f"{_READOUT} timescales readout_weights readout_bias readout_effects"
    ),
    "plds": Kind(PLDS, f"{_CONTINUOUS} method stability"),
    "plds/params": Kind(
        PLDSParams,
        f"{_READOUT} dynamics dynamics_noise initial_mean initial_covariance input_weights",
    ),
    "lfads": Kind(
        LFADS,
        "num_factors family covariates num_inferred_inputs encoder_size controller_size "
        "generator_size window batch_size num_samples optimizer num_steps learning_rate "
        "weight_decay ramp patience initial_kl_weight input_kl_weight l2_weight dropout "
        "coordinated_dropout neuron_dropout",
    ),
    "lfads/params": Kind(LFADSParams, f"{_UNITS} network scales window family covariates"),
    "lfads/scales": Kind(Scales, "mean_counts gains spread input_mean input_gains"),
    "lfads/network": Kind(
        network.Network,
        "forward_encoder backward_encoder to_initial_state initial_mean controller generator "
        "raw_factor_weights readout covariate_weights log_dispersion",
    ),
    "lfads/controller": Kind(
        network.Controller, "cell feedback to_input injection log_timescale log_variance"
    ),
    "lfads/gru": Kind(network.GRU, "project recurrent"),
    "lfads/linear": Kind(network.Linear, "weights bias"),
    "prior/ridge": Kind(priors.Ridge, "precision"),
    "prior/weak_ridge": Kind(priors.WeakRidge, "deviation"),
    "prior/smooth": Kind(priors.Smooth, "precision order cyclic"),
    "prior/lasso": Kind(priors.Lasso, "strength"),
    "prior/group_lasso": Kind(priors.GroupLasso, "strength"),
    "prior/distribution": Kind(priors.Distribution, "distribution"),
    "basis/raised_cosine": Kind(bases.RaisedCosine, "num_functions bounds stretch"),
    "basis/b_spline": Kind(bases.BSpline, "num_functions bounds degree"),
    "basis/cyclic": Kind(bases.Cyclic, "num_functions bounds period"),
    "term/covariate": Kind(terms.Covariate, "values lag"),
    "term/tuning": Kind(terms.Tuning, "values basis lag"),
    "term/filter": Kind(terms.Filter, "values lags"),
    "term/events": Kind(terms.Events, "values lags per_bin"),
    "design": Kind(design.Design, "names parts"),
    "design/group": Kind(groups.FeatureGroup, "term bin_width stand_in mean offset scale origin"),
    "curve": Kind(curves.Curve, "points values standard_error lower upper"),
} | {f"family/{name}": Kind(type(each), "bin_width link") for name, each in FAMILIES.items()}
