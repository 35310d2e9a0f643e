"""Every model of `jaxneuro compare` on every recording in JAXNEURO_DATA, at 5, 20 and 100 ms.

Each cell is bits per spike, with seconds in brackets and any status but converged. Command-line
words choose rows by name, and `--models=a,b` columns.
"""

import os
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxneuro as jn
from jaxneuro.evaluation.candidates import choose_candidates

PHY = {"sample_rate": 20_000}
FILES = {
    "MC_Maze": ("sub-Jenkins_ses-full_desc-test_ecephys.nwb", {}),
    "MC_Maze_Small": ("sub-Jenkins_ses-small_desc-test_ecephys.nwb", {}),
    "DANDI 000207": ("sub-4_ses-4_ecephys+image.nwb", {}),
    "A8604": ("A8604-211122.nwb", {}),
    "Phy": ("phy_session", PHY),
    "One mua": ("phy_no_good_units", PHY),
    "CellExplorer": ("d533101.cell_metrics.cellinfo.mat", {}),
}


def recordings():
    yield "Stevenson M1, 50 ms", lambda: jn.datasets.stevenson_m1().data
    session = Path(os.environ["JAXNEURO_DATA"]) / "steinmetz/session11.npz"
    yield "Neuropixels, 10 ms", lambda: jn.trials(np.load(session)["counts"], bin_width=0.01)
    for milliseconds in (100, 20, 5):
        for name, (file, options) in FILES.items():
            spikes = jn.read_spikes(Path(os.environ["JAXNEURO_DATA"]) / file, **options)
            yield f"{name}, {milliseconds} ms", lambda s=spikes, ms=milliseconds: s.bin(ms / 1e3)


def cell(row):
    status = "" if row.status == "converged" else f", {row.status}"
    return f"{row.bits_per_spike:.3f} ({row.seconds:.0f}{status})"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The recording has no trials table")
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    models = next((w.partition("=")[2].split(",") for w in sys.argv[1:] if w not in words), None)
    names = choose_candidates(models)
    print(f"| | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for name, load in recordings():
        if not words or any(word in name for word in words):
            print(
                f"| {name} | {' | '.join(map(cell, jn.compare(load(), models).rows))} |", flush=True
            )
            jax.clear_caches()
