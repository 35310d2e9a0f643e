"""Spikes that are left out, each counted under its reason."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxneuro.data.checks import listed, warn
from jaxneuro.data.intervals import Times
from jaxneuro.data.labels import Table
from jaxneuro.spike_times.plausibility import DAY
from jaxneuro.spike_times.source import Source


class Losses:
    """Counts spikes that will not be used. Warnings wait until nothing has been refused."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids, self.totals, self.messages = ids, {}, []

    def note(self, reason: str, flagged: Any, fault: str | None) -> None:
        """`flagged` has each unit's flags, or their number. With no `fault`, nobody is warned."""
        numbers = np.array([np.sum(flags) for flags in flagged])
        if total := int(numbers.sum()):
            self.totals[reason] = total
            if fault:
                units = listed(self.ids[numbers > 0])
                self.messages.append(f"{total} spike times of units {units} {fault}.")

    def reported(self) -> dict[str, int]:
        for message in self.messages:
            warn(message)
        return self.totals


def curated(
    info: Table, column: str | None, groups: Any, trains: list[Times], losses: Losses
) -> np.ndarray:
    """The units with the labels asked for, or else all but noise."""
    if column is None:
        if groups is not None:
            raise ValueError("groups= does not apply, since no unit has a label such as 'good'.")
        return np.ones(len(trains), bool)
    groups = sorted(groups) if isinstance(groups, set) else groups
    labels = np.strings.lower(info[column].astype(str))
    kept = labels != "noise" if groups is None else np.isin(labels, np.strings.lower(groups))
    if not kept.any():
        names, numbers = np.unique(labels, return_counts=True)
        present = dict(zip(names.tolist(), numbers.tolist(), strict=True))
        wanted = "anything but noise" if groups is None else repr(groups)
        raise ValueError(f"No cluster is labelled {wanted}. Choose groups= from {present}.")
    what = f"{np.count_nonzero(~kept)} units labelled {' or '.join(np.unique(labels[~kept]))}"
    # Leaving noise out is the purpose of Phy's groups, but may be news with another format.
    fault = f"are left out, in {what}. groups= chooses" * (groups is None and column != "group")
    losses.note(f"in {what}", ~kept * [len(times) for times in trains], fault)
    return kept


def without_junk(
    source: Source, trains: list[Times], kept: np.ndarray, losses: Losses
) -> tuple[Source, list[Times]]:
    """Empty the units that are not kept, and drop the numbers that are not times."""

    def dropping(flagged: list[np.ndarray]) -> tuple[Source, list[Times]]:
        def rest(by_unit: list[np.ndarray]) -> list[np.ndarray]:
            pairs = zip(by_unit, flagged, strict=True)
            return [values[~flags] if flags.any() else values for values, flags in pairs]

        trials = source.trials and source.trials._replace(codes=rest(source.trials.codes))
        named, others = (
            {name: rest(codes) for name, codes in labels.items()}
            for labels in (source.groupings, source.other_labels)
        )
        return replace(source, trials=trials, groupings=named, other_labels=others), rest(trains)

    if not kept.all():
        source, trains = dropping([*map(np.full, map(len, trains), ~kept)])
    for reason, find in _JUNK.items():
        if (flagged := find(trains, source.is_file)) is not None:
            losses.note(reason, flagged, f"are {reason}, and are dropped")
            source, trains = dropping(flagged)
    return source, trains


def _not_finite(trains: Sequence[Times], is_file: bool) -> list[np.ndarray]:
    return [~np.isfinite(times) for times in trains]


def _placeholders(trains: Sequence[Times], is_file: bool) -> list[np.ndarray] | None:
    """Allen Institute files have −1 for a spike that could not be put on the clock."""
    negative = np.concatenate([times[times < 0] for times in trains])
    if not negative.size or np.mean(negative == -1) <= 0.5:
        return None
    flagged = [times == -1 for times in trains]
    is_alone = is_file and (negative == -1).all()
    return flagged if is_alone or any(flags.sum() > 1 for flags in flagged) else None


def _strays(trains: Sequence[Times], is_file: bool) -> list[np.ndarray] | None:
    """The few that lie months from all the others, which would stretch the whole recording."""
    ends = [end(times) for times in trains if len(times) for end in (np.min, np.max)]
    if not ends or np.ptp(ends) < 100 * DAY:
        return None
    middle = np.median(everything := np.concatenate(trains))
    reach = max(100 * DAY, 1000 * np.median(abs(everything - middle)))
    flagged = [abs(times - middle) > reach for times in trains]
    return flagged if sum(map(np.sum, flagged)) <= max(3, len(everything) / 100) else None


_JUNK: dict[str, Callable[[Sequence[Times], bool], list[np.ndarray] | None]] = {
    "NaN or infinite": _not_finite,
    "placeholders of -1": _placeholders,
    "months away from all others": _strays,
}
