"""What the mixture and the HMM share: all but the prior over states.

counts[t, n] ~ Poisson(rates[state[t], n] × exp(known effects[t, n]) × observed seconds)
rates ~ Ga(concentration, rate)
"""

import abc
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxneuro.data.checks import MAX_SIDE, check_at_least, check_size
from jaxneuro.data.folding import folded
from jaxneuro.data.trials import Trials
from jaxneuro.latents.readout import KnownEffects, Regressors, centered_inputs
from jaxneuro.latents.states.ordering import canonical_order
from jaxneuro.latents.states.priors import (
    ByState,
    Conditioned,
    StatePrior,
    dirichlet_mode,
    normalized,
)
from jaxneuro.likelihoods.poisson import DEFAULT_CONCENTRATION, DEFAULT_RATE, Poisson
from jaxneuro.models.checks import check_broadcasts
from jaxneuro.models.classical import LatentModel
from jaxneuro.models.gamma_poisson import as_duration
from jaxneuro.models.protocol import InputParams, as_seen_by, checked
from jaxneuro.models.states.emissions import (
    Baseline,
    baseline_of,
    log_likelihood_ratios,
    spikes_and_seconds_by_state,
    with_gains,
)
from jaxneuro.numerics.densities import (
    gamma_log_density,
    positive,
    safe_divide,
    safe_sqrt,
    update_gain,
)
from jaxneuro.numerics.tracing import as_float
from jaxneuro.regression.optimum import PoissonRegression, ridge_poisson_regression
from jaxneuro.solvers.em import EM
from jaxneuro.solvers.protocol import Info, Solver, State


class StateParams(InputParams, KnownEffects):
    """`rates` are in spikes per second, and known effects add to their logs."""

    rates: Float[Array, "state neuron"] = eqx.field(converter=as_float)

    @property
    def num_neurons(self) -> int:
        return self.rates.shape[-1]

    @property
    @abc.abstractmethod
    def state_prior(self) -> StatePrior: ...

    def gains(self, data: Trials) -> Float[Array, "#trial #time #neuron"]:
        """What the known effects multiply the rates by."""
        return Poisson().mean(self.known_effects(centered_inputs(data, self.input_mean)))

    def as_exposure(self, data: Trials) -> Trials:
        """The data with those gains folded into its exposure, which leaves a plain state model."""
        return with_gains(data, self.gains(data)) if self.has_known_effects else data


class StatePosterior(eqx.Module):
    """The probability of each state in each bin. Padding reads like a bin with nothing observed."""

    probabilities: Float[Array, "trial time state"]


class _StateCache(NamedTuple):
    """Known effects would change the baseline in each step, so then it is None."""

    baseline: Baseline | None
    regressors: Regressors


