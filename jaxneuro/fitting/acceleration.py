"""Squared extrapolation (SQUAREM; Varadhan and Roland 2008) of a slow fixed-point iteration.

Two plain steps give a velocity r and an acceleration v. The third starts from

    origin + 2 a r + a² v,    a = |r| / |v|,

which is the limit of the iteration if it has one rate. If that lowered the objective, it is
dropped. Each call here follows exactly one step of the model, so steps stay countable and cheap.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.models.protocol import Model, State
from jaxneuro.numerics.densities import safe_divide, safe_sqrt
from jaxneuro.numerics.tracing import select

_PLAIN_STEPS = 10  # Early steps are long and far from linear.
_GROWTH = 4.0


class Extrapolation(NamedTuple):
    """`phase` is 0 and 1 for the plain steps, 2 for the jump, and negative while warming up."""

    phase: Int[Array, ""]
    origin: Float[Array, " coordinate"]
    fallback: State
    longest: Float[Array, ""]
    at_limit: Bool[Array, ""]

    @property
    def jumped(self) -> Bool[Array, ""]:
        """Whether the state now being tried came from a jump."""
        return self.phase == 2


def start_extrapolation(model: Model, state: State) -> Extrapolation | None:
    coordinates = model.coordinates(state)
    if coordinates is None:
        return None
    phase, longest = jnp.array(-_PLAIN_STEPS, jnp.int32), jnp.array(_GROWTH, float)
    return Extrapolation(phase, ravel_pytree(coordinates)[0], state, longest, jnp.array(False))


def extrapolate(
    model: Model, memory: Extrapolation, tried: State, stepped: State, accepted: Bool[Array, ""]
) -> tuple[Extrapolation, State]:
    """The next state to try, after a step from `tried` to `stepped`."""
    current, unravel = ravel_pytree(model.coordinates(tried))
    following, _ = ravel_pytree(model.coordinates(stepped))
    velocity = current - memory.origin
    change = following - current - velocity
    ideal = safe_sqrt(safe_divide((velocity**2).sum(), (change**2).sum(), 1.0))
    length = jnp.clip(ideal, 1, memory.longest)
    target = memory.origin + 2 * length * velocity + length**2 * change
    jump = model.at_coordinates(unravel(target), stepped)

    factor = jnp.where(accepted, jnp.where(memory.at_limit, _GROWTH, 1), 1 / _GROWTH)
    longest = jnp.where(memory.jumped, jnp.maximum(memory.longest * factor, 2), memory.longest)
    plain = select(accepted, stepped, memory.fallback)
    phase = jnp.where(memory.jumped, 0, memory.phase + 1)
    updated = Extrapolation(phase, current, stepped, longest, ideal >= memory.longest)
    return updated, select(updated.jumped, jump, plain)
