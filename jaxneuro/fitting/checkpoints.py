"""Keep a running fit on disk, so that the same call can take it up again."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxneuro.fitting.loop import Problem
from jaxneuro.fitting.result import Fit
from jaxneuro.storage import files
from jaxneuro.storage.trees import describe


class Checkpoint:
    """A saved fit, marked with a digest of its model, data, start and tolerance."""

    def __init__(self, path: str | PathLike[str], problem: Problem, key: PRNGKeyArray) -> None:
        self.path, self.model = Path(path).expanduser(), problem.model
        arrays: dict[str, Any] = {}
        start = problem.init, jax.random.key_data(key), problem.tol
        data = jax.tree.leaves(problem.data), problem.data.bin_width
        outline = describe([problem.model, start, data], "", arrays)
        digest = hashlib.sha256(json.dumps(outline).encode())
        for array in arrays.values():
            digest.update(array.tobytes())
        self.digest = digest.hexdigest()

    def read(self) -> Fit | None:
        if not self.path.exists():
            return None
        with files.opened(self.path) as (header, _):
            ours = header.get("digest") == self.digest
        if not ours:
            raise ValueError(
                f"{self.path} is not a checkpoint of this model, data, key, init and tol, and "
                "would be overwritten. Give another path. To start from it, pass "
                "init=jn.load(path)[1]."
            )
        return files.load(self.path)[1]

    def write(self, fit: Fit) -> None:
        if jax.process_index() == 0:
            files.write(self.path, self.model, fit, digest=self.digest)
