"""Spike times held by pynapple, Neo and pynwb, which are known by their attributes."""

from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from jaxneuro.data.times import as_seconds, is_pynapple
from jaxneuro.io.readers.nwb import nwb_source
from jaxneuro.spike_times.source import Source, TrialClocks


def foreign_source(times: Any) -> Source | None:
    """What such an object states, or None for any other."""
    if is_pynapple(times) and hasattr(times, "d"):
        raise ValueError(
            "times is a pynapple series with values. Use .to_tsgroup() if they are unit ids, "
            "jn.trials if they are counts, or .t for the times alone."
        )
    if hasattr(times, "neurodata_type"):
        return nwb_source(times)
    if is_pynapple(times):
        return _pynapple([times])
    if hasattr(times, "time_support"):
        source = _pynapple(list(times.values()))
        info = {name: np.asarray(column) for name, column in times.metadata.items()}
        ids, support = list(times.keys()), times.time_support
        return replace(source, unit_ids=ids, unit_info=info, obs_intervals=support)
    if isinstance(times, dict) and (found := foreign_source(list(times.values()))):
        if found.trials:
            raise ValueError("Are the keys of times units or trials? Give a list for each trial.")
        return replace(found, unit_ids=list(times))
    if isinstance(times, list | tuple) and times and hasattr(times[0], "time_support"):
        if not all(map(is_pynapple, times)):
            raise ValueError("times is a list of groups. Give one, and its trials as table=.")
        return _pynapple(times)
    return _neo(trials) if (trials := _neo_trials(times)) else None


def _pynapple(trains: Any) -> Source:
    def support(train: Any) -> Any:
        """One that was never stated is the first and last spike, and says nothing."""
        edges = np.ravel(train.time_support.values)
        return [] if np.array_equal(edges, np.r_[train.t[:1], train.t[-1:]]) else train.time_support

    times = [np.asarray(train.t) for train in trains]
    return Source(times, obs_intervals=[*map(support, trains)], is_file=False)


def _neo_trials(values: Any) -> list[list]:
    """The lists of spike trains in a train, a segment, a block, or a list of any of them."""
    if hasattr(values, "t_stop") and hasattr(values, "rescale"):
        return [[values]]
    values = getattr(values, "segments", getattr(values, "spiketrains", values))
    is_list = isinstance(values, list | tuple) or type(values).__module__.startswith("neo.")
    if not is_list or hasattr(values, "rescale") or not len(values):
        return []
    if all(hasattr(each, "t_stop") and hasattr(each, "rescale") for each in values):
        return [list(values)]
    if hasattr(values[0], "rescale") or not _neo_trials(values[0]):
        return []
    return [trial for each in values for trial in _neo_trials(each) or [[]]]


def _neo(trials: list[list]) -> Source:
    """Several lists of trains are trials, whose units are matched by name if they have names."""
    keys: list[list] = [[train.name for train in trains] for trains in trials]
    named = all(all(names) and len(set(names)) == len(names) for names in keys)
    # Names such as "trial 3, unit 1" never recur, and only the order can match them.
    if not named or (len(trials) > 1 and len({*chain(*keys)}) == sum(map(len, keys))):
        if len({*map(len, trials)}) > 1:
            raise ValueError(
                "The Neo segments have different numbers of spike trains, and no names to match "
                "them by. Give each train its unit's name."
            )
        keys = [keys[0] if named else list(range(len(trials[0])))] * len(trials)
    units = {key: unit for unit, key in enumerate(dict.fromkeys(chain(*keys)))}
    times = [[np.empty(0)] * len(trials) for _ in units]
    spans = np.full((len(units), len(trials), 2), np.nan)
    for trial, (names, trains) in enumerate(zip(keys, trials, strict=True)):
        if not trains:
            raise ValueError(f"Neo segment {trial} has no spike trains. Leave it out.")
        for name, train in zip(names, trains, strict=True):
            times[units[name]][trial] = as_seconds("times", train)
            spans[units[name], trial] = as_seconds("times", [train.t_start, train.t_stop])
    source = Source([*map(np.concatenate, times)], list(units), is_file=False)
    if len(trials) == 1:
        return replace(source, obs_intervals=list(spans))
    numbers = np.arange(len(trials))
    codes = [np.repeat(numbers, [*map(len, own)]) for own in times]
    return replace(source, trials=TrialClocks(["segment"], codes, {"trial": numbers}, spans))
