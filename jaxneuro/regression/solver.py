"""Maximise every neuron's log posterior.

Each step tries one point for each neuron that is not yet done, so a neuron that must backtrack
holds up no other, and finished neurons cost nothing. Directions come from L-BFGS on the shared
geometry; the few neurons that outlast that get exact Newton steps.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import in_any_lane, select
from jaxneuro.regression.directions import Direction, Neuron, Vector
from jaxneuro.regression.geometry import Geometry
from jaxneuro.regression.objective import Coefficients, Regression
from jaxneuro.solvers import lbfgs
from jaxneuro.solvers.line_search import BACKTRACK, backtrack, has_risen, resolution
from jaxneuro.solvers.protocol import Info, Solver, State

_MEMORY = 8
_BLOCK = 32  # Neurons evaluated together: enough for an efficient matrix product.
_PATIENCE = 10


class Place(NamedTuple):
    """Coefficients, with the smooth part of their log posterior and its centred gradient."""

    point: Coefficients
    value: Float[Array, " neuron"]
    gradient: Coefficients


class Ascent(NamedTuple):
    """Each neuron's search. It will next try `length` times `direction`."""

    place: Place
    direction: Direction
    length: Float[Array, " neuron"]
    memory: lbfgs.Memory
    num_tries: Int[Array, " neuron"]
    num_idle: Int[Array, " neuron"]
    done: Bool[Array, " neuron"]


class RegressionState(NamedTuple):
    """A model's state as a regression. `constant` is the sum of the problem's `constants`."""

    problem: Regression
    geometry: Geometry
    point: Coefficients
    constant: Float[Array, ""]


class PopulationNewton(Solver):
    """For a model that is one concave regression for each neuron.

    Attributes:
        as_regression, as_params: From a state and its data, and back from coefficients.
    """

    as_regression: Callable[[State, Trials], RegressionState]
    as_params: Callable[[Coefficients, Regression, Trials], Any]

    differentiable: ClassVar[bool] = False

    def init(self, state: State, data: Trials) -> Ascent:
        """A search whose first try is this very point."""
        point = self.as_regression(state, data).point
        zeros, by_neuron = jnp.zeros_like(point), jnp.zeros_like(point[:, 0])
        memory = jax.vmap(lambda row: lbfgs.empty_memory(_MEMORY, len(row)))(point)
        none = by_neuron.astype(jnp.int32)
        place, direction = Place(point, by_neuron, zeros), Direction(zeros, zeros, by_neuron)
        return Ascent(place, direction, by_neuron, memory, none, none, none > 0)

    def step(
        self, model: Any, state: State, memory: Ascent, data: Trials, tolerance: Float[Array, ""]
    ) -> tuple[State, Ascent, Info]:
        problem, geometry, _, constant = self.as_regression(state, data)
        after = _try_steps(problem, geometry, memory, tolerance)
        # The first try evaluates the start itself. Later ones already know their starting value.
        values = jnp.where(memory.num_tries == 0, after.place.value, memory.place.value)
        objective = problem.log_posterior(memory.place.point, values) + constant
        info = Info(objective, remaining=jnp.where(memory.done.all(), 0, jnp.inf))
        return replace(state, params=self.as_params(after.place.point, problem, data)), after, info

    def fixed_point(self, model: Any, state: State, data: Trials) -> tuple[State, Info]:
        problem, geometry, point, constant = self.as_regression(
            model.resume(state.params, data), data
        )
        stepped, place = _preconditioned_step(problem, geometry, point)
        held = problem.silent[:, None] | ~jax.vmap(problem.movable)(problem.neurons)
        params = self.as_params(jnp.where(held, point, stepped), problem, data)
        return State(params), Info(problem.log_posterior(point, place.value) + constant)


