"""`jn.spikes`: spike times from arrays and from other libraries' objects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxneuro.data.checks import listed, refuse_entries
from jaxneuro.data.padding import as_array, is_nested
from jaxneuro.data.times import as_seconds, has_time_unit
from jaxneuro.io.readers.foreign import foreign_source
from jaxneuro.spike_times.source import Source, by_unit, distinct
from jaxneuro.spike_times.spikes import Spikes
from jaxneuro.spike_times.validation import validated


def spikes(
    times: Any,
    units: Any = None,
    *,
    sample_rate: float | None = None,
    unit_ids: Any = None,
    unit_info: Mapping[str, Any] | None = None,
    tables: Mapping[str, Any] | None = None,
    obs_intervals: Any = None,
    invalid_times: Any = None,
    **options: Any,
) -> Spikes:
    """Spike times from arrays, in any order. Call `.bin` on the result.

    Args:
        times: One flat array, a list with an array for each unit, or a dict or Series by unit id.
            A pynapple `TsGroup` or `Ts`, Neo spike trains, segments or blocks, and an open
            `NWBFile` serve too.
        units: For a flat array, the unit of each spike. For a list, the id of each array.
        sample_rate: In Hz, if `times` are sample numbers. All other times are seconds.
        unit_ids: For a flat array, every unit in column order, silent ones included. By default,
            those in `units`, sorted with u2 before u10.
        unit_info: Named columns with one row for each unit.
        tables: Interval tables by name: `(start, stop)` pairs, or columns that include
            `start_time` and `stop_time`. `bin` looks for `trials` and `epochs`.
        obs_intervals: When units were recorded: `(start, stop)` pairs, or a list of them by unit.
        invalid_times: `(start, stop)` pairs to treat as unrecorded for every unit.
        options: `time_unit`, `groups`, `one_clock` and `max_rate`, as in `jn.read_spikes`.
    """
    source, clock = foreign_source(times), options.get("time_unit", sample_rate)
    # One train may hold the spikes of all units, with the unit of each.
    if source is None or (len(source.times) == 1 and np.size(units) > 1):
        source = _from_arrays(times, units, unit_ids, clock)
    elif clock is not None and not source.is_file:
        raise ValueError("These times carry their own unit. Leave out sample_rate=.")
    elif units is not None or unit_ids is not None:
        source.unit_ids = units if unit_ids is None else unit_ids
    stated: dict[str, Any] = {"unit_info": unit_info, "tables": tables}
    stated |= {"obs_intervals": obs_intervals, "invalid_times": invalid_times}
    source = replace(source, **{name: v for name, v in stated.items() if v is not None})
    if invalid_times is not None:
        source.invalid_units = None
    if unit_info is not None:
        source.quality = None
    return validated(source, sample_rate=sample_rate, **options)


def _from_arrays(times: Any, units: Any, unit_ids: Any, sample_rate: Any) -> Source:
    def flat(values: Any) -> np.ndarray:
        if not has_time_unit(values):
            return _flat("times", as_array("times", values))
        if sample_rate is not None:
            raise ValueError("These times carry their own unit. Leave out sample_rate=.")
        return _flat("times", as_seconds("times", values))

    if isinstance(times, Mapping):
        if units is not None or unit_ids is not None:
            raise ValueError("The keys of times are the unit ids. Leave out units and unit_ids.")
        trains, unit_ids = [*map(flat, times.values())], list(times)
    elif is_nested(times):
        named = units if unit_ids is None else unit_ids
        trains = [*map(flat, times)]
        unit_ids = list(times.index) if named is None and hasattr(times, "iloc") else named
    elif units is None:
        trains = [flat(times)]
    else:
        trains, unit_ids = _split(flat(times), units, unit_ids)
    if not trains:
        raise ValueError("times has no units. Give at least one.")
    firing = [times for times in trains if times.size]
    if sample_rate is None and firing and all(times.dtype.kind != "f" for times in firing):
        raise ValueError(
            "times are integers, so they may be sample numbers. Give sample_rate= in Hz, "
            "or sample_rate=1 if they are seconds."
        )
    return Source(trains, unit_ids, is_file=False)


def _flat(name: str, values: np.ndarray) -> np.ndarray:
    if sum(size != 1 for size in values.shape) > 1 and values.size:
        raise ValueError(
            f"{name} has shape {values.shape}. Give one flat array of times with units=, "
            "or a list with an array for each unit."
        )
    return values.ravel()


def _split(times: np.ndarray, units: Any, unit_ids: Any) -> tuple[list[np.ndarray], Any]:
    units = _flat("units", np.asarray(units))
    if len(units) != len(times):
        raise ValueError(f"units has {len(units)} entries, but times has {len(times)} spikes.")
    refuse_entries("units", units, units != units, "Give every spike a unit.", ("spike",))
    ids, codes = distinct(units)
    trains = dict(zip(ids.tolist(), by_unit(codes, len(ids), times), strict=False))
    if unit_ids is None:
        unit_ids = list(trains)
    if unlisted := trains.keys() - set(unit_ids := np.asarray(unit_ids).tolist()):
        raise ValueError(f"units has {listed(sorted(unlisted))}, which unit_ids does not list.")
    if len(set(unit_ids)) < len(unit_ids):
        raise ValueError("unit_ids has duplicates, which units cannot tell apart. List each once.")
    return [trains.get(unit, times[:0]) for unit in unit_ids], unit_ids
