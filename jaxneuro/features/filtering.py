"""Filters along time that stay inside their trial."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


def filtered(
    signal: Float[Array, "trial time channel"],
    kernels: Float[ArrayLike, "lag kernel"],
    first_lag: int,
) -> Float[Array, "trial time channel kernel"]:
    """Σⱼ kernels[j] · signal[t − first_lag − j], with zeros beyond both ends of each trial."""
    kernels = jnp.asarray(kernels, signal.dtype)
    num_trials, num_bins, num_channels = signal.shape
    last_lag = first_lag + len(kernels) - 1
    before, after = max(last_lag, 0), max(-first_lag, 0)
    padded = jnp.pad(signal, ((0, 0), (before, after), (0, 0)))
    reached = padded[:, before - last_lag : before - first_lag + num_bins]
    if len(kernels) == 1:
        return reached[..., None] * kernels[None, None]
    rows = jnp.moveaxis(reached, 2, 1).reshape(num_trials * num_channels, -1, 1)
    outputs = jax.lax.conv_general_dilated(
        rows, kernels[::-1, None], (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC")
    )
    return jnp.moveaxis(outputs.reshape(num_trials, num_channels, num_bins, -1), 1, 2)
