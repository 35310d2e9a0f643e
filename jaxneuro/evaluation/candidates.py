"""The models that `compare` knows by name. To add one, add its entry to `CANDIDATES`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.held_out import hold_out
from jaxneuro.evaluation.ridge_search import validated_ridge
from jaxneuro.features.bases import RaisedCosine
from jaxneuro.models.gamma_poisson import GammaPoisson
from jaxneuro.models.glm.model import GLM
from jaxneuro.models.gpfa.model import GPFA
from jaxneuro.models.lfads.model import LFADS
from jaxneuro.models.plds.model import PLDS
from jaxneuro.models.protocol import Model
from jaxneuro.models.states.hmm import PoissonHMM
from jaxneuro.models.states.mixture import PoissonMixture


@dataclass(frozen=True)
class Candidate:
    """How to enter a model in a comparison.

    Attributes:
        model_class: Its name is accepted in place of the entry's.
        settings: Constructor arguments, given the training data.
        num_restarts: More than 1 where the objective has poor local optima.
        tol: In place of the model's own, where its score is settled long before its weights are.
        shows: The field of the posterior that the figure draws, if any.
    """

    model_class: Callable[..., Model]
    settings: Callable[[Trials], dict[str, Any]] = field(default=lambda train: {})
    num_restarts: int = 1
    tol: float | None = None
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
    settings: dict[str, Any] = {
        "coupling": RaisedCosine(3, (width, max(0.3, 4 * width)), stretch=3),
        "sources": np.asarray(hold_out(train)[0].observed).any((0, 1)),
    }
    return settings | {"prior": validated_ridge(GLM({}, **settings), train)}


BASELINE = "gamma_poisson"
CANDIDATES = {
    BASELINE: Candidate(GammaPoisson),
    "mixture": Candidate(PoissonMixture, _states, num_restarts=4, shows="probabilities"),
    "hmm": Candidate(PoissonHMM, _states, num_restarts=4, shows="probabilities"),
    "glm": Candidate(GLM, _coupling, tol=1e-6),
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
    return replace(entry, model_class=lambda: model, settings=lambda train: {}, tol=None)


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
