"""The models that `compare` knows by name. To add one, add its entry to `CANDIDATES`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np

from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.cross_validation import fit_best, was_interrupted
from jaxneuro.evaluation.held_out import held_out_score, hold_out
from jaxneuro.evaluation.splits import split
from jaxneuro.features.bases import RaisedCosine
from jaxneuro.models.gamma_poisson import GammaPoisson
from jaxneuro.models.glm.model import GLM
from jaxneuro.models.glm.placement import as_priors
from jaxneuro.models.glm.priors import Ridge
from jaxneuro.models.gpfa.model import GPFA
from jaxneuro.models.lfads.model import LFADS
from jaxneuro.models.plds.model import PLDS
from jaxneuro.models.protocol import Model
from jaxneuro.models.states.hmm import PoissonHMM
from jaxneuro.models.states.mixture import PoissonMixture
from jaxneuro.numerics.tracing import as_float


@dataclass(frozen=True)
class Candidate:
    """How to enter a model in a comparison.

    Attributes:
        model_class: Its name is accepted in place of the entry's.
        settings: Constructor arguments, given the training data.
        num_restarts: More than 1 where the objective has poor local optima.
        shows: The field of the posterior that the figure draws, if any.
    """

    model_class: Callable[..., Model]
    settings: Callable[[Trials], dict[str, Any]] = field(default=lambda train: {})
    num_restarts: int = 1
    shows: Literal["probabilities", "mean"] | None = None


def _states(train: Trials) -> dict[str, Any]:
    """Eight states, or fewer where so few neurons could not tell eight apart."""
    return {"num_states": min(8, train.num_neurons + 1)}


def _latents(train: Trials) -> dict[str, Any]:
    """One latent for every eight neurons, from two to sixteen."""
    return {"num_latents": min(max(train.num_neurons // 8, 2), 16, train.num_neurons)}


def _network(train: Trials) -> dict[str, Any]:
    """Half the default schedule, which gets nearly all of the score."""
    return {"num_steps": 2000}


def _coupling(train: Trials) -> dict[str, Any]:
    """Filters over the units that stay visible. A lone unit does, and so gets its own history."""
    width = train.bin_width
    settings = {
        "coupling": RaisedCosine(3, (width, max(0.3, 4 * width)), stretch=3),
        "sources": np.asarray(hold_out(train)[0].observed).any((0, 1)),
    }
    return settings | {"prior": _validated_ridge(settings, train)}


def _validated_ridge(settings: dict[str, Any], data: Trials) -> Ridge:
    """Weaken the ridge until co-smoothing on a fifth of the data has passed its peak.

    The best precision depends on the rates, the bin width and the number of sources.
    """
    train, validation = split(data, test_fraction=0.2)
    visible, scored = hold_out(validation)
    ridges = [Ridge(as_float(precision)) for precision in np.logspace(6, 0, 13)]
    if not np.asarray(scored.counts).any():
        return ridges[0]
    fit, scores = None, []
    for ridge in ridges:
        model = GLM(as_priors(ridge), **settings)
        fit = fit_best(model, train, key=jax.random.key(0), num_restarts=1, init=fit, tol=1e-6)
        if was_interrupted(fit):
            raise KeyboardInterrupt
        scores.append(float(held_out_score(model, fit.params, visible, scored)))
        if scores[-1] < max(scores) - 1e-3:
            break
    return ridges[np.argmax(scores)]


BASELINE = "gamma_poisson"
CANDIDATES = {
    BASELINE: Candidate(GammaPoisson),
    "mixture": Candidate(PoissonMixture, _states, num_restarts=4, shows="probabilities"),
    "hmm": Candidate(PoissonHMM, _states, num_restarts=4, shows="probabilities"),
    "glm": Candidate(GLM, _coupling),
    "gpfa": Candidate(GPFA, _latents, shows="mean"),
    "plds": Candidate(PLDS, _latents, shows="mean"),
    "lfads": Candidate(LFADS, _network, shows="mean"),
}

type Models = str | Iterable[str] | Mapping[str, Model] | None


def choose_candidates(models: Models) -> dict[str, Candidate]:
    """The entries asked for, after the constant-rate baseline."""
    if isinstance(models, Mapping):
        chosen = {name: _entry_for(model) for name, model in models.items()}
    else:
        asked = [models] if isinstance(models, str) else CANDIDATES if models is None else models
        chosen = {name: CANDIDATES[name] for name in map(_table_name, asked)}
    return {BASELINE: CANDIDATES[BASELINE]} | chosen


def _entry_for(model: Model) -> Candidate:
    """The user's own model, treated as the table treats others of its class."""
    entries = (entry for entry in CANDIDATES.values() if entry.model_class is type(model))
    entry = next(entries, Candidate(type(model)))
    return replace(entry, model_class=lambda: model, settings=lambda train: {})


def _table_name(asked: str) -> str:
    if not isinstance(asked, str):
        raise TypeError(
            f"models holds a {type(asked).__name__}, not a name. "
            "To compare your own models, name them in a dict: models={'mine': model}."
        )
    for name, entry in CANDIDATES.items():
        if _letters(asked) in (_letters(name), _letters(entry.model_class.__name__)):
            return name
    raise ValueError(f"There is no model called {asked!r}. Choose from {', '.join(CANDIDATES)}.")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
