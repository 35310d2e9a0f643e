"""Checks of hyperparameters and parameters, which raise before anything compiles."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxneuro.data.checks import warn
from jaxneuro.data.trials import Trials
from jaxneuro.likelihoods import Likelihood
from jaxneuro.numerics.tracing import is_traced

_DOMAINS = {
    "finite": lambda values: True,
    "non-negative": lambda values: (values >= 0).all(),
    "positive": lambda values: (values > 0).all(),
    "probabilities that sum to 1": lambda values: (
        (values >= 0).all() and (abs(values.sum(-1) - 1) < 1e-4).all()
    ),
    "positive definite": lambda values: np.linalg.eigvalsh(values).min() > 0,
}


class Axes(NamedTuple):
    """A parameter's axes, as in jaxtyping, and what its values must be."""

    names: str
    domain: str = "finite"


def check_arrays(
    owner: str, arrays: Mapping[str, Any], parameters: Mapping[str, Axes], sizes: Mapping[str, int]
) -> None:
    """Shapes and, of concrete covariances, that they are positive definite."""
    for name, axes in parameters.items():
        if (values := arrays.get(name)) is None:
            continue
        names, found = axes.names.split(), np.shape(values)
        shape = tuple(sizes.get(axis, found[0] if found else 1) for axis in names)
        if found != shape and not (name.startswith("input_") and found == (*shape[:-1], 0)):
            hint = "From a batch of restarts, take one fit with jn.best."
            if len(found) == len(shape):
                of_inputs = "Give the data the inputs of the fit, with data.with_inputs."
                hint = of_inputs if "feature" in names else "Give each model its own fit."
            raise ValueError(
                f"{name} in {owner} has shape {found}, but the model and the data need "
                f"({', '.join(names)}) = {shape}. {hint}"
            )
        covariance = axes.domain == "positive definite" and eqx.is_array(values)
        if covariance and not is_traced(values) and np.isfinite(np.asarray(values)).all():
            check_domains(owner, {name: values}, parameters)


def check_domains(owner: str, arrays: Mapping[str, Any], parameters: Mapping[str, Axes]) -> None:
    """A wrong shape is left to `check_arrays`, which can say what it should be."""
    for name, values in arrays.items():
        names, domain = parameters[name].names.split(), parameters[name].domain
        lengths = set(zip(names, np.shape(values), strict=False))
        if is_traced(values) or np.ndim(values) != len(names) or len(lengths) != len({*names}):
            continue
        if not np.isfinite(host := np.asarray(values, float)).all():
            raise ValueError(f"{name} in {owner} is not finite.")
        if not _DOMAINS[domain](host):
            raise ValueError(f"{name} in {owner} is not {domain}.")


def check_family(likelihood: Likelihood, data: Trials, params: Any) -> None:
    likelihood.check(data)
    counts_in_part = not data.real_valued and data.partial_exposure is not None
    if likelihood.real_valued and counts_in_part and params is None:
        raise ValueError(
            "The Gaussian family would take the count of a partly exposed bin for a whole one's. "
            "Divide by the exposure and pass real_valued=True, or use a count family."
        )


def check_fewer_latents(num_latents: int, data: Trials) -> None:
    if num_latents > data.num_neurons:
        raise ValueError(
            f"num_latents is {num_latents}, but data has only {data.num_neurons} neurons. "
            "Use fewer latents than neurons."
        )


def check_fitted_size(name: str, size: Any, fitted: Any) -> None:
    if size != fitted:
        raise ValueError(
            f"{name} is {size}, but the parameters were fitted with {fitted}. "
            "Give each model its own fit."
        )


def warn_of_unused_inputs(num_fitted: int, data: Trials) -> None:
    if not num_fitted and data.inputs is not None and data.inputs.size:
        warn(
            "These parameters have no weights for inputs, so data.inputs is ignored. Fit afresh "
            "to data with inputs, or pass data.with_inputs(None)."
        )


def check_broadcasts(name: str, values: Array, shape: tuple[int, ...], axes: str) -> None:
    """Raise unless a hyperparameter broadcasts to `shape`."""
    sizes = zip(values.shape[::-1], shape[::-1], strict=False)
    if values.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{name} has shape {values.shape}, which does not broadcast to {axes} = {shape}."
        )
