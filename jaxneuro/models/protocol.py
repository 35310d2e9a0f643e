"""What every model provides."""

import abc
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, cast

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.inputs import Origin
from jaxneuro.data.times import as_time, has_time_unit
from jaxneuro.data.trials import Trials
from jaxneuro.models.printing import short_repr
from jaxneuro.numerics.programs import compiled
from jaxneuro.solvers.em import EM
from jaxneuro.solvers.protocol import Info, Solver, State


class Params(eqx.Module):
    """Parameters that remember their data's bin width and size, so that a mismatch is caught."""

    bin_width: float = eqx.field(static=True, kw_only=True, default=1.0)

    @property
    @abc.abstractmethod
    def num_neurons(self) -> int: ...

    def __repr__(self) -> str:
        return short_repr(self)


class InputParams(Params):
    """Parameters that act on inputs less `input_origin`, which is that of their training data."""

    input_origin: Origin = eqx.field(static=True, kw_only=True, default=())


def as_seen_by(params: Any, data: Trials) -> Trials:
    """The data, with inputs measured from where these parameters expect."""
    return data.with_input_origin(params.input_origin) if isinstance(params, InputParams) else data


class Model(eqx.Module):
    """A probabilistic model. Sizes are static, hyperparameters are leaves, and methods are pure.

    `init` and `step` are all that `jn.fit`, restarts and gradients need.
    """

    params_class: ClassVar[type | None] = None
    accepts_real_values: ClassVar[bool] = False
    is_encoding: ClassVar[bool] = False
    """Whether `predict` looks only at inputs and earlier bins, so a score need hide nothing."""
    takes_inputs: ClassVar[bool] = True
    """False if the model has no use for `data.inputs`, so that a fit can say so."""

    def __hash__(self) -> int:
        # `jax.jit(model.step)` hashes the model, and array leaves have no hash.
        return id(self)

    def __repr__(self) -> str:
        return short_repr(self)

    @abc.abstractmethod
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        """A starting state, drawn from the data. The key diversifies restarts."""

    @abc.abstractmethod
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One update, and the objective of the parameters passed in."""

    def log_joint(self, params: Any, latents: Any, data: Trials) -> Float[Array, ""]:
        """log p(data, latents, params), with constants. An improper prior has none."""
        raise NotImplementedError(f"{type(self).__name__} does not define log_joint.")

    def infer(self, params: Any, data: Trials, *, key: PRNGKeyArray | None = None) -> Any:
        """The posterior over the latents or, in a model with none, over the parameters."""
        raise NotImplementedError(f"{type(self).__name__} does not define infer.")

    def predict(
        self, params: Any, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        """Expected counts in a fully exposed bin, also at unobserved entries."""
        raise NotImplementedError(f"{type(self).__name__} does not define predict.")

    def sample(self, params: Any, *, key: PRNGKeyArray, like: Trials) -> tuple[Any, Trials]:
        """Latents and data, with the shapes, bin width, masks, exposure and inputs of `like`."""
        raise NotImplementedError(f"{type(self).__name__} does not define sample.")

    @property
    def solver(self) -> Solver:
        """What `jn.fit` runs. By default, it repeats `step`."""
        return EM()

    def check(self, data: Trials, params: Any = None) -> None:
        """Raise if the data or the parameters cannot go with this model. Reads shapes only."""
        if not isinstance(data, Trials):
            raise TypeError(
                f"data is a {type(data).__name__}, not Trials. "
                "Wrap counts with jn.trials(counts), or bin spike times with .bin(bin_width)."
            )
        if data.real_valued and not self.accepts_real_values:
            raise ValueError(f"data is real_valued, but {type(self).__name__} models counts.")
        if not isinstance(params, Params):
            return
        self.check_params(params)
        if params.num_neurons != data.num_neurons:
            raise ValueError(
                f"data has {data.num_neurons} neurons, but params has {params.num_neurons}. "
                "Keep the columns of the fit, and mark absent neurons with observed=."
            )
        if params.bin_width != data.bin_width:
            raise ValueError(
                f"data has bin_width {data.bin_width}, but params has {params.bin_width}. "
                "Bin the data at the bin width of the fit, or fit again."
            )

    def check_params(self, params: Any) -> None:
        """Raise if no fit of this model has such parameters. They may have an axis of restarts."""
        if self.params_class is not None and not isinstance(params, self.params_class):
            raise ValueError(
                f"The parameters are {type(params).__name__}, but {type(self).__name__} has "
                f"{self.params_class.__name__}. Give each model its own fit."
            )

    def arranged(self, data: Trials) -> Trials:
        """The same data in the layout that suits the solver's steps. `init` gets them as given."""
        return data

    def resume(self, params: Any, data: Trials) -> State:
        """The state from which to continue with these parameters."""
        return State(params)

    def finalize(self, state: State, data: Trials) -> Any:
        """The parameters to report, in canonical form. Differentiable, and keeps the objective."""
        return state.params

    def diagnose(self, state: State, data: Trials) -> dict[str, Array]:
        """Flags or counts for `fit.diagnostics`, from the final parameters, optimiser and cache."""
        return {}

    def remarks(self, diagnostics: dict[str, Array]) -> list[str]:
        """What in the diagnostics a user must know. An eager fit gives each as a warning."""
        return []

    def restart_bytes(self, data: Trials) -> int:
        """Roughly the memory that each of many simultaneous fits needs."""
        return 8 * data.counts.size * data.counts.dtype.itemsize


def checked[Method: Callable[..., Any]](method: Method) -> Method:
    """Compile a model's method at full precision, and check its arguments on every call."""
    run = compiled(method)
    names = method.__code__.co_varnames[1 : method.__code__.co_argcount]

    @functools.wraps(method)
    def call(self: Model, *args: Any, **kwargs: Any) -> Any:
        # A quantity would be traced as a bare array, without its unit.
        kwargs = {k: as_time(k, v) if has_time_unit(v) else v for k, v in kwargs.items()}
        given = dict(zip(names, args, strict=False), **kwargs)
        data = given.get("data", given.get("like"))
        params = given["state"].params if "state" in given else given.get("params")
        if hasattr(params, "params"):
            raise TypeError(f"params is a {type(params).__name__}. Pass its .params instead.")
        self.check(cast(Trials, data), params)
        if (seen := as_seen_by(params, cast(Trials, data))) is not data:
            args, kwargs = (), given | {"data" if "data" in given else "like": seen}
        result = run(self, *args, **kwargs)
        if "like" in given:  # Compiling dropped the labels, which a sample shares with `like`.
            drawn = result[1].with_input_origin(given["like"].input_origin)
            return result[0], replace(drawn, labels=given["like"].labels)
        return result

    return cast(Method, call)
