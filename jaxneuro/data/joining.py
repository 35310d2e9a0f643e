"""`jn.concatenate`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from jaxneuro.data.checks import listed
from jaxneuro.data.labels import Labels, Table
from jaxneuro.data.overlap import noting_overlap
from jaxneuro.data.packing import packed
from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import as_float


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

    fields = packed(
        stacked(part.counts for part in parts),
        np.concatenate([part.lengths for part in parts]),
        stacked(part.observed for part in parts),
        stacked(part.exposure for part in parts),
        first.real_valued,
    )
    inputs = None if first.inputs is None else as_float(stacked(part.inputs for part in parts))
    standardized = all(part.standardized_inputs for part in parts)
    rest = replace(first, inputs=inputs, standardized_inputs=standardized, overlap_starts=None)
    return noting_overlap(replace(rest, **fields, labels=_joined_labels(labels)))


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
