"""Where a linear system settles."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.numerics.linear import symmetric

type Square = Float[Array, "latent latent"]
_DOUBLINGS = 26  # Reaches any decay that float32 can tell from none.


def stationary_covariance(dynamics: Square, noise: Square) -> tuple[Square, Bool[Array, ""]]:
    """The sum of Aᵏ noise Aᵏᵀ, and whether it converges. If it does not, `noise` stands in."""

    def double(carry: tuple[Square, Square], _: None) -> tuple:
        power, covariance = carry
        return (power @ power, covariance + power @ covariance @ power.T), None

    def limit(dynamics: Square) -> tuple[Square, Square]:
        return jax.lax.scan(double, (dynamics, noise), length=_DOUBLINGS)[0]

    # An overflow that is masked afterwards would still give NaN gradients.
    stable = abs(limit(jax.lax.stop_gradient(dynamics))[0]).max() < 0.1
    return symmetric(limit(jnp.where(stable, dynamics, 0))[1]), stable
