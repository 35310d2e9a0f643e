"""Refuse PLDS parameters that cannot work, before anything compiles."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import is_traced

_AXES = {
    "dynamics": ("latent", "latent"),
    "dynamics_noise": ("latent", "latent"),
    "loadings": ("neuron", "latent"),
    "offset": ("neuron",),
    "initial_mean": ("latent",),
    "initial_covariance": ("latent", "latent"),
    "input_weights": ("latent", "feature"),
    "input_mean": ("feature",),
}


def check_names(frozen: Any) -> None:
    if not isinstance(frozen, Mapping):
        raise TypeError(
            f"frozen must map parameter names to values, but is {frozen!r}. "
            'To take the values from a fit, use model.freeze(fit.params, "dynamics").'
        )
    if unknown := [name for name in frozen if name not in _AXES]:
        raise ValueError(f"Cannot freeze {unknown[0]!r}. The parameters are {', '.join(_AXES)}.")


def check_arrays(owner: str, arrays: Mapping[str, Any], num_latents: int, data: Trials) -> None:
    """Shapes, and for concrete covariances, that they are positive definite."""
    sizes = {"latent": num_latents, "neuron": data.num_neurons}
    sizes["feature"] = 0 if data.inputs is None else data.inputs.shape[-1]
    for name in (name for name in _AXES if name in arrays):
        values, shape = arrays[name], tuple(sizes[axis] for axis in _AXES[name])
        if name.startswith("input_") and values.shape == (*shape[:-1], 0):
            continue
        if values.shape != shape:
            mend = "From a batch of restarts, take one fit with jn.best."
            if name.startswith("input_"):
                mend = "Give the data the inputs of the fit, with data.with_inputs."
            raise ValueError(
                f"{name} in {owner} has shape {values.shape}, but the model and the data need "
                f"({', '.join(_AXES[name])}) = {shape}. {mend}"
            )
        if name in ("dynamics_noise", "initial_covariance") and not is_traced(values):
            host = np.asarray(values, float)
            if np.isfinite(host).all() and np.linalg.eigvalsh(host)[0] <= 0:
                raise ValueError(f"{name} in {owner} is not positive definite.")
