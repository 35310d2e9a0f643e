"""GPFA's parameters and posterior."""

import equinox as eqx
from jaxtyping import Array, Float

from jaxneuro.latents.gaussian_process.prior import GaussianProcess
from jaxneuro.latents.readout import KnownEffects
from jaxneuro.models.continuous.params import ContinuousParams
from jaxneuro.numerics.tracing import as_float, as_float_or_none


class GPFAParams(ContinuousParams):
    """The readout is on the scale of root counts per bin or, in a count family, of log rates.

    Attributes:
        noise: Each neuron's private variance. None in a count family.
        timescales: τ of exp(−Δt² / 2τ²), in seconds.
        readout_weights, readout_bias, readout_effects: After a Gaussian fit to counts, the readout
            to log spikes per second that `predict` uses.
    """

    loadings: Float[Array, "neuron latent"] = eqx.field(converter=as_float)
    offset: Float[Array, " neuron"] = eqx.field(converter=as_float)
    noise: Float[Array, " neuron"] | None = eqx.field(converter=as_float_or_none)
    timescales: Float[Array, " latent"] = eqx.field(converter=as_float)
    readout_weights: Float[Array, "neuron latent"] | None = eqx.field(
        converter=as_float_or_none, default=None
    )
    readout_bias: Float[Array, " neuron"] | None = eqx.field(
        converter=as_float_or_none, default=None
    )
    readout_effects: KnownEffects | None = eqx.field(default=None, kw_only=True)

    @property
    def timescales_in_bins(self) -> Float[Array, " latent"]:
        return self.timescales / self.bin_width

    @property
    def prior(self) -> GaussianProcess:
        return GaussianProcess(self.timescales_in_bins)


class GPFAPosterior(eqx.Module):
    """The latents' mean and marginal covariance in each bin. Padding's are arbitrary."""

    mean: Float[Array, "trial time latent"]
    covariance: Float[Array, "trial time latent latent"]
