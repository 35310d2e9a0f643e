"""Everyday operations on `Trials`, which keep masks, inputs and labels in step."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxneuro.data.blocks import stretches
from jaxneuro.data.checks import checked_bin_width, listed
from jaxneuro.data.labels import as_column
from jaxneuro.data.overlap import noting_overlap
from jaxneuro.data.packing import against_counts, as_mask, packed
from jaxneuro.data.times import as_time, rounding_error, seconds_if_timed
from jaxneuro.numerics.tracing import array_module, as_float, on_host

if TYPE_CHECKING:
    from jaxneuro.data.trials import Trials


def window(
    data: "Trials", first_times: Float[np.ndarray, " trial"], start: Any, stop: Any
) -> "Trials":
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
    return _repacked(replace(part, labels=data.known_labels().later_by(firsts * data.bin_width)))


def rebin(data: "Trials", bin_width: Any) -> "Trials":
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
    fields = packed(
        counts,
        lengths=(on_host(lengths) + spare) // factor,
        observed=None if data.mask is None else (exposure > 0) & (on_host(neurons) > 0)[None, None],
        exposure=None if data.real_valued or not _may_be_partial(data, spare) else exposure,
        real_valued=data.real_valued,
    )
    coarse, inputs = replace(data, **fields, bin_width=width), data.inputs
    if inputs is not None:
        means = summed(inputs) / xp.maximum(summed(data.in_trial[..., None]), 1)
        inputs = as_float(xp.where(on_host(coarse.in_trial)[..., None], means, 0))
    ticks = None if data.overlap_starts is None else data.overlap_starts // factor
    return noting_overlap(replace(coarse, inputs=inputs, overlap_starts=ticks))


def hide(data: "Trials", hidden: Any) -> "Trials":
    hidden = hidden[..., None] if np.shape(hidden) == data.shape[:2] else hidden
    if len(data) == 1 and np.shape(hidden) == (data.num_bins,) != (data.num_neurons,):
        hidden = hidden[:, None]
    hidden = as_mask(against_counts("hidden", hidden, data.shape, data.lengths))
    return _repacked(data, ~hidden)


def select_trials(data: "Trials", columns: dict[str, Any]) -> "Trials":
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


def _may_be_partial(data: "Trials", spare: int) -> bool:
    per_entry = data.mask is not None and data.mask.ndim == 3
    return per_entry or data.partial_exposure is not None or spare > 0


def _repacked(data: "Trials", observed: Any = None) -> "Trials":
    """With masks in their most compact form again."""
    if data.mask is not None:
        mask = on_host(data.mask).reshape((1,) * (3 - data.mask.ndim) + data.mask.shape)
        observed = mask if observed is None else mask & observed
    fields = packed(
        data.counts, data.ragged_lengths, observed, data.partial_exposure, data.real_valued
    )
    return noting_overlap(replace(data, **fields))
