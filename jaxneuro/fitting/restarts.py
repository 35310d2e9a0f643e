"""Many fits from different starting points, as one batched program."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.fitting.driver import as_key, is_transformed, pose
from jaxneuro.fitting.gradients import differentiable_fit
from jaxneuro.fitting.interactive import run_interactively
from jaxneuro.fitting.loop import Problem
from jaxneuro.fitting.result import ConvergenceWarning, Fit, Status
from jaxneuro.models.protocol import Model, check_size
from jaxneuro.numerics.tracing import compiled


def fit_restarts(
    model: Model,
    data: Trials,
    *,
    key: PRNGKeyArray | None = None,
    num_restarts: int,
    batch_size: int | None = None,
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
        batch_size: How many restarts run side by side. By default, as many as fit in half of an
            accelerator's memory. On a CPU, where a batch gains nothing and waits for its slowest
            member, they run one at a time. Other arguments are those of `jn.fit`.
    """
    check_size("num_restarts", num_restarts)
    problem = pose(model, data, None, max_steps, tol, accelerate, unroll)
    keys = jax.random.split(as_key(key), num_restarts)
    batch_size = _default_batch_size(problem) if batch_size is None else batch_size
    check_size("batch_size", batch_size)
    num_batches = -(-num_restarts // batch_size)
    # Equal batches share one compilation. The last repeats a few keys if it must.
    batches = np.resize(np.arange(num_restarts), (num_batches, -(-num_restarts // num_batches)))
    batches = batches[:, 0] if batch_size == 1 else batches
    if is_transformed(problem, keys):
        return _map_batches(problem, keys[batches], num_restarts, unroll)

    fits = []
    for index, batch in enumerate(batches):
        try:
            label = f" {index + 1}/{num_batches}"
            fits.append(jax.device_get(run_interactively(problem, keys[batch], progress, label)))
        except KeyboardInterrupt:
            if not fits:
                raise
            fits[-1] = _marked_interrupted(fits[-1])
        if (fits[-1].status == Status.INTERRUPTED).any():
            break
    join: Any = np.stack if batch_size == 1 else np.concatenate
    result = jax.tree.map(lambda *leaves: jax.device_put(join(leaves)[:num_restarts]), *fits)
    _warn_unless_converged(result)
    return result


@compiled
def best(fits: Fit) -> Fit:
    """The restart with the highest objective among those that did not fail, if any did not."""
    if fits.objective.ndim != 1:
        raise ValueError(f"fits needs one axis of restarts, but has shape {fits.objective.shape}.")
    usable = (~fits.failed | fits.failed.all()) & jnp.isfinite(fits.objective)
    # Restarts at one optimum tie to rounding, and then one that converged should win.
    rounding = 4 * jnp.finfo(fits.objective.dtype).eps * jnp.abs(fits.objective)
    merit = fits.objective + jnp.where(fits.converged, rounding, 0)
    winner = jnp.where(usable, merit, -jnp.inf).argmax()
    return jax.tree.map(lambda leaf: leaf[winner], fits)


@compiled
def _map_batches(problem: Problem, keys: PRNGKeyArray, num_restarts: int, unroll: bool) -> Fit:
    def run(key: PRNGKeyArray) -> Fit:
        return jax.vmap(run)(key) if key.ndim else differentiable_fit(problem, key, unroll)

    fits = jax.lax.map(run, keys)
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, keys.ndim)[:num_restarts], fits)


def _default_batch_size(problem: Problem) -> int:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return 1
    budget = (device.memory_stats() or {}).get("bytes_limit", 2**32) // 2
    return max(1, budget // problem.model.restart_bytes(problem.data))


def _marked_interrupted(fit: Fit) -> Fit:
    """Ctrl-C fell between two batches. Callers learn of it from the status."""
    status = np.where(fit.failed, fit.status, Status.INTERRUPTED).astype(np.int32)
    return replace(fit, status=jnp.asarray(status))


def _warn_unless_converged(fits: Fit) -> None:
    winner = best(fits)
    if (np.asarray(fits.status) == Status.INTERRUPTED).any():
        message = f"The restarts were interrupted. The {len(fits.status)} that had begun are kept."
    elif not winner.converged:
        message = f"Of the best restart: {winner.message}"
    else:
        return
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
