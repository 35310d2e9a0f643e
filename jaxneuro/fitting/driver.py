"""`jn.fit`: one driver for every model, eager or under any transformation."""

import warnings
from os import PathLike
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxneuro.data.checks import MAX_STEPS, check_at_least, check_size, warn
from jaxneuro.data.trials import Trials
from jaxneuro.fitting.checkpoints import run_with_checkpoint
from jaxneuro.fitting.duplicates import warn_of_duplicates
from jaxneuro.fitting.gradients import differentiable_fit
from jaxneuro.fitting.interactive import run_interactively
from jaxneuro.fitting.lanes import Lanes
from jaxneuro.fitting.loop import Problem
from jaxneuro.models.protocol import Model, as_seen_by
from jaxneuro.numerics.tracing import as_float, float_dtype, is_transformed, to_host
from jaxneuro.solvers.result import ConvergenceWarning, Fit, FitError, Status

# Implicit gradients are only as accurate as the fit, and float64 is what users check them in.
_FLOAT64_TOL_FACTOR = 1e-7


def fit(
    model: Model,
    data: Trials,
    *,
    key: PRNGKeyArray | None = None,
    init: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    unroll: bool = False,
    accelerate: bool = True,
    progress: bool | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> Fit:
    """Fit a model to data. Works as it stands under `jax.jit`, `jax.vmap` and `jax.grad`.

    Outside any transformation a failed fit raises `FitError` and an unconverged one warns; Ctrl-C
    returns the state so far. Inside one nothing raises, so read `fit.status`.

    Args:
        model: Any `jn.Model`.
        data: The training data.
        key: Chooses the starting point. By default, a fixed one.
        init: A `Fit` or parameters to start from instead.
        max_steps: The most steps to take. By default, `model.solver.max_steps`.
        tol: Stop when the estimated remaining gain, in nats per observed entry, is below this.
            0 means "to rounding". By default, `model.solver.tol`, or 1e-7 of it in float64.
        unroll: Differentiate the steps taken, rather than the fixed point that they reached.
        accelerate: Use the model's solver. False repeats its plain `step`.
        progress: Show a progress bar. By default, for long fits on a terminal or in a notebook.
        checkpoint: A file that holds the fit so far. The same call goes on from it.
    """
    problem = problem_of(model, data, init, max_steps, tol, accelerate, unroll)
    key = as_key(key)
    if is_transformed(problem, key):
        if checkpoint is not None:
            raise TypeError("checkpoint= cannot write its file under jit, vmap or grad.")
        return differentiable_fit(problem, key, unroll)
    if checkpoint is None:
        result = run_interactively(Lanes(problem), key, progress)
    else:
        result = run_with_checkpoint(problem, key, progress, checkpoint)
    status = Status(int(result.status))
    if status >= Status.NON_FINITE:
        raise FitError(result)
    if status != Status.CONVERGED:
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    for remark in model.remarks(result.diagnostics):
        warn(remark)
    return result


def problem_of(
    model: Model, data: Trials, init: Any, max_steps: Any, tol: Any, accelerate: bool, unroll: bool
) -> Problem:
    """Check the arguments of a fit, and fill in the model's defaults."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a model, such as jn.PoissonHMM(4), but is {model!r}.")
    solver = model.solver
    checkpoint = init.checkpoint if isinstance(init, Fit) and solver.keeps_checkpoint else None
    init = _starting_params(init)
    model.check(data, init)
    data = as_seen_by(init, data)
    if not model.takes_inputs and data.inputs is not None and data.inputs.size:
        warn(
            f"{type(model).__name__} ignores data.inputs. A latent model uses them if it is given "
            "covariates=True. To fit without them, pass data.with_inputs(None)."
        )
    max_steps = solver.max_steps if max_steps is None else max_steps
    check_size("max_steps", max_steps, at_least=0, at_most=MAX_STEPS)
    if tol is None:
        tol = solver.tol * (_FLOAT64_TOL_FACTOR if float_dtype() == np.float64 else 1)
    if np.ndim(tol):
        raise ValueError(f"tol must be one number, but has shape {np.shape(tol)}.")
    check_at_least("tol", tol, 0)
    if not is_transformed(data):
        if data.mask is not None and not to_host(data.mask).any():
            raise ValueError("data has no observed entry, so there is nothing to fit.")
        warn_of_duplicates(data)
    # Arrays made before a switch of precision would change type inside the loop.
    model, data, init, checkpoint = jax.tree.map(_in_precision, (model, data, init, checkpoint))
    accelerate = accelerate and (solver.differentiable or not unroll)
    arranged = model.arranged(data) if accelerate else data
    settings = as_float(tol), int(max_steps), accelerate
    return Problem(model, arranged, init, checkpoint, *settings, None if arranged is data else data)


def as_key(key: PRNGKeyArray | None) -> PRNGKeyArray:
    """One typed key, from a typed key, a raw one or None."""
    if key is None:
        return jax.random.key(0)
    if eqx.is_array(key) and key.dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    is_key = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.ndim:
        raise TypeError(f"key must be one key, such as jax.random.key(0), but is {key!r}.")
    return key


def _starting_params(init: Any) -> Any:
    if not isinstance(init, Fit):
        # A Python float would be static, and compile once for each value.
        return jax.tree.map(lambda leaf: as_float(leaf) if isinstance(leaf, float) else leaf, init)
    if init.status.ndim:
        raise ValueError(f"init holds {init.status.size} restarts. Choose one with jn.best.")
    return init.params


def _in_precision(leaf: Any) -> Any:
    return as_float(leaf) if eqx.is_inexact_array(leaf) and leaf.dtype != float_dtype() else leaf
