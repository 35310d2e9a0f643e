"""Which columns of a table hold the times, the units and the trials."""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxneuro.data.readers.clocks import unit_named_by, words_of

_TIME = r"t|ts|st|(spi?ke?)?(times?|timestamps?)(ms|us|s|sec)?"
_EVENTS = {"start", "stop", "end", "onset", "offset", "trial", "stim", "stimulus", "unit", "cue"}
_UNIT = r"(spike)?(unit|cluster|clu|neuron|cell)s?(id|ids|no|num|number|name)?"
_SITE = r"(channel|chan|ch|electrode|tetrode|shank|probe)s?(id)?"
_TRIAL = r"(trial|sweep|repeat|repetition|session)s?(id|no|num|number)?"
_MEASURES = r"amp|amplitudes?|depth|width|quality|type|group|index|unnamed"


def _says(pattern: str, name: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words_of(name))


def names_times(name: str) -> bool:
    words = words_of(name)
    if _says(_TIME, name):
        return not _EVENTS & set(words)
    # "seconds" or "sample_index" will do, but not the "index" of a data frame.
    plain = not (_says(_UNIT, name) or _says(_SITE, name) or _says(_TRIAL, name))
    return plain and unit_named_by(name) is not None and bool({*words} - {"index", "idx", "spike"})


def names_units(name: str) -> bool:
    other = _says(_TIME, name) or _says(_SITE, name) or _says(r"type|group|quality|depth", name)
    return _says(_UNIT, name) and not other


class Columns(NamedTuple):
    """A table's names, empty if it has no header, and its first rows. Text reads as NaN."""

    names: list[str]
    numbers: np.ndarray

    def position(self, option: str, choice: Any) -> int:
        names, text = [name.casefold() for name in self.names], str(choice).strip().casefold()
        if names.count(text) == 1:
            return names.index(text)
        if text.isdecimal() and int(text) < len(names):
            return int(text)
        raise ValueError(f"{option} is {choice!r}, but {self._listing()}.")

    def time(self, choice: Any) -> int:
        if choice is not None:
            return self.position("time_column", choice)
        found = self._named(names_times)
        found = [n for n in found if _says(_TIME, self.names[n])] or found
        if not found:
            found = [n for n in self._others() if np.isfinite(self.numbers[:, n]).any()]
            found = [n for n in found if not self.is_label(n)] if len(found) > 1 else found
        if len(found) != 1:
            raise ValueError(
                f"Which column holds the spike times? Give time_column=: {self._listing()}. If "
                "each column is one unit's times, give wide=True."
            )
        return found[0]

    def units(self, choice: Any, time: int) -> list[int]:
        if choice is False:
            return []
        if choice is not None:
            choices = choice if isinstance(choice, list | tuple) else [choice]
            return [self.position("unit_column", each) for each in choices]
        found = self._named(names_units) or self.sites()
        if not found:
            rest = [n for n in self._others() if n != time and not names_times(self.names[n])]
            unsure = [n for n in rest if not self.is_label(n) or self._has_other_name(n)]
            found = rest + unsure
        if len(found) > 1:
            raise ValueError(
                f"Which column holds the units? Give unit_column=, or False if all spikes are one "
                f"unit's: {self._listing()}."
            )
        return found

    def sites(self) -> list[int]:
        return self._named(lambda name: _says(_SITE, name))

    def trials(self) -> list[int]:
        return self._named(lambda name: _says(_TRIAL, name) and not _says(f"{_TIME}|type", name))

    def _named(self, test: Any) -> list[int]:
        return [position for position, name in enumerate(self.names) if test(name)]

    def _others(self) -> list[int]:
        """Those that no name explains. A blank name beside others heads a data frame's index."""
        known = f"{_UNIT}|{_SITE}|{_TRIAL}|{_MEASURES}"
        return self._named(lambda name: not _says(known, name) and (name or not any(self.names)))

    def is_label(self, position: int) -> bool:
        """Text, or whole numbers that repeat."""
        values = self.numbers[:, position]
        whole = (values == np.floor(values)).all() and 2 * len(np.unique(values)) <= len(values)
        return bool(whole or np.isnan(values).all())

    def _has_other_name(self, position: int) -> bool:
        name = self.names[position]
        return (
            bool(name)
            and np.isfinite(self.numbers[:, position]).any()
            and not _says("id|label|name", name)
        )

    def _listing(self) -> str:
        if any(self.names):
            return f"the columns are {self.names}"
        return f"there is no header, so columns go by position, from 0 to {len(self.names) - 1}"
