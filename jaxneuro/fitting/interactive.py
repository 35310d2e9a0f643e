"""Run the compiled loop in chunks from Python, for progress and Ctrl-C."""

import sys
import time
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxneuro.fitting import loop
from jaxneuro.fitting.lanes import Lanes
from jaxneuro.fitting.loop import Carry, Constants
from jaxneuro.fitting.sharding import of_each_process
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import as_float, to_device
from jaxneuro.solvers.result import Fit, Status

# Each chunk allocates its working memory afresh, so a long fit takes longer ones.
_SECONDS_PER_CHUNK = (0.5, 2.0)
_SECONDS_BEFORE_BAR = 1.0


class Run:
    """Fits under way. As a context it shows their progress, and Ctrl-C only ends it.

    Attributes:
        elapsed: Seconds spent on steps. Processes that share a fit agree on it.
    """

    def __init__(
        self, lanes: Lanes, keys: PRNGKeyArray, progress: bool | None, label: str = ""
    ) -> None:
        self.lanes = lanes
        self.carry, self.constants = _begin(lanes, keys)
        self.num_tried, self.elapsed = 0, 0.0
        self._chunk, self._seconds = 1, _SECONDS_PER_CHUNK[0]
        self._bar = _progress_bar(f"{type(lanes.problem.model).__name__}{label}", progress)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type | None, *details: Any) -> bool:
        self._bar.close()
        # Until a state has been evaluated, there is nothing to keep.
        return kind is KeyboardInterrupt and self.num_tried > 0

    @property
    def running(self) -> bool:
        return bool((np.asarray(self.carry.status) == Status.RUNNING).any())

    def take_chunk(self, limit: float = np.inf) -> None:
        """Step for a moment, but try no more than `limit` states in all."""
        started, target = time.perf_counter(), int(min(self.num_tried + self._chunk, limit))
        self.carry = _run_until(self.lanes, self.constants, self.carry, np.array(target))
        objective = np.fmax.reduce(np.asarray(self.carry.objective), axis=None)
        # All processes must make the same calls, so all take the slowest's pace.
        seconds = float(of_each_process(time.perf_counter() - started, self.carry).max())
        speed = (target - self.num_tried) / seconds
        self.num_tried, self.elapsed = target, self.elapsed + seconds
        self._bar.set_postfix_str(f"objective {objective:.7g}", refresh=False)
        self._bar.update(int(np.asarray(self.carry.num_tried).max()) - 1 - self._bar.n)
        self._chunk = int(np.clip(speed * self._seconds, 1, 32 * self._chunk))
        self._seconds = min(2 * self._seconds, _SECONDS_PER_CHUNK[1])

    def take_up(self, fit: Fit) -> None:
        """Count on from an unfinished fit, at whose last state this run began."""
        self.num_tried = int(fit.num_steps)
        self.carry = self.carry._replace(
            objective=as_float(fit.objective),
            trace=as_float(np.resize(fit.trace, self.carry.trace.shape)),
            num_tried=to_device(fit.num_steps, np.int32),
        )

    def result(self) -> Fit:
        return _finish(self.lanes, self.constants, self.carry)


def run_interactively(
    lanes: Lanes, keys: PRNGKeyArray, progress: bool | None, label: str = ""
) -> Fit:
    with Run(lanes, keys, progress, label) as run:
        while run.running:
            run.take_chunk()
    return run.result()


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
def _begin(lanes: Lanes, keys: PRNGKeyArray) -> tuple[Carry, Constants]:
    carry, constants = loop.begin(lanes.problem, keys if lanes.layout is None else keys[0])
    if lanes.layout is not None:
        carry = lanes.map(lambda problem, key: loop.begin(problem, key)[0], keys)
    return carry, constants


@compiled
def _run_until(lanes: Lanes, constants: Constants, carry: Carry, num_tried: Any) -> Carry:
    return lanes.map(lambda problem, one: loop.run_until(problem, constants, one, num_tried), carry)


@compiled
def _finish(lanes: Lanes, constants: Constants, carry: Carry) -> Fit:
    return lanes.map(lambda problem, one: loop.finish(problem, constants, one), carry)
