"""Run the compiled loop in chunks from Python, for progress bars and Ctrl-C without callbacks."""

import sys
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxneuro.fitting import loop
from jaxneuro.fitting.loop import Constants, Problem, Search
from jaxneuro.fitting.result import Fit, Status
from jaxneuro.numerics.tracing import compiled

# Each chunk allocates its working memory afresh, so a long fit takes longer ones.
_SECONDS_PER_CHUNK = (0.25, 1.5)
_SECONDS_BEFORE_BAR = 1.0


def run_interactively(
    problem: Problem, keys: PRNGKeyArray, progress: bool | None, label: str = ""
) -> Fit:
    """One fit for a single key, or a batch of fits for an array of keys."""
    search, constants = _begin(problem, keys)
    num_tried, chunk, seconds = 0, 1, _SECONDS_PER_CHUNK[0]
    with _progress_bar(f"{type(problem.model).__name__}{label}", progress) as bar:
        try:
            while num_tried == 0 or (np.asarray(search.status) == Status.RUNNING).any():
                started = time.perf_counter()
                search = _run_until(problem, constants, search, np.array(num_tried + chunk))
                objective = np.fmax.reduce(np.asarray(search.objective), axis=None)
                speed = chunk / (time.perf_counter() - started)
                num_tried = int(np.asarray(search.num_tried).max())
                bar.set_postfix_str(f"objective {objective:.7g}", refresh=False)
                bar.update(num_tried - 1 - bar.n)
                chunk = int(np.clip(speed * seconds, 1, 32 * chunk))
                seconds = min(2 * seconds, _SECONDS_PER_CHUNK[1])
        except KeyboardInterrupt:
            if num_tried == 0:  # No state has been evaluated, so there is nothing to keep.
                raise
    return _finish(problem, constants, search)


def _progress_bar(label: str, progress: bool | None) -> Any:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    from tqdm import tqdm

    return tqdm(
        desc=label,
        unit=" steps",
        disable=not (watched if progress is None else progress),
        delay=0 if progress else _SECONDS_BEFORE_BAR,
        leave=bool(progress),
    )


@compiled
def _begin(problem: Problem, keys: PRNGKeyArray) -> tuple[Search, Constants]:
    if keys.ndim == 0:
        return loop.begin(problem, keys)
    return eqx.filter_vmap(lambda key: loop.begin(problem, key), out_axes=(0, None))(keys)


@compiled
def _run_until(problem: Problem, constants: Constants, search: Search, num_tried: Any) -> Search:
    return _each(lambda one: loop.run_until(problem, constants, one, num_tried), search)


@compiled
def _finish(problem: Problem, constants: Constants, search: Search) -> Fit:
    return _each(lambda one: loop.finish(problem, constants, one), search)


def _each(function: Callable[[Search], Any], search: Search) -> Any:
    return jax.vmap(function)(search) if search.status.ndim else function(search)
