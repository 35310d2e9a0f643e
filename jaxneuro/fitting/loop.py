"""The body of every fit. Eager, traced and unrolled fits all repeat `take_step`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.programs import make_room
from jaxneuro.numerics.tracing import choose, in_any_lane, select
from jaxneuro.solvers.em import EM
from jaxneuro.solvers.protocol import Solver, State
from jaxneuro.solvers.result import Fit, Status


class Problem(eqx.Module):
    """Everything that defines a fit, but for its key.

    If the model has arranged the `data` anew, `given` holds them as they came.
    """

    model: Model
    data: Trials
    init: Any
    checkpoint: State | None
    tol: Float[Array, ""]
    max_steps: int = eqx.field(static=True)
    accelerate: bool = eqx.field(static=True)
    given: Trials | None = None

    @property
    def solver(self) -> Solver:
        return self.model.solver if self.accelerate else EM()


class Constants(NamedTuple):
    """What no step changes. Outside the loop's carry, restarts share it."""

    cache: Any
    num_observed: Float[Array, ""]


class Carry(NamedTuple):
    """A fit under way. `kept` is the last good state; `objective` and `trace` are its own."""

    candidate: State
    kept: State
    checkpoint: State | None
    objective: Float[Array, ""]
    trace: Float[Array, " max_steps+1"]
    num_tried: Int[Array, ""]
    status: Int[Array, ""]
    memory: Any


def fixed_point_state(state: State) -> State:
    """The part of a state that its fixed point determines."""
    return State(state.params, state.posterior)


def begin(problem: Problem, key: PRNGKeyArray) -> tuple[Carry, Constants]:
    make_room()
    model, data = problem.model, problem.data
    start = problem.init
    if start is None and problem.given is not None:
        start = model.init(problem.given, key=key).params
    state = model.init(data, key=key) if start is None else model.resume(start, data)
    kept = fixed_point_state(state)
    if problem.checkpoint is not None:
        state = model.solver.restore(problem.checkpoint, state)
    candidate = replace(state, cache=None)
    carry = Carry(
        candidate=candidate,
        kept=kept,
        checkpoint=candidate if model.solver.keeps_checkpoint else None,
        objective=jnp.array(jnp.nan, float),
        trace=jnp.zeros(problem.max_steps + 1),
        num_tried=jnp.array(0, jnp.int32),
        status=jnp.array(Status.RUNNING, jnp.int32),
        memory=problem.solver.init(state, data),
    )
    return carry, Constants(state.cache, data.num_observed)


def take_step(problem: Problem, constants: Constants, carry: Carry) -> Carry:
    """Evaluate the candidate, keep it if it is good, and propose the next.

    Every solver's fit ends here by one rule: when the gain that remains is within tolerance.
    """
    tried, first = carry.candidate, carry.num_tried == 0
    tolerance = problem.tol * constants.num_observed
    candidate, memory, info = problem.solver.step(
        problem.model, replace(tried, cache=constants.cache), carry.memory, problem.data, tolerance
    )
    finite = jnp.isfinite(info.objective)
    keep = finite if info.keep is None else finite & info.keep
    objective = jnp.where(keep | first & finite, info.objective, carry.objective)

    assert info.remaining is not None
    done = ~first & (info.remaining <= tolerance)
    outcomes = {
        Status.INVALID_START: ~finite & first,
        Status.NON_FINITE: ~finite,
        Status.STALLED: done & (False if info.stalled is None else info.stalled),
        Status.CONVERGED: done,
        Status.MAX_STEPS: carry.num_tried == problem.max_steps,
    }
    status = jnp.select(list(outcomes.values()), list(map(int, outcomes)), int(Status.RUNNING))
    return Carry(
        candidate=replace(candidate, cache=None),
        kept=choose(keep, fixed_point_state(tried), carry.kept),
        checkpoint=None if carry.checkpoint is None else tried,
        objective=objective,
        trace=carry.trace.at[carry.num_tried].set(objective),
        num_tried=carry.num_tried + 1,
        status=status.astype(jnp.int32),
        memory=memory,
    )


def run_until(problem: Problem, constants: Constants, carry: Carry, num_tried: Any) -> Carry:
    """Step until the fit ends, or until it has tried this many states."""
    return jax.lax.while_loop(
        lambda carry: (carry.status == Status.RUNNING) & (carry.num_tried < num_tried),
        lambda carry: take_step(problem, constants, carry),
        carry,
    )


def run_unrolled(problem: Problem, constants: Constants, carry: Carry) -> Carry:
    """The same steps as a differentiable scan. Two levels of checkpoints store 2√steps states."""
    length = math.isqrt(problem.max_steps) + 1

    def repeated(body: Any) -> Any:
        @jax.checkpoint
        def while_running(carry: Carry, _: None) -> tuple[Carry, None]:
            running = carry.status == Status.RUNNING
            following = jax.lax.cond(in_any_lane(running), body, lambda carry: carry, carry)
            return select(running, following, carry), None

        return lambda carry: jax.lax.scan(while_running, carry, length=length)[0]

    return repeated(repeated(lambda carry: take_step(problem, constants, carry)))(carry)


def finish(problem: Problem, constants: Constants, carry: Carry) -> Fit:
    """The result so far. A search that is still running counts as interrupted."""
    params = problem.model.finalize(carry.kept, problem.data)
    arrays = jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array))
    finite = jnp.isfinite(ravel_pytree(arrays)[0]).all()
    status = jnp.where(carry.status == Status.RUNNING, Status.INTERRUPTED, carry.status)
    status = jnp.where(finite, status, jnp.maximum(status, Status.NON_FINITE))
    tried = jnp.arange(len(carry.trace)) < carry.num_tried
    trace = jnp.where(tried, carry.trace, carry.objective)
    num_steps = jnp.maximum(carry.num_tried - 1, 0)
    final = jax.lax.stop_gradient(State(params, None, carry.candidate.optimizer, constants.cache))
    diagnostics = problem.model.diagnose(final, problem.data)
    status = status.astype(jnp.int32)
    return Fit(params, carry.objective, trace, num_steps, status, diagnostics, carry.checkpoint)
