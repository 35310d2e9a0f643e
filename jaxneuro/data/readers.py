"""`jn.read_spikes`: choose the reader for a file."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from jaxneuro.data.nwb import read_nwb
from jaxneuro.data.spikes import Spikes

_READERS: dict[str, Callable[..., Spikes]] = {".nwb": read_nwb}


def read_spikes(path: str | PathLike[str], **options: Any) -> Spikes:
    """Spike times from a file, whose suffix names its format. Call `.bin` on the result.

    Args:
        path: An NWB file. Its units, interval tables and unrecorded time are read.
        options: Passed to the format's reader. NWB needs none.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    reader = _READERS.get(path.suffix.lower())
    if reader is None or path.is_dir():
        raise ValueError(
            f"{path} is not a file in a known format ({', '.join(_READERS)}). "
            "Load the times yourself and pass them to jn.spikes."
        )
    return reader(path, **options)
