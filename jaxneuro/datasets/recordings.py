"""Public recordings. Each is looked for in the folder `JAXNEURO_DATA`, else downloaded once."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxneuro.data.arrays import trials
from jaxneuro.data.checks import optional_module
from jaxneuro.data.trials import Trials
from jaxneuro.io.readers.files import read_spikes
from jaxneuro.spike_times.spikes import Spikes


class Download(NamedTuple):
    name: str
    url: str
    sha256: str

    def fetch(self) -> Path:
        """The file, checked against its digest."""
        pooch = optional_module("pooch")
        folder = os.environ.get("JAXNEURO_DATA")
        if not folder or not (path := Path(folder).expanduser() / self.name).is_file():
            cache = pooch.os_cache("jaxneuro")
            return Path(pooch.retrieve(self.url, f"sha256:{self.sha256}", self.name, cache))
        if pooch.file_hash(path) != self.sha256:
            raise ValueError(
                f"{path} differs from the published file. Move it, or fetch {self.url}"
            )
        return path


_DANDI = "https://dandiarchive.s3.amazonaws.com/blobs"
MC_MAZE = Download(
    "sub-Jenkins_ses-full_desc-test_ecephys.nwb",
    f"{_DANDI}/faf/1f3/faf1f307-a06d-464c-8700-a659ab94ce2a",
    "ad802feb85beb41660550ee9820ad42e9e591dd61c10d401d1cf2eab3ab5de10",
)
MC_MAZE_SMALL = Download(
    "sub-Jenkins_ses-small_desc-test_ecephys.nwb",
    f"{_DANDI}/118/a0f/118a0fea-39e2-4e85-b01d-a72df466f266",
    "ca8a0bef5f189eafb9db1961d617e065cb461360718fde1c16a538922a6fa5fe",
)
STEVENSON_M1 = Download(
    "m1_stevenson_2011.mat",
    "https://raw.githubusercontent.com/KordingLab/spykesML/"
    "ff2b1830ae07909e5f1a0811445ca3fd5732dc6f/data/m1_stevenson_2011.mat",
    "cb1af830e34f5094e5c542ad4adfaca66dea05514680940016173b35fa6aad94",
)


def mc_maze() -> Spikes:
    """137 units of a monkey's motor and premotor cortex, in 574 reaches of 0.7 s.

    Movement starts 0.25 s into each trial. This is the test split of the Neural Latents Benchmark,
    which has no behaviour. Churchland and Kaufman, Shenoy lab; DANDI 000128; CC BY 4.0.
    """
    return read_spikes(MC_MAZE.fetch())


def mc_maze_small() -> Spikes:
    """Like `mc_maze`, with 107 units and 100 trials.

    Churchland and Kaufman, Shenoy lab; Neural Latents Benchmark; DANDI 000140; CC BY 4.0.
    """
    return read_spikes(MC_MAZE_SMALL.fetch())


class Reaching(NamedTuple):
    """One continuous recording, and the hand's x and y in each of its bins."""

    data: Trials
    position: np.ndarray
    velocity: np.ndarray


def stevenson_m1() -> Reaching:
    """171 units of a monkey's motor cortex during reaching, in 15,536 bins of 50 ms.

    Stevenson et al. 2011, from the repository KordingLab/spykesML; MIT licence.
    """
    from scipy.io import loadmat

    file = loadmat(STEVENSON_M1.fetch())
    data = trials(file["spikes"].T, bin_width=0.05, start_times=file["time"].flat[0])
    return Reaching(data, file["handPos"][:2].T, file["handVel"][:2].T)
