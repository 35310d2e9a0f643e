"""A fit as a differentiable function of its model, data and starting point.

At a fixed point x = f(x, θ), the cotangent of θ is uᵀ ∂f/∂θ, where u solves (I − ∂f/∂x)ᵀ u = x̄.
That costs one linear solve, and no memory for the steps that found x.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from jaxneuro.fitting import loop
from jaxneuro.fitting.loop import Problem
from jaxneuro.fitting.result import Fit
from jaxneuro.models.protocol import State
from jaxneuro.numerics.densities import safe_divide, safe_sqrt
from jaxneuro.numerics.tracing import compiled, full_precision


@compiled
def differentiable_fit(problem: Problem, key: PRNGKeyArray, unroll: bool) -> Fit:
    return _unrolled(problem, key) if unroll else _implicit(problem, key)[0]


@eqx.filter_custom_vjp
@full_precision
def _implicit(problem: Problem, key: PRNGKeyArray) -> tuple[Fit, State]:
    search, constants = loop.begin(problem, key)
    search = loop.run_until(problem, constants, search, problem.max_steps + 1)
    return loop.finish(problem, constants, search), search.kept


@_implicit.def_fwd
def _implicit_forward(perturbed: Problem, problem: Problem, key: PRNGKeyArray) -> tuple:
    # Calling the differentiable function here is what makes second derivatives right.
    fit, solution = _implicit(problem, key)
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

    def outputs(point: Array, varied: Problem) -> tuple[Array, Any, Array]:
        problem, state = eqx.combine(varied, held), eqx.combine(unravel(point), others)
        stepped, info = problem.model.fixed_point(state, problem.data)
        params = problem.model.finalize(state, problem.data)
        return _flat(loop.essence(stepped)), _floats(params), info.objective

    _, pull_back = jax.vjp(outputs, point, varied)
    direct = (fit_cotangent.params, fit_cotangent.objective)
    nothing = jax.tree.map(jnp.zeros_like, direct)
    target = pull_back((jnp.zeros_like(point), *direct))[0] + _flat(solution_cotangent)
    adjoint, solved = _solve(lambda u: u - pull_back((u, *nothing))[0], target)
    gradient = pull_back((adjoint, *direct))[1]

    # The trace belongs to the steps taken, which a fixed point knows nothing about.
    right = fit.converged & solved & (fit_cotangent.trace == 0).all()
    gradient = jax.tree.map(lambda leaf: leaf * jnp.where(right, 1, jnp.nan), gradient)
    return _zero_if_unused(gradient, cotangents)


def _solve(operator: Any, target: Array) -> tuple[Array, Bool[Array, ""]]:
    """Solve a linear system without its matrix, and say whether that worked."""
    tolerance = float(jnp.finfo(target.dtype).eps) ** 0.6
    scale = jax.lax.stop_gradient(safe_sqrt((target**2).sum()))
    unit = safe_divide(target, scale, 0.0)
    solution, _ = gmres(
        operator, unit, tol=tolerance, restart=60, maxiter=20, solve_method="incremental"
    )
    return solution * scale, jnp.linalg.norm(operator(solution) - unit) <= 100 * tolerance


@eqx.filter_custom_vjp
@full_precision
def _unrolled(problem: Problem, key: PRNGKeyArray) -> Fit:
    search, constants = loop.begin(problem, key)
    return loop.finish(problem, constants, loop.run_unrolled(problem, constants, search))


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
