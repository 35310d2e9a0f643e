import sys
from datetime import UTC, datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxneuro as jn

pynwb = pytest.importorskip("pynwb")
h5py = pytest.importorskip("h5py")

MAZE = "sub-Jenkins_ses-{}_desc-test_ecephys.nwb"


@pytest.fixture
def nwb():
    return pynwb.NWBFile("a test", "test", datetime(2020, 1, 1, tzinfo=UTC))


@pytest.fixture
def write(tmp_path):
    def write(file):
        with pynwb.NWBHDF5IO(tmp_path / "test.nwb", "w") as io:
            io.write(file)
        return tmp_path / "test.nwb"

    return write


def test_units_and_trials_keep_their_labels(nwb, write):
    nwb.add_unit_column("area", "where")
    nwb.add_unit(id=191, spike_times=[1.7, 0.2, 1.2], area="M1", waveform_mean=np.zeros(4))
    nwb.add_unit(id=6, spike_times=[], area="PMd", waveform_mean=np.zeros(4))
    series = pynwb.TimeSeries(name="speed", data=np.zeros(30), unit="m/s", rate=10.0)
    nwb.add_acquisition(series)
    nwb.add_trial_column("side", "which")
    nwb.add_trial(0.0, 1.0, side="left", tags=["a", "b"], timeseries=[series])
    nwb.add_trial(1.0, 2.0, side="right", tags=["c"], timeseries=[series])
    data = jn.read_spikes(str(write(nwb))).bin(0.5)
    assert_array_equal(data.counts, [[[1, 0], [0, 0]], [[1, 0], [1, 0]]])
    assert_array_equal(data.unit_ids, [191, 6])
    assert {key: list(rows) for key, rows in data.unit_info.items()} == {"area": ["M1", "PMd"]}
    assert set(data.trial_info) == {"id", "start_time", "stop_time", "side", "tags"}
    assert list(data.trial_info["side"]) == ["left", "right"]
    assert [list(tags) for tags in data[::-1].trial_info["tags"]] == [["c"], ["a", "b"]]


def test_unrecorded_time_is_missing_unit_by_unit(nwb, write):
    nwb.add_unit(spike_times=[0.5, 1.5, 3.5], obs_intervals=[[0.0, 4.0]])
    nwb.add_unit(spike_times=[0.5, 3.7], obs_intervals=[[0.0, 2.0], [3.5, 4.0]])
    nwb.add_invalid_time_interval(1.0, 2.0)
    spikes = jn.read_spikes(write(nwb))
    data = spikes.bin(1.0)
    assert_array_equal(data.exposure[0].T, [[1, 0, 1, 1], [1, 0, 0, 0.5]])
    assert_array_equal(data.counts[0].T, [[1, 0, 0, 1], [1, 0, 0, 1]])
    with pytest.raises(ValueError, match="no interval table"):
        spikes.bin(1.0, table="invalid_times")


def test_flaws_that_pass_validation_are_named(nwb, write):
    nwb.add_unit(id=5, spike_times=[0.1, np.nan])
    nwb.add_unit(id=5, spike_times=[0.2, 0.7])
    for start, stop in [(np.nan, 1.0), (0.0, 1.0), (0.5, 0.5), (1.0, 0.0)]:
        nwb.add_trial(start, stop)
    path = write(nwb)
    with pytest.warns(UserWarning) as caught:
        data = jn.read_spikes(path).bin(0.5)
    messages = " ".join(str(warning.message) for warning in caught)
    for part in ["Duplicate unit ids: 5", "units 5 are NaN", "(rows 0)", "(rows 2, 3)"]:
        assert part in messages
    assert_array_equal(data.counts, [[[1, 1], [0, 1]]])
    assert_array_equal(data.trial_info["id"], [1])


