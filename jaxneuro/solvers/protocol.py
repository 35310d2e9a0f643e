"""What the driver asks of a solver, and what passes between them."""

import abc
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Bool, Float

from jaxneuro.data.trials import Trials


class State(eqx.Module):
    """Where a fit stands between steps.

    Attributes:
        params: The parameters.
        posterior: An approximate posterior, or an average, that each step refines. It is part of
            the fixed point.
        optimizer: History that the model's `step` needs, such as Adam's moments.
        cache: Statistics of the data, which no step changes.
    """

    params: Any
    posterior: Any = None
    optimizer: Any = None
    cache: Any = None


class Info(eqx.Module):
    """What a step reports about the state that it was given.

    Attributes:
        objective: What the fit maximises, in nats.
        gain: What the step gains, computed without subtracting two totals. From successive gains
            the solver estimates what remains. Without it, the solver watches the parameters.
        remaining: The gain that remains, if that is known. A fit ends when it is within tolerance.
        keep: False for a state that is worse than an earlier one, in a search that may go downhill.
            The fit reports the last state kept. If its gains end on any other, it has stalled.
        stalled: True if ending here would be giving up, which is not convergence.
    """

    objective: Float[Array, ""]
    gain: Float[Array, ""] | None = None
    remaining: Float[Array, ""] | None = None
    keep: Bool[Array, ""] | None = None
    stalled: Bool[Array, ""] | None = None


class Solver(eqx.Module):
    """A way to maximise a model's objective. `jn.fit` repeats its `step`.

    Attributes:
        max_steps, tol: The defaults of `jn.fit`.
    """

    max_steps: int = eqx.field(static=True, default=2000, kw_only=True)
    tol: float = eqx.field(static=True, default=1e-8, kw_only=True)

    differentiable: ClassVar[bool] = True
    """If not, `unroll=True` repeats the model's own `step` instead."""
    keeps_checkpoint: ClassVar[bool] = False
    """Whether a `Fit` holds the last state with its optimiser, from which to continue exactly."""

    def init(self, state: State, data: Trials) -> Any:
        """The memory that the solver carries from step to step."""
        return None

    @abc.abstractmethod
    def step(
        self, model: Any, state: State, memory: Any, data: Trials, tolerance: Float[Array, ""]
    ) -> tuple[State, Any, Info]:
        """The next state to try, the memory, and this state's objective and `remaining` gain."""

    def fixed_point(self, model: Any, state: State, data: Trials) -> tuple[State, Info]:
        """A map whose fixed point is the fit, for implicit gradients.

        It is given only `state.params` and `state.posterior`: a cache would hide the data from the
        gradient.
        """
        fresh = model.resume(state.params, data)
        return model.step(replace(fresh, posterior=state.posterior), data)

    def restore(self, checkpoint: State, fresh: State) -> State:
        """The state from which to continue a fit's checkpoint. `fresh` is from `model.resume`."""
        return replace(checkpoint, cache=fresh.cache)
