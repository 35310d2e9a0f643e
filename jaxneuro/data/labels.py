"""Names and metadata of units and trials, which stay on the host."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxneuro.data.padding import is_ragged
from jaxneuro.data.times import seconds_if_timed

type Table = dict[str, np.ndarray]
"""Named columns of one length. `pandas.DataFrame(table)` shows one."""


@dataclass(frozen=True, eq=False)
class Labels:
    """What each column and each trial of a `Trials` is."""

    unit_ids: Shaped[np.ndarray, " neuron"]
    unit_info: Table
    trial_info: Table
    start_times: Float[np.ndarray, " trial"]
    on_one_clock: bool
    """False where each trial counts time from its own start."""
    offsets: Float[np.ndarray, " trial"]
    """When each first bin starts, from its event if `aligned`, or else from its trial's start."""
    recordings: Int[np.ndarray, " trial"]
    """Trials that differ in this come from different recordings, and so never overlap."""
    aligned: bool = False

    def take_units(self, positions: Int[np.ndarray, " kept"]) -> "Labels":
        return replace(
            self, unit_ids=self.unit_ids[positions], unit_info=take_rows(self.unit_info, positions)
        )

    def take_trials(self, positions: Int[np.ndarray, " kept"]) -> "Labels":
        return replace(
            self,
            trial_info=take_rows(self.trial_info, positions),
            start_times=self.start_times[positions],
            offsets=self.offsets[positions],
            recordings=self.recordings[positions],
        )

    def later_by(self, seconds: Float[np.ndarray, " trial"]) -> "Labels":
        return replace(self, start_times=self.start_times + seconds, offsets=self.offsets + seconds)

    def check_one_recording(self, duration: float) -> None:
        """Refuse to place one stream of times in joined recordings whose clocks overlap."""
        parts = [self.start_times[self.recordings == each] for each in np.unique(self.recordings)]
        spans = np.array(sorted((part.min(), part.max() + duration) for part in parts))
        if (spans[1:, 0] < spans[:-1, 1] - duration / 2).any():
            raise ValueError(
                "These trials were joined from recordings with different clocks. Put the "
                "behaviour or events on each recording's bins, and then join them."
            )


def take_rows(table: Table, positions: np.ndarray) -> Table:
    return {name: column[positions] for name, column in table.items()}


def as_column(name: str, values: Any, num_rows: int) -> np.ndarray:
    """A copy of `values`, checked to hold one entry for each row. Times become seconds."""
    if is_ragged(values):
        column = np.fromiter((seconds_if_timed(name, row) for row in values), object)
    else:
        column = np.array(seconds_if_timed(name, values))
    if column.shape[:1] != (num_rows,):
        raise ValueError(f"{name} needs {num_rows} entries, but has shape {column.shape}.")
    return column


def as_table(name: str, columns: Mapping[str, Any] | None, num_rows: int) -> Table:
    """A table from a dict of columns or a data frame."""
    items = () if columns is None else columns.items()
    return {key: as_column(f"{name}[{key!r}]", values, num_rows) for key, values in items}
