"""Measures of each unit's sorting quality."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxneuro.data.intervals import Intervals, Times, contains, overlap

REFRACTORY_SECONDS = 0.0015
COINCIDENT_SECONDS = 0.0005
SUSPECT_RATIO, _FALSE_ALARMS = 10, 1e-3
MAX_UNITS = 10_000  # Every pair is compared.
_FLANK = (0.0055, 0.0095)
_NUM_PARTS = 10
_MOST_PAIRS = 3e7


class Summary(dict[str, np.ndarray]):
    """Named columns with a row for each unit. `pandas.DataFrame(summary)` shows them all."""

    @property
    def suspects(self) -> np.ndarray:
        """The units that coincide with another at ten times chance or more."""
        return self["unit"][self["coincidence"] >= SUSPECT_RATIO]

    def __repr__(self) -> str:
        columns = [
            [name, *(f"{v:.3g}" if values.dtype.kind == "f" else str(v) for v in values)]
            for name, values in self.items()
        ]
        padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


def summary_of(ids: np.ndarray, trains: Sequence[Times], recorded: Sequence[Intervals]) -> Summary:
    trains = [times[contains(own, times)] for times, own in zip(trains, recorded, strict=True)]
    sizes = np.array([len(times) for times in trains])
    seconds = np.array([np.diff(own).sum() for own in recorded])
    short = [(np.diff(times) < REFRACTORY_SECONDS - 1e-9).sum() for times in trains]
    times = np.concatenate(trains)
    order = np.argsort(times, kind="stable")
    # Times on a coarse grid coincide by rounding, and show nothing of shorter intervals.
    resolution = _resolution(times[order])
    ratios = np.full((len(trains), 1), np.nan)
    if resolution < 2.1 * COINCIDENT_SECONDS:
        ratios = _coincidence_ratios(times[order], order, sizes, seconds)
    violations = (
        short / np.maximum(sizes - 1, 1) if resolution < REFRACTORY_SECONDS else ratios[:, 0]
    )
    partners = ids[ratios.argmax(1)].astype(object)
    partners[~(ratios.max(1) > 0)] = None
    with np.errstate(invalid="ignore", divide="ignore"):
        return Summary(
            unit=ids,
            spikes=sizes,
            rate=sizes / seconds,
            drift=np.array([_drift(*pair) for pair in zip(trains, recorded, strict=True)]),
            refractory_violations=violations,
            coincidence=ratios.max(1),
            partner=partners,
        )


def _drift(times: Times, recorded: Intervals) -> float:
    """The coefficient of variation of the rate over tenths of the time, less its Poisson part."""
    if not len(times):
        return np.nan
    elapsed = overlap(recorded, np.append(recorded[0, 0], times)[None]).cumsum()
    counts = np.histogram(elapsed, _NUM_PARTS, (0, np.diff(recorded).sum() + 1e-9))[0]
    return np.sqrt(max(counts.var(ddof=1) - counts.mean(), 0)) / counts.mean()


def _resolution(times: Times) -> float:
    """The step of a grid that several of these sorted times share, or else 0."""
    gaps = np.diff(times[:100_000])
    apart = gaps[gaps > 1e-6]
    if not 10 < len(apart) < len(gaps):
        return 0.0
    multiples = apart / apart.min()
    return apart.min() * (np.mean(abs(multiples - multiples.round()) < 0.05) > 0.9)


def _coincidence_ratios(
    times: Times, order: np.ndarray, sizes: np.ndarray, seconds: np.ndarray
) -> Float[np.ndarray, "a b"]:
    """Spikes of two units within 0.5 ms, over chance. 0 where luck could explain them.

    Chance is what their rates give or, if it is more, what lags of about 7 ms give: units that
    rise and fall together are not the same neuron.
    """
    from scipy.special import gammainc

    units = np.repeat(np.arange(len(sizes)), sizes)[order]
    duration = max(seconds.max(), 1e-9)
    # In a very large recording, only every few spikes start a pair.
    stride = (
        int(len(times) * (1 + len(times) / duration * (_FLANK[1] - _FLANK[0])) / _MOST_PAIRS) + 1
    )
    starts = np.arange(0, len(times), stride)

    def pairs(first: np.ndarray, longest_lag: float) -> np.ndarray:
        numbers = np.searchsorted(times, times[starts] + longest_lag + 1e-9) - first
        later = np.arange(numbers.sum()) + np.repeat(first - numbers.cumsum() + numbers, numbers)
        flat = np.repeat(units[starts], numbers) * len(sizes) + units[later]
        counts = np.bincount(flat, minlength=len(sizes) ** 2).reshape(len(sizes), -1)
        return counts + counts.T

    close = pairs(starts + 1, COINCIDENT_SECONDS)
    flanking = pairs(np.searchsorted(times, times[starts] + _FLANK[0] + 1e-9), _FLANK[1])
    longer = np.maximum(np.maximum.outer(seconds, seconds), 1e-9)
    per_second = np.maximum(
        np.outer(sizes, sizes) / longer / stride, flanking / (2 * (_FLANK[1] - _FLANK[0]))
    )
    chance = np.maximum(2 * COINCIDENT_SECONDS * per_second, 1e-9)
    telling = (close >= 3) & (gammainc(np.maximum(close, 1), chance) < _FALSE_ALARMS / close.size)
    return np.where(telling & ~np.eye(len(sizes), dtype=bool), close / chance, 0)
