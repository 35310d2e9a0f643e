"""Numbers that cannot be a neuron's spike times, whatever their source."""

from collections.abc import Sequence

import numpy as np

from jaxneuro.data.checks import listed
from jaxneuro.data.intervals import Intervals, Times, num_within
from jaxneuro.data.labels import Table

MAX_RATE = 500.0
ASK_UNIT = "Give time_unit= (one of s, ms, us, ns, min), or sample_rate= for samples."
_ENOUGH = 100  # Fewer spikes show no rate.
DAY = 86_400


def refuse_counts(
    trains: Sequence[Times], as_given: Sequence[Times], rate: float | None, ids: np.ndarray
) -> None:
    """`trains` are sorted and on one clock."""
    for unit, times, given in zip(ids, trains, as_given, strict=True):
        few = 1 + np.count_nonzero(times[1:] != times[:-1]) <= min(len(times) / 10, 30)
        if few and len(times) >= 20 and _are_whole(np.round(given * (rate or 1), 6)):
            raise ValueError(
                f"In unit {unit} a few whole numbers repeat, as counts do. Counts belong in "
                "jn.trials or jn.read_counts."
            )


def refuse_slow(trains: Sequence[Times], rate: float | None, is_stated: bool) -> None:
    """Milliseconds read as seconds leave no interval as short as a neuron's usual ones.

    The less that was said of the unit of time, the less doubt it takes to ask for it.
    """
    if rate is None and all(map(_are_whole, trains)):
        raise ValueError(f"The times are whole numbers, so they may not be seconds. {ASK_UNIT}")
    busiest = np.sort(max(trains, key=len))
    if len(busiest) < (4 if rate is None else _ENOUGH):
        return
    interval = np.median(np.diff(busiest[: 10**6]))
    doubtful = rate is None or (not is_stated and np.ptp(busiest) > DAY)
    if interval > (5 if doubtful else 1000):
        raise ValueError(
            f"The busiest unit's median interval is {interval:.3g} s, which is implausibly long. "
            + ASK_UNIT
        )


def refuse_fast(
    trains: Sequence[Times],
    sizes: np.ndarray,
    observed: Sequence[Intervals],
    ids: np.ndarray,
    max_rate: float,
    is_file: bool,
) -> None:
    """`trains` are sorted, and `sizes` counts their spikes in the observed time."""
    span = np.ptp(_ends(trains)) if sizes.any() else 0.0
    seconds = np.array([np.diff(own).sum() for own in observed] or [span])
    fast = (sizes >= _ENOUGH) & (sizes > max_rate * seconds)
    is_test_signal = not is_file and fast.sum() == 1 and sizes[fast].sum() < 10_000
    if fast.any() and not is_test_signal:
        raise ValueError(
            f"Units {listed(ids[fast])} fire at up to "
            f"{(sizes / np.maximum(seconds, 1e-9))[fast].max():,.0f} spikes per second, which no "
            "neuron keeps up. Trials may lie on top of each other (trial_column=), the unit of "
            "time may be wrong (time_unit=, sample_rate=), or units may be pooled (unit_column=). "
            f"If the rate is right, give a max_rate= above {max_rate:g}."
        )


def refuse_outside(trains: Sequence[Times], trials: Table | None, recorded: np.ndarray) -> None:
    """`trains` are sorted. Time between trials counts as inside, since trials may be brief."""
    total = sum(map(len, trains))
    inside = {"recorded time (obs_intervals or trial_window=)": recorded.sum()}
    edges = np.empty(0) if trials is None else np.r_[trials["start_time"], trials["stop_time"]]
    if len(edges := edges[np.isfinite(edges)]) > 2:
        extent = np.array([[edges.min(), edges.max()]])
        name = f"trials, from {edges.min():g} to {edges.max():g} s"
        inside[name] = sum(num_within(extent, times) for times in trains)
    for what, number in inside.items():
        if total >= _ENOUGH and number < 0.01 * total:
            ends = _ends(trains)
            raise ValueError(
                f"Only {number:,} of {total:,} spikes, which run from {ends.min():g} to "
                f"{ends.max():g} s, lie within the {what}. They may be in another unit. "
                f"{ASK_UNIT} If they do share one clock, give one_clock=True."
            )


def ticks_evenly(times: np.ndarray) -> bool:
    """As a clock does, allowing for rounding, dropped frames, and a restart in each trial."""
    onward = (steps := np.diff(times[:1000].astype(float)))[steps >= 0]
    if 2 * len(onward) <= len(steps) or len(times) < 20:
        return False
    return bool(np.mean(abs(onward - np.median(onward)) < 0.1 * np.median(onward)) >= 0.9)


def _are_whole(times: Times) -> bool:
    return all((part == np.floor(part)).all() for part in (times[:100], times))


def _ends(trains: Sequence[Times]) -> np.ndarray:
    return np.array([times[[0, -1]] for times in trains if len(times)])
