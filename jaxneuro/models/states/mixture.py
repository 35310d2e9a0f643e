"""A mixture of Poisson populations: each bin draws its state independently.

state[t] ~ Categorical(weights)
counts[t, n] ~ Poisson(rates[state[t], n] × observed seconds)
"""

from typing import Any, ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import check_at_least
from jaxneuro.data.trials import Trials
from jaxneuro.latents.states.priors import ByState, Conditioned, Independent
from jaxneuro.models.checks import Axes
from jaxneuro.models.classical import KNOWN_EFFECTS
from jaxneuro.models.distributions import distributions
from jaxneuro.models.states.base import StateModel, StateParams
from jaxneuro.models.states.emissions import Baseline
from jaxneuro.models.states.seeding import seed_rates
from jaxneuro.numerics.tracing import as_float, as_float_or_none, is_traced
from jaxneuro.solvers.em import EM
from jaxneuro.solvers.protocol import Solver


class MixtureParams(StateParams):
    """`rates` in spikes per second, and the probability of each state."""

    weights: Float[Array, " state"] = eqx.field(converter=as_float)

    @property
    def state_prior(self) -> Independent:
        return Independent(self.weights)


class PoissonMixture(StateModel):
    """Independent bins, each in one of `num_states` states.

    Args:
        num_states: The number of states.
        method: "em" finds the mode of the rates with the states summed out. "coordinate_ascent"
            finds their joint mode, by giving each bin wholly to its most probable state.
        weights: The fixed probabilities of the states. By default they are learned, with no prior.
        concentration: The shape of the rates' gamma prior. Broadcasts to `(state, neuron)`.
        rate: That prior's rate, in seconds. `concentration=1, rate=0` gives maximum likelihood.
        covariates: The inputs that act directly on each neuron: True for all, or their positions.
        time_locked: Give each neuron a smooth mean over time in the trial. A number sets that
            mean's timescale in seconds, by default 0.05.
        frozen: Values by parameter name, which a fit leaves as they are. See `freeze`.
    """

    method: Literal["em", "coordinate_ascent"] = eqx.field(static=True, default="em")
    weights: Float[Array, " state"] | None = eqx.field(converter=as_float_or_none, default=None)

    params_class: ClassVar = MixtureParams
    parameters: ClassVar = {
        "rates": Axes("state neuron", "non-negative"),
        "weights": Axes("state", "probabilities that sum to 1"),
    } | KNOWN_EFFECTS

    def __check_init__(self) -> None:
        if self.method not in ("em", "coordinate_ascent"):
            raise ValueError(f'method must be "em" or "coordinate_ascent", not {self.method!r}.')
        if self.weights is None:
            return
        if self.weights.shape != (self.num_states,):
            raise ValueError(f"weights has shape {self.weights.shape}, not ({self.num_states},).")
        check_at_least("weights", self.weights, 0)
        if not is_traced(self.weights) and abs(np.asarray(self.weights).sum() - 1) > 1e-2:
            raise ValueError(f"weights must sum to 1, but are {self.weights}.")

    @property
    def solver(self) -> Solver:
        return super().solver if self.method == "em" else EM()

    def marginal(self, params: MixtureParams) -> Any:
        """The distribution of one bin's counts, as a `tfd.MixtureSameFamily` over `(neuron,)`.

        It is that of a bin with no known effects.
        """
        tfd = distributions()
        populations = tfd.Independent(tfd.Poisson(params.rates * params.bin_width), 1)
        return tfd.MixtureSameFamily(tfd.Categorical(probs=params.weights), populations)

    def _seeded(self, data: Trials, baseline: Baseline, key: PRNGKeyArray) -> MixtureParams:
        rates, shares = seed_rates(data, baseline, self.num_states, 1, key)
        weights = self._held().get("weights", (shares + 1 / self.num_states) / 2)
        # Fixed weights and priors tell the states apart, so give each the seed that suits it.
        concentration, rate = self._rate_prior(rates.shape)
        prior_rates = concentration.sum(-1) / (rate.sum(-1) + 1e-6)
        by_prior = prior_rates.max() > prior_rates.min()
        seeds = jnp.argsort(jnp.where(by_prior, rates.sum(-1), shares))
        places = jnp.argsort(jnp.where(by_prior, prior_rates, weights))
        return MixtureParams(rates.at[places].set(rates[seeds]), weights, bin_width=data.bin_width)

    def _e_step(self, params: MixtureParams, log_likelihoods: ByState, data: Trials) -> Conditioned:
        return params.state_prior.condition(log_likelihoods, data, hard=self.method != "em")

    def _held(self) -> dict[str, Array]:
        fixed = {} if self.weights is None else {"weights": self.weights / self.weights.sum()}
        return fixed | super()._held()

    def _dirichlet(self) -> Independent:
        return Independent(jnp.ones(self.num_states))

    def _distinctions(self, params: MixtureParams) -> tuple[Array, Array]:
        alike = jnp.zeros((self.num_states, self.num_states))
        return self._held().get("weights", alike[0]), alike
