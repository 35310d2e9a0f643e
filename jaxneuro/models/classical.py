"""What the classical models share: parameters that can be frozen, and known effects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxneuro.data.checks import check_at_least
from jaxneuro.data.times import as_time
from jaxneuro.data.trials import Trials
from jaxneuro.latents.readout import (
    Columns,
    Regressors,
    as_columns,
    centered_inputs,
    covariate_mask,
)
from jaxneuro.likelihoods import Likelihood
from jaxneuro.models.checks import Axes, check_arrays, check_domains, check_fitted_size
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.moments import weighted_mean
from jaxneuro.numerics.tracing import as_float

KNOWN_EFFECTS = {
    "covariate_weights": Axes("neuron feature"),
    "time_locked_mean": Axes("time neuron"),
    "input_mean": Axes("feature"),
}
DISPERSIONS = {"dispersion": Axes("neuron", "positive"), "noise": Axes("neuron", "positive")}
FAR_FROM_ZERO = (
    "A frozen bias, offset or rate belongs to certain inputs, and these are too far from zero to "
    "say which. Subtract a reference value from them."
)
_IN_SECONDS = {"rates", "timescales"}  # Any other parameter may depend on the bin width.
_TIME_LOCKED_SECONDS = 0.05


def _as_arrays(frozen: Mapping[str, ArrayLike]) -> dict[str, Array]:
    if not isinstance(frozen, Mapping):
        raise TypeError(
            f"frozen must map parameter names to values, but is {frozen!r}. "
            'To take the values from a fit, use model.freeze(fit.params, "name").'
        )
    return {name: as_float(values) for name, values in frozen.items()}


def _as_timescale(time_locked: Any) -> bool | float:
    """Never True, which would equal 1.0 and so share its compiled programs."""
    if isinstance(time_locked, bool | np.bool_):
        return _TIME_LOCKED_SECONDS if time_locked else False
    seconds = as_time("time_locked", time_locked)
    check_at_least("time_locked", seconds, 0, strictly=True)
    return float(seconds)


class ClassicalModel(Model):
    """A model whose parameters are named arrays, any of which a fit can be told to leave."""

    frozen: dict[str, Any] = eqx.field(converter=_as_arrays, default_factory=dict, kw_only=True)
    frozen_bin_width: float | None = eqx.field(static=True, default=None, kw_only=True)

    parameters: ClassVar[dict[str, Axes]]

    def __check_init__(self) -> None:
        self._check_names(self.frozen)
        check_domains("frozen", self.frozen, self.parameters)

    def freeze(self, params: Any, *names: str) -> Self:
        """This model, with the named parameters held at their values in `params`."""
        self._check_names(names)
        values: dict[str, Any] = {name: getattr(params, name, None) for name in names}
        if missing := [name for name in names if values[name] is None]:
            raise ValueError(f"params is a {type(params).__name__}, and has no {missing[0]}.")
        width = params.bin_width if {*names} - _IN_SECONDS else self.frozen_bin_width
        return replace(self, frozen=self.frozen | values, frozen_bin_width=width)

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        if self.frozen_bin_width not in (None, data.bin_width):
            raise ValueError(
                f"data has bin_width {data.bin_width}, but the frozen parameters were fitted at "
                f"{self.frozen_bin_width}. Bin the data at that width."
            )
        sizes = self._sizes(data)
        if params is not None:
            check_arrays("params", vars(params), self.parameters, sizes)
        check_arrays("frozen", self.frozen, self.parameters, sizes)

    def check_params(self, params: Any) -> None:
        super().check_params(params)
        for name, needed in self._optional.items():
            if (getattr(params, name) is not None) != needed:
                raise ValueError(
                    f"This model {'needs' if needed else 'has no use for'} params.{name}."
                )
        for name, axes in self.parameters.items():
            shape = np.shape(getattr(params, name))
            for axis, size in zip(axes.names.split()[::-1], shape[::-1], strict=False):
                if hasattr(self, setting := f"num_{axis}s"):
                    check_fitted_size(setting, getattr(self, setting), size)

    def _sizes(self, data: Trials) -> dict[str, int]:
        """The length of each axis that the model or the data fix."""
        own = {axis: getattr(self, f"num_{axis}s", 0) for axis in ("state", "latent")}
        num_inputs = 0 if data.inputs is None else data.inputs.shape[-1]
        return own | {"neuron": data.num_neurons, "feature": num_inputs}

    @property
    def _optional(self) -> dict[str, bool]:
        """The parameters that depend on settings, and whether this model has each."""
        return {}

    def _check_names(self, names: Any) -> None:
        known = [name for name in self.parameters if self._optional.get(name, True)]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"Cannot freeze {unknown[0]!r}. The parameters are {', '.join(known)}."
            )


class LatentModel(ClassicalModel):
    """A classical model with latents, which explain what covariates and trial time do not."""

    covariates: Columns = eqx.field(static=True, converter=as_columns, default=False, kw_only=True)
    time_locked: bool | float = eqx.field(
        static=True, converter=_as_timescale, default=False, kw_only=True
    )

    at_input_mean: ClassVar[frozenset[str]]
    """The parameters whose meaning depends on `input_mean`."""

    @property
    def takes_inputs(self) -> bool:  # type: ignore[override]
        return bool(self.covariates)

    def freeze(self, params: Any, *names: str) -> Self:
        """This model, with the named parameters held at their values in `params`."""
        model, mean = super().freeze(params, *names), params.input_mean
        if mean is None or not mean.size or not {*self.at_input_mean, "input_mean"} & {*names}:
            return model
        if params.input_origin:
            raise ValueError(FAR_FROM_ZERO)
        return replace(model, frozen=model.frozen | {"input_mean": mean})

    def check(self, data: Trials, params: Any = None) -> None:
        if isinstance(data, Trials):
            covariate_mask(self.covariates, data)
        super().check(data, params)
        if self.takes_inputs and data.input_origin and self._holds_input_mean:
            raise ValueError(FAR_FROM_ZERO)
        if not self.time_locked:
            return
        if params is None and len(data) < 2 and "time_locked_mean" not in self.frozen:
            raise ValueError(
                "time_locked needs several trials, since in one the mean would explain everything. "
                "Cut the recording with .bin(bin_width, align=..., window=...)."
            )
        if data.labels is not None and np.ptp(data.labels.offsets) > data.bin_width / 2:
            raise ValueError(
                "time_locked counts time from each trial's first bin, but these trials start at "
                "different times from their event. Bin them with one window=(start, stop)."
            )

    @property
    def _optional(self) -> dict[str, bool]:
        return {
            "covariate_weights": bool(self.covariates),
            "time_locked_mean": bool(self.time_locked),
        }

    @property
    def _holds_input_mean(self) -> bool:
        return bool(self.frozen.keys() & {*self.at_input_mean, "input_mean"})

    def _input_mean(self, data: Trials) -> Float[Array, " feature"] | None:
        """The training mean, wherever the other parameters are free to make up for it."""
        if data.inputs is None or not self.takes_inputs:
            return None
        if self._holds_input_mean:
            return self.frozen.get("input_mean", jnp.zeros(data.inputs.shape[-1]))
        return weighted_mean(data.inputs, data.in_trial)

    def _regressors(self, data: Trials, input_mean: Array | None) -> Regressors:
        timescale = self.time_locked / data.bin_width if self.time_locked else None
        inputs = centered_inputs(data, input_mean)
        return Regressors.of(data, inputs, self.covariates, timescale, self.frozen)

    def _held(self) -> dict[str, Any]:
        """The frozen values that go into parameters as they are."""
        return {name: values for name, values in self.frozen.items() if name != "input_mean"}


def dispersion_of(likelihood: Likelihood) -> dict[str, bool]:
    """Which of `DISPERSIONS` a model in this family has."""
    return {name: name == likelihood.parameter for name in DISPERSIONS}
