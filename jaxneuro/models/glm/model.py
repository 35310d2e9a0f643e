"""The generalised linear model, which with stimulus features alone is the LNP model.

    drive[t, n] = inputs[t] · weights[:, n] + filtered past spikes + bias[n]
    counts[t, n] ~ Poisson(exp(drive[t, n]) × observed seconds)

Other links and families are in `numerics.regression.families`.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import listed
from jaxneuro.data.trials import Trials
from jaxneuro.features.curves import Curve
from jaxneuro.models.glm.evidence import log_evidences
from jaxneuro.models.glm.filters import spike_filter
from jaxneuro.models.glm.params import GLMParams, params_from
from jaxneuro.models.glm.placement import PlacedPriors
from jaxneuro.models.glm.posterior import GLMPosterior, posterior_of
from jaxneuro.models.glm.priors import WeakRidge
from jaxneuro.models.glm.simulation import refuse_runaway, simulate
from jaxneuro.models.glm.structure import GLMStructure
from jaxneuro.models.protocol import Info, State, as_seen_by, checked
from jaxneuro.regression import solver
from jaxneuro.regression.geometry import Geometry, geometry_of
from jaxneuro.regression.objective import Coefficients, Regression
from jaxneuro.regression.runaway import runaway_weights


class _Cache(NamedTuple):
    geometry: Geometry
    baseline: Float[Array, ""]
    spikes: Float[Array, " neuron"]
    exposed: Float[Array, " neuron"]
    stored_features: tuple[Array, Array | None] | None
    feature_sizes: Float[Array, "feature #neuron"] | None


class GLM(GLMStructure):
    """Each neuron's rate as a function of `data.inputs` and of past spikes, all in one fit.

    Args:
        prior: `jn.Ridge`, `jn.Smooth`, `jn.Lasso`, `jn.GroupLasso` or a smooth TensorFlow
            Probability distribution; a list of them, which add; or a dict of those by group name.
            By default `jn.WeakRidge()`, which keeps weights finite. None gives maximum likelihood.
        link: "exp" or "softplus", from the drive to spikes per second.
        family: "poisson", "negative_binomial" or "bernoulli".
        groups: Names for consecutive columns of the inputs, as `{name: number of columns}`. The
            weights on past spikes form the groups "coupling" and "history".
        history: Filters over each neuron's own past spikes: a basis over seconds, a whole number
            of lags, or a `(lag, function)` array whose first row is one bin back.
        coupling: The same, over the past spikes of `sources`.
        sources: Column positions or a boolean mask. By default, every neuron.
    """

    params_class: ClassVar = GLMParams
    default_max_steps: ClassVar[int] = 500
    default_tol: ClassVar[float] = 1e-9
    is_encoding: ClassVar[bool] = True
    unrolls_advance: ClassVar[bool] = False

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray | None = None) -> State:
        """Constant rates. The problem is concave, so the key is not used."""
        return self.resume(None, data)

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One exact, damped Newton step for every neuron."""
        problem, cache = self._cached_regression(data, state.cache), state.cache
        point = state.params.coefficients()
        stepped, place, gains = solver.newton_step(problem, cache.geometry, point)
        info = Info(
            problem.log_posterior(point, place.value) + cache.baseline, remaining=gains.sum()
        )
        return replace(state, params=params_from(stepped, problem, self.has_history, data)), info

    @checked
    def log_likelihood(self, params: GLMParams, data: Trials) -> Float[Array, ""]:
        """log p(data | params)."""
        return self.regression(data, params).log_likelihood(params.coefficients())

    @checked
    def log_joint(self, params: GLMParams, latents: None, data: Trials) -> Float[Array, ""]:
        problem, point = self.regression(data, params), params.coefficients()
        smooth = jax.vmap(problem.smooth_log_prior)(point, problem.neurons)
        return problem.log_likelihood(point) + problem.log_posterior(point, smooth)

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
        """What one spike adds to the drive at each lag, by "history" or "coupling"."""
        return spike_filter(self, name, fitted, num_errors)

    @checked
    def predict(
        self, params: GLMParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        """Expected counts, given the inputs and the observed spikes of earlier bins."""
        problem, point = self.regression(data, params), params.coefficients()
        means = problem.design.stack(lambda chunk: problem.family.mean(chunk.drive(point)))
        return means.reshape(data.shape)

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
        return None, like.with_counts(simulate(self.regression(like, params), params, like, key))

    def resume(self, params: GLMParams | None, data: Trials) -> State:
        data = as_seen_by(params, data)
        sizes = self.feature_sizes(data)
        problem = self.regression(data, sizes=sizes)
        point = self._start(problem, params)
        stored = replace(problem, design=problem.design.stored())
        features = (
            None if stored.design is problem.design else (stored.design.shared, stored.design.own)
        )
        geometry = self._geometry(stored, data)
        totals = stored.baseline(), problem.spikes, problem.exposed
        cache = _Cache(geometry, *totals, features, sizes)
        params = params_from(point, problem, self.has_history, data)
        return State(params, optimizer=solver.start_ascent(point), cache=cache)

    def advance(self, state: State, data: Trials, tolerance: Array) -> tuple[State, Info]:
        problem, before = self._cached_regression(data, state.cache), state.optimizer
        after = solver.climb(problem, state.cache.geometry, before, tolerance)
        # The first try evaluates the start itself. Later ones already know their starting value.
        values = jnp.where(before.num_tries == 0, after.place.value, before.place.value)
        objective = problem.log_posterior(before.place.point, values) + state.cache.baseline
        params = params_from(after.place.point, problem, self.has_history, data)
        info = Info(objective, remaining=jnp.where(before.done.all(), 0, jnp.inf))
        return replace(state, params=params, optimizer=after), info

    def fixed_point(self, state: State, data: Trials) -> tuple[State, Info]:
        problem, point = self.regression(data), state.params.coefficients()
        problem = replace(problem, design=problem.design.stored())
        stepped, place = solver.preconditioned_step(problem, self._geometry(problem, data), point)
        stepped = jnp.where(problem.silent[:, None], self._start(problem, None), stepped)
        info = Info(problem.log_posterior(point, place.value) + problem.baseline())
        return State(params_from(stepped, problem, self.has_history, data)), info

    def finalize(self, state: State, data: Trials) -> GLMParams:
        return replace(state.params, input_bounds=self.input_bounds(data))

    def diagnose(self, state: State, data: Trials) -> dict[str, Array]:
        if any(isinstance(prior, WeakRidge) for prior in self.prior.get("", ())):
            return {"runaway": jnp.zeros(state.params.weights.shape, bool)}
        problem = self._cached_regression(data, state.cache)
        return {
            "runaway": runaway_weights(problem, state.cache.geometry, state.params.coefficients()).T
        }

    def remarks(self, diagnostics: dict[str, Array]) -> list[str]:
        pairs = [tuple(pair) for pair in np.argwhere(diagnostics["runaway"]).tolist()]
        remark = (
            f"These weights ran away, as (feature, neuron): {listed(pairs)}. They silence bins in "
            "which the neuron never fired, so no finite weight is best. Their size means nothing, "
            "and a new spike in such a bin scores very badly. The default prior would bound them."
        )
        return [remark] if pairs else []

    def _start(self, problem: Regression, params: GLMParams | None) -> Coefficients:
        point = problem.constant_rates()
        if isinstance(problem.prior, PlacedPriors):
            point = point.at[:, : problem.design.num_features].set(problem.prior.start())
        if params is not None:
            point = jnp.where(problem.silent[:, None], point, params.coefficients())
        if problem.free is not None:
            point = point.at[:, : problem.design.num_features].multiply(problem.free)
        return point

    def _geometry(self, problem: Regression, data: Trials) -> Geometry:
        own_basis: Any = self.bases(data.bin_width)[0]
        own_basis = None if own_basis is None else jnp.asarray(own_basis, float)
        return geometry_of(problem, self._start(problem, None), own_basis)

    def _cached_regression(self, data: Trials, cache: _Cache) -> Regression:
        problem = self.regression(data, sizes=cache.feature_sizes)
        problem = replace(problem, spikes=cache.spikes, exposed=cache.exposed)
        design = problem.design.with_mean_counts(problem.mean_counts)
        if cache.stored_features is not None:
            shared, own = cache.stored_features
            design = replace(design, shared=shared, own=own, history=None)
        return replace(problem, design=design)