def test_bad_files_name_their_cause(nwb, write, tmp_path):
    whole = write(nwb).read_bytes()
    (tmp_path / "cut.nwb").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.nwb").write_text("unit,time")
    (tmp_path / "notes.doc").write_text("unit,time")
    h5py.File(tmp_path / "plain.nwb", "w").close()
    for name, message in [
        ("test.nwb", "no units"),
        ("cut.nwb", "truncated"),
        ("text.nwb", "not an NWB file"),
        ("plain.nwb", "not a valid NWB file"),
        ("notes.doc", "known format"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            jn.read_spikes(tmp_path / name)
    with pytest.raises(FileNotFoundError, match=r"absent\.nwb"):
        jn.read_spikes(tmp_path / "absent.nwb")


def test_a_missing_pynwb_names_the_extra(nwb, write, monkeypatch):
    path = write(nwb)
    monkeypatch.setitem(sys.modules, "pynwb", None)
    with pytest.raises(ImportError, match=r"jaxneuro\[io\]"):
        jn.read_spikes(path)


@pytest.mark.parametrize(
    ("name", "shape", "total"),
    [("full", (574, 35, 137), 230_348), ("small", (100, 35, 107), 32_897)],
)
def test_maze_matches_integer_arithmetic(recordings, name, shape, total):
    with h5py.File(recordings / MAZE.format(name)) as file:
        microseconds = np.round(file["units/spike_times"][:] * 1e6).astype(int)
        sizes = np.diff(file["units/spike_times_index"][:].astype(int), prepend=0)
    trial, delay = np.divmod(microseconds, 800_000)
    expected = np.zeros(shape)
    np.add.at(expected, (trial, delay // 20_000, np.repeat(np.arange(shape[2]), sizes)), 1)

    spikes = jn.read_spikes(recordings / MAZE.format(name))
    data = spikes.bin(0.02)
    assert_array_equal(data.counts, expected)
    assert data.counts.sum() == total
    assert data.mask is None and data.partial_exposure is None and data.ragged_lengths is None
    aligned = spikes.bin(0.02, align="move_onset_time", window=(-0.25, 0.45))
    assert_array_equal(aligned.counts, expected)
    assert aligned.mask is None and aligned.partial_exposure is None

    for bin_width in (0.02, 0.03):
        span = spikes.bin(bin_width, start=0)
        assert_array_equal(span.counts.sum((0, 1)), sizes)
        seconds = np.asarray(span.exposure, float).sum((0, 1)) * bin_width
        assert_allclose(seconds, 0.7 * shape[0], rtol=1e-6)


def test_a_recording_with_epochs_only(recordings):
    data = jn.read_spikes(recordings / "A8604-211122.nwb").bin(0.02)
    assert_array_equal(data.unit_ids, [6, 191, 206])
    assert data.counts.sum() == 21_354
    assert data.mask is None and data.partial_exposure.shape == (1, 54_377, 1)
    assert_allclose(np.asarray(data.partial_exposure, float).sum() * 0.02, 1087.5289)


def test_a_recording_with_named_tables(recordings):
    spikes = jn.read_spikes(recordings / "sub-4_ses-4_ecephys+image.nwb")
    with pytest.warns(UserWarning, match="encoding_table.*recognition_table"):
        whole = spikes.bin(0.05)
    assert whole.counts.sum() == 214_278 and whole.num_neurons == 35 and whole.mask is None

    data = spikes.bin(0.05, table="encoding_table")
    assert len(data) == 90 and data.ragged_lengths is not None and data.mask is None
    edges = data.trial_info["start_time"][7] + 0.05 * np.arange(int(data.lengths[7]) + 1)
    assert_array_equal(data.counts[7, : len(edges) - 1, 3], np.histogram(spikes.times[3], edges)[0])
    for align, message in [("boundary2_time", "no event"), ("fixcross_time", "All 90 events")]:
        with pytest.warns(UserWarning, match=message):
            spikes.bin(0.05, table="encoding_table", align=align, window=(0, 1))


def test_an_open_file_and_units_in_a_module(nwb, write):
    sorted_units = pynwb.misc.Units(name="units")
    sorted_units.add_unit(id=7, spike_times=[0.2, 1.2])
    nwb.create_processing_module("ecephys", "sorting").add(sorted_units)
    nwb.add_trial(0.0, 1.0)
    nwb.add_trial(1.0, 2.0)
    found = [jn.read_spikes(nwb), jn.spikes(nwb), jn.read_spikes(path := write(nwb))]
    with h5py.File(path) as file, pynwb.NWBHDF5IO(file=file, mode="r") as io:
        found += [
            jn.read_spikes(opened := io.read()),
            jn.spikes(opened.processing["ecephys"]["units"]),
        ]
    for spikes in found:
        data = spikes.bin(0.5)
        assert (data.counts[..., 0].tolist(), data.unit_ids.tolist()) == ([[1, 0]] * 2, [7])


def test_several_tables_of_units_need_a_choice(nwb):
    for number, name in enumerate(("left", "right")):
        (units := pynwb.misc.Units(name="units")).add_unit(spike_times=[number + 0.5])
        nwb.create_processing_module(name, "sorting").add(units)
    with pytest.raises(ValueError, match=r"variable=.*left/units"):
        jn.read_spikes(nwb)
    assert jn.read_spikes(nwb, variable="right/units").times[0].tolist() == [1.5]


def test_obs_intervals_with_no_index(nwb, write):
    nwb.add_unit(spike_times=[0.5], obs_intervals=[[0.0, 2.0]])
    nwb.add_unit(spike_times=[1.5], obs_intervals=[[1.0, 2.0]])
    with h5py.File(path := write(nwb), "r+") as file:
        del file["units/obs_intervals_index"]
    assert jn.read_spikes(path).bin(1.0).exposure.tolist() == [[[1, 0], [1, 1]]]


def test_an_allen_file_loses_only_what_its_tags_and_labels_say(nwb, write):
    device = nwb.create_device(name="neuropixels")
    for name in ("probeA", "probeB"):
        group = nwb.create_electrode_group(name, "a probe", "VISp", device)
        nwb.add_electrode(id=850 + len(nwb.electrode_groups), group=group, location="VISp")
    for column in ("peak_channel_id", "quality"):
        nwb.add_unit_column(column, column)
    times = np.arange(0.05, 10, 0.1)
    for channel, quality in [(851, "good"), (852, "good"), (852, "noise")]:
        nwb.add_unit(spike_times=[-1.0, *times], peak_channel_id=channel, quality=quality)
    nwb.add_invalid_time_interval(1.0, 9.0, tags=["EcephysProbe", "760640083", "probeA"])
    nwb.add_invalid_time_interval(9.0, 9.5, tags=["EcephysSession", "715093703", "all_probes"])
    path = write(nwb)
    with pytest.warns(UserWarning) as caught:
        spikes = jn.read_spikes(path)
    assert list(spikes.dropped.values()) == [101, 2, 85 + 5] and len(caught) == 3
    assert "probeA" in spikes.tables["invalid_times"]["tags"][0]
    assert_allclose(spikes.bin(0.5).exposure.sum((0, 1)), [3, 19])
    assert spikes.bin(0.5).counts.sum((0, 1)).tolist() == [15, 95]
    with pytest.warns(UserWarning):
        assert jn.read_spikes(path, groups=["good", "noise"]).num_units == 3


def test_behaviour_comes_from_a_time_series(nwb, write):
    nwb.add_unit(spike_times=[1.0, 2.9])
    series = {"name": "hand", "reference_frame": "table", "conversion": 0.01, "offset": 1.0}
    hand = pynwb.behavior.SpatialSeries(
        data=np.arange(400), rate=100.0, starting_time=0.0, **series
    )
    nwb.create_processing_module("behavior", "hand").add(pynwb.behavior.Position([hand]))
    with pynwb.NWBHDF5IO(write(nwb), "r") as io:
        data = jn.read_spikes(file := io.read()).bin(0.5)
        position = file.processing["behavior"]["Position"]
        for given in (position, position["hand"]):
            assert_allclose(jn.resample(given, data)[..., 0], 1 + data.times + 0.25)
