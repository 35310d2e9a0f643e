import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session")
def recordings():
    """The folder of real recordings."""
    folder = os.environ.get("JAXNEURO_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("JAXNEURO_DATA does not name a folder of real recordings")
    return Path(folder)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
