"""A fit as a differentiable function of its model, data and starting point.

At a fixed point x = f(x, θ), the cotangent of θ is uᵀ ∂f/∂θ, where u solves (I − ∂f/∂x)ᵀ u = x̄.
That costs one linear solve, and no memory for the steps that found x.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxneuro.data.trials import Trials
from jaxneuro.fitting import loop
from jaxneuro.fitting.loop import Problem
from jaxneuro.models.protocol import Model
from jaxneuro.numerics import krylov
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import full_precision
from jaxneuro.solvers.protocol import State
from jaxneuro.solvers.result import Fit


@compiled
def differentiable_fit(problem: Problem, key: PRNGKeyArray, unroll: bool) -> Fit:
    return _unrolled(problem, key) if unroll else _implicit(problem, key)[0]


@eqx.filter_custom_vjp
@full_precision
def _implicit(problem: Problem, key: PRNGKeyArray) -> tuple[Fit, State]:
    carry, constants = loop.begin(problem, key)
    carry = loop.run_until(problem, constants, carry, problem.max_steps + 1)
    return loop.finish(problem, constants, carry), carry.kept


@_implicit.def_fwd
def _implicit_forward(perturbed: Problem, problem: Problem, key: PRNGKeyArray) -> tuple:
    # A fit's last nats lie along flat valleys. They barely change its predictions, but they decide
    # its gradient, so a fit that is differentiated goes on nearly to rounding.
    tol = jnp.minimum(problem.tol, jnp.finfo(problem.tol.dtype).eps ** 1.5)
    # Calling the differentiable function here is what makes second derivatives right.
    fit, solution = _implicit(replace(problem, tol=tol), key)
    return (fit, solution), (fit, solution)


@_implicit.def_bwd
@full_precision
def _implicit_backward(
    result: tuple[Fit, State], cotangents: tuple, perturbed: Problem, problem: Problem, key: Array
) -> Problem:
    fit, solution = result
    fit_cotangent, solution_cotangent = _with_zeros(cotangents, result)
    varied, held = eqx.partition(problem, perturbed)
    floats, others = eqx.partition(solution, eqx.is_inexact_array)
    point, unravel = ravel_pytree(floats)

    def at(point: Array, varied: Problem) -> tuple[Model, State, Trials]:
        problem = eqx.combine(varied, held)
        return problem.model, eqx.combine(unravel(point), others), problem.data

    def stepped(point: Array, varied: Problem) -> Array:
        model, state, data = at(point, varied)
        following, info = model.solver.fixed_point(model, state, data)
        # An objective that nothing uses is left out, with its log factorials.
        objective = 0 if cotangents[0].objective is None else info.objective
        return jnp.append(objective, _flat(loop.fixed_point_state(following)))

    def finalized(point: Array, varied: Problem) -> Any:
        model, state, data = at(point, varied)
        return _floats(model.finalize(state, data))

    of_point, direct = jax.vjp(finalized, point, varied)[1](fit_cotangent.params)
    _, pull_back = jax.vjp(stepped, point, varied)
    adjoint, solved = krylov.solve(
        # The objective's cotangent rides along as one more unknown, to share the operator.
        lambda u: u - jnp.append(0, pull_back(u)[0]),
        jnp.append(fit_cotangent.objective, of_point + _flat(solution_cotangent)),
    )
    indirect = pull_back(adjoint.at[0].set(fit_cotangent.objective))[1]
    gradient = jax.tree.map(jnp.add, direct, indirect)

    # The trace belongs to the steps taken, which a fixed point knows nothing about.
    right = fit.converged & solved & (fit_cotangent.trace == 0).all()
    gradient = jax.tree.map(lambda leaf: leaf * jnp.where(right, 1, jnp.nan), gradient)
    return _zero_if_unused(gradient, cotangents)


@eqx.filter_custom_vjp
@full_precision
def _unrolled(problem: Problem, key: PRNGKeyArray) -> Fit:
    carry, constants = loop.begin(problem, key)
    return loop.finish(problem, constants, loop.run_unrolled(problem, constants, carry))


@_unrolled.def_fwd
def _unrolled_forward(perturbed: Problem, problem: Problem, key: PRNGKeyArray) -> tuple:
    varied, held = eqx.partition(problem, perturbed)

    def run(varied: Problem) -> tuple[Fit, Fit]:
        fit = _unrolled.fn(eqx.combine(varied, held), key)
        return _floats(fit), fit

    _, pull_back, fit = jax.vjp(run, varied, has_aux=True)
    return fit, (fit, pull_back)


@_unrolled.def_bwd
@full_precision
def _unrolled_backward(
    residuals: tuple, cotangent: Fit, perturbed: Problem, problem: Problem, key: Array
) -> Problem:
    fit, pull_back = residuals
    return _zero_if_unused(pull_back(_with_zeros(cotangent, fit))[0], cotangent)


def _zero_if_unused(gradient: PyTree, cotangent: PyTree) -> PyTree:
    """Zero times NaN is NaN, so without this one failed restart would spoil all the others."""
    unused = (_flat(cotangent) == 0).all()
    return jax.tree.map(lambda leaf: jnp.where(unused & ~jnp.isfinite(leaf), 0, leaf), gradient)


def _with_zeros(cotangent: PyTree, like: PyTree) -> PyTree:
    """Equinox passes None for the cotangent of an output that was not used."""
    return eqx.combine(_floats(cotangent), jax.tree.map(jnp.zeros_like, _floats(like)))


def _floats(tree: PyTree) -> PyTree:
    return eqx.filter(tree, eqx.is_inexact_array)


def _flat(tree: PyTree) -> Array:
    return ravel_pytree(_floats(tree))[0]
