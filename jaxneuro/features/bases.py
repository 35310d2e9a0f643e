"""Smooth sets of functions, whose weighted sums make filters and tuning curves."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxneuro.data.checks import MAX_SIDE, check_size
from jaxneuro.data.times import seconds_if_timed
from jaxneuro.numerics.tracing import array_module, as_float


@dataclass(frozen=True)
class Basis(ABC):
    """`num_functions` functions that tile `bounds`, a pair (low, high).

    The bounds are fixed here and never read from data, so training and test values meet the same
    functions. Beyond a bound every function keeps its value at that bound, unless it is `Cyclic`.
    """

    num_functions: int
    bounds: tuple[float, float]

    def __post_init__(self) -> None:
        check_size("num_functions", self.num_functions, at_least=2, at_most=MAX_SIDE)
        bounds = np.asarray(seconds_if_timed("bounds", self.bounds), float)
        if bounds.shape != (2,) or not np.isfinite(bounds).all() or bounds[0] >= bounds[1]:
            raise ValueError(
                f"bounds is {self.bounds}. Give two finite numbers (low, high) with low < high."
            )
        object.__setattr__(self, "bounds", tuple(bounds.tolist()))  # Lists cannot be hashed.

    def __call__(self, values: Any) -> Float[Any, "*shape function"]:
        """Each function at each value: NumPy for concrete values, JAX for traced ones."""
        return self.at_fractions(self.fractions(values))

    def fractions(self, values: Any) -> Float[Any, "*shape"]:
        """0 at `low` and 1 at `high`. Concrete values keep float64, which far bounds need."""
        xp = array_module(values := seconds_if_timed("values", values))
        values = np.asarray(values, float) if xp is np else as_float(xp.asarray(values))
        return (values - self.bounds[0]) / (self.bounds[1] - self.bounds[0])

    def at_fractions(self, fractions: Any) -> Float[Any, "*shape function"]:
        xp = array_module(fractions)
        functions = self._at(xp.asarray(fractions).reshape(-1, 1), xp)
        return functions.reshape(*fractions.shape, self.num_functions)

    @abstractmethod
    def _at(self, fraction: Any, xp: Any) -> Any:
        """The functions along a row, for a column that is 0 at `low` and 1 at `high`."""


@dataclass(frozen=True)
class RaisedCosine(Basis):
    """Bumps ½ + ½ cos(π d / 2), where d, up to 2, is the distance from the peak in peak spacings.

    The first peak is at `low` and the last at `high`. With `stretch` above 0 they are evenly spaced
    in log(1 + stretch · u), where u runs from 0 to 1 over the bounds, so that detail is 1 + stretch
    times finer at `low` than at `high`. A stretch of 10 to 100 suits spike history.
    """

    stretch: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.stretch < math.inf:
            raise ValueError(f"stretch is {self.stretch}. Give 0 for even spacing, or more.")
        object.__setattr__(self, "stretch", float(self.stretch))

    def _at(self, fraction: Any, xp: Any) -> Any:
        fraction = _clamped(fraction, xp)
        if self.stretch:
            fraction = xp.log1p(self.stretch * fraction) / math.log1p(self.stretch)
        distance = fraction * (self.num_functions - 1) - xp.arange(self.num_functions)[None]
        return 0.5 + 0.5 * xp.cos(xp.clip(distance, -2, 2) * (math.pi / 2))


@dataclass(frozen=True)
class BSpline(Basis):
    """B-splines on even knots, repeated at the bounds. They sum to one."""

    degree: int = 3

    def __post_init__(self) -> None:
        check_size("degree", self.degree, at_least=0)
        check_size(f"num_functions, at degree {self.degree},", self.num_functions, self.degree + 1)
        super().__post_init__()

    def _at(self, fraction: Any, xp: Any) -> Any:
        num_spans = self.num_functions - self.degree
        position = _clamped(fraction, xp) * num_spans
        knots = np.pad(np.arange(num_spans + 1.0), self.degree, mode="edge")[None]
        span = xp.minimum(xp.floor(position), num_spans - 1) + self.degree
        splines = xp.maximum(1 - abs(span - xp.arange(knots.size - 1)[None]), 0)
        for degree in range(1, self.degree + 1):  # The recursion of Cox and de Boor.
            starts, stops = knots[:, :-degree], knots[:, degree:]
            # A spline between coinciding knots is zero, so any divisor will do there.
            rising = (position - starts) / np.maximum(stops - starts, 1)
            splines = (rising * splines)[:, :-1] + ((1 - rising) * splines)[:, 1:]
        return splines


@dataclass(frozen=True)
class Cyclic(Basis):
    """Cubic B-splines that wrap around, for angles and phases. They sum to one.

    The first peaks at 0. `bounds` is (0, period), and values beyond them wrap.
    """

    bounds: tuple[float, float] = field(init=False, repr=False)
    period: float = 2 * math.pi

    def __post_init__(self) -> None:
        object.__setattr__(self, "period", float(seconds_if_timed("period", self.period)))
        if not 0 < self.period < math.inf:
            raise ValueError(f"period is {self.period}. Give a positive number, such as 360.")
        object.__setattr__(self, "bounds", (0.0, self.period))
        super().__post_init__()

    def fractions(self, values: Any) -> Float[Any, "*shape"]:
        return super().fractions(values) % 1

    def _at(self, fraction: Any, xp: Any) -> Any:
        def bump(distance: Any) -> Any:
            return (xp.maximum(2 - distance, 0) ** 3 - 4 * xp.maximum(1 - distance, 0) ** 3) / 6

        size = self.num_functions
        ahead = (fraction * size - xp.arange(size)[None]) % size
        return bump(ahead) + bump(size - ahead)


def _clamped(fraction: Any, xp: Any) -> Any:
    # `clip` would halve the gradient at the bounds themselves.
    return xp.where(fraction < 0, 0, xp.where(fraction > 1, 1, fraction))
