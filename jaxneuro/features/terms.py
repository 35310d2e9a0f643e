"""The kinds of feature group that a design is made of.

Each turns its values into a signal on the bins, and filters that with kernels over lags. A positive
lag looks into the past: the value at time t − lag bears on the spikes at time t.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.data.checks import MAX_SIDE
from jaxneuro.data.inputs import Origin, aligned_inputs
from jaxneuro.data.padding import as_array, is_list_of_trials, is_nested, stack_like
from jaxneuro.data.resampling import on_bins
from jaxneuro.data.times import as_seconds, is_pynapple, seconds_if_timed
from jaxneuro.data.trials import Trials
from jaxneuro.features.bases import Basis
from jaxneuro.features.events import event_counts
from jaxneuro.numerics.tracing import array_module

type Kernels = tuple[Int[np.ndarray, " lag"], Float[np.ndarray, "lag kernel"]]
"""Consecutive lags in bins, and each kernel's value at them."""

type Sampled = tuple[Float[Array, "trial time channel"], Bool[Array, "trial time channel"]]
"""A covariate on the bins, and where it is known."""

ON_GRID = 1e-3
"""A lag this near to a whole number of bins is that number."""


@dataclass(frozen=True)
class Term(ABC):
    """One group of features. `values` is anything that `Trials.with_inputs` takes."""

    values: Any

    @abstractmethod
    def kernels(self, bin_width: float) -> Kernels: ...

    def sampled(
        self, values: Any, data: Trials, origin: Origin | None = None
    ) -> tuple[Sampled, Origin]:
        """The values less their origin, which by default is chosen from them."""
        values = on_bins(values, data)
        if is_list_of_trials(values):
            values = stack_like("values", values, data.lengths, data.num_bins)
        values, layout = as_array("values", values), (data.shape, data.lengths, data.mask)
        known, _ = aligned_inputs(array_module(values).isfinite(values), *layout, origin=())
        values, origin = aligned_inputs(self.located(values), *layout, origin)
        # A traced NaN at an observed bin could not be refused, and must not be filled in silently.
        return (values, (known > 0) | ~jnp.isfinite(values)), origin

    def num_columns(self, bin_width: float) -> int:
        """For each channel."""
        return self.signal(np.zeros((1, 1, 1))).size * self.kernels(bin_width)[1].shape[1]

    def located(self, values: Any) -> Any:
        """What to do to the values while they still have their own precision."""
        return values

    def signal(self, values: Float[Any, "trial time channel"]) -> Array:
        """What the kernels filter, as `(trial, time, channel, function)`."""
        return values[..., None]

    def stand_in(self, training_mean: Array) -> Array:
        """The signal where it is missing, and outside the trial."""
        return training_mean


@dataclass(frozen=True)
class Covariate(Term):
    """The values themselves, `lag` seconds ago. A negative lag suits movements that spikes lead."""

    lag: float = 0.0

    def __post_init__(self) -> None:
        _keep_seconds(self, "lag")

    def kernels(self, bin_width: float) -> Kernels:
        return _single_lag(self.lag, bin_width)


@dataclass(frozen=True)
class Tuning(Term):
    """A smooth function of the values `lag` seconds ago, over a basis in their own units."""

    basis: Basis
    lag: float = 0.0

    def __post_init__(self) -> None:
        _keep_seconds(self, "lag")
        if not isinstance(self.basis, Basis):
            raise TypeError(
                f"basis is {self.basis!r}. Give one such as jn.BSpline(8, (low, high))."
            )

    def kernels(self, bin_width: float) -> Kernels:
        return _single_lag(self.lag, bin_width)

    def sampled(
        self, values: Any, data: Trials, origin: Origin | None = None
    ) -> tuple[Sampled, Origin]:
        values = on_bins(
            seconds_if_timed("values", values), data, getattr(self.basis, "period", None)
        )
        return super().sampled(values, data, ())  # The basis's bounds are the origin.

    def located(self, values: Any) -> Any:
        return self.basis.fractions(values)

    def signal(self, values: Float[Any, "trial time channel"]) -> Array:
        return self.basis.at_fractions(values)


@dataclass(frozen=True)
class Filter(Term):
    """A temporal filter of the values.

    `lags` is a basis with bounds in seconds, or a pair (first, last) of seconds for one weight at
    each lag. Both ends count.
    """

    lags: Basis | tuple[float, float]

    def __post_init__(self) -> None:
        if isinstance(self.lags, Basis):
            return
        _keep_seconds(self, "lags")
        if np.shape(self.lags) != (2,) or not np.isfinite(self.lags).all():
            raise ValueError(f"lags is {self.lags}. Give a basis, or (first, last) in seconds.")
        object.__setattr__(self, "lags", tuple(map(float, self.lags)))

    def kernels(self, bin_width: float) -> Kernels:
        bounds = self.lags.bounds if isinstance(self.lags, Basis) else self.lags
        lags = lags_within(bounds, bin_width)
        if not isinstance(self.lags, Basis):
            return lags, np.eye(lags.size, dtype=np.float32)
        kernels = self.lags(lags * bin_width)
        if np.linalg.matrix_rank(kernels) < self.lags.num_functions:
            raise ValueError(
                f"{lags.size} lags of {bin_width:g} s cannot tell apart the functions of "
                f"{self.lags}. Use fewer functions, less stretch or narrower bins."
            )
        return lags, kernels


@dataclass(frozen=True)
class Events(Filter):
    """A kernel around each event. Negative lags come before the event.

    `values` is times, or a list of times for each trial, on the clock of `data.times` or of the
    recording. If it is boolean, or with `per_bin`, it is the number of events in each bin instead.
    """

    per_bin: bool = False

    def sampled(
        self, values: Any, data: Trials, origin: Origin | None = None
    ) -> tuple[Sampled, Origin]:
        first = next(iter(values)) if is_nested(values) else values
        is_flags = not is_pynapple(first) and array_module(first).asarray(first).dtype == bool
        if not (self.per_bin or is_flags):
            values = event_counts(values, data)[..., None]
        return super().sampled(values, data, ())

    def stand_in(self, training_mean: Array) -> Array:
        return jnp.zeros_like(training_mean)


def lags_within(bounds: tuple[float, float], bin_width: float) -> Int[np.ndarray, " lag"]:
    """The whole numbers of bins from one bound to the other, in seconds. Both ends count."""
    low, high = bounds
    first, last = math.ceil(low / bin_width - ON_GRID), math.floor(high / bin_width + ON_GRID)
    if last < first:
        raise ValueError(
            f"No multiple of the bin width, {bin_width:g} s, lies from {low:g} to {high:g} s. "
            "Give a wider span of lags, the smaller first."
        )
    if last - first >= MAX_SIDE:
        raise ValueError(
            f"From {low:g} to {high:g} s there are {last - first + 1:,} lags of {bin_width:g} s, "
            f"above the limit of {MAX_SIDE:,}. Give lags in seconds, or use wider bins."
        )
    return np.arange(first, last + 1)


def _keep_seconds(term: Term, name: str) -> None:
    object.__setattr__(term, name, as_seconds(name, getattr(term, name)).tolist())


def _single_lag(lag: float, bin_width: float) -> Kernels:
    bins = lag / bin_width
    if not (math.isfinite(bins) and abs(bins - round(bins)) <= ON_GRID):
        raise ValueError(f"lag is {lag:g} s. Give a multiple of the bin width, {bin_width:g} s.")
    return np.array([round(bins)]), np.ones((1, 1))
