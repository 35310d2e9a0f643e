"""Each operation on `Trials` equals binning the spikes that way in the first place."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxneuro as jn
from jaxneuro.plot.panels import Timeline

STARTS = np.arange(1.0, 30, 3)
TABLE = {"start_time": STARTS, "stop_time": STARTS + np.resize([2, 1.25], 10), "go": STARTS + 0.5}
TABLE |= {"side": np.resize(["left", "right"], 10), "contrast": np.float32(np.arange(10) % 3 / 10)}


def recording(seed=0, ids="abc"):
    trains = {unit: np.random.default_rng([seed, ord(unit)]).uniform(0, 31, 900) for unit in ids}
    spans = [[(0, 31.0)] if unit != "c" else [(0, 13.57), (14.03, 31)] for unit in ids]
    trains = {unit: t[(unit != "c") | (abs(t - 13.8) > 0.25)] for unit, t in trains.items()}
    return jn.spikes(trains, tables={"trials": TABLE}, obs_intervals=spans)


SPIKES = recording()
ALIGNED = SPIKES.bin(0.05, align="go", window=(-0.3, 0.7))


def assert_same(actual, desired):
    assert (actual.bin_width, actual.lengths.tolist()) == (
        desired.bin_width,
        desired.lengths.tolist(),
    )
    for name in ("counts", "exposure", "times", "recording_times"):
        assert_allclose(getattr(actual, name), getattr(desired, name), atol=1e-6)
    assert actual.unit_ids.tolist() == desired.unit_ids.tolist()
    assert (actual.mask is None) == (desired.mask is None)


def test_time_0_is_the_event():
    assert (ALIGNED.times[:, 6] == 0).all()
    assert_allclose(ALIGNED.recording_times[:, 6], TABLE["go"])
    after = np.tile(np.eye(20)[8], (10, 1))
    for times in ([0.1], np.full((10, 1), 0.1), TABLE["go"] + 0.1, TABLE["go"][:, None] + 0.1):
        data = jn.design(ALIGNED, {"x": jn.Events(times, (0, 0))}, standardize=False)[1]
        assert_array_equal(data.inputs[..., 0], after)
    blocks = jn.split(ALIGNED, test_fraction=0.5, block_duration=0.5)[0]
    assert {*blocks.times[:, 0]} <= {-0.3, 0.2}


def test_time_0_is_the_event_on_every_plot():
    for draw in (
        lambda ax: jn.plot.raster(ALIGNED, ax=ax),
        lambda ax: jn.plot.states(np.zeros((10, 20), int), ALIGNED, ax=ax),
        lambda ax: jn.plot.psth(ALIGNED, ax=ax),
        lambda ax: jn.plot.trajectories(ALIGNED.counts, ALIGNED, dimensions=[0], ax=ax),
    ):
        ax = draw(Figure().subplots())
        assert_allclose(ax.get_xlim(), (-0.3, 0.7), atol=0.03)
        assert ax.get_xlabel() == "Time from event (s)"
    Timeline(ALIGNED).label(ax := Figure().subplots())
    zeros = [tick.get_position()[0] for tick in ax.get_xticklabels() if tick.get_text() == "0"]
    assert_allclose(zeros, 0.3 + np.arange(8))


def test_a_window_of_time():
    assert_same(ALIGNED.window(-0.1, 0.32), SPIKES.bin(0.05, align="go", window=(-0.1, 0.3)))
    pairs = np.c_[STARTS + 1, np.minimum(STARTS + 1.5, TABLE["stop_time"])]
    assert_same(SPIKES.bin(0.05).window(1, 1.5), SPIKES.bin(0.05, table=pairs))
    whole = SPIKES.bin(0.05, start=2, stop=30)
    assert_same(whole.between(5, 12), SPIKES.bin(0.05, start=5, stop=12))
    assert SPIKES.bin(0.05).between(4.5, 11).trial_info["start_time"].tolist() == [4, 7, 10]
    driven = ALIGNED.with_inputs(ALIGNED.times).window(0)
    assert_allclose(driven.inputs[..., 0], driven.times, atol=1e-7)
    with pytest.raises(ValueError, match=r"No whole bin.*-0.3 to 0.7"):
        ALIGNED.window(200, 500)


@pytest.mark.parametrize(
    "options", [{}, {"align": "go", "window": (-0.3, 0.7)}, {"start": 0, "stop": 30.1}]
)
def test_coarser_bins(options):
    fine = SPIKES.bin(0.05, **options)
    assert_same(coarse := fine.with_inputs(fine.times).rebin(0.15), SPIKES.bin(0.15, **options))
    assert_allclose(coarse.inputs[:, :4, 0], coarse.times[:, :4] + 0.05, atol=1e-5)
    traced = jax.jit(lambda data: data.rebin(0.15))(fine)
    assert_allclose([traced.counts, traced.exposure], [coarse.counts, coarse.exposure], atol=1e-6)
    with pytest.raises(ValueError, match="whole multiple"):
        fine.rebin(0.12)


def test_real_values_are_averaged_over_what_was_seen():
    data = jn.trials([1.0, 2.0, np.nan, 5.0, np.nan, np.nan], real_valued=True).rebin(2)
    assert data.counts.ravel().tolist() == [1.5, 5, 0]
    assert data.exposure.ravel().tolist() == [1, 1, 0]


def test_a_further_mask():
    hidden = ALIGNED.hide(ALIGNED.times < 0).hide([True, False, False])
    expected = np.asarray(ALIGNED.observed) & (ALIGNED.times >= 0)[..., None] & [False, True, True]
    assert_array_equal(hidden.observed, expected)
    assert_array_equal(hidden.counts, np.where(expected, ALIGNED.counts, 0))
    assert_array_equal(hidden.times, ALIGNED.times)
    traced = jax.jit(lambda data, mask: data.hide(mask))(ALIGNED, ~expected)
    assert_array_equal(traced.observed, expected)


def test_trials_are_selected_by_their_labels():
    chosen = ALIGNED.select_trials(side="left", contrast=[0.1, 0.2], go=lambda go: go < 20)
    assert chosen.trial_info["start_time"].tolist() == [7, 13]
    with pytest.raises(ValueError, match="It has left, right"):
        ALIGNED.select_trials(side="Left")
    with pytest.raises(ValueError, match="no column 'colour'"):
        ALIGNED.select_trials(colour="red")


def test_trials_are_joined_with_units_matched_by_id():
    data = SPIKES.bin(0.05)
    joined = jn.concatenate([data[:3], data[3:].select_units([2, 0, 1])])
    assert_same(joined, data)
    assert_array_equal(joined.trial_info["side"], TABLE["side"])
    mixed = jn.concatenate([data[:1], SPIKES.bin(0.05, table=[(3, 3.5)])])
    assert (mixed.lengths.tolist(), mixed.trial_info["side"].tolist()) == ([40, 10], ["left", None])
    for other, message in [
        (SPIKES.bin(0.1), "bin_width of part 1"),
        (recording(ids="abd").bin(0.05), "unit_ids of part 1"),
        (data.with_inputs(data.times), "inputs of part 1"),
        (ALIGNED, "alignment"),
    ]:
        with pytest.raises(ValueError, match=message):
            jn.concatenate([data, other])


def test_only_joined_trials_of_one_recording_overlap():
    days = jn.concatenate([ALIGNED, recording(1).bin(0.05, align="go", window=(-0.3, 0.7))])
    assert days.overlap_starts is None
    with pytest.raises(ValueError, match="different clocks"):
        jn.resample(np.arange(31.0), np.arange(31.0), days)
    again = jn.concatenate([ALIGNED, SPIKES.bin(0.05, align="go", window=(0, 1))])
    assert again.overlap_starts is not None
