"""Rows of spikes, from a table or from MATLAB: which columns are times, units and trials."""

import re
import unicodedata
from typing import Any

import numpy as np

from jaxneuro.data.checks import optional_module
from jaxneuro.io.readers.names import role_of, sample_rate_named_by, says
from jaxneuro.spike_times.source import Coded, Source, TrialClocks, by_unit, distinct

WHOLE = re.compile(r"-?(0|[1-9]\d{0,14})(\.0*)?|-?\d\.\d*[eE]\+(0?\d|1[0-4])")
_NO_LABELS = {
    r"|nan|n/?a|#n/a": "the {kind} is missing",
    r"#.*": '{name!r} could be a {kind} or a comment. Start comments with "# "',
    r"(grand |sub)?(total|sum|mean|average|count)s?:?": "{name!r} is a summary. Delete it",
}


class Columns:
    """Each column's role, from the arguments or else its name. In `sample`, text is NaN."""

    def __init__(self, names: list[str], sample: np.ndarray, **stated: Any) -> None:
        self.names, self.sample = names, sample
        # A blank name beside others heads the row numbers of a data frame.
        self.roles = [role_of(name) if name or not any(names) else "row" for name in names]
        self.stated = {
            role: self._positions(role, v) for role, v in stated.items() if v is not None
        }
        for role, positions in self.stated.items():
            # Other columns of trials may still restart the clock, so they stay in view.
            passed_over = "group" if role == "trial" else "row"
            self.roles = [passed_over if own == role else own for own in self.roles]
            for position in positions:
                self.roles[position] = "stated"
        (self.time,) = self.stated.get("time") or self._time()
        self.roles[self.time] = "stated"
        self.units, self.doubtful = (
            (self.stated["unit"], []) if "unit" in self.stated else self._units()
        )
        self.trials = self.stated.get("trial", self.having("trial"))

    def having(self, *roles: str | None) -> list[int]:
        return [position for position, role in enumerate(self.roles) if role in roles]

    def source(self, frame: Any, times: np.ndarray) -> Source:
        if any(frame[n].nunique() > 1 for n in self.doubtful):
            raise ValueError(
                "Which column holds the units? Give unit_column=, or False if all spikes are one "
                f"unit's: {self._listing()}. Counts in bins belong in jn.trials."
            )
        units = _coded(frame, self.units, "unit")
        for site in self.having("site") if self.units and "unit" not in self.stated else ():
            if _coded(frame, [site]).of_each(units) is None:  # Different neurons would be merged.
                both = [self.names[n] for n in (site, *self.units)]
                raise ValueError(
                    f"One {both[1]} appears with several values of {both[0]}. Give unit_column="
                    f"{both} if those are different neurons, or unit_column={both[1]!r} if not."
                )

        def split(values: np.ndarray) -> list[np.ndarray]:
            return by_unit(units.codes, len(units.names), values)

        source = Source(split(times), units.names, sample_rate_named_by(self.names[self.time]))
        groups = {self.names[n]: _coded(frame, [n]) for n in self.having("group")}
        source.groupings = {name: split(group.codes) for name, group in groups.items()}
        unnamed = {self.names[n] or str(n): n for n in self.having(None) if n not in self.units}
        source.other_labels = {
            name: split(_coded(frame, [n]).codes) for name, n in unnamed.items() if self.is_label(n)
        }
        if each := {self.names[n] or str(n): _coded(frame, [n]) for n in self.trials}:
            trials = Coded.joined(list(each.values()), len(frame))
            for numbers in (own for own in each.values() if len(own.names) == len(trials.names)):
                trials = numbers.without_gaps()  # A trial with no spike has a number, but no row.
            labels = {name: own.of_each(trials) for name, own in (groups | each).items()}
            info = {name: own for name, own in labels.items() if own is not None}
            info |= {} if "trial" in info and len(each) > 1 else {"trial": trials.names}
            blanks = max(int(frame[n].isna().sum()) for n in self.trials)
            codes, declared = split(trials.codes), "trial" in self.stated
            source.trials = TrialClocks(list(each), codes, info, None, declared, blanks)
        return source

    def is_label(self, position: int) -> bool:
        """Text, or whole numbers that repeat."""
        values = self.sample[:, position]
        whole = (values == np.floor(values)).all() and 2 * len(np.unique(values)) <= len(values)
        return bool(whole or np.isnan(values).all())

    def _positions(self, role: str, choices: Any) -> list[int]:
        names, found = [name.casefold() for name in self.names], []
        for choice in np.ravel([] if choices is False else choices).tolist():
            text = str(choice).strip().casefold()
            if names.count(text) != 1 and not (text.isdecimal() and int(text) < len(names)):
                raise ValueError(f"{role}_column is {choice!r}, but {self._listing()}.")
            found.append(names.index(text) if names.count(text) == 1 else int(text))
        return found

    def _time(self) -> list[int]:
        numeric = [n for n in self.having(None) if np.isfinite(self.sample[:, n]).any()]
        numeric = [n for n in numeric if len(numeric) == 1 or not self.is_label(n)]
        named = [n for n in self.having("spikes") if len(self.names) == 1 or not self.is_label(n)]
        if len(found := named or self.having("time") or self.having("spikes") or numeric) != 1:
            raise ValueError(
                f"Which column holds the spike times? Give time_column=: {self._listing()}. If "
                "each column of a text file is one unit's times, give wide=True."
            )
        return found

    def _units(self) -> tuple[list[int], list[int]]:
        """Their column, or else those that might be it."""
        groups = [] if self.having("trial") or "trial" in self.stated else self.having("group")
        found = self.having("unit") or self.having("site", None) + groups
        if len(found) != 1 or self.roles[found[0]] in ("unit", "site"):
            return (found, []) if len(found) == 1 else ([], found)
        # Beside the times there are only labels, and no name says that they are anything else.
        is_plain = role_of(self.names[self.time]) is None or says(
            "id|label|name", self.names[found[0]]
        )
        return (
            (found, [])
            if is_plain and len(self.names) == 2 and self.is_label(found[0])
            else ([], found)
        )

    def _listing(self) -> str:
        if any(self.names):
            return f"the columns are {self.names}"
        return f"there is no header, so columns go by position, from 0 to {len(self.names) - 1}"


