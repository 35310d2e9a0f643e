"""Where a linear system settles."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.numerics.linear import symmetric

type Square = Float[Array, "latent latent"]
_DOUBLINGS = 26  # Reaches any decay that float32 can tell from none.
_LARGEST_POWER = 1e5


def stationary_covariance(dynamics: Square, noise: Square) -> tuple[Square, Bool[Array, ""]]:
    """The sum of Aᵏ noise Aᵏᵀ, and whether it converges. If it does not, `noise` stands in."""

    def double(carry: tuple[Square, Square], _: None) -> tuple:
        # Masking an overflow afterwards would still give NaN gradients, so growth stops short.
        power, covariance = carry
        bounded = abs(power).max() < _LARGEST_POWER
        factor = jnp.where(bounded, power, 0)
        return (
            jnp.where(bounded, factor @ factor, power),
            covariance + factor @ covariance @ factor.T,
        ), None

    power, covariance = jax.lax.scan(double, (dynamics, noise), length=_DOUBLINGS)[0]
    stable = abs(power).max() < 0.1
    return symmetric(jnp.where(stable, covariance, noise)), stable
