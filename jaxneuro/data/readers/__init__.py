"""`jn.read_spikes`: choose the reader for a file."""

import inspect
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from jaxneuro.data.readers.counts import SUFFIXES, counts_in
from jaxneuro.data.readers.matlab import BinnedCountsError, read_matlab
from jaxneuro.data.readers.nwb import read_nwb
from jaxneuro.data.readers.phy import FILES, read_phy
from jaxneuro.data.readers.tables import read_table
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.trials import Trials

_READERS: dict[str, Callable[..., Spikes]] = {".nwb": read_nwb, ".mat": read_matlab}
_READERS |= dict.fromkeys((".csv", ".tsv", ".txt"), read_table)


def read_spikes(path: str | PathLike[str], **options: Any) -> Spikes:
    """Spike times from a file, whose suffix names its format. Call `.bin` on the result.

    Args:
        path: NWB, a Phy or Kilosort folder, a table (.csv, .tsv, .txt), or MATLAB v5 or v7.3.
        time_unit: Tables and MATLAB: "s", "ms", "us", "ns" or "min", where the file does not say.
        sample_rate: In Hz, for times that are sample numbers.
        groups: Phy: the labels to keep, such as "good". By default, all but "noise".
        time_column, unit_column: Tables: a name or a position. Several unit columns make one id
            together, and `unit_column=False` takes all spikes as one unit's.
        wide: Tables: each column holds one unit's times.
        trial_window: Tables whose times restart in each trial: its `(start, stop)`, in seconds.
        decimal: Tables: "." or ",".
        variable, unit_variable: MATLAB: a dotted path, such as "spikes.times".
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    path = path.parent if path.name in FILES else path
    reader = read_phy if path.is_dir() else _READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(
            f"{path} is not in a known format ({', '.join(_READERS)}, or a Phy folder). Pass "
            "other times to jn.spikes, and files of binned counts to jn.read_counts."
        )
    known = list(inspect.signature(reader).parameters)[1:]
    for name in options.keys() - set(known):
        raise ValueError(f"{name}= does not apply to {path.name}. Its options are {known}.")
    return reader(path, **options)


def read_either(path: Path, bin_width: float | None, **options: Any) -> Spikes | Trials:
    """Spike times or binned counts, whichever the file holds. Only counts need `bin_width`."""
    path, loaded = path.expanduser(), None
    suffix = path.suffix.lower()
    says_counts = suffix in SUFFIXES and (suffix not in _READERS or "axes" in options)
    if not says_counts or path.name in FILES or not path.is_file():
        try:
            return read_spikes(path, **options)
        except BinnedCountsError as error:
            loaded = error.variables
    for name in options.keys() - {"axes", "variable"}:
        raise ValueError(f"{path} holds binned counts, to which {name}= does not apply.")
    if bin_width is None:
        raise ValueError(f"{path} holds binned counts. State their bin_width=, in seconds.")
    return counts_in(path, loaded, bin_width, **options)
