"""Which columns of a table hold the times, the units and the trials."""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxneuro.data.readers.clocks import unit_named_by, words_of

_TIME = r"t|ts|st|(spi?ke?)?(times?|timestamps?)(ms|us|s|sec)?"
_EVENTS = r"start|stop|end|onset|offset|trial|stim|stimulus|unit|cue|reward|lick|reaction"
_SPIKE = r"spi?ke?s?(times?)?"
_ID = r"ids?|idx|index|no|nr|num|number|name"
_UNIT = rf"(spike)?(unit|cluster|clu|neuron|cell|sender|gid)s?({_ID})?"
_SITE = r"(channel|chan|ch|electrode|tetrode|shank|probe)s?(id)?"
_SOURCE = r"(animal|subject|mouse|rat|monkey|area|region|file)(id|name)?"
_TRIAL = rf"(trial|sweep|rep|repeat|repetition|session|block|segment|run)s?({_ID})?"
_MEASURES = r"amp|amplitudes?|depth|width|quality|isis?|intervals?"
_ROW_NUMBERS = r"index|unnamed"
_TOTAL = re.compile(r"(.*[_ ])?(n|num|number.of)[_ .]?spikes", re.IGNORECASE)
_CATEGORIES = rf"type|group|condition|stim|stimulus|{_SOURCE}"


def _says(pattern: str, name: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words_of(name))


def _says_only(pattern: str, name: str) -> bool:
    words = words_of(name)
    return bool(words) and all(re.fullmatch(pattern, word) for word in words)


def names_times(name: str) -> bool:
    if _says(_TIME, name):
        return not _says("unit" if _says(_SPIKE, name) else _EVENTS, name)
    # "seconds" or "sample_index" will do, but not "width_ms" or the "index" of a data frame.
    words = [word for word in words_of(name) if not re.fullmatch(f"{_SPIKE}|{_ID}|in", word)]
    return bool(words) and all(map(unit_named_by, words))


def says_only_spike_times(name: str) -> bool:
    """As "spikes" and "spike_time_ms" do, and "spike_width" and "tone_times" do not."""
    return _says_only(f"{_TIME}|(spi?ke?s?)?(train|count|data)?s?|all|sorted|ms|us|sec", name)


def names_groups(name: str) -> bool:
    """Whether units may be numbered, or times restart, within each of its values."""
    return _says(f"{_SITE}|{_SOURCE}|{_TRIAL}", name)


def names_trials(name: str) -> bool:
    return _says(_TRIAL, name)


def names_row_numbers(name: str) -> bool:
    return _says_only(_ROW_NUMBERS, name)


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
        own = self._named(lambda name: _says(_SPIKE, name) and says_only_spike_times(name))
        found = [n for n in found if n in own] or found
        if counts := self._named(lambda name: _says("counts?", name) or _TOTAL.match(name)):
            raise ValueError(
                f"With {self.names[counts[0]]!r}, its rows may be bins, whose counts belong in "
                "jn.trials. If each row is one spike, give time_column=."
            )
        if not found:
            found = [n for n in self._others() if self._is_numeric(n)]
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
        found = self._named(names_units)
        found = [n for n in found if not _says("label", self.names[n])] or found
        rest = [n for n in self._others() if n != time and not names_times(self.names[n])]
        unsure = False
        if not found and (sites := self._named(lambda name: _says(_SITE, name))):
            # Another label, such as a sort code, may tell a channel's units apart.
            found = sites + [n for n in rest if self.is_label(n)]
        elif not found:
            found = rest
            unsure = any(not self.is_label(n) or self._has_other_name(n) for n in rest)
        if len(found) > 1 or unsure:
            raise ValueError(
                f"Which column holds the units? Give unit_column=, or False if all spikes are one "
                f"unit's: {self._listing()}."
            )
        return found

    def of_one_unit_each(self) -> list[int]:
        """Those named as "neuron1" is, unless another column gives the units."""
        found = self._named(names_units)
        numbered = all(re.fullmatch(r"[a-zA-Z]+[ _#-]?\d+", self.names[n]) for n in found)
        return [n for n in found if numbered and self._is_numeric(n)]

    def readings(self, known: list[int]) -> list[int]:
        """Others whose numbers change, and are neither named as ids nor counting the rows."""
        # "neuron" or "cell" may as well head one neuron's counts.
        labels = f"ids?|units?|clusters?|sender|gid|{_SITE}|{_TRIAL}|{_CATEGORIES}|{_MEASURES}"
        ids = self._named(lambda name: _says(labels, name) and not _says("spikes?|rates?", name))
        ids = [n for n in ids if not self.names[n][-1].isdigit()]
        steps = np.diff(np.nan_to_num(self.numbers), axis=0)
        changing = np.flatnonzero(steps.any(axis=0) & (steps <= 0).any(axis=0))
        return [n for n in changing.tolist() if n not in (*known, *ids)]

    def sources(self) -> list[int]:
        """Those within which units may be numbered afresh."""
        return self._named(lambda name: _says(f"{_SITE}|{_SOURCE}", name))

    def trials(self) -> list[int]:
        plain = self._named(lambda name: _says_only(f"{_TRIAL}|{_ID}|in", name))
        found = self._named(lambda name: names_trials(name) and not _says(f"{_TIME}|type", name))
        return [n for n in found if n in plain] or [
            n for n in found if _says(f"trials?({_ID})?", self.names[n])
        ]

    def _named(self, test: Any) -> list[int]:
        return [position for position, name in enumerate(self.names) if test(name)]

    def _others(self) -> list[int]:
        """Those that no name explains. A blank name beside others heads a data frame's index."""
        known = f"{_UNIT}|{_SITE}|{_TRIAL}|{_MEASURES}"
        rest = self._named(lambda name: not _says(known, name) and (name or not any(self.names)))
        return [n for n in rest if self.is_label(n) or not _says(_ROW_NUMBERS, self.names[n])]

    def is_label(self, position: int) -> bool:
        """Text, or whole numbers that repeat."""
        values = self.numbers[:, position]
        whole = (values == np.floor(values)).all() and 2 * len(np.unique(values)) <= len(values)
        return bool(whole or np.isnan(values).all())

    def _is_numeric(self, position: int) -> bool:
        return bool(np.isfinite(self.numbers[:, position]).any())

    def _has_other_name(self, position: int) -> bool:
        name = self.names[position]
        is_numeric = bool(name) and self._is_numeric(position)
        return _says(_CATEGORIES, name) or (is_numeric and not _says("id|label|name", name))

    def _listing(self) -> str:
        if any(self.names):
            return f"the columns are {self.names}"
        return f"there is no header, so columns go by position, from 0 to {len(self.names) - 1}"