class StateModel(LatentModel):
    """A rate for each discrete state and neuron, fitted by EM."""

    num_states: int = eqx.field(static=True)
    concentration: Float[Array, "*#state_neuron"] = eqx.field(
        converter=as_float, default=DEFAULT_CONCENTRATION, kw_only=True
    )
    rate: Float[Array, "*#state_neuron"] = eqx.field(
        converter=as_duration, default=DEFAULT_RATE, kw_only=True
    )

    at_input_mean: ClassVar = frozenset({"rates"})

    def __check_init__(self) -> None:
        check_size("num_states", self.num_states, at_most=MAX_SIDE)
        # Below 1 the density is infinite at a zero rate, so there is no mode to find.
        check_at_least("concentration", self.concentration, 1)
        check_at_least("rate", self.rate, 0)

    @abc.abstractmethod
    def _seeded(self, data: Trials, baseline: Baseline, key: PRNGKeyArray) -> Any:
        """Starting parameters."""

    @abc.abstractmethod
    def _dirichlet(self) -> StatePrior:
        """The concentrations of the prior on the state prior's own probabilities."""

    @abc.abstractmethod
    def _distinctions(self, params: Any) -> tuple[Array, Array]:
        """The settings that tell states apart: by state, and by pair of states."""

    @property
    def solver(self) -> Solver:
        return EM(self._roots, self._from_roots)

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        shape = (self.num_states, data.num_neurons)
        check_broadcasts("concentration", self.concentration, shape, "(state, neuron)")
        check_broadcasts("rate", self.rate, shape, "(state, neuron)")

    @checked
    def log_joint(self, params: Any, latents: Int[Array, "trial time"], data: Trials) -> Array:
        if latents.shape != data.shape[:2]:
            raise ValueError(f"latents has shape {latents.shape}, not {data.shape[:2]}.")
        states = jnp.where(data.in_trial, latents, 0).astype(int)
        means = params.rates[states] * data.bin_width * params.gains(data)
        of_counts = Poisson().log_prob(data.counts, means, data.exposure).sum()
        of_states = jnp.where(data.in_trial, params.state_prior.log_prob(states), 0).sum()
        regressors = self._regressors(data, params.input_mean)
        return of_counts + of_states + self._log_prior(params, regressors)

    @checked
    def sample(
        self, params: Any, *, key: PRNGKeyArray, like: Trials
    ) -> tuple[Int[Array, "trial time"], Trials]:
        state_key, count_key = jax.random.split(key)
        states = params.state_prior.sample(state_key, like.shape[:2])
        means = params.rates[states] * like.bin_width * params.gains(like)
        counts = Poisson().sample(count_key, means, like.exposure)
        return jnp.where(like.in_trial, states, -1), like.with_counts(counts)

    @checked
    def log_likelihood(self, params: Any, data: Trials) -> Float[Array, ""]:
        """log p(data | params), with the states summed out."""
        ratios, baseline = evidence(params, data)
        return params.state_prior.condition(ratios, data).log_marginal + baseline.log_likelihood

    @checked
    def infer(
        self, params: Any, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> StatePosterior:
        """Each state's probability given the whole trial."""
        ratios, _ = evidence(params, data)
        return StatePosterior(params.state_prior.condition(ratios, data).probabilities)

    @checked
    def most_likely_states(self, params: Any, data: Trials) -> Int[Array, "trial time"]:
        """The jointly most probable states, with −1 at padding."""
        ratios, _ = evidence(params, data)
        return jnp.where(data.in_trial, params.state_prior.most_likely(ratios, data), -1)

    @checked
    def predict(
        self, params: Any, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        means = self.infer(params, data).probabilities @ (params.rates * data.bin_width)
        return positive(means * params.gains(data))

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        """Known effects come first, so that no state is seeded by one."""
        effects = KnownEffects(input_mean=self._input_mean(data))
        regressors, exposed = self._regressors(data, effects.input_mean), data
        if len(regressors):
            rows = _by_bin(regressors.features), _by_bin(data.counts), _by_bin(data.exposure)
            effects = regressors.with_weights(effects, ridge_poisson_regression(*rows, 1, 1)[0])
            log_gains = effects.known_effects(centered_inputs(data, effects.input_mean))
            exposed = with_gains(data, Poisson().mean(log_gains))
        params = replace(self._seeded(exposed, baseline_of(exposed), key), **vars(effects))
        origin = data.input_origin if self.covariates else ()
        return self.resume(replace(params, input_origin=origin), data)

    def arranged(self, data: Trials) -> Trials:
        return data if self.time_locked else folded(data, row_cost=1, step_cost=0)

    def resume(self, params: Any, data: Trials) -> State:
        data = as_seen_by(params, data)
        regressors = self._regressors(data, mean := self._input_mean(data))
        if mean is not None:
            moved = mean - (0 if params.input_mean is None else params.input_mean)
            rates = params.rates * jnp.exp(params.covariate_weights @ moved)[None]
            params = replace(params, rates=rates, input_mean=mean)
        params = regressors.with_weights(params, regressors.weights(params, data.num_neurons))
        baseline = None if params.has_known_effects else baseline_of(data)
        return State(self._constrained(params), cache=_StateCache(baseline, regressors))

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One EM step. Known effects, which have no closed form, take one Newton step."""
        params, (baseline, regressors) = state.params, state.cache
        exposed = params.as_exposure(data)
        baseline = baseline_of(exposed) if baseline is None else baseline
        posterior = self._e_step(
            params, log_likelihood_ratios(params.rates, exposed, baseline), data
        )
        objective = posterior.log_marginal + self._log_prior(params, regressors)

        prior = params.state_prior
        updates = dict(
            zip(
                prior._fields,
                map(dirichlet_mode, prior, posterior.counts, self._dirichlet()),
                strict=True,
            ),
            rates=self._rate_mode(params.rates, posterior.probabilities, exposed, baseline),
        )
        updates = {name: update for name, update in updates.items() if name not in self._held()}
        params = replace(params, **{name: values for name, (values, _) in updates.items()})
        gain = sum((gain for _, gain in updates.values()), start=jnp.zeros(()))
        if len(regressors):
            means = posterior.probabilities @ params.rates * data.bin_width * exposed.exposure
            params, more = _with_better_effects(params, regressors, data.counts, means)
            gain += more
        following = replace(state, params=replace(params, **self._held()))
        return following, Info(objective + baseline.log_likelihood, gain)

    def finalize(self, state: State, data: Trials) -> Any:
        params, (traits, links) = state.params, self._distinctions(state.params)
        held = [self.frozen["rates"]] if "rates" in self.frozen else []
        traits = jnp.column_stack([*self._rate_prior(params.rates.shape), traits, *held])
        order = canonical_order(params.rates.sum(-1), traits, links)
        ordered = {
            name: values[jnp.ix_(*[order] * values.ndim)]
            for name, values in params.state_prior._asdict().items()
        }
        return replace(params, **ordered | {"rates": params.rates[order]} | self._held())

    def restart_bytes(self, data: Trials) -> int:
        width = 12 * self.num_states + 8 * data.num_neurons * bool(
            self.covariates or self.time_locked
        )
        return width * data.counts[..., :1].size * data.counts.dtype.itemsize

    def _e_step(self, params: Any, log_likelihoods: ByState, data: Trials) -> Conditioned:
        return params.state_prior.condition(log_likelihoods, data)

    def _constrained(self, params: Any) -> Any:
        return replace(params, **self._held())

    def _rate_prior(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        return jnp.broadcast_to(self.concentration, shape), jnp.broadcast_to(self.rate, shape)

    def _log_prior(self, params: Any, regressors: Regressors) -> Float[Array, ""]:
        of_effects = regressors.log_prior(regressors.weights(params, params.num_neurons))
        return gamma_log_density(params.rates, self.concentration, self.rate).sum() + of_effects

    def _rate_mode(
        self,
        rates: Float[Array, "state neuron"],
        probabilities: ByState,
        data: Trials,
        baseline: Baseline,
    ) -> tuple[Float[Array, "state neuron"], Float[Array, ""]]:
        """The posterior mode (α′ − 1) / β′ of each rate, and what moving there gains."""
        spikes, seconds = spikes_and_seconds_by_state(probabilities, data)
        concentration, rate = self._rate_prior(rates.shape)
        spikes, seconds = spikes + (concentration - 1), seconds + rate
        # A silent unit shares one rate among the states. Otherwise the prior would give it a higher
        # rate in rarer states, and its first spikes in new data would count as evidence for them.
        spikes, seconds = (
            jnp.where(baseline.silent[None], total.mean(0, keepdims=True), total)
            for total in (spikes, seconds)
        )
        updated = safe_divide(spikes, seconds, rates)
        return updated, update_gain(rates, updated, seconds)

    def _roots(self, state: State) -> tuple:
        """Roots even out the curvature of rates and probabilities, and square to valid ones."""
        params = state.params
        weights = state.cache.regressors.weights(params, params.num_neurons)
        return *jax.tree.map(safe_sqrt, (params.rates, params.state_prior)), weights / 2

    def _from_roots(self, roots: tuple, like: State) -> Any:
        rates, prior, weights = roots
        prior = jax.tree.map(lambda a, b: normalized(a**2, b), prior, like.params.state_prior)
        params = like.cache.regressors.with_weights(like.params, 2 * weights)
        return replace(params, **prior._asdict() | {"rates": rates**2} | self._held())


def evidence(params: StateParams, data: Trials) -> tuple[ByState, Baseline]:
    """Each state's log-likelihood in each bin, and the baseline from which it is measured."""
    baseline = baseline_of(data := params.as_exposure(data))
    return log_likelihood_ratios(params.rates, data, baseline), baseline


def _by_bin(values: Float[Array, "trial time column"]) -> Float[Array, "bin column"]:
    return jax.lax.collapse(values, 0, 2)


def _with_better_effects(
    params: Any, regressors: Regressors, counts: Array, means: Array
) -> tuple[Any, Float[Array, ""]]:
    """A Newton step from the expected counts `means`, and about what it gains."""
    weights = regressors.weights(params, params.num_neurons)
    features = regressors.features * regressors.free[None, None]
    rows = _by_bin(features), _by_bin(counts), _by_bin(means)
    problem = PoissonRegression(*rows, jnp.ones(len(regressors)), -weights * regressors.free[None])
    step, gain, _ = problem.safe_step(jnp.zeros_like(weights))
    return regressors.with_weights(params, weights + step), gain
