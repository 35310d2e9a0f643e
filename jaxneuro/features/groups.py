"""One group's columns of a design matrix, and what they learn from the training bins."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxneuro.data.inputs import Origin
from jaxneuro.features.filtering import filtered
from jaxneuro.features.terms import Sampled, Term
from jaxneuro.numerics.moments import weighted_mean
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import as_float


class FeatureGroup(eqx.Module):
    """A term, without its values, and its training statistics. Inputs are (raw − offset) / scale.

    A channel's columns share one scale. Separate ones would bend a smoothness prior, and would
    blow up the basis functions that the training data barely reach.
    """

    term: Term = eqx.field(static=True)
    bin_width: float = eqx.field(static=True)
    stand_in: Float[Array, "channel function"]
    mean: Float[Array, "channel column"]
    offset: Float[Array, "channel column"]
    scale: Float[Array, "channel 1"]
    origin: Origin = eqx.field(static=True, default=())

    @property
    def average_input(self) -> Float[Array, "channel column"]:
        return (self.mean - self.offset) / self.scale

    def departure_at(self, points: Float[Any, " point"]) -> Float[Array, "point channel column"]:
        """How far the inputs are from their training mean while the covariate stays at a point."""
        values = self.term.located(points)[None, :, None] - np.array(self.origin or 0, ndmin=3)
        signal = as_float(self.term.signal(values))[0]
        return (_steady(self.term, self.bin_width, signal) - self.mean[None]) / self.scale[None]

    def check(self, sampled: Sampled, bin_width: float) -> None:
        if bin_width != self.bin_width:
            raise ValueError(
                f"The bins are {bin_width:g} s wide, but the design's are {self.bin_width:g} s. "
                "Bin both alike."
            )
        if (num_channels := sampled[0].shape[-1]) != len(self.mean):
            raise ValueError(f"Got {num_channels} channels. Give {len(self.mean)}, as in training.")


@compiled
def learn_group(
    term: Term,
    sampled: Sampled,
    used: Bool[Array, "trial time"],
    bin_width: float,
    standardize: bool,
) -> FeatureGroup:
    values, known = sampled
    lags, _ = term.kernels(bin_width)
    if (nearest := abs(lags).min()) >= used.shape[1]:
        raise ValueError(
            f"The shortest lag, {nearest * bin_width:g} s, is longer than every trial. "
            "Give lags in seconds."
        )
    stand_in = term.stand_in(weighted_mean(term.signal(values), known & used[..., None]))
    raw = _raw_columns(term, bin_width, stand_in, sampled)
    mean = weighted_mean(raw, used)
    variance = weighted_mean((raw - mean[None, None]) ** 2, used).mean(-1, keepdims=True)
    scale = jnp.sqrt(jnp.where((variance == 0) | (not standardize), 1, variance))
    return FeatureGroup(term, bin_width, stand_in, mean, mean * standardize, scale)


@compiled
def build_inputs(
    groups: Sequence[FeatureGroup], samples: Sequence[Sampled], in_trial: Bool[Array, "trial time"]
) -> Float[Array, "trial time feature"]:
    blocks = []
    for group, sampled in zip(groups, samples, strict=True):
        raw = _raw_columns(group.term, group.bin_width, group.stand_in, sampled)
        block = (raw - group.offset[None, None]) / group.scale[None, None]
        blocks.append(block.reshape(*in_trial.shape, -1))
    return jnp.where(in_trial[..., None], jnp.concatenate(blocks, -1), 0)


def _raw_columns(
    term: Term, bin_width: float, stand_in: Array, sampled: Sampled
) -> Float[Array, "trial time channel column"]:
    values, known = sampled
    lags, kernels = term.kernels(bin_width)
    # The filter pads with zeros, so it is given the signal's departure from its stand-in.
    departure = jnp.where(known[..., None], term.signal(values) - stand_in[None, None], 0)
    columns = filtered(departure.reshape(*values.shape[:2], -1), kernels, int(lags[0]))
    return columns.reshape(*values.shape, -1) + _steady(term, bin_width, stand_in)[None, None]


def _steady(
    term: Term, bin_width: float, signal: Float[Array, "*channel function"]
) -> Float[Array, "*channel column"]:
    """The raw columns for a signal that never changes."""
    gains = as_float(term.kernels(bin_width)[1].sum(0))
    return jnp.tensordot(signal, gains, 0).reshape(*signal.shape[:-1], -1)
