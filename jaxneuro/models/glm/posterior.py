"""A GLM's Laplace posterior, with the errors and tests that it reports."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxneuro.data.checks import listed, warn
from jaxneuro.data.trials import Trials
from jaxneuro.likelihoods import Likelihood
from jaxneuro.models.distributions import distributions
from jaxneuro.models.glm.blocks import blocks_of
from jaxneuro.models.glm.params import GLMParams, coefficients_of
from jaxneuro.models.glm.placement import Group
from jaxneuro.models.glm.structure import GLMStructure
from jaxneuro.numerics.densities import safe_sqrt
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import full_precision, is_traced
from jaxneuro.regression import significance
from jaxneuro.regression.uncertainty import Spread, spreads

ERRORS = ("robust", "plain", "hc0", "cluster")
_LEAST_SPIKES_EACH = 5
_SURE_OF_DRIFT = 0.8
_REASONS = (
    "",
    "the coefficient is held fixed, or the data do not identify it",
    "there are under five spikes for each weight that no prior holds back. Use the default prior",
    "there are too few trials or blocks to show how much the neuron varies between them",
    "the feature changes only slowly, and the neuron drifts, so the two cannot be told apart",
)

type Covariance = Float[Array, "neuron coefficient coefficient"]


class WaldTest(NamedTuple):
    """The test that a group has no effect.

    Attributes:
        statistic: χ² under the Laplace covariance.
        num_tested: How many combinations of the group's weights are identified.
        inflation: How many times too large the robust covariance finds such a statistic to be.
        cause: 0, or a code for why the p-value is NaN. `reasons` has it in words.
    """

    p_value: Float[Array, " neuron"]
    statistic: Float[Array, " neuron"]
    num_tested: Int[Array, " neuron"]
    inflation: Float[Array, " neuron"]
    cause: Int[Array, " neuron"]

    @property
    def reasons(self) -> Shaped[np.ndarray, " neuron"]:
        """Why each p-value is NaN, or "" if it is not."""
        return np.array(_REASONS)[np.asarray(self.cause)]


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
    likelihood: Likelihood = eqx.field(static=True)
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
        return self._root @ self.spread.sandwich @ self._root.mT

    @property
    def standard_errors(self) -> Float[Array, "coefficient neuron"]:
        """Rows as in `params.weights`, and a last one for the bias."""
        return safe_sqrt(self.variance(jnp.eye(self.mean.shape[-1])[:, None]))

    @property
    def p_values(self) -> Float[Array, "coefficient neuron"]:
        """Two-sided, against zero. NaN where the data cannot tell: see `reasons`."""
        p_values, causes = _coefficient_tests(self)
        _warn_of(causes[:-1])
        return p_values

    @property
    def reasons(self) -> Shaped[np.ndarray, "coefficient neuron"]:
        """Why each of `p_values` is NaN, or "" if it is not."""
        return np.array(_REASONS)[np.asarray(_coefficient_tests(self)[1])]

    def wald_test(self, name: str) -> WaldTest:
        """Test that a feature group has no effect, given all the others."""
        rows = {group.name: (group.start, group.stop) for group in self.groups}
        if name not in rows:
            raise ValueError(f"There is no group {name!r}. The groups are {listed(list(rows))}.")
        test = _wald_test(self, *rows[name])
        _warn_of(test.cause)
        return test

    def variance(
        self, contrasts: Float[Array, "contrast #neuron coefficient"]
    ) -> Float[Array, "contrast neuron"]:
        """The squared standard errors of linear combinations of the coefficients."""
        return _variances(self, contrasts)

    def rate(self, predictor: Array) -> Array:
        """Spikes per second, or the mean of real values, at this drive."""
        return self.likelihood.rate(predictor)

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

    def _reported(self, estimates: list[Array]) -> Array:
        """A variance or a p-value, from the plain one, the sandwich's and that of random gains."""
        plain, sandwich, *of_gains = estimates
        if self.errors == "plain":
            return plain
        # A single block's scores sum to zero, and say nothing of their spread.
        dof = jnp.broadcast_to(self.spread.dof, plain.shape)
        sandwich = jnp.where(dof > 0, sandwich, jnp.nan)
        if self.errors != "robust":
            return sandwich
        # Each misses what another catches. With few spikes, the sandwich is often far too small.
        return jnp.stack([plain, sandwich, *of_gains]).max(0)

    def _verdict(self, test: significance.Test) -> tuple[Array, Array]:
        """The p-values of tests whose last axis is the neurons, and the causes of any NaN."""
        p_values, spread = self._reported(test.p_values()), self.spread

        def each(by_neuron: Array) -> Array:
            return jnp.broadcast_to(by_neuron, p_values.shape)

        failures = [jnp.isnan(test.statistic), each(spread.spikes_each < _LEAST_SPIKES_EACH)]
        failures.append(jnp.isnan(p_values))
        if self.errors == "robust" and spread.gains is not None:
            failures[-1] |= test.between_trials & each(spread.gains.dof <= 0.5)
            failures.append(test.slow & each(spread.gains.swamped > _SURE_OF_DRIFT))
        causes = jnp.select(failures, [1 + index for index in range(len(failures))], 0)
        return jnp.where(causes > 0, jnp.nan, p_values), causes


