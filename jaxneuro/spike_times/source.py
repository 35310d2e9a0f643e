"""`Source`: what a file or an object states, before any check."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxneuro.data.labels import Table

type Codes = list[Int[np.ndarray, " spike"]]
"""By unit, a number from 0 for each of its spikes."""


class TrialClocks(NamedTuple):
    """The trial of each spike, where each trial may count time from its own zero.

    `spans` is when each unit was recorded in each trial, if the source says. `declared` is False
    where only the name of a column suggests trials, which may well share a clock.
    """

    columns: list[str]
    codes: Codes
    info: Table
    spans: Float[np.ndarray, "#unit trial 2"] | None = None
    declared: bool = True
    num_without_trial: int = 0


@dataclass
class Source:
    """All that a reader extracts. Fields named as arguments of `jn.spikes` take the same forms.

    Attributes:
        times: By unit, in the source's own order and unit.
        sample_rate: Its ticks in a second. None if nothing says, or the reason to ask for it.
        invalid_units: For each row of `invalid_times`, the units that it concerns. None is all.
        quality: The column of `unit_info` that has labels such as "good" and "noise".
        groupings: Labels of the spikes, such as a day, within which times or trials may restart.
        other_labels: The same, where no name says what they are.
        is_file: Arrays may be in any order, and made by hand. A file's order is evidence.
    """

    times: list[np.ndarray]
    unit_ids: Any = None
    sample_rate: float | str | None = 1.0
    unit_info: Any = None
    tables: Any = None
    obs_intervals: Any = None
    invalid_times: Any = None
    invalid_units: np.ndarray | None = None
    quality: str | None = None
    trials: TrialClocks | None = None
    groupings: dict[str, Codes] = field(default_factory=dict)
    other_labels: dict[str, Codes] = field(default_factory=dict)
    is_file: bool = True


def by_unit(
    codes: Int[np.ndarray, " spike"], num_units: int, values: np.ndarray
) -> list[np.ndarray]:
    """Each unit's values, in their order."""
    from scipy.sparse import csc_array

    if num_units == 1:
        return [values]
    # Transposing a sparse matrix is a counting sort, which takes one pass.
    columns = np.arange(len(codes) + 1, dtype=np.min_scalar_type(-len(codes) - 2**16))
    rows = csc_array((values, codes, columns), (num_units, len(codes))).tocsr()
    return np.split(rows.data, rows.indptr[1:-1])


class Coded(NamedTuple):
    """A label for each row, as its place among the distinct labels."""

    names: np.ndarray
    codes: Int[np.ndarray, " row"]

    @staticmethod
    def joined(parts: "list[Coded]", num_rows: int) -> "Coded":
        """One label of several, such as "3/0". Of none, all rows have the same."""
        if len(parts) < 2:
            return parts[0] if parts else Coded(np.zeros(1, int), np.zeros(num_rows, np.int8))
        left, right = Coded.joined(parts[:-1], num_rows), parts[-1]
        pairs, codes = distinct(left.codes.astype(np.int64) * len(right.names) + right.codes)
        places = zip(*np.divmod(pairs, len(right.names)), strict=True)
        return Coded(np.array([f"{left.names[a]}/{right.names[b]}" for a, b in places]), codes)

    def without_gaps(self) -> "Coded":
        """With the numbers that their run skips, if rows are so few that some may have none."""
        size = len(self.names)
        if self.names.dtype.kind != "i" or not size <= np.ptp(self.names) < 2 * size:
            return self
        if np.bincount(self.codes, minlength=size).min() > 5:
            return self
        first, last = self.names[[0, -1]]
        return Coded(np.arange(first, last + 1), (self.names - first)[self.codes])

    def of_each(self, owners: "Coded") -> np.ndarray | None:
        """The label of each owner, or None if any has several. An owner of no row gets None."""
        if self is owners:
            return self.names
        codes = np.full(len(owners.names), -1, np.int32)
        codes[owners.codes] = self.codes
        if (codes[owners.codes] != self.codes).any():
            return None
        return (self.names if codes.min() >= 0 else np.array([*self.names.tolist(), None]))[codes]


def distinct(labels: Any, codes: np.ndarray | None = None) -> Coded:
    """The labels `labels[codes]`, in order, with u2 before u10."""
    labels = np.asarray(labels)
    is_dense = len(labels) > 1e5 and labels.dtype.kind == "i" and labels.max() < len(labels)
    if codes is None and is_dense and labels.min() >= 0:  # Counting spares a sort of every spike.
        present = np.zeros(int(labels.max()) + 1, bool)
        present[labels] = True
        return Coded(np.flatnonzero(present), (present.cumsum(dtype=np.int32) - 1)[labels])
    names, places = np.unique(labels, return_inverse=True)
    order = np.array(sorted(range(len(names)), key=lambda n: _natural(names[n])), int)
    ranks = order.argsort().astype(np.int32)[places]
    return Coded(names[order], ranks if codes is None else ranks[codes])


def _natural(label: Any) -> Any:
    if not isinstance(label, str):
        return label
    parts = re.split(r"(\d+(?:\.\d+)?)", label)
    return [float(part) if number % 2 else part for number, part in enumerate(parts)]
