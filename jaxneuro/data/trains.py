"""`jn.spikes`: check spike times in any of their usual forms. Every reader ends here."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxneuro.data.checks import listed, refuse_entries, warn
from jaxneuro.data.foreign import foreign_arguments
from jaxneuro.data.intervals import Intervals, Times, as_seconds, touches, union
from jaxneuro.data.labels import as_column, as_table
from jaxneuro.data.padding import as_array
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.windows import interval_table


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
) -> Spikes:
    """Spike times from arrays, in any order. Call `.bin` on the result.

    Args:
        times: One flat array, a list with an array for each unit, or a dict by unit id. A
            pynapple `TsGroup` or `Ts`, and Neo spike trains, segments or blocks, serve too.
        units: For a flat array, the unit of each spike. For a list, the id of each array.
        sample_rate: In Hz, if `times` are sample numbers. All other times are seconds.
        unit_ids: For a flat array, every unit in column order, silent ones included. By default,
            those in `units`, sorted with u2 before u10.
        unit_info: Named columns with one row for each unit.
        tables: Interval tables by name: `(start, stop)` pairs, or columns that include
            `start_time` and `stop_time`. `bin` looks for `trials` and `epochs`.
        obs_intervals: When units were recorded: `(start, stop)` pairs, or a list of them by unit.
        invalid_times: `(start, stop)` pairs to treat as unrecorded for every unit.
    """
    if (foreign := foreign_arguments(times)) is not None:
        if sample_rate is not None:
            raise ValueError("These times carry their own unit. Leave out sample_rate.")
        if len(foreign["times"]) == 1 and np.size(units) > 1:  # One array, with each spike's unit.
            foreign = {"times": foreign["times"][0], "units": units}
        elif unit_ids is None:
            unit_ids = units
        stated = {"unit_ids": unit_ids, "unit_info": unit_info}
        stated |= {"tables": tables, "obs_intervals": obs_intervals, "invalid_times": invalid_times}
        return spikes(**foreign | {name: v for name, v in stated.items() if v is not None})
    given, ids = _by_unit(times, units, unit_ids)
    trains = _in_seconds(given, ids, sample_rate)
    names, repeats = np.unique(ids.astype(str), return_counts=True)
    if (repeats > 1).any():
        warn(f"Duplicate unit ids: {listed(names[repeats > 1])}. Each unit keeps its own column.")
    named = {name: interval_table(name, rows) for name, rows in (tables or {}).items()}
    return Spikes(
        times=trains,
        unit_ids=ids,
        unit_info=as_table("unit_info", unit_info, len(ids)),
        tables={name: rows for name, rows in named.items() if len(rows["start_time"])},
        obs_intervals=None if obs_intervals is None else _observed(obs_intervals, trains, ids),
        invalid_times=_intervals("invalid_times", [] if invalid_times is None else invalid_times),
    )


def _by_unit(times: Any, units: Any, unit_ids: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """One array of times for each unit, and the units' ids."""
    if isinstance(times, Mapping):
        if units is not None or unit_ids is not None:
            raise ValueError("The keys of times are the unit ids. Leave out units and unit_ids.")
        trains, unit_ids = list(times.values()), list(times)
    elif _is_nested(times):
        trains, unit_ids = list(times), units if unit_ids is None else unit_ids
    elif units is None:
        trains = [times]
    else:
        trains, unit_ids = _split(_flat("times", as_array("times", times)), units, unit_ids)
    if not trains:
        raise ValueError("times has no units. Give at least one.")
    ids = as_column("unit_ids", range(len(trains)) if unit_ids is None else unit_ids, len(trains))
    return [_flat("times", as_array("times", train)) for train in trains], ids


def _is_nested(times: Any) -> bool:
    is_list = isinstance(times, list | tuple) or getattr(times, "dtype", None) == np.dtype(object)
    return is_list and np.ndim(next(iter(times), 0)) > 0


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
    trains = trains_by_id(times, *np.unique(units, return_inverse=True))
    if unit_ids is None:
        unit_ids = list(trains)
    if unlisted := trains.keys() - set(unit_ids := np.asarray(unit_ids).tolist()):
        raise ValueError(f"units has {listed(sorted(unlisted))}, which unit_ids does not list.")
    if len(set(unit_ids)) < len(unit_ids):
        raise ValueError("unit_ids has duplicates, which units cannot tell apart. List each once.")
    return [trains.get(unit, times[:0]) for unit in unit_ids], unit_ids


