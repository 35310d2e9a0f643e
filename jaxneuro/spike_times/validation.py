"""The one way from a `Source` to `Spikes`, which checks what any source can get wrong."""

from typing import Any

import numpy as np

from jaxneuro.data.checks import listed, warn
from jaxneuro.data.intervals import Intervals, Times, num_within, union
from jaxneuro.data.labels import Table, as_column, as_table, take_rows
from jaxneuro.data.times import TICKS_PER_SECOND, as_seconds, unit_named_by
from jaxneuro.data.windows import interval_table, is_interval_table, pairs_of
from jaxneuro.spike_times import clocks, plausibility
from jaxneuro.spike_times.losses import Losses, curated, without_junk
from jaxneuro.spike_times.source import Source
from jaxneuro.spike_times.spikes import Spikes


def validated(
    source: Source,
    *,
    time_unit: str | None = None,
    sample_rate: Any = None,
    groups: Any = None,
    trial_window: Any = None,
    one_clock: bool = False,
    max_rate: float = plausibility.MAX_RATE,
) -> Spikes:
    """The options are those of `jn.read_spikes`, and apply to every source."""
    size = len(source.times)
    ids = as_column("unit_ids", range(size) if source.unit_ids is None else source.unit_ids, size)
    info = as_table("unit_info", source.unit_info, size)
    is_stated = time_unit is not None or sample_rate is not None
    rate = _ticks_per_second(time_unit, sample_rate) if is_stated else source.sample_rate
    if isinstance(rate, str):
        raise ValueError(rate)
    trains = [as_seconds("times", times) for times in source.times]
    observed = _observed(source.obs_intervals, ids)
    if observed and source.is_file and rate != 1 and _in_same_unit(observed, trains):
        observed = [own / rate for own in observed]
    for times in trains if rate not in (None, 1) else ():
        times /= rate

    losses = Losses(ids)
    kept = curated(info, source.quality, groups, trains, losses)
    source, trains = without_junk(source, trains, kept, losses)
    if source.is_file and not any(map(len, trains)):
        raise ValueError("It holds no spike times.")
    if not one_clock:
        clocks.refuse_restarts(source, trains, ids, trial_window)
    tables = {name: interval_table(name, rows) for name, rows in (source.tables or {}).items()}
    zeros, plain = None, trains
    if (laid := clocks.laid_out(source.trials, trains, trial_window)) is not None:
        trains, own_spans, rows = laid
        zeros = None if "trials" in tables else rows.get("zero")
        tables, observed = {"trials": rows} | tables, observed or own_spans
    trains = [times if (times[1:] >= times[:-1]).all() else np.sort(times) for times in trains]
    observed = _filled_in(observed, trains, ids)

    plausibility.refuse_counts(trains, plain, rate, ids)
    plausibility.refuse_slow(plain, rate, is_stated)
    sizes = np.array([len(times) for times in trains])
    inside = np.array([*map(num_within, observed, trains)]) if observed else sizes
    if not one_clock:
        plausibility.refuse_outside(trains, tables.get("trials"), inside)
    plausibility.refuse_fast(trains, inside, observed, ids, max_rate, source.is_file)
    fault = "lie outside obs_intervals, and will not be counted"
    losses.note("outside obs_intervals", sizes - inside, fault)
    invalid, by_unit = _invalid(source, trains, tables, losses)

    names, repeats = np.unique(ids[kept].astype(str), return_counts=True)
    if (repeats > 1).any():
        warn(f"Duplicate unit ids: {listed(names[repeats > 1])}. Each unit keeps its own column.")
    units = np.flatnonzero(kept)
    return Spikes(
        times=tuple(trains[unit] for unit in units),
        unit_ids=ids[kept],
        unit_info=take_rows(info, kept),
        tables={name: rows for name, rows in tables.items() if len(rows["start_time"])},
        obs_intervals=tuple(observed[unit] for unit in units) if observed else None,
        invalid_times=invalid,
        invalid_by_unit=tuple(by_unit[unit] for unit in units) if by_unit else None,
        trial_zeros=zeros,
        dropped=losses.reported(),
    )


