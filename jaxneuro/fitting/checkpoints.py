"""Keep a running fit on disk, so that the same call can take it up again."""

import hashlib
import json
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxneuro.fitting.interactive import Run
from jaxneuro.fitting.lanes import Lanes
from jaxneuro.fitting.loop import Problem
from jaxneuro.fitting.sharding import of_each_process, spans_processes
from jaxneuro.io.storage import files
from jaxneuro.io.storage.replacing import replace_files
from jaxneuro.io.storage.trees import describe, rebuild
from jaxneuro.numerics.tracing import to_host
from jaxneuro.solvers.result import Fit, Status

_SECONDS_PER_CHECKPOINT = 30.0


def run_with_checkpoint(
    problem: Problem, key: PRNGKeyArray, progress: bool | None, path: str | PathLike[str]
) -> Fit:
    path, digest = Path(path).expanduser(), _digest(problem, key)
    saved = _read(path, digest)
    if np.ptp(of_each_process(-1 if saved is None else int(saved.num_steps), problem)):
        raise ValueError(
            f"The processes see different files at {path}. Give a path that all share."
        )
    if saved is not None:
        unfinished = saved.status == Status.INTERRUPTED or saved.status == Status.MAX_STEPS
        if not unfinished or saved.num_steps >= problem.max_steps:
            return saved
        problem = replace(problem, init=saved.params, checkpoint=saved.checkpoint)

    def write(fit: Fit) -> Fit:
        whole = jax.tree.map(to_host, fit)  # Every process must help to gather it.
        if jax.process_index() == 0 or not spans_processes(problem):
            replace_files({path: files.writer(problem.model, whole, digest=digest)})
        of_each_process(0, problem)  # None goes on before the file is there.
        return fit

    written = -np.inf  # The first write comes at once, to show that it can be made.
    with Run(Lanes(problem), key, progress) as run:
        if saved is not None:
            run.take_up(saved)
        while run.running:
            run.take_chunk()
            if run.elapsed - written > _SECONDS_PER_CHECKPOINT:
                write(run.result())
                written = run.elapsed
    return write(run.result())


def _digest(problem: Problem, key: PRNGKeyArray) -> str:
    """Of the model, the data, the start and the tolerance, with their shapes."""
    arrays: dict[str, Any] = {}
    start = problem.init, jax.random.key_data(key), problem.tol
    given = problem.data if problem.given is None else problem.given
    data = {name: value for name, value in vars(given).items() if name != "labels"}
    outline = describe([problem.model, start, data], "", arrays)
    shapes = [(array.shape, array.dtype.name) for array in arrays.values()]
    digest = hashlib.sha256(json.dumps([outline, shapes]).encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    return digest.hexdigest()


def _read(path: Path, digest: str) -> Fit | None:
    if not path.exists():
        return None
    with files.opened(path) as (header, arrays):
        if header.get("digest") == digest:
            return rebuild(header["fit"], arrays)
    raise ValueError(
        f"{path} is not a checkpoint of this model, data, key, init, tol and release, and would "
        "be overwritten. Give another path. To start from it, pass init=jn.load(path)[1]."
    )
