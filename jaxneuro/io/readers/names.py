"""What the name of a column or a variable says that it holds."""

import re

from jaxneuro.data.times import TICKS_PER_SECOND, unit_named_by
from jaxneuro.spike_times.plausibility import ASK_UNIT

SPIKE = r"st|spi?ke?s?(times?|timestamps?|trains?)?"
UNIT = r"(spike)?(unit|cluster|clu|neuron|cell|sender|gid)s?"
TRIAL = r"(trial|sweep|rep|repeat|repetition|session|block|segment|run)s?"
_TIME = r"t|ts|(times?|timestamps?)(ms|us|s|sec)?"
_ID = r"ids?|idx|index|no|nr|num|number|name"
_SITE = r"chan|channel|ch|electrode|tetrode|shank|probe|area|region|animal|subject|mouse|rat|monkey"
_GROUP = r"epoch|day|date|condition|cond|stim|stimulus|file|type|group"
# A name has a role if one word matches the first pattern, and all others match either.
_ROLES = {
    "count": (r"counts?|(n|num)spikes", r".*"),
    "spikes": (SPIKE, rf"{_TIME}|{_ID}|clock|in|trains?|data|all|sorted"),
    "time": (rf"{_TIME}|clock", rf"{_ID}|in"),
    "unit": (rf"{UNIT}({_ID})?", rf"{_ID}|{SPIKE}"),
    "site": (rf"({_SITE})s?(id)?", rf"{_ID}|{SPIKE}|peak|brain"),
    "trial": (rf"{TRIAL}({_ID})?", rf"{_ID}|{SPIKE}|in"),
    "group": (rf"({_GROUP})s?|{TRIAL}", rf"(?!({_TIME}|clock)$).*"),
    "measure": (r"(amp|amplitude|depth|width|quality|isi|interval)s?", r".*"),
    "row": (r"index|unnamed", r""),
}


def words_of(name: str) -> list[str]:
    """Lower-case words, whether the name has spaces, underscores or camel case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-zD])", " ", name).lower())


def says(pattern: str, name: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words_of(name))


def role_of(name: str) -> str | None:
    """A key of `_ROLES`. "spike_time_ms" and "Time (s)" have one, and "tone_time" has none."""
    words = words_of(re.sub(r"(?i)\b(n|num|number.of)[_ .]?spikes", "count", name))
    words = ["clock" if unit_named_by(w) and not re.fullmatch(_ID, w) else w for w in words]
    for role, (needed, allowed) in _ROLES.items():
        if any(re.fullmatch(needed, word) for word in words) and all(
            re.fullmatch(f"{needed}|{allowed}", word) for word in words
        ):
            return role
    return None


def sample_rate_named_by(name: str) -> float | str | None:
    """For `Source.sample_rate`."""
    words = words_of(re.sub(r"(?i)(time|stamp|\bt)(?=(ms|us|sec)\b)", r"\1 ", name))
    unit = next(filter(None, map(unit_named_by, words[::-1])), None)
    if unit and re.search(r"[(\[]\s*(?!1 ?[a-z])[\d.]", name):
        return f"{name!r} names a multiple of a unit. Give sample_rate=, in Hz."
    return unit and TICKS_PER_SECOND.get(unit, f"The times are in {unit}. {ASK_UNIT}")
