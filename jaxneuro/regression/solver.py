"""Maximise every neuron's log posterior.

`climb` is the fast way. Each step tries one point for each neuron that is not yet done, so a
neuron that must backtrack holds up no other, and finished neurons cost nothing. Directions come
from L-BFGS on the shared geometry; the few neurons that outlast that get exact Newton steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.tracing import in_any_lane, select
from jaxneuro.regression.directions import Direction, Neuron, Vector
from jaxneuro.regression.geometry import Geometry
from jaxneuro.regression.objective import Coefficients, Regression
from jaxneuro.solvers import lbfgs

_MEMORY = 8
_BLOCK = 32  # Neurons evaluated together: enough for an efficient matrix product.
_BACKTRACK = 0.3
_MOST_BACKTRACKS = 30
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


def start_ascent(point: Coefficients) -> Ascent:
    """A search whose first try is this very point."""
    zeros, by_neuron = jnp.zeros_like(point), jnp.zeros_like(point[:, 0])
    memory = jax.vmap(lambda row: lbfgs.empty_memory(_MEMORY, len(row)))(point)
    none = by_neuron.astype(jnp.int32)
    place, direction = Place(point, by_neuron, zeros), Direction(zeros, zeros, by_neuron)
    return Ascent(place, direction, by_neuron, memory, none, none, none > 0)


def climb(problem: Regression, geometry: Geometry, ascent: Ascent, tolerance: Array) -> Ascent:
    """One try for each neuron that has more than its share of `tolerance` nats left to gain."""
    each = _for_each_neuron(problem, geometry)
    newton_from = max(25, problem.design.num_features // 4)  # About the cost of a Hessian.

    def update(neuron: Neuron, old: Ascent, tried: Place) -> tuple[Ascent, Array]:
        first = old.num_tries == 0
        moved = first | _is_better(neuron, old.place, tried, old.length * old.direction.step)
        place = select(moved, tried, old.place)
        fall = neuron.whiten(old.place.gradient - place.gradient)
        memory = lbfgs.remember(old.memory, old.length * old.direction.whitened, fall)
        direction = neuron.quasi_newton(place.point, place.gradient, memory)
        slight = old.direction.gain * old.length <= _resolution(neuron, place)
        new = Ascent(
            place,
            select(moved, direction, old.direction),
            jnp.where(moved, 1, _BACKTRACK * old.length),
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


def preconditioned_step(
    problem: Regression, geometry: Geometry, point: Coefficients
) -> tuple[Coefficients, Place]:
    """A cheap map whose fixed point is the optimum. It need not converge to it."""
    place = _evaluate(problem, geometry, point, None)

    def of_neuron(neuron: Neuron, point: Vector, gradient: Vector) -> Vector:
        sparsity = neuron.sparsity
        movable = jnp.ones_like(point).at[: len(neuron.free)].set(neuron.free)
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

    def shorten(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        lengths, accepted, tries = carry
        scaled = lengths[:, None] * steps
        tried = _evaluate(problem, geometry, place.point + each(Neuron.uncentered)(scaled), None)
        accepted |= each(_is_better)(place, tried, scaled)
        return jnp.where(accepted, lengths, _BACKTRACK * lengths), accepted, tries + 1

    def searching(carry: tuple[Array, Array, int]) -> Array:
        return ~carry[1].all() & (carry[2] < _MOST_BACKTRACKS)

    start = (jnp.where(problem.silent, 0, jnp.ones_like(place.value)), problem.silent, 0)
    lengths, accepted, _ = jax.lax.while_loop(searching, shorten, start)
    return jnp.where(accepted, lengths, 0)


def _is_better(neuron: Neuron, old: Place, new: Place, step: Vector) -> Bool[Array, ""]:
    penalty = neuron.penalty_change(old.point, step)
    integrated = (old.gradient + new.gradient) @ step / 2 - penalty
    return lbfgs.has_risen(new.value - old.value - penalty, integrated, _resolution(neuron, old))


def _resolution(neuron: Neuron, place: Place) -> Float[Array, ""]:
    """The rounding error of a neuron's value."""
    size = abs(place.value) + neuron.problem.spikes[neuron.index]
    return 30 * jnp.finfo(size.dtype).eps * size


def _is_done(neuron: Neuron, place: Place, direction: Direction, tolerance: Array) -> Array:
    problem = neuron.problem
    weights, bias, _ = problem.split(place.point)
    # Rounding the drive alone leaves about this much to gain.
    rounding = jnp.finfo(bias.dtype).eps * (4 + abs(bias) + abs(weights) @ abs(neuron.center))
    floor = neuron.information(place.point, place.gradient)[0] * rounding**2
    share = tolerance * problem.exposed[neuron.index] / problem.exposed.sum()
    return problem.silent[neuron.index] | (direction.gain <= jnp.maximum(share, floor))
