"""Spike times from MATLAB v5 and v7.3 files, through pymatreader."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import naming_file
from jaxneuro.data.readers.clocks import timed_spikes, words_of
from jaxneuro.data.readers.columns import Columns, names_times, names_units
from jaxneuro.data.readers.variables import Variables, choose, holds_counts, load_variables, outline
from jaxneuro.data.spikes import Spikes


class BinnedCountsError(ValueError):
    """The file holds counts, where spike times were expected."""


@naming_file
def read_matlab(
    path: Path,
    *,
    time_unit: str | None = None,
    sample_rate: float | None = None,
    variable: str | None = None,
    unit_variable: str | bool | None = None,
) -> Spikes:
    """A cell or struct array with a vector for each unit, or one vector and each spike's unit."""
    variables = load_variables(path)
    name = choose(
        variables,
        "variable",
        variable,
        lambda name, value: _says_spikes(name) and _says_times(name) and _may_be_spikes(value),
        lambda name, value: (_says_spikes(name) or _says_times(name)) and _may_be_spikes(value),
        lambda name, value: _may_be_spikes(value),
    )
    times = variables[name]
    if holds_counts(times):
        raise BinnedCountsError(f"{name} holds binned counts. Read them with jn.read_counts.")
    clock = name.rpartition(".")[2], time_unit, sample_rate
    if not isinstance(times, list) and times.ndim == 2 and 2 in times.shape:
        table = times if times.shape[1] == 2 else times.T
        labels = [n for n in (0, 1) if Columns(["", ""], table).is_label(n)]
        if len(labels) == 1:
            return timed_spikes(*clock, table[:, 1 - labels[0]], table[:, labels[0]].astype(int))
    if any(cell.ndim > 1 and cell.size for cell in (times if isinstance(times, list) else [times])):
        raise ValueError(
            f"{name} holds a matrix, whose layout is not plain. Pass its times to jn.spikes."
        )
    times = [cell.ravel() for cell in times] if isinstance(times, list) else times.ravel()
    return timed_spikes(*clock, times, *_units(variables, name, len(times), unit_variable))


def _says_spikes(name: str) -> bool:
    return any(word.startswith(("spike", "spk", "count")) for word in words_of(name))


def _says_times(name: str) -> bool:
    return names_times(name.rpartition(".")[2])


def _may_be_spikes(value: Any) -> bool:
    """Not a setting, and not the even ticks of a clock."""
    if isinstance(value, list):
        return any(cell.size > 1 for cell in value)
    if value.ndim != 1 or value.size < 20:
        return value.size > 1
    steps = np.diff(value.astype(float))
    return bool(np.ptp(steps) > 0.05 * abs(steps.mean()))


def _units(variables: Variables, name: str, size: int, choice: str | bool | None) -> list:
    """The unit of each spike, or of each cell, from a variable beside the times."""
    if choice is False:
        return []
    labels = {other: _labels(value, size) for other, value in variables.items() if other != name}
    usable = {other: values for other, values in labels.items() if values is not None}
    if choice is not None:
        return [usable[choose(usable, "unit_variable", str(choice))]]
    beside = [other for other in usable if other.rpartition(".")[0] == name.rpartition(".")[0]]
    named = [other for other in beside if names_units(other.rpartition(".")[2])]
    if len(named) == 1 and len(beside) == 1:
        return [usable[named[0]]]
    if isinstance(variables[name], list):  # Ids only name the cells, so none can be misread.
        return [usable[other] for other in named if len(named) == 1]
    if beside:
        raise ValueError(
            f"Which variable gives each spike's unit? Give unit_variable=, of "
            f"{outline({other: usable[other] for other in beside})}, or False for one unit."
        )
    return []


def _labels(value: Any, size: int) -> np.ndarray | None:
    if isinstance(value, list) and any(cell.ndim for cell in value):
        return None
    values = np.asarray(value, float)
    return values.astype(int) if values.shape == (size,) and (values % 1 == 0).all() else None
