"""The MC_Maze split: every fifth trial and every fourth unit held out."""

import numpy as np

import jaxneuro as jn

BIN_WIDTH = 0.02
HELD_OUT = np.arange(137) % 4 == 3


def split():
    data = jn.datasets.mc_maze().bin(BIN_WIDTH)
    tested = np.arange(len(data)) % 5 == 4
    return data[~tested], data[tested]
