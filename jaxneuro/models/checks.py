"""Checks of hyperparameters, which raise before anything compiles."""

from jaxtyping import Array

from jaxneuro.data.checks import warn
from jaxneuro.data.trials import Trials


def check_fewer_latents(num_latents: int, data: Trials) -> None:
    if num_latents > data.num_neurons:
        raise ValueError(
            f"num_latents is {num_latents}, but data has only {data.num_neurons} neurons. "
            "Use fewer latents than neurons."
        )


def check_fitted_size(name: str, size: int, fitted: int) -> None:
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