def _try_steps(problem: Regression, geometry: Geometry, ascent: Ascent, tolerance: Array) -> Ascent:
    """One try for each neuron that has more than its share of `tolerance` nats left to gain."""
    each = _for_each_neuron(problem, geometry)
    newton_from = max(25, problem.design.num_features // 4)  # About the cost of a Hessian.

    def update(neuron: Neuron, old: Ascent, tried: Place) -> tuple[Ascent, Array]:
        first = old.num_tries == 0
        moved = first | _is_better(neuron, old.place, tried, old.length * old.direction.step)
        place = select(moved, tried, old.place)
        gradient_difference = neuron.whiten(old.place.gradient - place.gradient)
        memory = lbfgs.remember(
            old.memory, old.length * old.direction.whitened, gradient_difference
        )
        direction = neuron.quasi_newton(place.point, place.gradient, memory)
        slight = old.direction.gain * old.length <= _resolution(neuron, place)
        new = Ascent(
            place,
            select(moved, direction, old.direction),
            jnp.where(moved, 1, BACKTRACK * old.length),
            memory,
            old.num_tries + 1,
            jnp.where(slight & (old.num_tries > newton_from), old.num_idle + 1, 0),
            old.done,
        )
        exact = (old.num_tries >= newton_from) | neuron.needs_newton(place.point, place.gradient)
        return select(old.done, old, new), moved & ~old.done & exact

    def use_newton(carry: tuple[Direction, Array]) -> tuple[Direction, Array]:
        directions, waiting = carry
        index = waiting.argmax()
        place = jax.tree.map(lambda rows: rows[index], ascent.place)
        exact = Neuron(problem, geometry, index).newton(place.point, place.gradient)
        directions = jax.tree.map(lambda rows, row: rows.at[index].set(row), directions, exact)
        return directions, waiting.at[index].set(False)

    points = ascent.place.point + each(Neuron.uncentered)(
        ascent.length[:, None] * ascent.direction.step
    )
    ascent, stragglers = each(update)(ascent, _evaluate(problem, geometry, points, ~ascent.done))
    # Without the `cond`, XLA would hoist a lone neuron's Hessian out of a loop that never runs.
    direction = jax.lax.cond(
        in_any_lane(stragglers.any()),
        lambda: jax.lax.while_loop(
            lambda c: c[1].any(), use_newton, (ascent.direction, stragglers)
        )[0],
        lambda: ascent.direction,
    )
    done = each(_is_done, 0, 0, None)(ascent.place, direction, tolerance)
    return ascent._replace(direction=direction, done=done | (ascent.num_idle >= _PATIENCE))


def newton_step(
    problem: Regression, geometry: Geometry, point: Coefficients
) -> tuple[Coefficients, Place, Float[Array, " neuron"]]:
    """A differentiable, damped Newton step for every neuron; its start; and what remained there."""
    place = _evaluate(problem, geometry, point, None)

    def exact(inputs: tuple[Array, Place]) -> Direction:
        return Neuron(problem, geometry, inputs[0]).newton(inputs[1].point, inputs[1].gradient)

    direction = jax.lax.map(jax.checkpoint(exact), (problem.neurons, place))
    lengths = _line_search(*jax.lax.stop_gradient((problem, geometry, place, direction.step)))
    each = _for_each_neuron(problem, geometry)
    stepped = point + each(Neuron.uncentered)(lengths[:, None] * direction.step)
    stuck = (lengths < 1) & (direction.gain * lengths <= each(_resolution)(place))
    done = stuck | each(_is_done, 0, 0, None)(place, direction, 0.0)
    return stepped, place, jnp.where(done, 0, direction.gain)


def _preconditioned_step(
    problem: Regression, geometry: Geometry, point: Coefficients
) -> tuple[Coefficients, Place]:
    """A cheap map whose fixed point is the optimum. It need not converge to it."""
    place = _evaluate(problem, geometry, point, None)

    def of_neuron(neuron: Neuron, point: Vector, gradient: Vector) -> Vector:
        sparsity = neuron.sparsity
        movable = neuron.movable
        if sparsity is not None:
            movable *= ~sparsity.pinned(point)
            gradient -= jax.grad(lambda point: sparsity.terms(point).sum())(point)
        curvature = jax.lax.stop_gradient(neuron.curvature(point, gradient))
        step = neuron.unwhiten(neuron.whiten(gradient * movable) / curvature) * movable
        return (point + neuron.uncentered(step)) * movable

    return _for_each_neuron(problem, geometry)(of_neuron)(point, place.gradient), place


def _for_each_neuron(problem: Regression, geometry: Geometry) -> Callable[..., Callable]:
    def each(function: Callable, *axes: int | None) -> Callable:
        def of_index(index: Array, *rows: Any) -> Any:
            return function(Neuron(problem, geometry, index), *rows)

        return lambda *rows: jax.vmap(of_index, (0, *axes) if axes else 0)(problem.neurons, *rows)

    return each


def _evaluate(
    problem: Regression, geometry: Geometry, points: Coefficients, wanted: Array | None
) -> Place:
    """The places of at least the wanted neurons."""
    empty = (jnp.zeros_like(points[:, 0]), jnp.zeros_like(points))
    if wanted is None:
        values, gradients = problem.evaluate(points)
    # Features that are not stored would be rebuilt for each block.
    elif len(points) < 2 * _BLOCK or problem.design.history is not None:
        needed = in_any_lane(wanted.any())
        values, gradients = jax.lax.cond(needed, lambda: problem.evaluate(points), lambda: empty)
    else:
        order = jnp.argsort(~wanted)

        def fill(block: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
            neurons = jax.lax.dynamic_slice_in_dim(order, block * _BLOCK, _BLOCK)
            new = problem.evaluate(points[neurons], neurons)
            return jax.tree.map(lambda rows, block: rows.at[neurons].set(block), results, new)

        values, gradients = jax.lax.fori_loop(0, -(-wanted.sum() // _BLOCK), fill, empty)
    return Place(points, values, _for_each_neuron(problem, geometry)(Neuron.centered)(gradients))


def _line_search(problem: Regression, geometry: Geometry, place: Place, steps: Array) -> Array:
    each = _for_each_neuron(problem, geometry)

    def accepts(lengths: Array) -> Array:
        scaled = lengths[:, None] * steps
        tried = _evaluate(problem, geometry, place.point + each(Neuron.uncentered)(scaled), None)
        return each(_is_better)(place, tried, scaled)

    return backtrack(accepts, jnp.where(problem.silent, 0, jnp.ones_like(place.value)))


def _is_better(neuron: Neuron, old: Place, new: Place, step: Vector) -> Bool[Array, ""]:
    penalty = neuron.penalty_change(old.point, step)
    integrated = (old.gradient + new.gradient) @ step / 2 - penalty
    return has_risen(new.value - old.value - penalty, integrated, _resolution(neuron, old))


def _resolution(neuron: Neuron, place: Place) -> Float[Array, ""]:
    return resolution(place.value, neuron.problem.spikes[neuron.index])


def _is_done(neuron: Neuron, place: Place, direction: Direction, tolerance: Array) -> Array:
    problem = neuron.problem
    weights, bias, _ = problem.split(place.point)
    # Rounding the linear predictor alone leaves about this much to gain.
    rounding = jnp.finfo(bias.dtype).eps * (4 + abs(bias) + abs(weights) @ abs(neuron.center))
    floor = neuron.information(place.point, place.gradient)[0] * rounding**2
    share = tolerance * problem.exposed[neuron.index] / problem.exposed.sum()
    return problem.silent[neuron.index] | (direction.gain <= jnp.maximum(share, floor))
