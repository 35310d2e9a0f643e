"""What a fit returns, and how it ended."""

import enum
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.tracing import is_traced


class Status(enum.IntEnum):
    """Why a fit stopped. `fit.status` is an integer array that compares equal to these."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    INTERRUPTED = 3
    NON_FINITE = 4
    INVALID_START = 5
    RUNNING = 6


_MESSAGES = {
    Status.CONVERGED: "The fit converged.",
    Status.MAX_STEPS: "The fit did not converge within max_steps. Continue it with init=fit.",
    Status.STALLED: (
        "The fit did not converge: its objective stopped rising while it still moved. "
        "This is its best state."
    ),
    Status.INTERRUPTED: "The fit was interrupted before it converged. Continue it with init=fit.",
    Status.NON_FINITE: "The fit failed: its objective or parameters became NaN or infinite.",
    Status.INVALID_START: (
        "The fit failed: its objective was NaN or infinite from the start. "
        "Look for such values in the data, the hyperparameters and init."
    ),
}


class Fit(eqx.Module):
    """The result of `jn.fit`. From `jn.fit_restarts`, every array has a leading restart axis.

    Attributes:
        params: The parameters in canonical form; after a failure, the last good ones.
        objective: The objective of those very parameters, in nats.
        trace: `trace[i]` is the objective after `i` steps. Past `num_steps` it stays level.
        num_steps: The number of steps taken.
        status: Why the fit stopped, as a `jn.Status`.
        diagnostics: What this kind of model reports about its fits. See its page.
        checkpoint: For LFADS, the last weights and optimiser state, from which `init=fit` goes on.
    """

    params: Any
    objective: Float[Array, ""]
    trace: Float[Array, " max_steps+1"]
    num_steps: Int[Array, ""]
    status: Int[Array, ""]
    diagnostics: dict[str, Array] = eqx.field(default_factory=dict)
    checkpoint: Any = None

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.status == Status.CONVERGED.value

    @property
    def failed(self) -> Bool[Array, ""]:
        return self.status >= Status.NON_FINITE.value

    @property
    def message(self) -> str:
        """The status in words. For restarts, a line for each status that occurs."""
        if not self.status.ndim:
            return _MESSAGES[Status(int(self.status))]
        return "\n".join(
            f"{count} of {self.status.size} restarts: {_MESSAGES[Status(int(status))]}"
            for status, count in zip(*np.unique(self.status, return_counts=True), strict=True)
        )

    def __repr__(self) -> str:
        if is_traced(self) or not eqx.is_array(self.status):
            return eqx.tree_pformat(self)
        kind = type(self.params).__name__
        if self.status.ndim:
            return f"Fit({kind}, {np.sum(self.converged)} of {self.status.size} converged)"
        return (
            f"Fit({kind}, {Status(int(self.status)).name} after {self.num_steps} steps, "
            f"objective={self.objective:.7g})"
        )


class FitError(RuntimeError):
    """A fit failed. `fit` holds its last good state."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self.fit = fit

    def __str__(self) -> str:
        return f"{self.fit.message} The last good state is this error's .fit."


class ConvergenceWarning(UserWarning):
    """A fit stopped before it converged."""