def trains_by_id(times: np.ndarray, ids: np.ndarray, codes: np.ndarray) -> dict[Any, np.ndarray]:
    """Each unit's times, with u2 before u10, where `ids[codes]` is the unit of each spike."""
    narrow = codes.astype(np.min_scalar_type(len(ids)))  # NumPy sorts narrow types by radix.
    runs = np.split(times[np.argsort(narrow, kind="stable")], np.cumsum(np.bincount(codes)))
    pairs = zip(ids.tolist(), runs[:-1], strict=True)
    return dict(sorted(pairs, key=lambda pair: _natural_order(pair[0])))


def _natural_order(unit: Any) -> Any:
    if not isinstance(unit, str):
        return unit
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", unit)]


def _in_seconds(
    given: list[np.ndarray], ids: np.ndarray, sample_rate: float | None
) -> tuple[Times, ...]:
    firing = [times for times in given if times.size]
    if sample_rate is None and firing and all(times.dtype.kind != "f" for times in firing):
        raise ValueError(
            "times are integers, so they may be sample numbers. Give sample_rate= in Hz, "
            "or sample_rate=1 if they are seconds."
        )
    if sample_rate is not None and not 0 < sample_rate < np.inf:
        raise ValueError(f"sample_rate must be a positive number of Hz, but is {sample_rate}.")
    trains = [as_seconds("times", times) / float(sample_rate or 1) for times in given]
    finite = [np.isfinite(times) for times in trains]
    _warn_of_spikes([~keep for keep in finite], ids, "are NaN or infinite, and are dropped")
    return tuple(np.sort(times[keep]) for times, keep in zip(trains, finite, strict=True))


def _intervals(name: str, pairs: Any) -> Intervals:
    table = interval_table(name, pairs)
    intervals = np.column_stack([table["start_time"], table["stop_time"]])
    if (bad := np.flatnonzero(~(intervals[:, 1] >= intervals[:, 0]))).size:
        warn(f"{name} has {len(bad)} NaN or reversed rows ({listed(bad)}), which are ignored.")
    return union(intervals)


def _observed(
    given: Any, trains: tuple[Times, ...], ids: np.ndarray
) -> tuple[Intervals, ...] | None:
    """Each unit's recorded intervals, or None if no unit has any."""
    is_table = hasattr(given, "items") or hasattr(given, "tot_length")
    if is_table or all(np.shape(row) in ((), (2,)) for row in given):
        observed = [_intervals("obs_intervals", given)] * len(ids)
    elif len(given) == len(ids):
        pairs = zip(ids, given, strict=True)
        observed = [_intervals(f"obs_intervals of unit {unit}", own) for unit, own in pairs]
    else:
        raise ValueError(
            f"obs_intervals has {len(given)} entries, but there are {len(ids)} units. "
            "Give (start, stop) pairs, or a list of them for each unit."
        )
    anywhere = union(np.concatenate(observed))
    if not len(anywhere):
        return None
    # A unit that fired was recorded, so having no intervals can only mean that none were stated.
    unstated = [u for u, times in enumerate(trains) if len(times) and not len(observed[u])]
    if unstated:
        warn(f"Units {listed(ids[unstated])} have no obs_intervals, and take those of the others.")
    for unit in unstated:
        observed[unit] = anywhere
    outside = [~touches(own, times) for own, times in zip(observed, trains, strict=True)]
    _warn_of_spikes(outside, ids, "lie outside obs_intervals, and will not be counted")
    return tuple(observed)


def _warn_of_spikes(flagged: list[np.ndarray], ids: np.ndarray, fault: str) -> None:
    totals = np.array([flags.sum() for flags in flagged])
    if totals.any():
        warn(f"{totals.sum()} spike times of units {listed(ids[totals > 0])} {fault}.")
