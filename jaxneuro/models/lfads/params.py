"""A trained LFADS: its network, and the units of the data that it was trained on."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxneuro.data.trials import Trials
from jaxneuro.likelihoods import Family, Likelihood, likelihood_of
from jaxneuro.likelihoods.poisson import DEFAULT_CONCENTRATION, DEFAULT_RATE
from jaxneuro.models.lfads.network import Network
from jaxneuro.models.lfads.recurrence import dot
from jaxneuro.models.lfads.windows import Batch
from jaxneuro.models.protocol import InputParams
from jaxneuro.numerics.densities import safe_divide, safe_sqrt
from jaxneuro.numerics.moments import weighted_mean

_OUTLIER = 8.0  # Standard deviations beyond which the encoder's input is squashed.
_LOG_RANGE = 15.0


class Scales(eqx.Module):
    """Statistics of the training data, which make the network indifferent to units.

    Attributes:
        mean_counts: In a fully exposed bin.
        gains: From a count's deviation to the encoder's input. 0 for a neuron that never fired.
        spread: Roughly how far each neuron's log rate varies, relative to a typical neuron's.
    """

    mean_counts: Float[Array, " neuron"]
    gains: Float[Array, " neuron"]
    spread: Float[Array, " neuron"]
    input_mean: Float[Array, " feature"]
    input_gains: Float[Array, " feature"]


def scales_of(data: Trials) -> Scales:
    exposure, spikes = data.exposure, data.counts.sum((0, 1))
    total = exposure.sum((0, 1)) + DEFAULT_RATE / data.bin_width
    mean = (spikes + DEFAULT_CONCENTRATION - 1) / total
    squares = ((data.counts - exposure * mean[None, None]) ** 2).sum((0, 1))
    variance, support = jnp.maximum(squares / total, mean), spikes / (spikes + 10)
    # Halfway to a common scale: a sparse neuron says less than its own variance suggests.
    gains = support / jnp.sqrt((variance + safe_divide(support @ variance, support.sum(), 1.0)) / 2)
    spread = support * jnp.minimum(10 * jnp.sqrt(variance) / mean, 1)
    inputs = data.counts[..., :0] if data.inputs is None else data.inputs
    input_mean = weighted_mean(inputs, data.in_trial)
    deviation = safe_sqrt(weighted_mean((inputs - input_mean[None, None]) ** 2, data.in_trial))
    return Scales(
        mean, gains, spread, input_mean, safe_divide(jnp.ones_like(deviation), deviation, 0.0)
    )


class LFADSParams(InputParams):
    """`window` is the length, in bins, of what the network was trained on and is run on.

    `covariates` are the positions of the inputs that go to the readout.
    """

    network: Network
    scales: Scales
    window: int = eqx.field(static=True)
    family: Family = eqx.field(static=True, default="poisson")
    covariates: tuple[int, ...] = eqx.field(static=True, default=())

    @property
    def num_neurons(self) -> int:
        return self.scales.mean_counts.shape[-1]

    @property
    def num_known(self) -> int:
        return self.scales.input_mean.shape[-1]

    @property
    def likelihood(self) -> Likelihood:
        """Whose predictor is the log of a bin's expected count."""
        return likelihood_of(self.family)

    @property
    def log_dispersion(self) -> Float[Array, "1 1 neuron"] | None:
        logs = self.network.log_dispersion
        return None if logs is None else logs[None, None]

    @property
    def dispersion(self) -> Float[Array, " neuron"] | None:
        """Of the negative binomial family: variance = mean + mean² / dispersion."""
        logs = self.network.log_dispersion
        return None if logs is None else jnp.exp(logs)

    @property
    def covariate_weights(self) -> Float[Array, "neuron feature"] | None:
        """What each input adds directly to the log rates, in its own units."""
        if (weights := self.network.covariate_weights) is None:
            return None
        rows = jnp.eye(self.num_known)[:, self.covariates] @ weights
        return rows.mT * self.scales.spread[..., None] * self.scales.input_gains[..., None, :]

    def log_prob(self, batch: Batch, expected: Float[Array, "time batch neuron"]) -> Array:
        return self.likelihood.observed_log_prob(
            batch.counts, expected, batch.exposure, self.log_dispersion
        )

    def driving(self, batch: Batch) -> Float[Array, "time batch feature"]:
        """The known inputs that reach the generator."""
        reach = ~np.isin(np.arange(self.num_known), self.covariates)
        return self.known(batch) * reach[None, None] if self.covariates else self.known(batch)

    def known(self, batch: Batch) -> Float[Array, "time batch feature"]:
        """Standardised inputs. A fit without inputs ignores them."""
        centered = batch.inputs[..., : self.num_known] - self.scales.input_mean[None, None]
        return centered * self.scales.input_gains[None, None]

    def features(
        self, batch: Batch, visible: Array | bool = True
    ) -> Float[Array, "time batch feature"]:
        """What the encoder reads. Hidden entries stand at their mean, and the rest grow."""
        gains = self.scales.gains[None, None]
        deviations = (batch.counts - batch.exposure * self.scales.mean_counts[None, None]) * gains
        deviations /= jnp.sqrt(1 + (deviations / _OUTLIER) ** 2)
        information = self.scales.mean_counts * self.scales.gains**2
        present = jnp.where(visible, batch.exposure, 0) @ information
        share = jnp.maximum(safe_divide(present, information.sum(), 1.0), 0.25)
        return jnp.concatenate(
            [jnp.where(visible, deviations, 0) / share[..., None], self.known(batch)], -1
        )

    def log_gains(
        self, factors: Float[Array, "time batch factor"], batch: Batch
    ) -> Float[Array, "time batch neuron"]:
        """The log of each rate over the neuron's mean."""
        linear = self.network.readout(factors)
        if (weights := self.network.covariate_weights) is not None:
            linear += dot(self.known(batch)[..., self.covariates], weights)
        return jnp.clip(linear * self.scales.spread[None, None], -_LOG_RANGE, _LOG_RANGE)

    def expected(
        self, factors: Float[Array, "time batch factor"], batch: Batch
    ) -> Float[Array, "time batch neuron"]:
        """Counts in a fully exposed bin."""
        return self.likelihood.mean(self.predictor(self.log_gains(factors, batch)))

    def predictor(self, log_gains: Float[Array, "time batch neuron"]) -> Array:
        return self.likelihood.predictor_for(self.scales.mean_counts)[None, None] + log_gains


class LFADSLatents(NamedTuple):
    """All that is random in the generator."""

    initial_state: Float[Array, "trial generator"]
    inferred_inputs: Float[Array, "trial time inferred"]
