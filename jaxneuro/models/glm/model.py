"""The generalised linear model, which with stimulus features alone is the LNP model.

    predictor[t, n] = inputs[t] · weights[:, n] + filtered past spikes + bias[n]
    counts[t, n] ~ Poisson(exp(predictor[t, n]) × observed seconds)

Other links and families are in `likelihoods`.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import listed
from jaxneuro.data.folding import folded
from jaxneuro.data.trials import Trials
from jaxneuro.features.curves import Curve
from jaxneuro.models.glm.evidence import log_evidences
from jaxneuro.models.glm.filters import spike_filter
from jaxneuro.models.glm.params import GLMParams, coefficients_of, params_from
from jaxneuro.models.glm.placement import PlacedPriors
from jaxneuro.models.glm.posterior import GLMPosterior, posterior_of
from jaxneuro.models.glm.priors import WeakRidge
from jaxneuro.models.glm.simulation import refuse_runaway, simulate
from jaxneuro.models.glm.structure import GLMStructure, Totals
from jaxneuro.models.protocol import as_seen_by, checked
from jaxneuro.numerics.densities import positive
from jaxneuro.regression.geometry import Geometry, geometry_of
from jaxneuro.regression.objective import Coefficients, Regression
from jaxneuro.regression.runaway import runaway_weights
from jaxneuro.regression.solver import PopulationNewton, RegressionState, newton_step
from jaxneuro.solvers.protocol import Info, Solver, State


class _GLMCache(NamedTuple):
    totals: Totals
    geometry: Geometry
    constant: Float[Array, ""]
    stored_features: tuple[Array, Array | None] | None
    transposed: Array | None


class GLM(GLMStructure):
    """Each neuron's rate as a function of `data.inputs` and of past spikes, all in one fit.

    Args:
        prior: `jn.Ridge`, `jn.Smooth`, `jn.Lasso`, `jn.GroupLasso` or a smooth TensorFlow
            Probability distribution; a list of them, which add; or a dict of those by group name.
            By default `jn.WeakRidge()`, which keeps weights finite. None gives maximum likelihood.
        link: "exp" or "softplus", from the linear predictor to spikes per second.
        family: "poisson", "negative_binomial", "bernoulli", or "gaussian" for real values, whose
            mean is the linear predictor itself.
        groups: Names for consecutive columns of the inputs, as `{name: number of columns}`. The
            weights on past spikes form the groups "coupling" and "history".
        history: Filters over each neuron's own past spikes: a basis over seconds, a whole number
            of lags, or a `(lag, function)` array whose first row is one bin back.
        coupling: The same, over the past spikes of `sources`.
        sources: Column positions or a boolean mask. By default, every neuron.
        frozen: Values by parameter name, which a fit leaves as they are. See `freeze`.
    """

    params_class: ClassVar = GLMParams
    is_encoding: ClassVar[bool] = True

    @property
    def solver(self) -> Solver:
        return PopulationNewton(self._as_regression, self._params, max_steps=500, tol=1e-9)

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray | None = None) -> State:
        """Constant rates. The problem is concave, so the key is not used."""
        return self.resume(None, data)

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One exact, damped Newton step for every neuron."""
        problem, geometry, point, constant = self._as_regression(state, data)
        stepped, place, gains = newton_step(problem, geometry, point)
        info = Info(problem.log_posterior(point, place.value) + constant, remaining=gains.sum())
        return replace(state, params=self._params(stepped, problem, data)), info

    @checked
    def log_likelihood(self, params: GLMParams, data: Trials) -> Float[Array, ""]:
        """log p(data | params)."""
        problem = self.regression(data, params)
        return problem.log_likelihoods(coefficients_of(params, problem)).sum()

    @checked
    def log_joint(self, params: GLMParams, latents: None, data: Trials) -> Float[Array, ""]:
        point = coefficients_of(params, problem := self.regression(data, params))
        smooth = jax.vmap(problem.smooth_log_prior)(point, problem.neurons)
        return problem.log_likelihoods(point).sum() + problem.log_posterior(point, smooth)

    @checked
    def infer(
        self,
        params: GLMParams,
        data: Trials,
        *,
        key: PRNGKeyArray | None = None,
        errors: str = "robust",
        block_duration: float | None = None,
    ) -> GLMPosterior:
        """The Laplace posterior, given a fit's parameters and the data that it was fitted to.

        Args:
            errors: "plain" trusts the model, "hc0" only that bins are independent, and "cluster"
                only that blocks are. "robust" takes the largest of "plain", "cluster" and an error
                that allows for gains that change from trial to trial, and drift.
            block_duration: Seconds. By default a block is a trial or, of few trials, a part.
        """
        return posterior_of(self, params, data, errors, block_duration)

    @checked
    def log_evidence(self, params: GLMParams, data: Trials, *, per_neuron: bool = False) -> Array:
        """log p(data), with weights and bias integrated out about a fit by Laplace's method."""
        evidences = log_evidences(self, params, data)
        return evidences if per_neuron else evidences.sum()

    def filter(
        self, name: str, fitted: GLMParams | GLMPosterior, *, num_errors: float = 1.0
    ) -> Curve:
        """What one spike adds to the linear predictor at each lag, by "history" or "coupling"."""
        return spike_filter(self, name, fitted, num_errors)

    @checked
    def predict(
        self, params: GLMParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        """Expected counts, given the inputs and the observed spikes of earlier bins."""
        problem = self.regression(data, params, self.totals(data, in_own_units=True))
        point = coefficients_of(params, problem)
        means = problem.design.stack(lambda chunk: problem.likelihood.mean(chunk.predictor(point)))
        means = means.reshape(data.shape)
        return means if data.real_valued else positive(means)

    def sample(self, params: GLMParams, *, key: PRNGKeyArray, like: Trials) -> tuple[None, Trials]:
        """Simulate, feeding each bin's spikes back into the next.

        If the feedback runs away this raises `jn.RunawayError`. Inside a transformation, that
        trial's counts are infinite from then on.
        """
        latents, data = self._sample(params, key=key, like=like)
        if self.has_history:
            refuse_runaway(data)
        return latents, data

    @checked
    def _sample(self, params: GLMParams, *, key: PRNGKeyArray, like: Trials) -> tuple[None, Trials]:
        problem = self.regression(like, params, self.totals(like, in_own_units=True))
        drawn = like.with_counts(simulate(problem, params, like, key))
        return None, replace(drawn, real_valued=self.accepts_real_values)

    def arranged(self, data: Trials) -> Trials:
        return folded(data, row_cost=1, step_cost=0)

    def resume(self, params: GLMParams | None, data: Trials) -> State:
        data = as_seen_by(params, data)
        problem = self.regression(data, totals=(totals := self.totals(data)))
        design = problem.design.stored()
        features = None if design is problem.design else (design.shared, design.own)
        problem, start = replace(problem, design=design), self._start(problem, data)
        geometry = self._geometry(problem, start, data)
        if params is not None:
            held = problem.silent[:, None] | ~jax.vmap(problem.movable)(problem.neurons)
            start = jnp.where(held, start, coefficients_of(params, problem))
        cache = _GLMCache(totals, geometry, problem.constants().sum(), features, design.transpose())
        return State(self._params(start, problem, data), cache=cache)

    def finalize(self, state: State, data: Trials) -> GLMParams:
        return replace(state.params, input_bounds=self.input_bounds(data), **self.frozen)

    def diagnose(self, state: State, data: Trials) -> dict[str, Array]:
        if any(isinstance(prior, WeakRidge) for prior in self.prior.get("", ())):
            return {"runaway": jnp.zeros(state.params.weights.shape, bool)}
        return {"runaway": runaway_weights(*self._as_regression(state, data)[:3]).T}

    def remarks(self, diagnostics: dict[str, Array]) -> list[str]:
        pairs = [tuple(pair) for pair in np.argwhere(diagnostics["runaway"]).tolist()]
        remark = (
            f"These weights ran away, as (feature, neuron): {listed(pairs)}. They silence bins in "
            "which the neuron never fired, so no finite weight is best. Their size means nothing, "
            "and a new spike in such a bin scores very badly. The default prior would bound them."
        )
        return [remark] if pairs else []

    def _geometry(self, problem: Regression, start: Coefficients, data: Trials) -> Geometry:
        own_basis: Any = self.bases(data.bin_width)[0]
        own_basis = None if own_basis is None else jnp.asarray(own_basis, float)
        return geometry_of(problem, start, own_basis)

    def _start(self, problem: Regression, data: Trials) -> Coefficients:
        """Constant rates, but for what is frozen."""
        point, edge = problem.constant_rates(), problem.design.num_features
        if isinstance(problem.prior, PlacedPriors):
            free = jax.vmap(problem.movable)(problem.neurons)[:, :edge]
            point = point.at[:, :edge].set(problem.prior.start() * free)
        if not self.frozen:
            return point
        return coefficients_of(replace(self._params(point, problem, data), **self.frozen), problem)

    def _params(self, point: Coefficients, problem: Regression, data: Trials) -> GLMParams:
        return params_from(point, problem, self.has_history, data)

    def _as_regression(self, state: State, data: Trials) -> RegressionState:
        totals, geometry, constant, features, transposed = state.cache
        problem = self.regression(data, totals=totals)
        if features is not None:
            design = replace(problem.design, shared=features[0], own=features[1], history=None)
            problem = replace(problem, design=design)
        problem = replace(problem, design=replace(problem.design, transposed=transposed))
        return RegressionState(problem, geometry, coefficients_of(state.params, problem), constant)
