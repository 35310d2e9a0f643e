"""Sorted units and interval tables from Neurodata Without Borders, through pynwb."""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import optional_module
from jaxneuro.data.labels import Table
from jaxneuro.spike_times.source import Source

_NOT_LABELS = ("spike_times", "obs_intervals", "waveforms", "waveform_mean", "waveform_sd")


def read_nwb(path: Path, *, variable: str | None = None) -> Source:
    pynwb, h5py = optional_module("pynwb"), optional_module("h5py")
    if not h5py.is_hdf5(path):
        raise ValueError("It is not an NWB file: it is not in HDF5 format.")
    # pynwb warns of flaws in parts that we never use, such as stimulus images.
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        try:
            file = stack.enter_context(pynwb.NWBHDF5IO(path, "r")).read()
        except OSError as error:
            raise ValueError(
                f"It may be truncated, damaged or open for writing: {error}"
            ) from error
        except Exception as error:  # pynwb and hdmf raise many types, with no common base.
            cause = str(error.args[-1] if error.args else repr(error)).partition("\n")[0]
            raise ValueError(f"It is HDF5, but not a valid NWB file: {cause}") from error
        return nwb_source(file, variable=variable)


def nwb_source(opened: Any, *, variable: str | None = None) -> Source:
    """From an `NWBFile` or one of its tables of units. Only what is needed is fetched."""
    is_table = hasattr(opened, "colnames")
    file = opened.get_ancestor("NWBFile") if is_table else opened
    found = {
        f"{each.parent.name}/{each.name}".removeprefix("root/") if each.parent else "": each
        for each in ([opened] if is_table else opened.all_children())
        if "spike_times" in getattr(each, "colnames", ()) and len(each)
    }
    if not found:
        raise ValueError("It has no units with spike times. Give a spike-sorted file.")
    name = variable or (next(iter(found)) if len(found) == 1 else "units")
    if (units := found.get(name)) is None:
        raise ValueError(f"Which table holds the units? Give variable=, of {list(found)}.")
    # A file that was never written keeps its trials and epochs apart from its other tables.
    named = [getattr(file, key, None) for key in ("trials", "epochs", "invalid_times")]
    intervals = [*getattr(file, "intervals", {}).values(), *filter(None, named)]
    tables = {rows.name: {"id": np.array(rows.id[:])} | _columns(rows) for rows in intervals}
    info, times = _columns(units), [*map(np.atleast_1d, _rows(units["spike_times"]))]
    source = Source(times, units.id[:], unit_info=info, tables=tables)
    if "obs_intervals" in units.colnames:
        source.obs_intervals = [own.reshape(-1, 2) for own in _rows(units["obs_intervals"])]
    source.invalid_times = tables.pop("invalid_times", None)
    if "tags" in (source.invalid_times or ()):
        source.invalid_units = _tagged_units(file, info, source.invalid_times["tags"])
    labelled = [
        key for key in ("quality", "KSLabel") if key in info and info[key].dtype.kind == "U"
    ]
    source.quality = next(iter(labelled), None)
    return source


def _tagged_units(file: Any, info: Table, tags: np.ndarray) -> np.ndarray | None:
    """A row that is tagged with a probe concerns only its units, as the AllenSDK reads it."""
    electrodes = {} if file.electrodes is None else _columns(file.electrodes)
    if "electrode_group" in info:
        probes = info["electrode_group"]
    elif "peak_channel_id" in info and electrodes:
        groups = dict(zip(file.electrodes.id[:], electrodes["group"], strict=True))
        probes = np.array([groups.get(channel, "") for channel in info["peak_channel_id"]])
    elif "electrodes" in info and all(map(np.size, info["electrodes"])):
        probes = electrodes["group"][[np.ravel(rows)[0] for rows in info["electrodes"]]]
    else:
        return None
    names = list(file.electrode_groups)
    return np.array(
        [
            np.isin(probes, row) | ~np.isin(names, row).any() | ~np.isin(probes, names)
            for row in tags
        ]
    )


def _columns(table: Any) -> Table:
    """The columns that hold labels. References to time series would outlive the open file."""
    from hdmf.common import VectorIndex
    from pynwb.base import TimeSeriesReferenceVectorData

    columns = {}
    for name in table.colnames:
        is_ragged = isinstance(column := table[name], VectorIndex)
        values = column.target if is_ragged else column
        by_spike = is_ragged and name.startswith("spike_")
        if (
            name in _NOT_LABELS
            or by_spike
            or isinstance(values, VectorIndex | TimeSeriesReferenceVectorData)
        ):
            continue
        columns[name] = np.fromiter(_rows(column), object) if is_ragged else _values(column)
    return columns


def _rows(column: Any) -> list[np.ndarray]:
    """In one read. The index of a ragged column holds where each row ends."""
    if not hasattr(column, "target"):
        return list(_values(column))
    return np.split(_values(column.target), np.asarray(column.data[:], np.int64))[:-1]


def _values(column: Any) -> np.ndarray:
    """A column as plain values: row numbers for a link to a table, names for linked objects."""
    values = np.asarray(column.data[:] if hasattr(column, "table") else column[:])
    if values.dtype.kind not in "OS":
        return values
    texts = [
        v.decode(errors="replace") if isinstance(v, bytes) else getattr(v, "name", v)
        for v in values.flat
    ]
    return np.array(texts, str).reshape(values.shape)
