"""Many fits from different starting points, as one batched program."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import check_entries, check_size, warn
from jaxneuro.data.trials import Trials
from jaxneuro.fitting.driver import as_key, problem_of
from jaxneuro.fitting.gradients import differentiable_fit
from jaxneuro.fitting.interactive import run_interactively
from jaxneuro.fitting.lanes import Lanes, layout_of
from jaxneuro.fitting.sharding import Devices, choosing_devices
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import is_transformed
from jaxneuro.solvers.line_search import rounding
from jaxneuro.solvers.result import ConvergenceWarning, Fit, Status


@choosing_devices
def fit_restarts(
    model: Model,
    data: Trials,
    *,
    key: PRNGKeyArray | None = None,
    num_restarts: int,
    batch_size: int | None = None,
    devices: Devices | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    unroll: bool = False,
    accelerate: bool = True,
    progress: bool | None = None,
) -> Fit:
    """`jn.fit` for each of `jax.random.split(key, num_restarts)`, stacked on a leading axis.

    A failed restart raises nothing and affects no other. Choose among them with `jn.best`. After
    Ctrl-C, the result holds only the restarts that had begun.

    Args:
        batch_size: How many restarts run side by side on each device. By default, as many as fit
            in half of an accelerator's memory, and on a CPU one.
        devices: A mesh or a list, such as `jax.devices()`, to spread the restarts over. Their
            number need not divide evenly. Other arguments are those of `jn.fit`.
    """
    check_size("num_restarts", num_restarts)
    problem = problem_of(model, data, None, max_steps, tol, accelerate, unroll)
    check_entries("The traces", (num_restarts, problem.max_steps), "Lower max_steps.")
    keys = jax.random.split(as_key(key), num_restarts)
    layout = layout_of(problem, batch_size, devices)
    if is_transformed(problem, keys):
        return _differentiable_fits(Lanes(problem, layout), keys, unroll)

    batches = layout.batches(num_restarts)
    singly = batches[0].size == 1 and devices is None  # These share the programs of `jn.fit`.
    lanes = Lanes(problem, None if singly else layout)
    fits = []
    for index, batch in enumerate(batches):
        try:
            chosen = keys[batch.item() if singly else batch.ravel()]
            label = f" {index + 1}/{len(batches)}"
            fits.append(jax.device_get(run_interactively(lanes, chosen, progress, label)))
        except KeyboardInterrupt:
            if not fits:
                raise
            fits[-1] = _marked_interrupted(fits[-1])
        if (fits[-1].status == Status.INTERRUPTED).any():
            break
    join: Any = np.stack if singly else np.concatenate
    result = jax.tree.map(lambda *leaves: jax.device_put(join(leaves)[:num_restarts]), *fits)
    winner = best(result)
    _warn_unless_converged(result, winner)
    for remark in model.remarks(winner.diagnostics):
        warn(remark)
    return result


def best(fits: Fit) -> Fit:
    """The restart with the highest objective among those that did not fail, if any did not."""
    if fits.objective.ndim != 1:
        raise ValueError(f"fits needs one axis of restarts, but has shape {fits.objective.shape}.")
    return _best(fits)


@compiled
def _best(fits: Fit) -> Fit:
    winner = ranking_objectives(fits).argmax()
    return jax.tree.map(lambda leaf: leaf[winner], fits)


def ranking_objectives(fits: Fit) -> Float[Array, " restart"]:
    """The objectives by which to rank fits: −∞ for one that failed, unless all did."""
    usable = (~fits.failed | fits.failed.all()) & jnp.isfinite(fits.objective)
    # Restarts at one optimum tie to rounding, and then one that converged should win.
    bonus = jnp.where(fits.converged, 4 * rounding(fits.objective, 0), 0)
    return jnp.where(usable, fits.objective + bonus, -jnp.inf)


@compiled
def _differentiable_fits(lanes: Lanes, keys: PRNGKeyArray, unroll: bool) -> Fit:
    return lanes.map(lambda problem, key: differentiable_fit(problem, key, unroll), keys)


def _marked_interrupted(fit: Fit) -> Fit:
    """Ctrl-C fell between two batches. Callers learn of it from the status."""
    status = np.where(fit.failed, fit.status, Status.INTERRUPTED).astype(np.int32)
    return replace(fit, status=jnp.asarray(status))


def _warn_unless_converged(fits: Fit, winner: Fit) -> None:
    if (np.asarray(fits.status) == Status.INTERRUPTED).any():
        message = f"The restarts were interrupted. The {len(fits.status)} that had begun are kept."
    elif not winner.converged:
        message = f"Of the best restart: {winner.message}"
    else:
        return
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
