import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixture", "hmm", "glm", "gpfa", "plds"])
def test_gradients_through_default_fits_of_a_real_recording(name, recordings, monkeypatch):
    monkeypatch.setenv("JAXNEURO_DATA", str(recordings))
    script = runpy.run_path(str(Path(__file__).parents[1] / "experiments/gradient_accuracy.py"))
    np.testing.assert_allclose(*script["slopes"](script["MODELS"][name], script["maze"]), rtol=0.02)