def _coded(frame: Any, positions: list[int], kind: str | None = None) -> Coded:
    """Whole numbers if all are, and otherwise text. A `kind` of label is needed in every row."""
    if len(positions) != 1:
        return Coded.joined([_coded(frame, [n], kind) for n in positions], len(frame))
    if (cells := frame[positions[0]]).dtype.kind in "iu":
        return distinct(cells.to_numpy(np.int64))
    categories = optional_module("pandas").Categorical(cells)
    names, codes = [_tidied(name) for name in categories.categories], categories.codes
    names += [""] * int((codes < 0).any())  # That is where the code of a blank, -1, points.
    odd = [name for name in names if not (WHOLE.fullmatch(name) and float(name).is_integer())]
    for name in odd if kind else ():
        for number, (pattern, fault) in enumerate(_NO_LABELS.items()):
            # "NA" and "#4" are ids, unless they stand alone among numbers.
            stands_out = number == 2 or not name or len(odd) == 1 < len(names)
            if stands_out and re.fullmatch(pattern, name.lower()):
                line = cells.index[codes % len(names) == names.index(name)][0]
                raise ValueError(f"On line {line}, {fault.format(name=name, kind=kind)}.")
    if odd and not kind and all(re.fullmatch(r"-?\d*\.?\d+|", name) for name in odd):
        return distinct([float(name or "nan") for name in names], codes)  # Such as a contrast.
    return distinct(names if odd else np.array(names, float).astype(np.int64), codes)


def _tidied(label: Any) -> str:
    """One spelling for what looks the same."""
    return unicodedata.normalize("NFC", " ".join(str(label).split()))
