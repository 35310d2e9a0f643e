"""Bring what an earlier release saved up to today's format, with the same predictions."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from jaxneuro.features import bases
from jaxneuro.features.terms import ON_GRID

_EMPTY: dict[str, Any] = {"tuple": []}
_FROZEN: dict[str, Any] = {"frozen": {"dict": {}}, "frozen_bin_width": None}
_LATENT = _FROZEN | {"covariates": False, "time_locked": False}
_EFFECTS = {"input_origin": _EMPTY} | dict.fromkeys(
    ["covariate_weights", "time_locked_mean", "input_mean"]
)

# Format 1 went by class names. Each has its kind in format 2, and the fields that it has gained.
_CLASSES_OF_1: dict[str, tuple[str, dict[str, Any]]] = {
    "Fit": ("fit", {}),
    "State": ("fit/checkpoint", {}),
    "Trainer": ("fit/trainer", {}),
    "Ensemble": ("ensemble", {}),
    "GammaPoisson": ("gamma_poisson", _FROZEN),
    "GammaPoissonParams": ("gamma_poisson/params", {}),
    "PoissonMixture": ("mixture", _LATENT),
    "MixtureParams": ("mixture/params", _EFFECTS),
    "PoissonHMM": ("hmm", _LATENT),
    "HMMParams": ("hmm/params", _EFFECTS),
    "GLM": ("glm", _FROZEN),
    "GLMParams": ("glm/params", {"input_origin": _EMPTY, "input_bounds": None, "noise": None}),
    "GPFA": ("gpfa", _LATENT | {"family": "gaussian"}),
    "GPFAParams": ("gpfa/params", _EFFECTS | {"dispersion": None, "readout_effects": None}),
    "PLDS": ("plds", _LATENT | {"family": "poisson"}),
    "PLDSParams": ("plds/params", _EFFECTS | {"dispersion": None, "noise": None}),
    "LFADS": ("lfads", {"family": "poisson", "covariates": False}),
    "LFADSParams": (
        "lfads/params",
        {"input_origin": _EMPTY, "family": "poisson", "covariates": _EMPTY},
    ),
    "Scales": ("lfads/scales", {}),
    "Network": ("lfads/network", {"covariate_weights": None, "log_dispersion": None}),
    "Controller": ("lfads/controller", {}),
    "GRU": ("lfads/gru", {}),
    "Linear": ("lfads/linear", {}),
    "Ridge": ("prior/ridge", {}),
    "Smooth": ("prior/smooth", {}),
    "Lasso": ("prior/lasso", {}),
    "GroupLasso": ("prior/group_lasso", {}),
    "Distribution": ("prior/distribution", {}),
    "RaisedCosine": ("basis/raised_cosine", {}),
    "BSpline": ("basis/b_spline", {}),
    "Cyclic": ("basis/cyclic", {}),
    "Curve": ("curve", {}),
}


def from_format_1(header: dict[str, Any], arrays: MutableMapping[str, np.ndarray]) -> None:
    """Changes both in place."""
    nodes = [node for node in _objects(header) if node["class"] in _CLASSES_OF_1]
    widths = [node["fields"]["bin_width"] for node in nodes if node["class"] == "GLMParams"]

    def added(values: np.ndarray) -> dict[str, str]:
        arrays[name := f"migrated {len(arrays)}"] = values
        return {"array": name}

    for node in nodes:
        name, fields = node.pop("class"), node["fields"]
        if name == "GPFA":
            fields["loading_scale"] = added(
                np.ones((), arrays[fields["variance_floor"]["array"]].dtype)
            )
        elif name == "PLDSParams":
            weights = arrays[fields["input_weights"]["array"]]
            fields["input_mean"] = added(np.zeros_like(weights[..., 0, :]))
        elif name == "GLM" and widths:
            for setting in ("history", "coupling"):
                if (filters := _with_every_lag(fields[setting], widths[0])) is not None:
                    fields[setting] = added(filters)
        node["kind"], gained = _CLASSES_OF_1[name]
        node["fields"] = gained | fields


def _with_every_lag(node: Any, bin_width: float) -> np.ndarray | None:
    """Format 1 read a basis from one bin back, whatever its bounds. None if that is the same."""
    kinds = {"RaisedCosine": bases.RaisedCosine, "BSpline": bases.BSpline}
    if node is None or node.get("class") not in kinds:
        return None
    low, high = node["fields"]["bounds"]["tuple"]
    num_lags = int(high / bin_width + 1e-6)
    if low / bin_width - ON_GRID <= 1 and num_lags == int(high / bin_width + ON_GRID):
        return None
    basis = kinds[node["class"]](**node["fields"] | {"bounds": (low, high)})
    return basis(bin_width * np.arange(1, num_lags + 1))


def _objects(node: Any) -> Any:
    """Every instance of a class under this node."""
    if isinstance(node, dict) and isinstance(node.get("class"), str) and "fields" in node:
        yield node
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    for child in children:
        yield from _objects(child)
