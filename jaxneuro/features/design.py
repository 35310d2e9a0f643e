"""Named groups of features, standardised on training bins and read back in the user's units."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxneuro.data.checks import check_entries, listed, warn
from jaxneuro.data.padding import as_array
from jaxneuro.data.trials import Trials
from jaxneuro.features.curves import Curve, curve_of, params_of
from jaxneuro.features.groups import FeatureGroup, build_inputs, learn_group
from jaxneuro.features.terms import Covariate, Sampled, Term, Tuning
from jaxneuro.numerics.tracing import as_float, full_precision, is_traced

NUM_CURVE_POINTS = 101


class Design(eqx.Module):
    """How covariates become features, fixed by the training data. Build one with `jn.design`."""

    names: tuple[str, ...] = eqx.field(static=True)
    parts: tuple[FeatureGroup, ...]

    @property
    def groups(self) -> dict[str, int]:
        """The number of columns in each group, in order, as `jn.GLM(groups=...)` takes them."""
        return {name: part.mean.size for name, part in zip(self.names, self.parts, strict=True)}

    def columns(self, name: str) -> slice:
        """Where a group lies among the features, and among the rows of the weights."""
        start = sum(part.mean.size for part in self.parts[: self._position(name)])
        return slice(start, start + self.groups[name])

    def inputs(self, data: Trials, /, **covariates: Any) -> Float[Array, "trial time feature"]:
        """The same features for other trials, from one covariate for each group, by name."""
        if set(covariates) != set(self.names):
            raise ValueError(
                f"The design needs the covariates {listed(self.names)}, "
                f"but got {listed(list(covariates)) or 'none'}."
            )
        samples = []
        for name, part in zip(self.names, self.parts, strict=True):
            with _naming(name):
                samples.append(part.term.sampled(covariates[name], data, part.origin)[0])
                part.check(samples[-1], data.bin_width)
        return build_inputs(self.parts, samples, data.in_trial)

    def filter(
        self, name: str, fitted: Any, covariance: Any = None, *, num_errors: float = 1.0
    ) -> Curve:
        """A group's weight at each lag in seconds, per unit of its covariate in one bin.

        Args:
            name: The group.
            fitted: A GLM's posterior, which gives a band, or parameters with `weights` and `bias`.
            covariance: `(neuron, feature + 1, feature + 1)` with the bias last, for your own band.
            num_errors: How many standard errors the band reaches to each side.
        """
        part = self.parts[self._position(name)]
        if isinstance(part.term, Tuning):
            raise ValueError(f"{name!r} is a tuning curve. Read it with tuning_curve.")
        lags, kernels = part.term.kernels(part.bin_width)
        rows = as_float(kernels)[:, None] / part.scale[None]
        contrasts = self._contrasts(name, rows, params_of(fitted))
        return curve_of(lags * part.bin_width, contrasts, fitted, covariance, None, num_errors)

    @full_precision
    def tuning_curve(
        self,
        name: str,
        fitted: Any,
        covariance: Any = None,
        *,
        points: Any = None,
        link: Callable[[Array], Array] | None = None,
        history_means: Any = None,
        num_errors: float = 1.0,
    ) -> Curve:
        """Spikes per second while a covariate stays at `points`, and all else at its training mean.

        `points` spans the bounds of a `Tuning`'s basis by default; other groups need it. `link`
        turns the linear predictor into a rate. `history_means` is the mean of each feature after
        the design's, `(feature, neuron)`. A posterior knows both; with bare parameters the link
        is exp. Other arguments are as in `filter`.
        """
        part = self.parts[self._position(name)]
        if points is None and isinstance(part.term, Tuning):
            points = np.linspace(*part.term.basis.bounds, NUM_CURVE_POINTS)
        if np.ndim(points) != 1:
            raise ValueError(f"Give points=, a flat array of the values of {name!r} to read at.")
        params, link = params_of(fitted), link or getattr(fitted, "rate", jnp.exp)
        if history_means is None:
            history_means = getattr(fitted, "history_means", None)
        points = as_array("points", points)
        contrasts = self._contrasts(name, part.departure_at(points), params)
        contrasts += self._average_inputs(params, history_means).T[None, None]
        curve = curve_of(points, contrasts, fitted, covariance, link, num_errors)
        return replace(curve, points=points)  # JAX's precision may not tell them apart.

    def _average_inputs(
        self, params: Any, history_means: Any
    ) -> Float[Array, "coefficient neuron"]:
        """What each coefficient multiplies on average in the training data."""
        own = jnp.concatenate([part.average_input.reshape(-1, 1) for part in self.parts])
        num_extra, num_neurons = len(params.weights) - len(own), len(params.bias)
        extra = np.zeros((0, 1)) if history_means is None else history_means
        if np.ndim(extra) and np.shape(extra) not in ((num_extra, 1), (num_extra, num_neurons)):
            raise ValueError(
                f"The weights have {num_extra} rows after the design's. Give the posterior from "
                "model.infer in place of the parameters, or give history_means=: those features' "
                f"means as {(num_extra, num_neurons)}, or 0 for no recent spikes."
            )
        blocks = ((own, len(own)), (as_float(extra), num_extra), (1.0, 1))
        return jnp.vstack([jnp.broadcast_to(block, (size, num_neurons)) for block, size in blocks])

    def _position(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"There is no group {name!r}. The groups are {listed(self.names)}.")
        return self.names.index(name)

    def _contrasts(
        self, name: str, rows: Float[Array, "point channel column"], params: Any
    ) -> Float[Array, "point channel 1 coefficient"]:
        """Put each channel's row on that channel's own coefficients."""
        num_weights, num_features = len(params.weights), sum(self.groups.values())
        if num_weights < num_features:
            raise ValueError(
                f"The weights have {num_weights} rows, but the design has {num_features} features. "
                "Give the parameters of a fit to this design's inputs."
            )
        own = jnp.eye(rows.shape[1])[None, :, :, None] * rows[:, :, None]
        columns = self.columns(name)
        padding = ((0, 0), (0, 0), (0, 0), (columns.start, num_weights + 1 - columns.stop))
        return jnp.pad(own.reshape(*rows.shape[:2], 1, -1), padding)


def design(
    data: Trials,
    features: Mapping[str, Any],
    *,
    standardize: bool = True,
    training: Bool[Any, "trial time"] | None = None,
) -> tuple[Design, Trials]:
    """Fix a design on training data. Returns it, and the data with its features as inputs.

    Args:
        data: The trials that the covariates are sampled on.
        features: By name, a `Covariate`, `Filter`, `Tuning` or `Events`, or a plain array.
        standardize: Centre each column, and scale each channel of each group to unit variance.
        training: The bins to learn from, where `data` holds test bins too. By default, all.
    """
    if not isinstance(features, Mapping) or not features:
        raise ValueError('features must name its groups, as in {"speed": jn.Covariate(speed)}.')
    used = data.observed.any(-1)
    if training is not None:
        if np.shape(training) != used.shape:
            raise ValueError(f"training has shape {np.shape(training)}. Give it {used.shape}.")
        used &= jnp.asarray(training, bool)
    if not is_traced(used) and not used.any():
        raise ValueError("No training bin is observed, so there is nothing to fix a design on.")
    parts, samples, num_columns = [], [], 0
    for name, given in features.items():
        term = given if isinstance(given, Term) else Covariate(given)
        with _naming(name):
            sampled, origin = term.sampled(term.values, data)
            recipe = replace(term, values=None)
            num_columns += sampled[0].shape[-1] * recipe.num_columns(data.bin_width)
            hint = "Use a basis, fewer lags or wider bins."
            check_entries("The features", (used.size, num_columns), hint)
            part = learn_group(recipe, sampled, used, data.bin_width, standardize)
        parts.append(replace(part, origin=origin))
        samples.append(sampled)
        if not origin:
            _warn_if_empty(name, sampled)
    inputs = build_inputs(tuple(parts), samples, data.in_trial)
    data = replace(data, inputs=inputs, input_origin=(), standardized_inputs=standardize)
    return Design(tuple(features), tuple(parts)), data


def _warn_if_empty(name: str, sampled: Sampled) -> None:
    if not is_traced(sampled) and not np.asarray(sampled[0]).any():
        warn(f"{name!r} is 0 in every bin. Event times must be seconds on the clock of data.times.")


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In group {name!r}: {error}") from None
