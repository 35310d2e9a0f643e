"""A GLM's Laplace posterior, with the errors and tests that it reports."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxneuro.data.checks import listed
from jaxneuro.data.trials import Trials
from jaxneuro.models.distributions import distributions
from jaxneuro.models.glm.params import GLMParams
from jaxneuro.models.glm.placement import Group
from jaxneuro.models.glm.structure import GLMStructure
from jaxneuro.numerics.densities import safe_sqrt
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.regression import significance
from jaxneuro.numerics.regression.families import Family
from jaxneuro.numerics.regression.uncertainty import Blocks, Laplace, Spread
from jaxneuro.numerics.tracing import full_precision, is_traced

ERRORS = ("robust", "plain", "hc0", "cluster")
_ENOUGH_TRIALS = 10  # With this many, each trial is one block.
_MOST_BLOCKS = 50  # More would hardly sharpen a t test, and would be shorter.

type Covariance = Float[Array, "neuron coefficient coefficient"]


class WaldTest(NamedTuple):
    """The test that a group has no effect.

    Attributes:
        statistic: χ² under the Laplace covariance.
        num_tested: How many combinations of the group's weights are identified.
        inflation: How many times too large the robust covariance finds such a statistic to be.
    """

    p_value: Float[Array, " neuron"]
    statistic: Float[Array, " neuron"]
    num_tested: Int[Array, " neuron"]
    inflation: Float[Array, " neuron"]


class GLMPosterior(eqx.Module):
    """A Gaussian over each neuron's coefficients: its weights, then its bias.

    Standard errors, p-values and bands are of the kind that `errors` names. An error is infinite
    where nothing identifies a coefficient, and NaN where it is held fixed.

    Attributes:
        history_means: The mean of each coupling and history feature.
    """

    params: GLMParams
    spread: Spread
    history_means: Float[Array, "history_feature neuron"]
    groups: tuple[Group, ...] = eqx.field(static=True)
    family: Family = eqx.field(static=True)
    errors: str = eqx.field(static=True)

    @property
    def mean(self) -> Float[Array, "neuron coefficient"]:
        return jnp.concatenate([self.params.weights.mT, self.params.bias[..., None]], -1)

    @property
    @full_precision
    def covariance(self) -> Covariance:
        """The Laplace covariance. It is finite, and right for every identified combination."""
        return self._root @ self._root.mT

    @property
    @full_precision
    def robust_covariance(self) -> Covariance:
        """The sandwich covariance, likewise."""
        return self._root @ self.spread.inflation @ self._root.mT

    @property
    def standard_errors(self) -> Float[Array, "coefficient neuron"]:
        """Rows as in `params.weights`, and a last one for the bias."""
        return _coefficient_tests(self)[0]

    @property
    def p_values(self) -> Float[Array, "coefficient neuron"]:
        """Two-sided, against zero, and NaN where there is no finite error."""
        return _coefficient_tests(self)[1]

    def wald_test(self, name: str) -> WaldTest:
        """Test that a feature group has no effect, given all the others."""
        rows = {group.name: (group.start, group.stop) for group in self.groups}
        if name not in rows:
            raise ValueError(f"There is no group {name!r}. The groups are {listed(list(rows))}.")
        return _wald_test(self, *rows[name])

    def variance(
        self, contrasts: Float[Array, "contrast #neuron coefficient"]
    ) -> Float[Array, "contrast neuron"]:
        """The squared standard errors of linear combinations of the coefficients."""
        return self._reported(*_variances(self.spread, contrasts))

    def rate(self, drive: Array) -> Array:
        """Spikes per second at this drive."""
        return self.family.mean(drive) / self.family.bin_width

    def distribution(self) -> Any:
        """The Laplace posterior, as a TensorFlow Probability normal with a batch of neurons."""
        identified = self.spread.identified
        if not is_traced(identified) and not identified.all():
            neurons = jnp.flatnonzero(~identified.all(-1)).tolist()
            raise ValueError(
                f"Neurons {listed(neurons)} have coefficients that are not identified or are held "
                "fixed, so there is no density. Use .mean and .covariance, or give a prior such as "
                "jn.Ridge and leave out silent neurons."
            )
        # Factoring the covariance itself would square its condition number.
        lower = jnp.linalg.qr(self._root.mT, mode="r").mT
        lower *= jnp.sign(jnp.diagonal(lower, 0, -2, -1))[..., None, :]
        lower = jnp.where(identified.all(-1)[..., None, None], lower, jnp.nan)
        return distributions().MultivariateNormalTriL(self.mean, lower)

    @property
    def _root(self) -> Covariance:
        return self.spread.axes * self.spread.identified[..., None, :]

    def _reported(self, plain: Array, sandwich: Array) -> Array:
        """A variance or a p-value. With few spikes the sandwich alone is often far too small."""
        if self.errors == "plain":
            return plain
        # A single block's scores sum to zero, and say nothing of their spread.
        freedom = jnp.broadcast_to(self.spread.freedom, plain.shape)
        sandwich = jnp.where(freedom > 0, sandwich, jnp.nan)
        return jnp.maximum(plain, sandwich) if self.errors == "robust" else sandwich


@compiled
def _variances(spread: Spread, contrasts: Array) -> tuple[Array, Array]:
    def of_neuron(inputs: tuple[Spread, Array]) -> tuple[Array, Array]:
        return significance.variances(inputs[0], contrasts[:, inputs[1] % contrasts.shape[1]])

    plain, sandwich = jax.lax.map(of_neuron, (spread, jnp.arange(len(spread.axes))))
    return plain.T, sandwich.T


@compiled
def _coefficient_tests(posterior: GLMPosterior) -> tuple[Array, Array]:
    squares = posterior.mean.T**2
    plain, sandwich = _variances(posterior.spread, jnp.eye(len(squares))[:, None])
    p_values = posterior._reported(
        significance.chi_squared_tail(squares / plain, 1.0),
        significance.f_tail(squares / sandwich, 1.0, posterior.spread.freedom[None]),
    )
    errors = safe_sqrt(posterior._reported(plain, sandwich))
    return errors, jnp.where(jnp.isfinite(errors), p_values, jnp.nan)


@compiled
def _wald_test(posterior: GLMPosterior, start: int, stop: int) -> WaldTest:
    statistic, count, expected, shape = jax.vmap(
        lambda spread, mean: significance.wald(spread, mean, slice(start, stop))
    )(posterior.spread, posterior.mean)
    p_value = posterior._reported(
        significance.chi_squared_tail(statistic, count),
        significance.f_tail(statistic / expected, shape, shape * posterior.spread.freedom),
    )
    return WaldTest(p_value, statistic, count, expected / count)


def posterior_of(
    model: GLMStructure, params: GLMParams, data: Trials, errors: str, block_duration: float | None
) -> GLMPosterior:
    if errors not in ERRORS:
        raise ValueError(f"errors must be one of {ERRORS}, not {errors!r}.")
    if errors in ("plain", "hc0") and block_duration is not None:
        raise ValueError(f"block_duration has no effect on errors={errors!r}. Leave out either.")
    blocks = None if errors in ("plain", "hc0") else _blocks(data, block_duration)
    problem = model.regression(data, params)
    problem = replace(problem, design=problem.design.stored())
    spread = jax.lax.map(
        jax.checkpoint(lambda inputs: Laplace(problem, inputs[0], inputs[1], blocks).spread()),
        (params.coefficients(), problem.neurons),
    )
    groups, means = model.feature_groups(data), _history_means(model, params)
    return GLMPosterior(params, spread, means, groups, problem.family, errors)


def _blocks(data: Trials, duration: float | None) -> Blocks:
    """Whole trials or, if they are few, equal parts of them. No block spans two trials."""
    if duration is None:
        wanted = min(_MOST_BLOCKS, math.sqrt(data.num_trials * data.num_bins))
        per_trial = 1 if data.num_trials >= _ENOUGH_TRIALS else wanted / data.num_trials
        length = math.ceil(data.num_bins / math.ceil(per_trial))
    elif not isinstance(duration, int | float) or not duration >= data.bin_width:
        raise ValueError(
            f"block_duration is {duration!r}. Give a plain number of seconds, no less than one bin "
            f"of {data.bin_width:g} s."
        )
    else:
        length = round(min(duration / data.bin_width, data.num_bins))
    per_trial = math.ceil(data.num_bins / length)
    trial, time = jnp.indices(data.shape[:2]).reshape(2, -1)
    return Blocks(trial * per_trial + time // length, data.num_trials * per_trial)


def _history_means(model: GLMStructure, params: GLMParams) -> Float[Array, "feature neuron"]:
    own, coupled = model.bases(params.bin_width)
    rows, means = [jnp.zeros((0, params.num_neurons))], params.mean_counts
    if means is not None and coupled is not None:
        by_source = jnp.outer(means[model.source_positions(len(means))], coupled.sum(0))
        rows.append(jnp.outer(by_source.ravel(), jnp.ones_like(means)))
    if means is not None and own is not None:
        rows.append(jnp.outer(own.sum(0), means))
    return jnp.vstack(rows)