@compiled
def _variances(posterior: GLMPosterior, contrasts: Array) -> Array:
    def of_neuron(inputs: tuple[Spread, Array]) -> list[Array]:
        return significance.variances(inputs[0], contrasts[:, inputs[1] % contrasts.shape[1]])

    estimates = jax.lax.map(of_neuron, (posterior.spread, jnp.arange(len(posterior.mean))))
    return posterior._reported([each.T for each in estimates])


@compiled
def _coefficient_tests(posterior: GLMPosterior) -> tuple[Array, Array]:
    inputs = posterior.spread, posterior.mean
    tests = jax.lax.map(lambda each: significance.coefficient_tests(*each), inputs)
    return posterior._verdict(jax.tree.map(jnp.transpose, tests))


@compiled
def _wald_test(posterior: GLMPosterior, start: int, stop: int) -> WaldTest:
    test = jax.vmap(partial(significance.group_test, rows=slice(start, stop)))(
        posterior.spread, posterior.mean
    )
    p_value, cause = posterior._verdict(test)
    return WaldTest(p_value, test.statistic, test.rank, test.by_sandwich[0] / test.rank, cause)


def _warn_of(causes: Int[Array, "*coefficient neuron"]) -> None:
    """Only where a finite error bar might lead one to expect a p-value."""
    if is_traced(causes):
        return
    by_neuron = np.asarray(causes).reshape(-1, causes.shape[-1])
    for cause, reason in list(enumerate(_REASONS))[2:]:
        if len(neurons := np.flatnonzero((by_neuron == cause).any(0))):
            warn(f"Some p-values of neurons {listed(neurons)} are NaN, since {reason}.")


def posterior_of(
    model: GLMStructure, params: GLMParams, data: Trials, errors: str, block_duration: float | None
) -> GLMPosterior:
    if errors not in ERRORS:
        raise ValueError(f"errors must be one of {ERRORS}, not {errors!r}.")
    if errors in ("plain", "hc0") and block_duration is not None:
        raise ValueError(f"block_duration has no effect on errors={errors!r}. Leave out either.")
    robust = errors == "robust"
    blocks = None if errors in ("plain", "hc0") else blocks_of(data, block_duration, robust)
    problem = model.regression(data, params)
    problem = replace(problem, design=problem.design.stored())
    spread = spreads(problem, coefficients_of(params, problem), blocks, with_gains=robust)
    groups, means = model.feature_groups(data), _history_means(model, params)
    return GLMPosterior(params, spread, means, groups, problem.likelihood, errors)


def _history_means(model: GLMStructure, params: GLMParams) -> Float[Array, "feature neuron"]:
    own, coupled = model.bases(params.bin_width)
    rows, means = [jnp.zeros((0, params.num_neurons))], params.mean_counts
    if means is not None and coupled is not None:
        by_source = jnp.outer(means[model.source_positions(len(means))], coupled.sum(0))
        rows.append(jnp.outer(by_source.ravel(), jnp.ones_like(means)))
    if means is not None and own is not None:
        rows.append(jnp.outer(own.sum(0), means))
    return jnp.vstack(rows)
