"""The body of every fit. Eager, traced and unrolled fits all repeat `take_step`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.models.protocol import Model, State
from jaxneuro.numerics.tracing import in_any_lane, select
from jaxneuro.solvers.em import Momentum, extrapolate, start_momentum
from jaxneuro.solvers.result import Fit, Status
from jaxneuro.solvers.stopping import Monitor, observe, start_monitor


class Problem(eqx.Module):
    """Everything that defines a fit, but for its key."""

    model: Model
    data: Trials
    init: Any
    checkpoint: State | None
    tol: Float[Array, ""]
    max_steps: int = eqx.field(static=True)
    accelerate: bool = eqx.field(static=True)


class Constants(NamedTuple):
    """What no step changes. Outside the loop's carry, restarts share it."""

    cache: Any
    num_observed: Float[Array, ""]


class Search(NamedTuple):
    """A fit under way. `kept` is the last good state; `objective` and `trace` are its own."""

    candidate: State
    kept: State
    checkpoint: State | None
    objective: Float[Array, ""]
    trace: Float[Array, " max_steps+1"]
    num_tried: Int[Array, ""]
    status: Int[Array, ""]
    monitor: Monitor
    momentum: Momentum | None


def essence(state: State) -> State:
    """The part of a state that its fixed point determines."""
    return State(state.params, state.posterior)


def begin(problem: Problem, key: PRNGKeyArray) -> tuple[Search, Constants]:
    model, data = problem.model, problem.data
    state = model.init(data, key=key) if problem.init is None else model.resume(problem.init, data)
    kept = essence(state)
    if problem.checkpoint is not None:
        state = model.restore(problem.checkpoint, state)
    candidate = replace(state, cache=None)
    search = Search(
        candidate=candidate,
        kept=kept,
        checkpoint=candidate if model.keeps_checkpoint else None,
        objective=jnp.array(jnp.nan, float),
        trace=jnp.zeros(problem.max_steps + 1),
        num_tried=jnp.array(0, jnp.int32),
        status=jnp.array(Status.RUNNING, jnp.int32),
        monitor=start_monitor(),
        momentum=start_momentum(model, candidate) if problem.accelerate else None,
    )
    return search, Constants(state.cache, data.num_observed)


def take_step(problem: Problem, constants: Constants, search: Search) -> Search:
    """Evaluate the candidate, keep it if it is good, and propose the next."""
    model, tried, momentum = problem.model, search.candidate, search.momentum
    tolerance = problem.tol * constants.num_observed
    state = replace(tried, cache=constants.cache)
    if problem.accelerate:
        stepped, info = model.advance(state, problem.data, tolerance)
    else:
        stepped, info = model.step(state, problem.data)
    stepped = replace(stepped, cache=None)

    magnitude = jnp.maximum(jnp.abs(info.objective), constants.num_observed)
    rounding = jnp.finfo(magnitude.dtype).eps * magnitude
    extrapolated = jnp.array(False) if momentum is None else momentum.in_use
    accepted = jnp.isfinite(info.objective)
    # Once gains are below rounding, a small fall is noise, and must not stop the momentum.
    slack = jnp.where(search.monitor.progress <= rounding, 100, 4) * rounding
    accepted &= ~extrapolated | (info.objective >= search.objective - slack)
    keep = accepted if info.keep is None else accepted & info.keep
    first = search.num_tried == 0
    objective = jnp.where(keep | first & accepted, info.objective, search.objective)

    streak = None if momentum is None else momentum.streak
    evidence = (search.monitor, tried, stepped, info, streak, tolerance, rounding)
    monitor, status = observe(*jax.lax.stop_gradient(evidence))
    status = jnp.where(first | ~accepted, Status.RUNNING, status)
    stalled = ~keep if info.remaining is None else info.stalled
    if stalled is not None:
        status = jnp.where((status == Status.CONVERGED) & stalled, Status.STALLED, status)
    exhausted = (status == Status.RUNNING) & (search.num_tried == problem.max_steps)
    status = jnp.where(exhausted, Status.MAX_STEPS, status)
    failure = jnp.where(first, Status.INVALID_START, Status.NON_FINITE)
    status = jnp.where(accepted | extrapolated, status, failure)

    candidate = stepped
    if momentum is not None:
        momentum, candidate = extrapolate(model, momentum, tried, stepped, accepted)
    return Search(
        candidate=candidate,
        kept=select(keep, essence(tried), search.kept),
        checkpoint=None if search.checkpoint is None else tried,
        objective=objective,
        trace=search.trace.at[search.num_tried].set(objective),
        num_tried=search.num_tried + 1,
        status=status.astype(jnp.int32),
        monitor=select(accepted, monitor, search.monitor),
        momentum=momentum,
    )


def run_until(problem: Problem, constants: Constants, search: Search, num_tried: Any) -> Search:
    """Step until the fit ends, or until it has tried this many states."""
    return jax.lax.while_loop(
        lambda search: (search.status == Status.RUNNING) & (search.num_tried < num_tried),
        lambda search: take_step(problem, constants, search),
        search,
    )


def run_unrolled(problem: Problem, constants: Constants, search: Search) -> Search:
    """The same steps as a differentiable scan. Two levels of checkpoints store 2√steps states."""
    length = math.isqrt(problem.max_steps) + 1

    def repeated(body: Any) -> Any:
        @jax.checkpoint
        def while_running(search: Search, _: None) -> tuple[Search, None]:
            running = search.status == Status.RUNNING
            following = jax.lax.cond(in_any_lane(running), body, lambda search: search, search)
            return select(running, following, search), None

        return lambda search: jax.lax.scan(while_running, search, length=length)[0]

    return repeated(repeated(lambda search: take_step(problem, constants, search)))(search)


def finish(problem: Problem, constants: Constants, search: Search) -> Fit:
    """The result so far. A search that is still running counts as interrupted."""
    params = problem.model.finalize(search.kept, problem.data)
    arrays = jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array))
    finite = jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
    status = jnp.where(search.status == Status.RUNNING, Status.INTERRUPTED, search.status)
    status = jnp.where(finite, status, jnp.maximum(status, Status.NON_FINITE))
    tried = jnp.arange(len(search.trace)) < search.num_tried
    trace = jnp.where(tried, search.trace, search.objective)
    num_steps = jnp.maximum(search.num_tried - 1, 0)
    final = jax.lax.stop_gradient(State(params, None, search.candidate.optimizer, constants.cache))
    diagnostics = problem.model.diagnose(final, problem.data)
    status = status.astype(jnp.int32)
    return Fit(params, search.objective, trace, num_steps, status, diagnostics, search.checkpoint)
