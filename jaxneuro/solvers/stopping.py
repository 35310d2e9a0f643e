"""The gain that remains to a fixed-point iteration, which reports only what each step gains.

Near its end such an iteration shrinks its error by some factor ρ a step, and its gain by ρ². The
gain that remains is then at most gain / (1 − ρ). Differences of the objective would be lost in
rounding long before that is small, so they are used only to notice that all progress has ended.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxneuro.solvers.line_search import resolution, rounding
from jaxneuro.solvers.protocol import Info

_PATIENCE = 30
_LEAST_SLOWNESS = 10.0  # A slow direction can hide behind fast ones.
_FORGETTING = 0.99


class Monitor(NamedTuple):
    """What the estimate remembers. Progress is the gain, or else the squared step."""

    num_terms: Float[Array, ""]
    objective: Float[Array, ""]
    progress: Float[Array, ""]
    nats_per_progress: Float[Array, ""]
    slowness: Float[Array, ""]
    best_objective: Float[Array, ""]
    least_progress: Float[Array, ""]
    idle_steps: Int[Array, ""]


def start_monitor(num_terms: Float[Array, ""]) -> Monitor:
    inf, zero = jnp.array(jnp.inf, float), jnp.array(0.0, float)
    return Monitor(num_terms, -inf, inf, inf, zero, -inf, inf, jnp.array(0, jnp.int32))


def observe(
    monitor: Monitor, before: PyTree, after: PyTree, info: Info, streak: Float[Array, ""] | None
) -> tuple[Monitor, Float[Array, ""], Bool[Array, ""] | None]:
    """Take note of a step between two parameters. Give what remained, and whether it has stalled.

    `streak` is the number of steps for which momentum has built up, in an accelerated fit.
    """
    if info.remaining is not None:
        return monitor._replace(objective=info.objective), info.remaining, info.stalled

    old, new = ravel_pytree(before)[0], ravel_pytree(after)[0]
    error = rounding(info.objective, monitor.num_terms)
    eps = jnp.finfo(old.dtype).eps
    if info.gain is not None:
        progress, nats_per_progress = info.gain, jnp.ones_like(info.gain)
        slight = info.gain <= error
    else:
        progress = ((new - old) ** 2).sum()
        slight = progress <= eps * (old**2).sum()
        rise = info.objective - monitor.objective
        resolved = jnp.isfinite(rise) & (rise > resolution(info.objective, monitor.num_terms))
        nats_per_progress = jnp.where(resolved, rise / monitor.progress, monitor.nats_per_progress)

    shrinking = (progress < monitor.progress) & jnp.isfinite(monitor.progress)
    if streak is None:
        current = jnp.where(shrinking, 1 / (1 - jnp.sqrt(progress / monitor.progress)), 0)
    else:  # Momentum overshoots, and restarts, after about π / √(1 − ρ) steps.
        current = (streak / 2) ** 2
    slowness = jnp.maximum(jnp.minimum(current, 1e6), _FORGETTING * monitor.slowness)
    remaining = progress * nats_per_progress * jnp.maximum(slowness, _LEAST_SLOWNESS)

    rose = info.objective > monitor.best_objective + error
    slowed = progress < 0.9 * monitor.least_progress
    idle_steps = jnp.where(rose | slowed, 0, monitor.idle_steps + 1)
    # Steps that are more than rounding noise may be crossing a plateau, so they get much longer.
    noise = (abs(new - old) <= 30 * eps * abs(old)).mean() > 0.9
    idle = idle_steps >= jnp.where(slight & ~noise, 10 * _PATIENCE, _PATIENCE)
    monitor = Monitor(
        monitor.num_terms,
        info.objective,
        progress,
        nats_per_progress,
        slowness,
        jnp.where(rose, info.objective, monitor.best_objective),
        jnp.where(rose | slowed, progress, monitor.least_progress),
        idle_steps,
    )
    remaining = jnp.where((progress == 0) | idle, 0, jnp.where(shrinking, remaining, jnp.inf))
    stalled = idle & ~slight
    return monitor, remaining, stalled if info.keep is None else stalled | ~info.keep
