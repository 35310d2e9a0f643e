"""GPFA's parameters and posterior."""

import equinox as eqx
from jaxtyping import Array, Float

from jaxneuro.models.protocol import Params
from jaxneuro.numerics.tracing import as_float, as_float_or_none


class GPFAParams(Params):
    """`loadings`, `offset` and `noise` are on the scale of root counts per bin.

    Attributes:
        noise: Each neuron's private variance.
        timescales: τ of exp(−Δt² / 2τ²), in seconds.
        readout_weights, readout_bias: From latents to log spikes per second, for `predict`.
    """

    loadings: Float[Array, "neuron latent"] = eqx.field(converter=as_float)
    offset: Float[Array, " neuron"] = eqx.field(converter=as_float)
    noise: Float[Array, " neuron"] = eqx.field(converter=as_float)
    timescales: Float[Array, " latent"] = eqx.field(converter=as_float)
    readout_weights: Float[Array, "neuron latent"] | None = eqx.field(
        converter=as_float_or_none, default=None
    )
    readout_bias: Float[Array, " neuron"] | None = eqx.field(
        converter=as_float_or_none, default=None
    )

    @property
    def num_neurons(self) -> int:
        return self.offset.shape[-1]

    @property
    def timescales_in_bins(self) -> Float[Array, " latent"]:
        return self.timescales / self.bin_width


class GPFAPosterior(eqx.Module):
    """The latents' mean and marginal covariance in each bin. Padding's are arbitrary."""

    mean: Float[Array, "trial time latent"]
    covariance: Float[Array, "trial time latent latent"]
