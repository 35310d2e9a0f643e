"""Clocks that restart: find them, and lay trials that have their own end to end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxneuro.data.checks import listed
from jaxneuro.data.intervals import Intervals, Times, union
from jaxneuro.data.labels import Table
from jaxneuro.data.windows import interval_table, pairs_of
from jaxneuro.spike_times.source import Codes, Source, TrialClocks

_IF_ONE_CLOCK = "If they do share one clock, give one_clock=True."
_MOST_COMPARED = 200_000
_MIXED = 0.3  # Of the mixing that groups on top of each other would have.


def refuse_restarts(source: Source, trains: list[Times], ids: np.ndarray, window: Any) -> None:
    """Refuse spikes that would be counted on top of others, as if they were at the same time."""
    trials, ask_window = source.trials, "trial_window=(start, stop), the seconds that each lasts"
    # In a long recording, a label with no telling name more likely describes single spikes.
    brief = source.other_labels and max(np.ptp(times) for times in trains if len(times)) < 100
    labels = source.groupings | (source.other_labels if brief else {})
    apart = trials if trials and (window is not None or trials.spans is not None) else None
    if apart:
        zeros = _zeros(trains, np.zeros((1, _num_trials(apart), 2)))
        trains = [times + zeros[own] for times, own in zip(trains, apart.codes, strict=True)]
    elif trials and (trials.declared or _are_overlaid(trains, trials.codes)):
        fault = f"Times {'may ' * trials.declared}restart in each {' and '.join(trials.columns)}"
        raise ValueError(f"{fault}. Give {ask_window}. {_IF_ONE_CLOCK}")
    for name, codes in labels.items():
        describes_units = all((own == own[:1]).all() for own in codes)
        if describes_units or not _are_overlaid(trains, codes, trials and trials.codes):
            continue
        fault = "Times start again after a blank line or comment. Add a column of units or trials"
        if name:
            fault = f"{'Trial numbers' if trials else 'Times'} restart in each {name}. Give "
            fault += (
                f"trial_column={[name, *trials.columns] if trials else name!r} with {ask_window}"
            )
        raise ValueError(f"{fault}. {_IF_ONE_CLOCK}")
    fewest = 1 if source.is_file else 3  # A script may join a few sorted arrays, to merge clusters.
    if units := _restarting_units(trains, apart and apart.codes, fewest):
        raise ValueError(
            f"The times of units {listed(ids[units])} restart{' within trials' * bool(apart)}, so "
            "trials or sessions would lie on top of each other. Put them on one clock or, for a "
            f"table, give every column that tells them apart as trial_column=, with {ask_window}. "
            + _IF_ONE_CLOCK
        )


def _num_trials(trials: TrialClocks) -> int:
    return len(trials.info["trial"])


def laid_out(
    trials: TrialClocks | None, trains: list[Times], window: Any
) -> tuple[list[Times], list[Intervals], Table] | None:
    """Trials with known spans on one clock: the trains, when each was recorded, and their table."""
    if trials is None and window is not None:
        raise ValueError("trial_window= needs trials. Give trial_column=, or for cells axes=.")
    if trials is None or (window is None and trials.spans is None):
        return None
    if trials.num_without_trial:
        raise ValueError(f"{trials.num_without_trial:,} spikes have no trial. Delete their rows.")
    spans = trials.spans
    if window is not None:
        edges = pairs_of(interval_table("trial_window", window))
        if len(edges) not in (1, _num_trials(trials)) or not (np.diff(edges) > 0).all():
            raise ValueError(
                f"trial_window is {window}. Give (start, stop), or one for each trial."
            )
        spans = edges[None]
    spans = np.broadcast_to(np.asarray(spans), (len(trains), _num_trials(trials), 2))
    starts, stops = np.nanmin(spans[..., 0], 0), np.nanmax(spans[..., 1], 0)
    rows = {"start_time": starts, "stop_time": stops} | trials.info
    if window is not None or (starts[1:] < stops[:-1]).any():
        zeros = _zeros(trains, spans)
        rows |= {"start_time": starts + zeros, "stop_time": stops + zeros, "zero": zeros}
        trains = [times + zeros[own] for times, own in zip(trains, trials.codes, strict=True)]
        spans = spans + zeros[:, None]
    alike = all(np.array_equal(own, spans[0]) for own in spans)
    return trains, [union(spans[0])] * len(spans) if alike else [*map(union, spans)], rows


def _are_overlaid(trains: Sequence[Times], groups: Codes, trials: Codes | None = None) -> bool:
    """Whether groups of spikes cover the same time within a trial, and do not take turns."""
    times = np.concatenate(trains)
    share = min(1, _MOST_COMPARED / len(times))
    earliest = np.flatnonzero(times <= np.quantile(times[:: len(times) // 9999 + 1], share))
    within = None if trials is None else np.concatenate(trials)[earliest]
    found, chance = _mixing(times[earliest], np.concatenate(groups)[earliest], within)
    return found > _MIXED * chance


def _restarting_units(trains: Sequence[Times], trials: Codes | None, fewest: int) -> list[int]:
    """Those whose times rise, go back at least `fewest` times, and cover the same time again."""
    mixing = {}
    for unit, times in enumerate(trains):
        own = None
        if np.count_nonzero(times[1:] < times[:-1]) < fewest:
            continue
        if trials is not None:
            order = np.argsort(trials[unit], kind="stable")
            times, own = times[order], trials[unit][order]
        if (runs := _rising_runs(times, own, fewest)) is not None:
            mixing[unit] = _mixing(times, runs, own)
    # Trials that share a clock but come in another order look mixed in a sparse unit alone.
    found, chance = np.reshape([*mixing.values()], (-1, 2)).sum(0)
    return list(mixing) if found > _MIXED * chance else []


def _zeros(
    trains: Sequence[Times], spans: Float[np.ndarray, "unit trial 2"]
) -> Float[np.ndarray, " trial"]:
    """Where to put each trial's zero, so far apart that no spike strays into another trial."""
    ends = [end(times) for times in trains if len(times) for end in (np.min, np.max)]
    extent = np.append(spans, ends)
    return np.ceil(np.nanmax(extent) - np.nanmin(extent) + 1) * np.arange(spans.shape[1])


