"""The unit of a file's times. It is stated, or named by a header, or else plainly seconds."""

import re
from typing import Any

import numpy as np

from jaxneuro.data.spikes import Spikes
from jaxneuro.data.trains import spikes

TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60}
_SPELLINGS = {
    "s": r"s|secs?|seconds?",
    "ms": r"ms|msecs?|milli(s|secs?|seconds?)?",
    "us": r"[uµμ](s|secs?)|micro(s|secs?|seconds?)?",
    "ns": r"ns|nsecs?|nano(s|secs?|seconds?)?",
    "min": r"mins?|minutes?",
    "hours": r"h|hrs?|hours?",
    "samples": r"samples?|frames?|ticks?|idx|index|indices",
}
_MEND = f"Give time_unit= (one of {', '.join(TICKS_PER_SECOND)}), or sample_rate= for samples."


def words_of(name: str) -> list[str]:
    """Lower-case words, whether the name has spaces, underscores or camel case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def unit_named_by(name: str) -> str | None:
    words = words_of(re.sub(r"(?i)(time|stamp|\bt)(?=(ms|us|sec)\b)", r"\1 ", name))
    named = [unit for unit, form in _SPELLINGS.items() if any(re.fullmatch(form, w) for w in words)]
    return named[-1] if named else None


def ticks_per_second(name: str, time_unit: str | None, sample_rate: float | None) -> float | None:
    """Of the times that a file holds under `name`, or None if nothing says."""
    if time_unit is not None and sample_rate is not None:
        raise ValueError("Give time_unit= or sample_rate=, but not both.")
    unit = unit_named_by(name if time_unit is None else str(time_unit))
    if sample_rate is not None or not (unit or time_unit):
        return sample_rate
    if time_unit is None and re.search(r"[(\[]\s*(?!1 ?[a-z])[\d.]", name):
        raise ValueError(f"{name!r} names a multiple of a unit. Give sample_rate=, in Hz.")
    if unit is None or unit not in TICKS_PER_SECOND:
        raise ValueError(f"The times are in {time_unit or unit!r}. {_MEND}")
    return TICKS_PER_SECOND[unit]


def timed_spikes(
    name: str, time_unit: str | None, sample_rate: float | None, times: Any, *units: Any
) -> Spikes:
    """`jn.spikes` of the times that a file holds under `name`."""
    rate = ticks_per_second(name, time_unit, sample_rate)
    result = spikes(times, *units, sample_rate=1 if rate is None else rate)
    if not result.num_spikes:
        raise ValueError("It holds no spike times.")
    if rate is None:
        _refuse_unless_seconds(result)
    return result


def _refuse_unless_seconds(result: Spikes) -> None:
    if all((times == np.floor(times)).all() for times in result.times):
        raise ValueError(f"The times are whole numbers, so they may not be seconds. {_MEND}")
    busiest = max(result.times, key=len)
    # Milliseconds read as seconds leave no interval as short as a neuron's usual ones.
    if len(busiest) >= 4 and (interval := np.median(np.diff(busiest))) > 5:
        raise ValueError(
            f"Read as seconds, the busiest unit's median interval is {interval:.3g} s, which is "
            f"implausibly long. {_MEND}"
        )