def _ticks_per_second(time_unit: Any, sample_rate: Any) -> float:
    if time_unit is not None and sample_rate is not None:
        raise ValueError("Give time_unit= or sample_rate=, but not both.")
    if time_unit is not None:
        if (unit := unit_named_by(str(time_unit))) not in TICKS_PER_SECOND:
            raise ValueError(f"time_unit is {time_unit!r}. Give one of {list(TICKS_PER_SECOND)}.")
        return TICKS_PER_SECOND[unit]
    rate = float(sample_rate.rescale("Hz") if hasattr(sample_rate, "rescale") else sample_rate)
    if not 0 < rate < np.inf:
        raise ValueError(f"sample_rate must be a positive number of Hz, but is {sample_rate}.")
    return rate


def _in_same_unit(observed: list[Intervals], trains: list[Times]) -> bool:
    return sum(map(num_within, observed, map(np.sort, trains))) > 0.9 * sum(map(len, trains))


def _intervals(name: str, given: Any) -> Intervals:
    intervals = pairs_of(interval_table(name, given))
    if (bad := np.flatnonzero(~(intervals[:, 1] >= intervals[:, 0]))).size:
        warn(f"{name} has {len(bad)} NaN or reversed rows ({listed(bad)}), which are ignored.")
    return union(intervals)


def _observed(given: Any, ids: np.ndarray) -> list[Intervals]:
    """Each unit's recorded intervals, or an empty list if none are stated."""
    if given is None:
        return []
    if is_interval_table(given) or not any(map(_is_intervals, given)):
        return [_intervals("obs_intervals", given)] * len(ids)
    if len(given) != len(ids):
        raise ValueError(
            f"obs_intervals has {len(given)} entries, but there are {len(ids)} units. "
            "Give (start, stop) pairs, or a list of them for each unit."
        )
    return [
        _intervals(f"obs_intervals of unit {u}", own) for u, own in zip(ids, given, strict=True)
    ]


def _is_intervals(row: Any) -> bool:
    return is_interval_table(row) or as_seconds("obs_intervals", row).shape not in ((), (2,))


def _filled_in(observed: list[Intervals], trains: list[Times], ids: np.ndarray) -> list[Intervals]:
    """A unit that fired was recorded, so if it has no intervals, none were stated."""
    if not any(map(len, observed)):
        return []
    unstated = [u for u, times in enumerate(trains) if len(times) and not len(observed[u])]
    if not unstated:
        return observed
    warn(f"Units {listed(ids[unstated])} have no obs_intervals, and take those of the others.")
    anywhere = union(np.concatenate(observed))
    return [anywhere if unit in unstated else own for unit, own in enumerate(observed)]


def _invalid(
    source: Source, trains: list[Times], tables: dict[str, Table], losses: Losses
) -> tuple[Intervals, list[Intervals]]:
    """The invalid times of all units, and of each if they differ. Tagged rows join `tables`."""
    given, concerned = source.invalid_times, source.invalid_units
    spans = pairs_of(rows := interval_table("invalid_times", [] if given is None else given))
    shared = np.ones(len(spans), bool) if concerned is None else concerned.all(1)
    common = _intervals("invalid_times", spans[shared])
    own = [] if concerned is None or shared.all() else [union(spans[c]) for c in concerned.T]
    fault = None
    if tags := sorted({str(tag) for row in rows.get("tags", ()) for tag in np.ravel(row)}):
        tables["invalid_times"] = rows
        fault = f"lie in invalid_times tagged {listed(tags)}, and will not be counted"
    pairs = zip(trains, own or [common] * len(trains), strict=True)
    losses.note("in invalid_times", [np.diff(np.searchsorted(*pair)) for pair in pairs], fault)
    return common, own
