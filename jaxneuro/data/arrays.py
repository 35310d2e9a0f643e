"""`jn.trials`: `Trials` from arrays and their labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxneuro.data.checks import checked_bin_width
from jaxneuro.data.labels import Labels, as_column, as_table
from jaxneuro.data.overlap import noting_overlap
from jaxneuro.data.packing import packed
from jaxneuro.data.signals import bins_of, is_signal
from jaxneuro.data.times import as_seconds, is_pynapple
from jaxneuro.data.trials import Trials


def trials(
    counts: Any,
    *,
    bin_width: float = 1.0,
    lengths: Any = None,
    observed: Any = None,
    exposure: Any = None,
    inputs: Any = None,
    real_valued: bool = False,
    unit_ids: Any = None,
    unit_info: Mapping[str, Any] | None = None,
    trial_info: Mapping[str, Any] | None = None,
    start_times: Any = None,
) -> Trials:
    """Binned data from arrays. Concrete values are checked; traced ones are taken on trust.

    Args:
        counts: `(time,)`, `(time, neuron)`, `(trial, time, neuron)`, or a list of
            `(time, neuron)` arrays of any lengths. NaN and masked entries are missing. A pynapple
            `Tsd` or `TsdFrame` brings its bin width, its ids, and its epochs as trials.
        bin_width: In seconds. With the default, rates are per bin.
        lengths: The number of bins in each trial. Later bins are padding, and may hold anything.
        observed: False at missing entries. Broadcasts against `counts`.
        exposure: The observed fraction of each bin; 0 is missing. Broadcasts against `counts`.
        inputs: Covariates, with the leading axes of `counts` and then features.
        real_valued: Accept any finite value, such as a calcium trace. Count models refuse these.
        unit_ids: A name for each column. By default, its position.
        unit_info: Named columns with one row for each unit.
        trial_info: Named columns with one row for each trial.
        start_times: When each trial's first bin starts, or one time for all. By default, 0.
    """
    bin_width = checked_bin_width(bin_width)
    if is_pynapple(counts) and is_signal(counts) and counts.ndim < 3:
        bins = bins_of(counts, None if bin_width == 1 else bin_width)
        if exposure is None and not real_valued:
            exposure = bins.exposure
        counts, observed, exposure = map(bins.by_trial, (counts.d, observed, exposure))
        inputs = inputs if is_signal(inputs) else bins.by_trial(inputs)
        unit_ids = bins.unit_ids if unit_ids is None else unit_ids
        unit_info = bins.unit_info | dict({} if unit_info is None else unit_info.items())
        trial_info = bins.trial_info | dict({} if trial_info is None else trial_info.items())
        start_times = bins.start_times if start_times is None else start_times
        bin_width = bins.bin_width
    fields = packed(counts, lengths, observed, exposure, real_valued)
    num_trials, _, num_neurons = fields["counts"].shape
    starts = as_seconds("start_times", 0 if start_times is None else start_times)
    starts = as_column(
        "start_times", starts if starts.ndim else np.full(num_trials, starts), num_trials
    )
    on_one_clock = num_trials == 1 or bool(np.ptp(starts) > 0)
    ids = np.arange(num_neurons) if unit_ids is None else unit_ids
    data = Trials(
        **fields,
        inputs=None,
        bin_width=bin_width,
        real_valued=bool(real_valued),
        labels=Labels(
            as_column("unit_ids", ids, num_neurons),
            as_table("unit_info", unit_info, num_neurons),
            as_table("trial_info", trial_info, num_trials),
            starts,
            on_one_clock,
            offsets=np.zeros(num_trials) if on_one_clock else starts,
            recordings=np.zeros(num_trials, int),
        ),
    )
    data = noting_overlap(data)
    return data if inputs is None else data.with_inputs(inputs)
