"""The squared-exponential kernel as a linear system, so that inference takes linear time.

A state with identity covariance follows ds = drift s dt / τ + noise, where the drift is a ladder:
antisymmetric and tridiagonal, with damping on its first state. One projection of that state has
covariance exp(−Δt² / 2τ²) at every lag and for every τ, to within 2.2e-7 with the 8 states used in
float32, and 7e-11 with the 12 used in float64. `experiments/derive_kernel.py` derives both.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

WHITE = 1e-3
"""The share of each latent's unit variance that is independent from bin to bin."""

SHORTEST_TIMESCALE = 0.1  # In bins. Neighbours then correlate at 2e-22.
_HALVINGS = 12
_TAYLOR_TERMS = 10

# Each is a ladder and its projection.
# fmt: off
_FLOAT32 = (
    [19.21315926451072, 11.231025632529438, 5.19053382844287, 3.5420691241652653,
     2.7282720647743117, 2.1801743475106616, 1.701824788432091, 1.1712913582608853],
    [6.245073419443192e-05, 0.001422427101526146, 0.000313037924514572, 0.012556862164250641,
     0.0011934809187175099, 0.10928561413411203, -0.0003236166357581119, 0.9939292356298773],
)
_FLOAT64 = (
    [35.903376226311416, 20.84950265686336, 9.479038269739435, 6.35912398785675,
     4.876219785644151, 3.9971148809441748, 3.393270214346815, 2.923403664299522,
     2.513680213100818, 2.1174614079584804, 1.6942531010264148, 1.1796404851699214],
    [-5.642693271397342e-07, 1.798577602594612e-05, -1.5857797621310023e-06,
     0.0001797320129248095, -6.258003328917528e-06, 0.0017012338556035918,
     -1.833794110343494e-05, 0.014470655496234627, -2.2722522106164685e-05,
     0.11444838557672145, 5.401387418093582e-06, 0.9933223240322909],
)
# fmt: on


def kernel_matrices(
    timescales: Float[Array, " latent"], num_bins: int
) -> Float[Array, "latent time time"]:
    """Each latent's covariance between bins."""
    bins = jnp.arange(num_bins, dtype=timescales.dtype)
    timescales = jnp.maximum(timescales, SHORTEST_TIMESCALE)
    lags = (bins[:, None] - bins[None])[None] / timescales[:, None, None]
    return (1 - WHITE) * jnp.exp(-(lags**2) / 2) + WHITE * jnp.eye(num_bins)[None]


def state_change(timescales: Float[Array, " latent"]) -> Float[Array, "state state"]:
    """The transition over one bin, less the identity. Timescales are in bins.

    A slow latent's transition is so near the identity that only this difference survives rounding.
    The first `latent` states are the smooth parts of the latents themselves.
    """
    drift = jnp.asarray(_drift(timescales.dtype == np.float64), timescales.dtype)
    small = (
        drift[None] / (2**_HALVINGS * jnp.maximum(timescales, SHORTEST_TIMESCALE))[:, None, None]
    )

    def refine(index: Array, change: Array) -> Array:
        # Horner's rule for exp − 1, and then repeated squaring.
        in_series = index < _TAYLOR_TERMS
        factor = jnp.where(in_series, small / jnp.maximum(_TAYLOR_TERMS - index, 1), change)
        return factor + factor @ change + jnp.where(in_series, 0, change)

    blocks = jax.lax.fori_loop(0, _TAYLOR_TERMS + _HALVINGS, refine, jnp.zeros_like(small))
    interleaved = blocks.transpose(1, 0, 2)[..., None] * jnp.eye(len(blocks))[None, :, None]
    return interleaved.reshape(len(blocks) * len(drift), -1)


@functools.cache
def _drift(in_float64: bool) -> Float[np.ndarray, "order order"]:
    """The ladder, reflected so that its projection is the first state."""
    ladder, projection = map(np.array, _FLOAT64 if in_float64 else _FLOAT32)
    drift = np.diag(ladder[1:], 1) - np.diag(ladder[1:], -1)
    drift[0, 0] = -ladder[0]
    normal = projection - np.eye(len(ladder))[0]
    mirror = np.eye(len(ladder)) - 2 * np.outer(normal, normal) / (normal @ normal)
    return mirror @ drift @ mirror
