"""The MC_Maze split, read from JAXNEURO_DATA: every fifth trial and every fourth unit held out."""

import os
from pathlib import Path

import numpy as np

import jaxneuro as jn

BIN_WIDTH = 0.02
HELD_OUT = np.arange(137) % 4 == 3


def split():
    path = Path(os.environ["JAXNEURO_DATA"]) / "sub-Jenkins_ses-full_desc-test_ecephys.nwb"
    return jn.split(jn.read_spikes(path).bin(BIN_WIDTH), test_fraction=0.2)