def _rising_runs(times: Times, trials: np.ndarray | None, fewest: int) -> np.ndarray | None:
    """Each spike's run. None if the order is no evidence: shuffled, reversed or only jittered."""
    back = times[1:] < times[:-1]
    steps = times[1:] != times[:-1]
    if trials is not None:
        steps &= trials[1:] == trials[:-1]
    # Shuffled times go back in half of their n steps, with a variance of n / 12. The longest run
    # is set aside, since sorted times may be followed by unsorted ones.
    longest = np.diff(np.flatnonzero(np.r_[True, back, True])).max()
    num_back, num_steps = np.count_nonzero(back), np.count_nonzero(steps) - longest
    if num_back < fewest or not num_back < num_steps / 2 - 5 * np.sqrt(max(num_steps, 0) / 12):
        return None
    drops = -np.diff(times.argsort().argsort())[back]
    if trials is None and np.median(drops) <= min(10, len(times) / 4):
        return None
    return np.append(0, back.cumsum())


def _mixing(
    times: Times, groups: Int[np.ndarray, " spike"], trials: Int[np.ndarray, " spike"] | None
) -> tuple[float, float]:
    """How often the group changes from spike to spike, and would by chance, beyond the least."""
    trials = np.zeros(len(times), int) if trials is None else trials.astype(np.int64)
    both = trials * (int(groups.max()) + 1) + groups
    _, first, sizes = np.unique(both, return_index=True, return_counts=True)
    totals = np.bincount(trials)
    chance = len(times) - (sizes**2 / totals[trials[first]]).sum() + np.count_nonzero(totals) - 1
    changes = np.count_nonzero(np.diff(both[np.argsort(times, kind="stable")]))
    return float(changes - len(sizes) + 1), max(chance - len(sizes) + 1, 1)
