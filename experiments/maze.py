"""The MC_Maze split: every fifth trial and every fourth unit held out."""

import numpy as np

import jaxneuro as jn

BIN_WIDTH = 0.02
HELD_OUT = np.arange(137) % 4 == 3


def split():
    return jn.split(jn.datasets.mc_maze().bin(BIN_WIDTH), test_fraction=0.2)
