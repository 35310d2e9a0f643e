"""Spike times from MATLAB v5 and v7.3 files, through pymatreader."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import naming_file
from jaxneuro.data.readers.clocks import timed_spikes, words_of
from jaxneuro.data.readers.columns import (
    Columns,
    names_groups,
    names_times,
    names_trials,
    names_units,
    says_only_spike_times,
)
from jaxneuro.data.readers.variables import (
    GRID,
    Variables,
    choose,
    holds_counts,
    load_variables,
    outline,
    padded_trains,
)
from jaxneuro.data.spikes import Spikes


class BinnedCountsError(ValueError):
    """The file holds counts, where spike times were expected."""

    def __init__(self, message: str, variables: Variables | None = None) -> None:
        super().__init__(message)
        self.variables = variables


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
    possible = {name for name, value in variables.items() if _may_be_spikes(value)}
    name = choose(
        variables,
        "variable",
        variable,
        lambda name, _: name in possible and name.split(".")[-2:] == ["spikes", "times"],
        lambda name, _: name in possible and _says_spikes(name) and _says_times(name),
        lambda name, value: name in possible and _is_plainly_named(name, value),
        lambda name, _: name in possible,
    )
    times = variables[name]
    if times is GRID:
        raise ValueError(
            f"{name} is a grid of cells, such as trials by units. Put its times on one clock, and "
            "pass them to jn.spikes."
        )
    if holds_counts(times):
        raise BinnedCountsError(
            f"{name} holds binned counts. Read them with jn.read_counts.", variables
        )
    clock = name.rpartition(".")[2], time_unit, sample_rate
    if not isinstance(times, list) and times.ndim == 2 and 2 in times.shape:
        table = times if times.shape[1] == 2 else times.T
        labels = [n for n in (0, 1) if Columns(["", ""], table).is_label(n)]
        if len(labels) == 1:
            return timed_spikes(*clock, table[:, 1 - labels[0]], table[:, labels[0]].astype(int))
    if not isinstance(times, list):
        times = padded_trains(times) or times
    if isinstance(times, list) and variable is None and _are_trials(variables, name, len(times)):
        raise ValueError(
            f"{name} seems to hold trials, not units. Put them on one clock for jn.spikes, or give "
            f"variable={name!r} if each is a unit."
        )
    if any(cell.ndim > 1 and cell.size for cell in (times if isinstance(times, list) else [times])):
        raise ValueError(
            f"{name} holds a matrix, whose layout is not plain. Pass its times to jn.spikes."
        )
    times = [cell.ravel() for cell in times] if isinstance(times, list) else times.ravel()
    return timed_spikes(*clock, times, *_units(variables, name, times, unit_variable))


def _are_trials(variables: Variables, name: str, num_cells: int) -> bool:
    """Whether cells are named as trials, or their number matches the trials' and not the units'."""
    parent = name.rpartition(".")[0]

    def matches(other: str, value: Any) -> bool:
        if not isinstance(value, list) and not value.ndim:
            return bool(re.match("(?i)n|.*(num|count)", other) and value == num_cells)
        # A pair is more likely a window than a list.
        return (isinstance(value, list) or value.ndim == 1) and len(value) == num_cells > 2

    matching = [
        last
        for other, value in variables.items()
        if other.startswith(parent) and matches(last := other.rpartition(".")[2], value)
    ]
    says_trials = any("trial" in other.lower() for other in matching)
    says_units = any(re.search("(?i)unit|neuron|cell|clu", other) for other in matching)
    return names_trials(name) or (says_trials and not says_units)


def _says_spikes(name: str) -> bool:
    return any(word.startswith(("spike", "spk", "count")) for word in words_of(name))


def _says_times(name: str) -> bool:
    return names_times(name.rpartition(".")[2])


def _is_plainly_named(name: str, value: Any) -> bool:
    last = name.rpartition(".")[2]
    return says_only_spike_times(last) or (names_units(last) and isinstance(value, list))


def _may_be_spikes(value: Any) -> bool:
    """Not a setting, and not the even ticks of a clock."""
    if isinstance(value, list):
        return any(cell.size > 1 for cell in value)
    if value.dtype.kind in "SU":
        return False
    if value.ndim != 1 or value.size < 20:
        return value.size > 1
    steps = np.diff(value.astype(float))
    return bool(np.ptp(steps) > 0.05 * abs(steps.mean()))


def _units(variables: Variables, name: str, times: Any, choice: str | bool | None) -> list:
    """The unit of each spike, or of each cell, from another variable."""
    if choice is False:
        return []
    others = {other: _labels(value) for other, value in variables.items() if other != name}
    usable = {other: values for other, values in others.items() if values.shape == (len(times),)}
    if choice is not None:
        return [usable[choose(usable, "unit_variable", str(choice))]]
    parent = name.rpartition(".")[0]
    beside = {
        other: other.rpartition(".")[2] for other in usable if other.rpartition(".")[0] == parent
    }
    named = [other for other, last in beside.items() if names_units(last)]
    if isinstance(times, list):  # Ids only name the cells, so none can be misread.
        return [usable[other] for other in named if len(named) == 1]
    if len(named) == 1 and not any(map(names_groups, beside.values())):
        return [usable[named[0]]]
    # Labels that lie elsewhere, or have the wrong length, still show that there are several units.
    suspects = {
        other: values
        for other, values in others.items()
        if (other in beside and values.dtype.kind != "f")
        or (values.size > 1 and names_units(other.rpartition(".")[2]))
    }
    if suspects:
        raise ValueError(
            f"Which variable gives the unit of each of the {len(times)} spikes? Give "
            f"unit_variable=, of {outline(suspects)}, or False for one unit."
        )
    return []


def _labels(value: Any) -> np.ndarray:
    if isinstance(value, list) and any(cell.ndim for cell in value):
        return np.empty(0)
    values = np.asarray(value)
    is_whole = values.ndim == 1 and values.dtype.kind in "biuf" and (values % 1 == 0).all()
    return values.astype(int) if is_whole else values
