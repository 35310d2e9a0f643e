"""Read sorted units and interval tables from Neurodata Without Borders files, through pynwb."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import optional_module
from jaxneuro.data.labels import Table
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.trains import spikes

_NOT_LABELS = ("spike_times", "obs_intervals", "waveforms", "waveform_mean", "waveform_sd")


def read_nwb(path: Path) -> Spikes:
    """The file's units, with their columns, its interval tables and its unrecorded time."""
    pynwb, h5py = optional_module("pynwb"), optional_module("h5py")
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is not an NWB file: it is not in HDF5 format.")
    try:
        # pynwb warns of flaws in parts that we never use, such as stimulus images.
        with warnings.catch_warnings(action="ignore"), pynwb.NWBHDF5IO(path, "r") as io:
            contents = _contents(io.read())
    except OSError as error:
        raise ValueError(
            f"{path} cannot be read. It may be truncated, damaged or open for writing: {error}"
        ) from error
    except Exception as error:  # pynwb and hdmf raise many types, with no common base.
        cause = str(error.args[-1] if error.args else repr(error)).partition("\n")[0]
        raise ValueError(f"{path} is HDF5, but not a valid NWB file: {cause}") from error
    if contents is None:
        raise ValueError(f"{path} has no units with spike times. Give a spike-sorted file.")
    return spikes(**contents)


def _contents(file: Any) -> dict[str, Any] | None:
    """The arguments of `spikes`, read into memory."""
    units = file.units
    if units is None or not len(units) or "spike_times" not in units.colnames:
        return None
    tables = {name: {"id": rows.id[:]} | _columns(rows) for name, rows in file.intervals.items()}
    observed = "obs_intervals" in units.colnames
    return {
        "times": _ragged(units["spike_times"]),
        "sample_rate": 1,  # NWB's times are seconds, whatever their type.
        "unit_ids": units.id[:],
        "unit_info": _columns(units),
        "obs_intervals": _ragged(units["obs_intervals"]) if observed else None,
        "invalid_times": tables.pop("invalid_times", None),
        "tables": tables,
    }


def _columns(table: Any) -> Table:
    """The columns that hold labels. References to time series would outlive the open file."""
    from hdmf.common import VectorIndex
    from pynwb.base import TimeSeriesReferenceVectorData

    columns = {}
    for name in table.colnames:
        column = table[name]
        is_ragged = isinstance(column, VectorIndex)
        values = column.target if is_ragged else column
        if name in _NOT_LABELS or isinstance(values, VectorIndex | TimeSeriesReferenceVectorData):
            continue
        columns[name] = np.fromiter(_ragged(column), object) if is_ragged else _values(column)
    return columns


def _ragged(index: Any) -> list[np.ndarray]:
    """The rows of a ragged column, in one read. Its index holds where each row ends."""
    return np.split(_values(index.target), np.asarray(index.data[:], np.int64))[:-1]


def _values(column: Any) -> np.ndarray:
    """A column as plain values: row numbers for a link to a table, names for linked objects."""
    from hdmf.common import DynamicTableRegion

    values = np.asarray(column.data[:] if isinstance(column, DynamicTableRegion) else column[:])
    if values.dtype.kind not in "OS":
        return values
    return np.array([_text(value) for value in values.flat], str).reshape(values.shape)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(getattr(value, "name", value))
