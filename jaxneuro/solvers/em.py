"""Repeat a model's own step, such as EM's, with Nesterov momentum and adaptive restarts.

After k steps in one direction, the next step starts from

    x + (k − 1) / (k + 2) × (x − previous x).

An iteration that needs n steps then needs about √n. The momentum restarts when the step turns
against it, which takes no difference of objectives, and so still works in float32. A state that
lowers the objective is dropped for the plain step before it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import choose
from jaxneuro.solvers.line_search import rounding
from jaxneuro.solvers.protocol import Info, Solver, State
from jaxneuro.solvers.stopping import Monitor, observe, start_monitor

_PLAIN_STEPS = 5  # Early steps are long and far from linear.


class Momentum(NamedTuple):
    """`streak` counts the steps since the last restart, and `plain` is the last step's result."""

    streak: Float[Array, ""]
    plain: State

    @property
    def in_use(self) -> Bool[Array, ""]:
        """Whether the state now being tried was extrapolated."""
        return self.streak > 1


class EM(Solver):
    """Repeats the model's `step`. Given coordinates to extrapolate in, it takes far fewer.

    Args:
        to_coordinates: From a state to a pytree of arrays.
        from_coordinates: From any values of those, and a state like the one wanted, to valid
            parameters.
    """

    to_coordinates: Callable[[State], PyTree] | None = None
    from_coordinates: Callable[[PyTree, State], Any] | None = None

    def __check_init__(self) -> None:
        if (self.to_coordinates is None) != (self.from_coordinates is None):
            raise TypeError("EM takes both to_coordinates and from_coordinates, or neither.")

    def init(self, state: State, data: Trials) -> tuple[Monitor, Momentum | None]:
        if self.to_coordinates is None:
            return start_monitor(data.num_observed), None
        momentum = Momentum(jnp.array(1 - _PLAIN_STEPS, float), replace(state, cache=None))
        return start_monitor(data.num_observed), momentum

    def step(
        self, model: Any, state: State, memory: Any, data: Trials, tolerance: Float[Array, ""]
    ) -> tuple[State, Any, Info]:
        (monitor, momentum), (stepped, info) = memory, model.step(state, data)
        accepted, objective = jnp.isfinite(info.objective), info.objective
        if momentum is not None:
            # Once gains are below rounding, a small fall is noise, and must not stop the momentum.
            error = rounding(objective, monitor.num_terms)
            slack = jnp.where(monitor.progress <= error, 100, 3) * error
            accepted &= ~momentum.in_use | (objective >= monitor.objective - slack)
            objective = jnp.where(momentum.in_use & ~accepted, monitor.objective, objective)

        streak = None if momentum is None else momentum.streak
        seen = jax.lax.stop_gradient((monitor, state.params, stepped.params, info, streak))
        updated, remaining, stalled = observe(*seen)
        if momentum is not None:
            momentum, stepped = self._extrapolated(momentum, state, stepped, accepted)
        keep = accepted if info.keep is None else accepted & info.keep
        info = Info(objective, None, jnp.where(accepted, remaining, jnp.inf), keep, stalled)
        return stepped, (choose(accepted, updated, monitor), momentum), info

    def _extrapolated(
        self, momentum: Momentum, tried: State, stepped: State, accepted: Bool[Array, ""]
    ) -> tuple[Momentum, State]:
        """The next state to try, after a step from `tried` to `stepped`."""
        assert self.to_coordinates is not None and self.from_coordinates is not None
        (previous, unravel), (start, _), (end, _) = (
            ravel_pytree(self.to_coordinates(replace(state, cache=tried.cache)))
            for state in (momentum.plain, tried, stepped)
        )
        onward = accepted & (((end - start) * (end - previous)).sum() >= 0)
        streak = jnp.where(onward, momentum.streak + 1, 1)
        inertia = jnp.maximum(streak - 1, 0) / (jnp.abs(streak) + 2)
        ahead = self.from_coordinates(unravel(end + inertia * (end - previous)), stepped)
        stepped = replace(stepped, cache=None)
        momentum = Momentum(streak, choose(accepted, stepped, momentum.plain))
        return momentum, choose(momentum.in_use, replace(stepped, params=ahead), momentum.plain)
