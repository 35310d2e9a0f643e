"""Spike times held by pynapple and Neo, recognised by their attributes. Neither is imported."""

from typing import Any

import numpy as np

from jaxneuro.data.intervals import as_seconds


def foreign_arguments(times: Any) -> dict[str, Any] | None:
    """The arguments of `jn.spikes` that such an object stands for, or None for any other."""
    if hasattr(times, "time_support") and hasattr(times, "d"):
        raise ValueError(
            "times is a pynapple series with values. Use .to_tsgroup() if they are unit ids, "
            "jn.trials if they are counts, or .t for the times alone."
        )
    if hasattr(times, "time_support"):
        return _pynapple([times] if hasattr(times, "t") else times)
    if hasattr(times, "segments"):
        return _neo([_trains(segment) for segment in times.segments])
    if hasattr(times, "rescale"):
        return _neo([[times]])
    if isinstance(times, list | tuple) and times and _trains(times[0]):
        return _neo([_trains(trial) for trial in times])
    if isinstance(times, list | tuple) and times and hasattr(times[0], "time_support"):
        return _pynapple(times)
    if isinstance(times, dict) and (found := foreign_arguments(list(times.values()))):
        if found.get("tables"):
            raise ValueError("Are the keys of times units or trials? Give a list for each trial.")
        return found | {"unit_ids": list(times)}
    if trains := _trains(times):
        return _neo([trains])
    if isinstance(times, list | tuple) and any(hasattr(each, "rescale") for each in times):
        return {"times": [in_seconds(each) for each in times]}
    return None


def _pynapple(group: Any) -> dict[str, Any]:
    if isinstance(group, list | tuple):  # A lone train's support is only its first and last spike.
        if not all(hasattr(train, "t") for train in group):
            raise ValueError("times is a list of groups. Give one, and its trials as table=.")
        return {"times": [np.asarray(train.t) for train in group]}
    return {
        "times": [np.asarray(train.t) for train in group.values()],
        "unit_ids": list(group.keys()),
        "unit_info": {name: np.asarray(column) for name, column in group.metadata.items()},
        "obs_intervals": np.column_stack([group.time_support.start, group.time_support.end]),
    }


def _trains(values: Any) -> list:
    """The Neo spike trains of a segment or a list, or none."""
    values = getattr(values, "spiketrains", values)
    is_list = isinstance(values, list | tuple) or type(values).__name__ == "SpikeTrainList"
    if is_list and len(values) and all(hasattr(v, "rescale") and np.ndim(v) for v in values):
        return list(values)
    return []


def _neo(trials: list[list]) -> dict[str, Any]:
    """Several lists of trains are trials. If they overlap in time, they are laid end to end."""
    if len({len(trains) for trains in trials}) != 1 or not trials[0]:
        raise ValueError("Every Neo segment needs the same units, with one spike train for each.")
    if not hasattr(trials[0][0], "t_start"):  # Bare quantities.
        return {"times": [in_seconds(train) for train in trials[0]]}
    spans = np.array(
        [[[in_seconds(s.t_start), in_seconds(s.t_stop)] for s in each] for each in trials]
    )
    starts, stops = spans[..., 0].min(1), spans[..., 1].max(1)
    shifts = np.arange(len(trials)) * np.ceil(stops.max() - starts.min() + 1)
    shifts *= (starts[1:] < stops[:-1]).any()
    by_unit = zip(*trials, strict=True)
    names = [train.name for train in trials[0]]
    table = {"start_time": starts + shifts, "stop_time": stops + shifts}
    return {
        "times": [
            np.concatenate([in_seconds(s) + shift for s, shift in zip(own, shifts, strict=True)])
            for own in by_unit
        ],
        "unit_ids": names if all(names) and len(set(names)) == len(names) else None,
        "obs_intervals": list((spans + shifts[:, None, None]).swapaxes(0, 1)),
        "tables": {"trials": table} if len(trials) > 1 else None,
    }


def in_seconds(times: Any) -> np.ndarray:
    """Times that carry no unit are seconds already."""
    if not hasattr(times, "rescale"):
        return as_seconds("times", times)
    return as_seconds("times", times.magnitude) * float(times.units.rescale("s").magnitude)
