import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest

import jaxneuro as jn
from jaxneuro.datasets.recordings import Download


@pytest.mark.parametrize("name", ["up_down", "lnp", "rotating_latents", "lorenz"])
def test_a_simulation_is_seeded_and_poisson_about_its_rates(name):
    simulate = getattr(jn.datasets, name)
    truth = simulate(seed=1)
    np.testing.assert_array_equal(truth.data.counts, simulate(seed=1).data.counts)
    assert (truth.data.counts != simulate(seed=2).data.counts).any()
    means = truth.rates * truth.data.bin_width
    residuals = (np.asarray(truth.data.counts) - means) / np.sqrt(means)
    assert (residuals.mean(), residuals.var()) == pytest.approx((0, 1), abs=0.05)


def test_up_and_down_last_as_long_as_stated():
    states = jn.datasets.up_down(duration=2000, num_neurons=1, bin_width=0.005).states[0]
    visits = np.count_nonzero(np.diff(states)) / 2
    assert np.bincount(states) * 0.005 / visits == pytest.approx([0.2, 0.5], rel=0.08)


def test_the_lorenz_latents_obey_their_equations():
    latents = jn.datasets.lorenz(num_trials=5, bin_width=0.0005).latents
    x, y, z = np.moveaxis(latents * [7.9, 9, 8.6] + [0, 0, 23.5], -1, 0)
    for path, slope in ((x, 10 * (y - x)), (y, x * (28 - z) - y), (z, x * y - 8 / 3 * z)):
        np.testing.assert_allclose(
            np.gradient(path, 0.0012, axis=1)[:, 1:-1], slope[:, 1:-1], atol=0.1
        )


def test_the_public_recordings(recordings):
    assert jn.datasets.mc_maze().num_spikes == 230_348
    assert jn.datasets.mc_maze_small().num_spikes == 32_897
    data, position, velocity = jn.datasets.stevenson_m1()
    assert data.shape == (1, 15_536, 171) and data.times[0, 0] == pytest.approx(12.591)
    assert position.shape == velocity.shape == (15_536, 2)


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"spikes")
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.delenv("JAXNEURO_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/file"
        source = Download("file", url, hashlib.sha256(b"spikes").hexdigest())
        with pytest.raises(ValueError, match="does not match"):
            source._replace(sha256="0" * 64).fetch()
        assert source.fetch().read_bytes() == b"spikes"
        server.shutdown()
    assert source.fetch() == tmp_path / "cache/file"
    monkeypatch.setenv("JAXNEURO_DATA", str(tmp_path))
    assert source.fetch() == tmp_path / "file"
    with pytest.raises(ValueError, match="differs from the published"):
        source._replace(sha256="0" * 64).fetch()
