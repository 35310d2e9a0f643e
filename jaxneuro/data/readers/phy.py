"""Phy and Kilosort folders. `params.py` is searched as text, and never executed."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxneuro.data.checks import naming_file, warn
from jaxneuro.data.readers.variables import load_array
from jaxneuro.data.spikes import Spikes
from jaxneuro.data.trains import spikes

FILES = ("spike_times.npy", "spike_clusters.npy", "params.py")
_LABEL_FILES = (
    "cluster_group.tsv",
    "cluster_groups.csv",
    "cluster_info.tsv",
    "cluster_KSLabel.tsv",
)
_UNLABELLED = "unsorted"


@naming_file
def read_phy(
    path: Path, *, sample_rate: float | None = None, groups: str | Sequence[str] | None = None
) -> Spikes:
    """The clusters with the chosen labels, which `unit_info["group"]` holds."""
    times = _column(path, "spike_times.npy")
    # Templates know nothing of merges and splits, so they serve only before any curation.
    clusters = _column(path, "spike_clusters.npy", "spike_templates.npy")
    if len(times) != len(clusters):
        raise ValueError(f"It has {len(times):,} spike times, but clusters for {len(clusters):,}.")
    sample_rate = _sample_rate(path) if sample_rate is None else sample_rate

    ids, known = np.unique(clusters), _labels(path)
    labels = np.array([known.get(cluster) or _UNLABELLED for cluster in ids.tolist()], str)
    kept = labels != "noise" if groups is None else np.isin(labels, np.char.lower(groups))
    if not kept.any():
        names, numbers = np.unique(labels, return_counts=True)
        present = dict(zip(names.tolist(), numbers.tolist(), strict=True))
        wanted = "anything but noise" if groups is None else repr(groups)
        raise ValueError(f"No cluster is labelled {wanted}. Choose groups= from {present}.")
    chosen = np.isin(clusters, ids[kept])
    info = {"group": labels[kept]}
    return spikes(times[chosen], clusters[chosen], sample_rate=sample_rate, unit_info=info)


def _column(folder: Path, *names: str) -> np.ndarray:
    for name in names:
        if (folder / name).is_file():
            values = load_array(folder / name)
            if values.size != max(values.shape, default=0) or (values % 1).any():
                raise ValueError(f"{name} is not one column of whole numbers.")
            # A time just before the start wraps around in uint64, and this unwraps it.
            return values.ravel().astype(np.int64)
    raise ValueError(f"It has no {' or '.join(names)}, so it is not a Phy or Kilosort folder.")


def _sample_rate(folder: Path) -> float:
    file = folder / "params.py"
    source = file.read_bytes() if file.is_file() else b""
    pattern = rb"^(?:\xef\xbb\xbf)? *sample_rate *= *(\d[\d_]*\.?\d*(?:[eE]\+?\d+)?)\s*?(?:#.*)?$"
    if not (found := re.findall(pattern, source, re.MULTILINE)):
        lack = "Its params.py gives no number as sample_rate" if source else "It has no params.py"
        raise ValueError(f"{lack}. Give the recording's sample_rate=, in Hz.")
    return float(found[-1])


def _labels(folder: Path) -> dict[int, str]:
    """A curator's labels if there are any, and otherwise Kilosort's."""
    tables = [_rows(folder / name) for name in _LABEL_FILES if (folder / name).is_file()]
    for column in ("group", "kslabel"):
        for rows in tables:
            labels = {cluster: row[column] for cluster, row in rows.items() if row.get(column)}
            if labels and column == "kslabel":
                warn(f"The labels in {folder} are Kilosort's own, and are uncurated.")
            if labels:
                return labels
    warn(f"{folder} has no cluster labels, so its clusters are uncurated and all are kept.")
    return {}


def _rows(file: Path) -> dict[int, dict[str, str]]:
    lines = file.read_text("utf-8-sig", "replace").lower().splitlines()
    mark = "\t" if "\t" in "".join(lines[:1]) else ","
    table = [[cell.strip(' "') for cell in line.split(mark)] for line in lines]
    rows = {}
    for number, cells in enumerate(table[1:], 2):
        row = dict(zip(table[0], cells, strict=False))
        if (cluster := row.get("cluster_id", row.get("id", ""))).isdecimal():
            rows[int(cluster)] = row
        elif any(cells):
            raise ValueError(f"Line {number} of {file.name} has no cluster_id.")
    return rows
