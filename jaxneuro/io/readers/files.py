"""`jn.read_spikes` and `jn.read_counts`: choose the reader for a file."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from jaxneuro.data.trials import Trials
from jaxneuro.io.readers.counts import BinnedCountsError, counts_in, counts_of
from jaxneuro.io.readers.matlab import read_matlab
from jaxneuro.io.readers.nwb import nwb_source, read_nwb
from jaxneuro.io.readers.phy import read_phy
from jaxneuro.io.readers.tables import read_table
from jaxneuro.spike_times.source import Source
from jaxneuro.spike_times.spikes import Spikes
from jaxneuro.spike_times.validation import validated

_READERS: dict[str, Callable[..., Source]] = {"nwb": read_nwb}
_READERS |= dict.fromkeys(("table", "csv", "tsv", "txt"), read_table)
_READERS |= dict.fromkeys(("matlab", "mat"), read_matlab)
_READERS |= dict.fromkeys(("phy", "ibl"), read_phy)
_IN_FOLDERS = ("spike_times.npy", "spike_clusters.npy", "spikes.times.npy", "params.py")


def read_spikes(path: Any, *, format: str | None = None, **options: Any) -> Spikes:
    """Spike times from a file. Call `.bin` on the result.

    Args:
        path: NWB or an open `NWBFile`, a Phy, Kilosort or IBL folder, a table, or MATLAB.
        format: "nwb", "phy", "table" or "matlab", where the suffix does not say.
        time_unit: Of the spike times: "s", "ms", "us", "ns" or "min".
        sample_rate: In Hz, for times that are sample numbers.
        groups: The labels of units to keep, such as "good". By default, all but "noise".
        trial_window: Where times restart in each trial: its `(start, stop)`, or a pair for each.
        one_clock: The times share one clock, though they seem to restart or to miss the trials.
        max_rate: Refuse a unit whose mean rate is above this. By default, 500 spikes per second.
        time_column, unit_column, trial_column: A name or a position from 0. A list of columns
            makes one unit or trial together. `unit_column=False` takes all spikes as one unit's.
        wide: Tables: True if each column holds one unit's times, False if each row is a spike.
        decimal: Tables: "." or ",".
        variable: MATLAB: a dotted path, such as "spikes.times". NWB: the name of a table of units.
        unit_variable: MATLAB: each spike's or cell's unit, or False for none.
        axes: MATLAB: what the axes of cells are, such as "trial,unit".
    """
    shared = {name: options.pop(name) for name in _options_of(validated) if name in options}
    reader: Callable[..., Source] = nwb_source
    if not hasattr(path, "neurodata_type"):
        path = _existing(path)
        path = path.parent if path.name in _IN_FOLDERS else path
        kind = format or ("phy" if path.is_dir() else path.suffix)
        if (kind := kind.lower().lstrip(".")) not in _READERS:
            raise ValueError(
                f'{path} is not in a known format. Give format="nwb", "phy", "table" or "matlab". '
                "Other times belong in jn.spikes, and files of binned counts in jn.read_counts."
            )
        reader = _READERS[kind]
    with _naming(path if isinstance(path, Path) else f"The open {path.neurodata_type}"):
        for name in options.keys() - set(known := _options_of(reader)):
            raise ValueError(f"{name}= does not apply. Try {known + _options_of(validated)}.")
        return validated(reader(path, **options), **shared)


def read_counts(
    path: str | PathLike[str], *, bin_width: float, axes: Any = None, variable: str | None = None
) -> Trials:
    """Binned counts from a .npy, .npz or .mat file.

    Args:
        bin_width: In seconds.
        axes: The order of the array's axes, such as "neuron,time,trial", or of each trial's in a
            cell or struct array. It may be left out only for a matrix that is plainly one
            recording: 500 bins and a minute long, and 50 times longer than it is wide.
        variable: The array's name, if several could be the counts.
    """
    with _naming(path := _existing(path)):
        return counts_of(counts_in(path, variable), bin_width, axes)


def read_either(path: Path, bin_width: float | None, **options: Any) -> Spikes | Trials:
    """Spike times or binned counts, whichever the file holds. Only counts need `bin_width`."""
    cells, is_numpy = None, path.suffix.lower() in (".npy", ".npz") and path.name not in _IN_FOLDERS
    if not is_numpy and not any(word in options.get("axes", "") for word in ("time", "bin")):
        try:
            return read_spikes(path, **options)
        except BinnedCountsError as error:
            cells = error.cells
    with _naming(path := _existing(path)):
        for name in options.keys() - {"axes", "variable", "format"}:
            raise ValueError(f"It holds binned counts, to which {name}= does not apply.")
        if bin_width is None:
            raise ValueError("It holds binned counts. State their bin_width=, in seconds.")
        cells = cells or counts_in(path, options.get("variable"))
        return counts_of(cells, bin_width, options.get("axes"))


def _options_of(function: Callable) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def _existing(path: str | PathLike[str]) -> Path:
    if not (path := Path(path).expanduser()).exists():
        raise FileNotFoundError(f"{path} does not exist.")
    return path


@contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.args = (f"{source}: {error}".strip(),)
        raise
