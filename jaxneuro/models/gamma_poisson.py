"""A constant rate for each neuron, under its conjugate prior.

rate ~ Ga(concentration, rate)
count ~ Poisson(rate × observed seconds in the bin)
rate | counts ~ Ga(concentration + spikes, rate + observed seconds)
"""

from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import check_at_least
from jaxneuro.data.times import seconds_if_timed
from jaxneuro.data.trials import Trials
from jaxneuro.likelihoods.poisson import DEFAULT_CONCENTRATION, DEFAULT_RATE, Poisson
from jaxneuro.models.checks import Axes, check_broadcasts
from jaxneuro.models.classical import ClassicalModel
from jaxneuro.models.distributions import distributions
from jaxneuro.models.protocol import Params, checked
from jaxneuro.numerics.densities import (
    gamma_log_density,
    poisson_log_pmf,
    positive,
    safe_divide,
    update_gain,
)
from jaxneuro.numerics.tracing import as_float, is_traced
from jaxneuro.solvers.em import EM
from jaxneuro.solvers.protocol import Info, Solver, State


def as_duration(rate: Any) -> Float[Array, "..."]:
    """The rate of a gamma prior on spikes per second is a time."""
    return as_float(seconds_if_timed("rate", rate))


class GammaPoissonParams(Params):
    """`rates` are in spikes per second."""

    rates: Float[Array, " neuron"] = eqx.field(converter=as_float)

    @property
    def num_neurons(self) -> int:
        return self.rates.shape[-1]


class GammaPoisson(ClassicalModel):
    """Independent Poisson neurons with constant rates. The fit is the posterior mode.

    Args:
        concentration: The prior's shape: one number, or one for each neuron.
        rate: The prior's rate, in seconds. `concentration=1, rate=0` gives maximum likelihood.
        frozen: Values by parameter name, which a fit leaves as they are. See `freeze`.
    """

    concentration: Float[Array, "*#neuron"] = eqx.field(
        converter=as_float, default=DEFAULT_CONCENTRATION
    )
    rate: Float[Array, "*#neuron"] = eqx.field(converter=as_duration, default=DEFAULT_RATE)

    params_class: ClassVar = GammaPoissonParams
    parameters: ClassVar = {"rates": Axes("neuron", "non-negative")}
    is_encoding: ClassVar[bool] = True
    takes_inputs: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_at_least("concentration", self.concentration, 0, strictly=True)
        check_at_least("rate", self.rate, 0)

    @property
    def solver(self) -> Solver:
        return EM(max_steps=5)

    def resume(self, params: GammaPoissonParams, data: Trials) -> State:
        return State(replace(params, **self.frozen))

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        check_broadcasts("concentration", self.concentration, (data.num_neurons,), "(neuron,)")
        check_broadcasts("rate", self.rate, (data.num_neurons,), "(neuron,)")

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray | None = None) -> State:
        concentration, rate = self._update_prior(data)
        mode = safe_divide(jnp.maximum(concentration - 1, 0), rate, 0)
        return self.resume(GammaPoissonParams(mode, bin_width=data.bin_width), data)

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        solved = self.init(data)
        gain = update_gain(state.params.rates, solved.params.rates, self._update_prior(data)[1])
        return solved, Info(self.log_joint(state.params, None, data), remaining=gain)

    @checked
    def log_likelihood(self, params: GammaPoissonParams, data: Trials) -> Float[Array, ""]:
        """log p(data | params)."""
        return constant_log_likelihood(params.rates, data)

    @checked
    def log_joint(self, params: GammaPoissonParams, latents: None, data: Trials) -> Array:
        log_prior = gamma_log_density(params.rates, self.concentration, self.rate).sum()
        return self.log_likelihood(params, data) + log_prior

    def infer(
        self, params: GammaPoissonParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Any:
        """The same as `posterior(data)`."""
        self.check(data, params)
        return self.posterior(data)

    @checked
    def predict(
        self, params: GammaPoissonParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        return jnp.broadcast_to(positive(params.rates * data.bin_width), data.shape)

    @checked
    def sample(
        self, params: GammaPoissonParams, *, key: PRNGKeyArray, like: Trials
    ) -> tuple[None, Trials]:
        counts = Poisson().sample(key, self.predict(params, like), like.exposure)
        return None, like.with_counts(counts)

    def posterior(self, data: Trials) -> Any:
        """The posterior over the rates in spikes per second, as a `tfd.Gamma`."""
        return distributions().Gamma(*self._update_prior(data))

    def credible_interval(
        self, data: Trials, level: float = 0.95
    ) -> tuple[Float[Array, " neuron"], Float[Array, " neuron"]]:
        """The lower and upper ends of each rate's equal-tailed posterior interval."""
        if not is_traced(level) and not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
        posterior = self.posterior(data)
        return _quantile(posterior, (1 - level) / 2), _quantile(posterior, (1 + level) / 2)

    def predictive(self, data: Trials) -> Any:
        """The distribution of the count in one more bin, as a `tfd.NegativeBinomial`."""
        concentration, rate = self._update_prior(data)
        return distributions().NegativeBinomial(concentration, jnp.log(data.bin_width / rate))

    def log_evidence(self, data: Trials) -> Float[Array, ""]:
        """log p(data), with the rates integrated out. It needs a proper prior."""
        if not is_traced(self.rate) and not np.all(self.rate):
            raise ValueError("A prior with rate=0 is improper and has no evidence. Give rate > 0.")
        return self._log_evidence(data)

    @checked
    def _log_evidence(self, data: Trials) -> Float[Array, ""]:
        # Bayes' rule at the posterior mean avoids the closed form's cancelling log gammas.
        concentration, rate = self._update_prior(data)
        mean = GammaPoissonParams(concentration / rate, bin_width=data.bin_width)
        log_posterior = jnp.log(rate) + poisson_log_pmf(concentration, concentration)
        evidence = self.log_joint(mean, None, data) - log_posterior.sum()
        return jnp.where((self.rate > 0).all(), evidence, jnp.nan)

    @checked
    def _update_prior(self, data: Trials) -> tuple[Array, Array]:
        spikes, seconds = spikes_and_seconds(data)
        return self.concentration + spikes, self.rate + seconds


def _quantile(gamma: Any, probability: float) -> Float[Array, " neuron"]:
    """In float32 the exact inverse loses digits as spikes grow, and Wilson–Hilferty gains them."""
    variance = 1 / (9 * gamma.concentration)
    cube = gamma.mean() * (1 - variance + ndtri(probability) * jnp.sqrt(variance)) ** 3
    many = gamma.concentration > 0.1 / jnp.sqrt(jnp.finfo(cube.dtype).eps)
    return jnp.where(many, cube, gamma.quantile(probability))


def spikes_and_seconds(data: Trials) -> tuple[Float[Array, " neuron"], Float[Array, " neuron"]]:
    """Each neuron's total count, and the time for which it was observed."""
    entries, neurons = data.exposure_factors()
    return data.counts.sum((0, 1)), entries.sum((0, 1)) * neurons * data.bin_width


def constant_log_likelihood(rates: Float[Array, " neuron"], data: Trials) -> Float[Array, ""]:
    """The log-likelihood of constant rates. Unobserved entries, 0 in both terms, add nothing."""
    return Poisson().log_prob(data.counts, rates[None, None] * data.bin_width, data.exposure).sum()
