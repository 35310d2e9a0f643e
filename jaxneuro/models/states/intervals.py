"""A path of states as intervals of time."""

import numpy as np
from jaxtyping import ArrayLike, Int

from jaxneuro.data.labels import Table
from jaxneuro.data.trials import Trials


def state_intervals(states: Int[ArrayLike, "trial time"], data: Trials) -> Table:
    """One row for each run of one state, [start, stop) on the recording's clock."""
    path = np.asarray(states)
    bordered = np.pad(path, ((0, 0), (1, 1)), constant_values=-1)
    trials, first_bins = np.nonzero((path >= 0) & (path != bordered[:, :-2]))
    _, last_bins = np.nonzero((path >= 0) & (path != bordered[:, 2:]))
    origins = 0.0 if data.labels is None else data.labels.start_times[trials]
    return {
        "trial": trials,
        "state": path[trials, first_bins],
        "start": origins + first_bins * data.bin_width,
        "stop": origins + (last_bins + 1) * data.bin_width,
    }
