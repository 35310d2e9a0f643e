"""Spike times from MATLAB: vectors, matrices, and cells or structs of any shape, as rows."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import optional_module
from jaxneuro.io.readers.columns import Columns
from jaxneuro.io.readers.counts import BinnedCountsError, axis_names, holds_counts, padded_trains
from jaxneuro.io.readers.names import SPIKE, TRIAL, UNIT, role_of, sample_rate_named_by, says
from jaxneuro.io.readers.variables import Cells, Variable, choose, opened_variables, places_of
from jaxneuro.spike_times.plausibility import ticks_evenly
from jaxneuro.spike_times.source import Coded, Source, distinct

_MOST_COLUMNS = 12


def read_matlab(
    path: Path,
    *,
    variable: str | None = None,
    unit_variable: str | bool | None = None,
    axes: Any = None,
    time_column: Any = None,
    unit_column: Any = None,
    trial_column: Any = None,
) -> Source:
    unit: Any = unit_variable if unit_column is None else unit_column
    named = np.hstack([unit, trial_column], dtype=object).tolist()
    with opened_variables(path, variable, *named) as others:
        own = others.pop(choose(others, "variable", variable, *_SPIKE_TESTS))
        if holds_counts(cells := own.read()):
            raise BinnedCountsError(own.name, cells)
        first, ids, spans = np.squeeze(next(iter(cells.values()))), None, None
        if len(cells) == 1 and (trains := padded_trains(first)):
            cells = {(n,): train for n, train in enumerate(trains)}
        if (
            len(cells) == 1 and first.ndim == 2 and min(first.shape) <= _MOST_COLUMNS
        ):  # A table with no header.
            table = [("", column) for column in (first.T if len(first) > len(first.T) else first)]
        else:
            asked = [others[key] for key in named if key in others]
            table, time_column = _by_spike(own, cells, asked, others), 0
            if own.field == "time" and (windows := others.get(f"{own.parent}.trialtime")):
                spans = windows.vector().reshape(1, -1, 2)  # FieldTrip's, for trials from 1.
                numbers = np.arange(spans.shape[1]) + 1
                table = [
                    (n, _labels(Coded(numbers, v - 1)) if n == "trial" else v) for n, v in table
                ]
        if len(cells) > 1:
            units, trials, sizes = _axes_of(own, cells, others, axes)
            # Labels of each spike tell the units of a cell apart, as on a tetrode.
            own_units = [
                n for n, _ in table[1:] if n == unit or (unit is None and role_of(n) == "unit")
            ]
            ids = None if own_units else _ids(own, units, others, unit)
            unit = [len(table)] * (len(units.names) > 1 or not own_units) + own_units[:1]
            trial_column = len(table) + 1 if trials else trial_column
            table += [("cell", _labels(each, sizes)) for each in (units, trials) if each]
        elif table[0][0] and unit is None and "unit" not in [role_of(n) for n, _ in table[1:]]:
            unit = _no_units(own, others)
    pandas, names = optional_module("pandas"), [name for name, _ in table]
    frame = pandas.DataFrame({n: values for n, (_, values) in enumerate(table)})
    sample = frame[:1000].astype(object).apply(pandas.to_numeric, errors="coerce").to_numpy(float)
    columns = Columns(names, sample, time=time_column, unit=unit, trial=trial_column)
    source = columns.source(frame, frame[columns.time].to_numpy())
    source.sample_rate = sample_rate_named_by(own.field)
    source.unit_ids = source.unit_ids if ids is None else ids
    source.trials = source.trials and source.trials._replace(spans=spans)
    return source


def _by_spike(own: Variable, cells: Cells, asked: list[Variable], others: dict) -> list[tuple]:
    """The times as a column, and beside it the variables that have a label for each."""
    if any(c.size not in (0, *c.shape) or c.dtype.kind not in "iuf" for c in cells.values()):
        raise ValueError(f"{own.name} holds no vectors of times. Choose another variable=.")
    times = np.concatenate([cell.ravel() for cell in cells.values()])
    named = [
        v for v in _beside(own, others) if role_of(v.field) in ("unit", "site", "trial", "group")
    ]
    labels = {v.name if v in asked else v.field: v for v in asked + named}
    fitting = {
        n: v
        for n, v in labels.items()
        if v.length == len(times) and (own.is_vector or v.sizes == own.sizes)
    }
    return [(own.field, times), *((name, v.vector()) for name, v in fitting.items())]


def _beside(own: Variable, others: dict[str, Variable]) -> list[Variable]:
    return [other for other in others.values() if other.parent == own.parent]


def _labels(coded: Coded, repeats: Any = 1) -> Any:
    """As a Categorical, a unit or trial with no spike keeps its place."""
    return optional_module("pandas").Categorical.from_codes(
        coded.codes.repeat(repeats), coded.names
    )


def _may_be_spikes(variable: Variable) -> bool:
    """Not a setting, and not the even ticks of a clock."""
    return variable.size > 1 and not (variable.is_vector and ticks_evenly(variable.vector()))


def _is_named_as_spikes(variable: Variable) -> bool:
    role = role_of(variable.field)
    return role == "spikes" or (role == "time" and says(f"{SPIKE}|{UNIT}", variable.parent))


_SPIKE_TESTS = (
    lambda v: v.size and re.search(r"(?i)spikes?\.times?$", v.name),
    lambda v: _is_named_as_spikes(v) and _may_be_spikes(v),
    lambda v: role_of(v.field) == "unit" and not v.is_vector and _may_be_spikes(v),
    _may_be_spikes,
)


def _axes_of(
    own: Variable, cells: Cells, others: dict, axes: Any
) -> tuple[Coded, Coded | None, np.ndarray]:
    """Each cell's unit, trial and size. Times alone cannot tell trials from units."""
    places = places_of(cells)
    shape = places.max(0) + 1
    # Tetrodes differ in their numbers of units, which are few or last far longer than a trial.
    spans = [np.ptp(cell) for cell in cells.values() if cell.size]
    like_trials = len(cells) == shape.prod() or (len(spans) > 24 and np.median(spans) < 100)
    is_grid = len(shape) > 2 or (len(shape) == 2 and like_trials)
    # Such as trial_type with an entry for each cell, or nTrials with their number.
    alike = [
        v.field
        for v in _beside(own, others)
        if says(f"{TRIAL}|{UNIT}", v.field)
        and len(cells) in (v.length, *v.vector()[: v.length == 1])
    ]
    seem_trials = says(TRIAL, own.name) or (alike and not says(UNIT, " ".join(alike)))
    roles = np.array(axis_names(axes) or ["?" if is_grid or seem_trials else "neuron"] * len(shape))
    if len(roles) != len(shape) or not {*roles} <= {"neuron", "trial"}:
        raise ValueError(
            f"{own.name} is a {'grid' if is_grid else 'list'} of cells "
            f"({' × '.join(map(str, shape))}), which may be trials, not units. Name each axis, "
            'as in axes="unit" or axes="trial,unit".'
        )
    sizes = np.array([cell.size for cell in cells.values()])
    if len(roles) > 1 and "trial" not in roles:  # Empty ones hold the places of uncut clusters.
        places, sizes = places[sizes > 0], sizes[sizes > 0]
    units, trials = (
        Coded.joined([*map(distinct, places.T[roles == role])], len(sizes))
        for role in ("neuron", "trial")
    )
    return units, trials if "trial" in roles else None, sizes


def _ids(own: Variable, units: Coded, others: dict[str, Variable], choice: Any) -> Any:
    """They only name the cells, so none can be misread."""
    if choice not in (None, False):
        return others[choose(others, "unit_variable", choice)].vector()
    named = [
        v
        for v in _beside(own, others)
        if role_of(v.field) == "unit" or v.field in ("label", "name")
    ]
    named = [v for v in named if v.length == len(units.names)]
    return named[0].vector() if len(named) == 1 and choice is None else None


def _no_units(own: Variable, others: dict[str, Variable]) -> bool:
    """Labels of another name, place or length would show that there are several units."""
    found = [v for v in others.values() if role_of(v.field) == "unit" and v.length > 1]
    unnamed = [
        v
        for v in _beside(own, others)
        if v.length == own.length and role_of(v.field) in (None, "site")
    ]
    if found := found + [v for v in unnamed if v.vector().dtype.kind != "f"]:
        raise ValueError(
            f"Which variable gives the unit of each of the {own.length} spikes? Give "
            f"unit_variable=, of {', '.join(map(str, found))}, or False for one unit."
        )
    return False
