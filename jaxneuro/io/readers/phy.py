"""Phy, Kilosort and IBL folders. `params.py` is searched as text, and never executed."""

import re
from pathlib import Path

import numpy as np

from jaxneuro.data.checks import optional_module, warn
from jaxneuro.io.readers.variables import load_array
from jaxneuro.spike_times.source import Source, by_unit, distinct

_LABEL_FILES = ("cluster_group.tsv", "cluster_groups.csv", "cluster_KSLabel.tsv")


def read_phy(path: Path) -> Source:
    """As in phylib, `spike_times.npy` is in samples and `spikes.times.npy` in seconds."""
    in_samples = (path / "spike_times.npy").is_file()
    times = _column(path, "spike_times.npy", "spikes.times.npy", "spikes.times.*.npy")
    # Templates know nothing of merges and splits, so they serve only before any curation.
    clusters = _column(path, "spike_clusters.npy", "spikes.clusters*.npy", "spike_templates.npy")
    if len(times) != len(clusters):
        raise ValueError(f"It has {len(times):,} spike times, but clusters for {len(clusters):,}.")
    if in_samples and times.dtype.kind == "f" and (times % 1).any():
        raise ValueError("spike_times.npy is not whole sample numbers. Pass seconds to jn.spikes.")
    # A time just before the start wraps around in uint64, and this unwraps it.
    times = times.astype(np.int64) if in_samples else times
    (ids, codes), known = distinct(clusters.astype(np.int64)), _labels(path)
    info = {"group": [known.get(cluster, "unsorted") for cluster in ids.tolist()]}
    rate = _sample_rate(path) if in_samples else 1
    return Source(by_unit(codes, len(ids), times), ids, rate, info, quality="group")


def _column(folder: Path, *patterns: str) -> np.ndarray:
    for file, *more in filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)):
        if more or (values := load_array(file)).size != max(values.shape, default=0):
            raise ValueError(f"{file.name} is not one column, or is not the only file of its kind.")
        return values.ravel()
    raise ValueError(f"It has no {patterns[0]}, so it is not a Phy or Kilosort folder, or IBL's.")


def _sample_rate(folder: Path) -> float | str:
    source = file.read_bytes() if (file := folder / "params.py").is_file() else b""
    pattern = rb"^(?:\xef\xbb\xbf)? *sample_rate *= *(\d[\d_]*\.?\d*(?:[eE]\+?\d+)?)\s*?(?:#.*)?$"
    if (found := re.findall(pattern, source, re.MULTILINE)) and float(found[-1]):
        return float(found[-1])
    lack = "Its params.py gives no number as sample_rate" if source else "It has no params.py"
    return f"{lack}. Give the recording's sample_rate=, in Hz."


def _labels(folder: Path) -> dict[int, str]:
    """A curator's, or else Kilosort's. phylib ignores cluster_info.tsv, which may be stale."""
    pandas, tables = optional_module("pandas"), []
    files = [file for name in _LABEL_FILES if (file := folder / name).is_file()]
    for file in files or folder.glob("cluster_info.tsv"):
        if file.read_bytes().strip():
            table = pandas.read_csv(
                file,
                sep=None,
                engine="python",
                dtype=str,
                encoding="utf-8-sig",
                encoding_errors="replace",
            )
            table = table.rename(columns=lambda name: name.strip().lower().removeprefix("cluster_"))
            if "id" not in table or not table["id"].dropna().str.fullmatch(r"\s*\d+\s*").all():
                raise ValueError(f"{file.name} needs a whole number as each cluster_id.")
            tables.append(table)
    for column in ("group", "kslabel"):
        for rows in (table[["id", column]].dropna() for table in tables if column in table):
            if len(rows) and column == "kslabel":
                warn(f"The labels in {folder} are Kilosort's own, and are uncurated.")
            if len(rows):
                return {int(cluster): label.strip().lower() for cluster, label in rows.to_numpy()}
    warn(f"{folder} has no cluster labels, so its clusters are uncurated and all are kept.")
    return {}
