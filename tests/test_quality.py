import numpy as np
import pytest

import jaxneuro as jn


def test_the_summary_finds_what_was_planted():
    rng = np.random.default_rng(0)
    steady, fading = rng.uniform(0, 1000, 10_000), rng.uniform(0, 500, 5000)
    twin = np.concatenate([steady[:1000] + 2e-4, rng.uniform(0, 1000, 1000)])
    regular = np.arange(0.05, 1000, 0.1)
    trains = {"steady": steady, "fading": fading, "twin": twin, "regular": regular, "silent": []}
    summary = jn.spikes(trains, obs_intervals=[(0, 1000)]).summary()
    np.testing.assert_allclose(summary["rate"], [10, 5, 2, 10, 0])
    np.testing.assert_allclose(summary["drift"][:4], [0, np.sqrt(10 / 9), 0, 0], atol=0.06)
    violations = summary["refractory_violations"]
    assert violations[0] == pytest.approx(10 * 0.0015, rel=0.25) and violations[3] == 0
    assert summary["coincidence"][0] == pytest.approx(1020 / 20, rel=0.2)
    assert summary.suspects.tolist() == ["steady", "twin"] and summary["partner"][2] == "steady"
    assert len(repr(summary).splitlines()) == 6


def test_units_that_only_burst_together_are_not_suspects():
    rng = np.random.default_rng(0)
    bursts = rng.uniform(0, 2000, (200, 1))
    trains = [(bursts + rng.uniform(0, 0.1, (200, 10))).ravel() for _ in range(2)]
    assert jn.spikes(trains).summary()["coincidence"].max() < 1.5


def test_rates_leave_out_unrecorded_time():
    times = np.arange(0.05, 100, 0.1)
    summary = jn.spikes(times, obs_intervals=[(0, 100)], invalid_times=[(20, 60)]).summary()
    assert (summary["rate"][0], summary["drift"][0]) == pytest.approx((10, 0))


def test_the_suspects_of_a_real_recording(recordings):
    summary = jn.read_spikes(recordings / "sub-4_ses-4_ecephys+image.nwb").summary()
    assert summary.suspects.tolist() == [9, 11, 29, 30, 33, 34]
