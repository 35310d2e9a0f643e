"""Nesterov momentum with adaptive restarts, for a slow fixed-point iteration such as EM.

After k steps in one direction, the next step starts from

    x + (k − 1) / (k + 2) × (x − previous x).

An iteration that needs n steps then needs about √n. The momentum restarts when the step turns
against it, which takes no difference of objectives, and so still works in float32. A state that
lowers the objective is dropped for the plain step before it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxneuro.models.protocol import Model, State
from jaxneuro.numerics.tracing import select

_PLAIN_STEPS = 5  # Early steps are long and far from linear.


class Momentum(NamedTuple):
    """`streak` counts the steps since the last restart, and `plain` is the last step's result."""

    streak: Float[Array, ""]
    plain: State

    @property
    def in_use(self) -> Bool[Array, ""]:
        """Whether the state now being tried was extrapolated."""
        return self.streak > 1


def start_momentum(model: Model, state: State) -> Momentum | None:
    if model.coordinates(state) is None:
        return None
    return Momentum(jnp.array(1 - _PLAIN_STEPS, float), state)


def extrapolate(
    model: Model, momentum: Momentum, tried: State, stepped: State, accepted: Bool[Array, ""]
) -> tuple[Momentum, State]:
    """The next state to try, after a step from `tried` to `stepped`."""
    previous, unravel = ravel_pytree(model.coordinates(momentum.plain))
    start, end = (ravel_pytree(model.coordinates(state))[0] for state in (tried, stepped))
    onward = accepted & (((end - start) * (end - previous)).sum() >= 0)
    streak = jnp.where(onward, momentum.streak + 1, 1)
    inertia = jnp.maximum(streak - 1, 0) / (jnp.abs(streak) + 2)
    ahead = model.at_coordinates(unravel(end + inertia * (end - previous)), stepped)
    momentum = Momentum(streak, select(accepted, stepped, momentum.plain))
    return momentum, select(momentum.in_use, ahead, momentum.plain)
