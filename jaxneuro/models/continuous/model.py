"""A model made of a Gaussian prior, a readout and a likelihood.

latents ~ prior
values[t] ~ likelihood(loadings @ latents[t] + offset + known effects[t])
"""

import abc
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import check_at_least, check_size
from jaxneuro.data.trials import Trials
from jaxneuro.latents.readout import centered_inputs
from jaxneuro.latents.sites import Emissions, Observations, Pass, converged
from jaxneuro.likelihoods import Family, Likelihood, likelihood_of
from jaxneuro.likelihoods.gaussian import Units
from jaxneuro.models.axes import LinearReadoutModel
from jaxneuro.models.checks import Axes, check_family, check_fewer_latents
from jaxneuro.models.classical import DISPERSIONS, KNOWN_EFFECTS, LatentModel, dispersion_of
from jaxneuro.models.continuous.elbo import distinct_neurons
from jaxneuro.models.continuous.params import standardized
from jaxneuro.models.protocol import as_seen_by, checked
from jaxneuro.numerics.densities import positive
from jaxneuro.numerics.tracing import as_float
from jaxneuro.solvers.protocol import State

READOUT = (
    {"loadings": Axes("neuron latent"), "offset": Axes("neuron")} | DISPERSIONS | KNOWN_EFFECTS
)


class ContinuousModel(LatentModel, LinearReadoutModel):
    """Its parameters give the prior and the readout, and `family` the likelihood."""

    num_latents: int = eqx.field(static=True)
    family: Family = eqx.field(static=True, default="poisson", kw_only=True)
    loading_scale: Float[Array, ""] = eqx.field(converter=as_float, default=1.0, kw_only=True)

    at_input_mean: ClassVar = frozenset({"offset"})

    def __check_init__(self) -> None:
        check_size("num_latents", self.num_latents)
        self.likelihood()
        check_at_least("loading_scale", self.loading_scale, 0, strictly=True)

    @abc.abstractmethod
    def _objective(self, data: Trials, params: Any = None) -> Any:
        """What a fit to these data maximises. `params` say only which inputs are in use."""

    @property
    def accepts_real_values(self) -> bool:  # type: ignore[override]
        return self.likelihood().real_valued

    def likelihood(self, bin_width: float = 1.0) -> Likelihood:
        return likelihood_of(self.family, bin_width)

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        self._check_family(data, params)
        if params is None:
            check_fewer_latents(self.num_latents, data)

    @checked
    def log_joint(
        self, params: Any, latents: Float[Array, "trial time latent"], data: Trials
    ) -> Float[Array, ""]:
        if latents.shape != (shape := (*data.shape[:2], self.num_latents)):
            raise ValueError(f"latents has shape {latents.shape}, not {shape}.")
        latents = jnp.where(data.in_trial[..., None], latents, 0)
        inputs, likelihood = params.inputs_of(data), self.likelihood(data.bin_width)
        (values, exposure), means = (
            self._observed(data),
            likelihood.mean(params.predictor(latents, inputs)),
        )
        objective = self._objective(data, params)
        return (
            likelihood.observed_log_prob(
                values, means, exposure, likelihood.log_dispersion(params)
            ).sum()
            + params.prior.log_prob(latents, inputs, data.in_trial)
            + objective.log_prior(params.standardized(objective.units))
        )

    @checked
    def sample(
        self, params: Any, *, key: PRNGKeyArray, like: Trials
    ) -> tuple[Float[Array, "trial time latent"], Trials]:
        """Latents and data, which under the Gaussian family are `real_valued`."""
        inputs, likelihood = params.inputs_of(like), self.likelihood(like.bin_width)
        latent_key, value_key = jax.random.split(key)
        latents = params.prior.sample(latent_key, inputs)
        means = likelihood.mean(params.predictor(latents, inputs))
        values = likelihood.sample(
            value_key, means, like.exposure, likelihood.log_dispersion(params)
        )
        return latents, replace(like.with_counts(values), real_valued=likelihood.real_valued)

    @checked
    def predict(
        self, params: Any, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        """Expected counts in a fully exposed bin or, of real values, expected values."""
        result = self._inferred(params, data)
        means = self.likelihood(data.bin_width).expected_mean(result.mean, result.variance).T
        return means if data.real_valued else positive(means)

    @checked
    def lower_bound(self, params: Any, data: Trials) -> Float[Array, ""]:
        """The ELBO on log p(data | params), summed over the data."""
        return self._blocks(params, data)[1].elbo(self._inferred(params, data)).sum()

    def resume(self, params: Any, data: Trials) -> State:
        objective = self._objective(data := as_seen_by(params, data), params)
        if objective.input_mean is not None and objective.input_mean.size:
            params = params.about(objective.input_mean)
        return objective.state(objective.point(params))

    def _check_family(self, data: Trials, params: Any) -> None:
        check_family(self.likelihood(), data, params)

    def _observed(self, data: Trials) -> tuple[Array, Array]:
        """What the likelihood is of, and each entry's exposure."""
        return data.counts, data.exposure

    def _blocks(self, params: Any, data: Trials) -> tuple[Any, Emissions]:
        """What the E-step needs: the prior's smoother, and the readout with its likelihood."""
        inputs, likelihood = params.inputs_of(data), self.likelihood(data.bin_width)
        smoother = params.prior.smoother(inputs, data.in_trial)
        return smoother, params.emissions(likelihood, Observations.of(data), inputs, smoother.root)

    def _inferred(self, params: Any, data: Trials) -> Pass:
        smoother, emissions = self._blocks(params, data)
        return converged(smoother, emissions, None)[0]

    def _elbo_fields(self, data: Trials, input_mean: Array | None) -> dict[str, Any]:
        """Those that every `ELBO` has."""
        likelihood, units, constant = self.likelihood(data.bin_width), None, jnp.zeros(())
        if likelihood.real_valued:
            units = Units.of(data.counts, data.exposure)
            constant = units.log_jacobian(data.observed.sum((0, 1), dtype=units.scale.dtype))
            data = replace(data, counts=units.standardized(data.counts, data.exposure))
        observations = Observations.of(data)
        return {
            "num_terms": data.num_observed,
            "constant": constant,
            "observations": observations,
            "likelihood": likelihood,
            "saturated": likelihood.saturated(data.counts).sum(),
            "units": units,
            "inputs": centered_inputs(data, input_mean),
            "regressors": self._regressors(data, input_mean),
            "loaded": distinct_neurons(observations, likelihood),
            "loading_precision": self.num_latents / self.loading_scale**2,
            "frozen": standardized(self._held(), units),
            "input_mean": input_mean,
            "input_origin": data.input_origin if self.takes_inputs else (),
        }

    @property
    def _optional(self) -> dict[str, bool]:
        return super()._optional | dispersion_of(self.likelihood())

    def _is_batch(self, params: Any) -> bool:
        return params.offset.ndim > 1

    def _loadings(self, params: Any) -> tuple[Array, Array]:
        return params.loadings, params.prior.covariance
