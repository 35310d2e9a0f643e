"""Everyday operations on `Trials`, which keep masks, inputs and labels in step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxneuro.data.arrays import against_counts, as_mask, trials
from jaxneuro.data.blocks import stretches
from jaxneuro.data.checks import checked_bin_width, listed
from jaxneuro.data.labels import Labels, Table, as_column
from jaxneuro.data.times import as_time, rounding_error, seconds_if_timed
from jaxneuro.data.trials import Trials, noting_overlap
from jaxneuro.numerics.tracing import array_module, as_float, on_host


def window(data: Trials, first_times: Float[np.ndarray, " trial"], start: Any, stop: Any) -> Trials:
    """The whole bins from `start` to `stop`, on a clock that reads `first_times` at first bins."""
    lengths, error = np.asarray(data.lengths), 2 * rounding_error(first_times)
    low = -np.inf if start is None else as_time("start", start)
    high = np.inf if stop is None else as_time("stop", stop)
    firsts = np.ceil((low - first_times - error) / data.bin_width).clip(0, lengths).astype(int)
    lasts = np.floor((high - first_times + error) / data.bin_width).clip(0, lengths).astype(int)
    if not (sizes := np.maximum(lasts - firsts, 0)).any():
        raise ValueError(
            f"No whole bin lies from {start} to {stop} s. On this clock the bins run from "
            f"{first_times.min():g} to {(first_times + lengths * data.bin_width).max():g} s."
        )
    part = stretches(data, np.arange(len(data)), firsts, sizes, sizes.max())
    return _packed(replace(part, labels=data.known_labels().later_by(firsts * data.bin_width)))


def rebin(data: Trials, bin_width: Any) -> Trials:
    width = checked_bin_width(bin_width)
    factor, xp = round(width / data.bin_width), array_module(data)
    if not 1 <= factor <= data.num_bins or abs(factor * data.bin_width - width) > 1e-6 * width:
        raise ValueError(
            f"bin_width is {width:g} s. Give a whole multiple of {data.bin_width:g} s, no longer "
            f"than the trials' {data.num_bins * data.bin_width:g} s."
        )
    spare = (factor - 1) * (len(data) == 1)  # As in binning, only one span keeps a partial bin.
    size = (data.num_bins + spare) // factor

    def summed(values: Any) -> Any:
        values = xp.pad(xp.asarray(on_host(values)), ((0, 0), (0, factor), (0, 0)))
        return values[:, : size * factor].reshape(len(data), size, factor, -1).sum(2)

    entries, neurons = data.exposure_factors()
    counts, exposure = summed(data.counts), summed(entries) / factor
    if data.real_valued:  # A level, unlike a count, does not grow with the bin.
        counts, exposure = counts / xp.maximum(summed(entries > 0), 1), exposure > 0
    lengths = np.full(len(data), data.num_bins) if data.ragged_lengths is None else data.lengths
    coarse = trials(
        counts,
        bin_width=width,
        lengths=(on_host(lengths) + spare) // factor,
        observed=None if data.mask is None else (exposure > 0) & (on_host(neurons) > 0)[None, None],
        exposure=None if data.real_valued or not _may_be_partial(data, spare) else exposure,
        real_valued=data.real_valued,
    )
    inputs = data.inputs
    if inputs is not None:
        means = summed(inputs) / xp.maximum(summed(data.in_trial[..., None]), 1)
        inputs = as_float(xp.where(on_host(coarse.in_trial)[..., None], means, 0))
    ticks = None if data.overlap_starts is None else data.overlap_starts // factor
    return noting_overlap(_like(coarse, replace(data, inputs=inputs, overlap_starts=ticks)))


def hide(data: Trials, hidden: Any) -> Trials:
    hidden = hidden[..., None] if np.shape(hidden) == data.shape[:2] else hidden
    if len(data) == 1 and np.shape(hidden) == (data.num_bins,) != (data.num_neurons,):
        hidden = hidden[:, None]
    hidden = as_mask(against_counts("hidden", hidden, data.shape, data.lengths))
    return _packed(data, ~hidden)


def select_trials(data: Trials, columns: dict[str, Any]) -> Trials:
    info, chosen = data.known_labels().trial_info, np.ones(len(data), bool)
    for name, wanted in columns.items():
        if name not in info:
            raise ValueError(f"trial_info has no column {name!r}. Its columns are {list(info)}.")
        if callable(wanted):
            chosen &= as_column(name, wanted(info[name]), len(data)).astype(bool)
            continue
        wanted = np.ravel(
            list(wanted) if isinstance(wanted, set) else seconds_if_timed(name, wanted)
        )
        if info[name].dtype.kind == "f" and wanted.dtype.kind == "f":
            wanted = wanted.astype(info[name].dtype)  # A float32 0.1 is not a float64 0.1.
        chosen &= np.array([np.isin(row, wanted).any() for row in info[name]])
        if not chosen.any():
            present = list(dict.fromkeys(map(str, info[name])))
            raise ValueError(f"No trial is left with {name} in {wanted}. It has {listed(present)}.")
    return data[chosen]


def concatenate(parts: Sequence[Trials]) -> Trials:
    """Join the trials of the same units, such as two blocks or conditions.

    Units are matched by id, and trials may differ in length. A column of `trial_info` that a part
    lacks is None there.
    """
    if isinstance(parts, Trials) or not len(parts):
        raise ValueError("concatenate takes a list with at least one Trials.")
    first = parts[0]
    parts = [_matched(part, first, number) for number, part in enumerate(parts)]
    num_bins, labels = max(part.num_bins for part in parts), [p.known_labels() for p in parts]

    def stacked(arrays: Any) -> np.ndarray:
        pads = [((0, 0), (0, num_bins - part.num_bins), (0, 0)) for part in parts]
        return np.concatenate([np.pad(a, pad) for a, pad in zip(arrays, pads, strict=True)])

    joined = trials(
        stacked(part.counts for part in parts),
        bin_width=first.bin_width,
        lengths=np.concatenate([part.lengths for part in parts]),
        observed=stacked(part.observed for part in parts),
        exposure=stacked(part.exposure for part in parts),
        real_valued=first.real_valued,
    )
    inputs = None if first.inputs is None else as_float(stacked(part.inputs for part in parts))
    standardized = all(part.standardized_inputs for part in parts)
    rest = replace(first, inputs=inputs, standardized_inputs=standardized, overlap_starts=None)
    return noting_overlap(_like(joined, replace(rest, labels=_joined_labels(labels))))


def _matched(part: Trials, first: Trials, number: int) -> Trials:
    def outline(data: Trials) -> dict[str, Any]:
        return {
            "bin_width": data.bin_width,
            "real_valued": data.real_valued,
            "number of inputs": 0 if data.inputs is None else data.inputs.shape[-1],
            "alignment to an event": data.known_labels().aligned,
            "unit_ids": sorted(map(str, data.known_labels().unit_ids)),
        }

    for (name, own), wanted in zip(outline(part).items(), outline(first).values(), strict=True):
        if own != wanted:
            own, wanted = (listed(np.ravel(each)) for each in (own, wanted))
            raise ValueError(f"The {name} of part {number} is {own}, and of part 0 {wanted}.")
    ids, order = (each.known_labels().unit_ids.astype(str) for each in (part, first))
    columns = ids.argsort(kind="stable")[order.argsort(kind="stable").argsort()]
    return part.select_units(columns).with_input_origin(first.input_origin)


def _joined_labels(parts: list[Labels]) -> Labels:
    def column(name: str) -> np.ndarray:
        own = [p.trial_info.get(name, np.full(len(p.start_times), None)) for p in parts]
        kinds = {(each.dtype.kind in "biuf", each.dtype == object, each.shape[1:]) for each in own}
        return np.concatenate(own) if len(kinds) == 1 else np.fromiter(chain(*own), object)

    info: Table = {name: column(name) for part in parts for name in part.trial_info}
    by_trial: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("start_times", "offsets", "recordings")
    }
    # Arrays that all start at 0 were given no clock.
    timed = np.ptp(by_trial["start_times"]) > 0 or by_trial["recordings"].all()
    on_one_clock = bool(timed or len(parts) == 1) and all(part.on_one_clock for part in parts)
    return replace(parts[0], trial_info=info, on_one_clock=on_one_clock, **by_trial)


def _may_be_partial(data: Trials, spare: int) -> bool:
    per_entry = data.mask is not None and data.mask.ndim == 3
    return per_entry or data.partial_exposure is not None or spare > 0


def _packed(data: Trials, observed: Any = None) -> Trials:
    """With masks in their most compact form again."""
    if data.mask is not None:
        mask = on_host(data.mask).reshape((1,) * (3 - data.mask.ndim) + data.mask.shape)
        observed = mask if observed is None else mask & observed
    packed = trials(
        data.counts,
        bin_width=data.bin_width,
        observed=observed,
        real_valued=data.real_valued,
        lengths=data.ragged_lengths,
        exposure=data.partial_exposure,
    )
    return noting_overlap(_like(packed, data))


def _like(packed: Trials, data: Trials) -> Trials:
    """The counts and masks of the first, with all else of the second."""
    own = ("counts", "mask", "ragged_lengths", "partial_exposure", "exposure_pattern", "bin_width")
    return replace(data, **{name: getattr(packed, name) for name in own})
