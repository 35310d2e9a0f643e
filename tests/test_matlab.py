"""Cells and structs of any shape, in both of MATLAB's formats."""

import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

import jaxneuro as jn

RNG = np.random.default_rng(0)
TRAINS = [np.sort(RNG.uniform(0, 10, size)) for size in (40, 25, 60)]


def cells(values, shape=(1, -1)):
    return np.fromiter(values, object).reshape(shape)


def structs(shape, **fields):
    array = np.empty(shape, [(name, object) for name in fields])
    for name, values in fields.items():
        array[name] = cells(values, shape)
    return array


def save_7_3(path, variables):
    """As MATLAB lays HDF5 out: reversed axes, references for cells, and a group for a struct."""

    def write(group, name, value):
        if isinstance(value, dict) or getattr(getattr(value, "dtype", None), "names", None):
            own = group.create_group(name)
            for field in value if isinstance(value, dict) else value.dtype.names:
                write(own, field, value[field])
        elif isinstance(value, str):
            group[name] = np.array([[ord(letter)] for letter in value], np.uint16)
            group[name].attrs["MATLAB_class"] = np.bytes_("char")
        elif (value := np.atleast_2d(value)).dtype == object:
            links = [write(refs, str(next(numbers)), cell) for cell in value.T.flat]
            group[name] = np.array(links, h5py.ref_dtype).reshape(value.T.shape)
        elif value.size:
            group.create_dataset(name, data=value.T, compression="gzip")
        else:
            group[name] = np.zeros(2, np.uint64)
            group[name].attrs["MATLAB_empty"] = 1
        return group[name].ref

    with h5py.File(path, "w", userblock_size=512) as file:
        refs, numbers = file.create_group("#refs#"), iter(range(10**6))
        for name, value in variables.items():
            write(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.fixture(params=["5", "7.3"])
def saved(request, tmp_path):
    def save(**variables):
        if request.param == "5":
            savemat(tmp_path / "file.mat", variables, do_compression=True)
        else:
            save_7_3(tmp_path / "file.mat", variables)
        return tmp_path / "file.mat"

    return save


def assert_trains(spikes, trains=TRAINS):
    assert [*map(len, spikes.times)] == [*map(len, trains)]
    assert_allclose(np.concatenate(spikes.times), np.concatenate(trains))


def test_spikes_are_found_at_any_depth_beside_other_times(saved):
    neurons = cells({"spike_times": t, "name": n} for t, n in zip(TRAINS, "abc", strict=True))
    spikes = jn.read_spikes(saved(neurons=neurons, stim_onsets=TRAINS[0] / 2))
    assert_trains(spikes)
    assert spikes.unit_ids.tolist() == ["a", "b", "c"]
    units = structs((1, 3), spikes=({"times": t} for t in TRAINS), waveform=RNG.random((3, 32)))
    assert_trains(jn.read_spikes(saved(units=units)))


def test_tetrodes_then_units_with_empty_cells(saved):
    empty = np.empty((0, 0))
    tetrodes = cells([cells(TRAINS[:2]), empty, cells(TRAINS[2:])])
    spikes = jn.read_spikes(saved(spikes=cells([tetrodes])))
    assert_trains(spikes)
    assert spikes.unit_ids.tolist() == ["0/0", "0/1", "2/0"]
    assert_trains(jn.read_spikes(saved(spikes=cells([empty, *TRAINS]))), [[], *TRAINS])


def test_the_w_maze(recordings):
    spikes = jn.read_spikes(recordings / "w_maze/spikes.mat")
    assert (spikes.num_units, spikes.num_spikes) == (25, 518_352)


def test_a_struct_array_in_rows_and_columns_loses_no_trial(saved):
    counts = [RNG.poisson(0.3, (6, 20 + n % 3)) for n in range(40)]
    path = saved(trial=structs((10, 4), spikes=counts, handPos=RNG.random((40, 3, 20))))
    with pytest.raises(ValueError, match="read_counts"):
        jn.read_spikes(path)
    data = jn.read_counts(path, bin_width=0.001, axes="neuron,time")
    assert len(data) == 40 and data.counts.sum() == sum(map(np.sum, counts))
    assert_array_equal(data.select_trials(index_0=2, index_1=1).counts[0, :20], counts[9].T)


def test_a_grid_of_cells_needs_its_axes(saved):
    trains = [np.sort(RNG.random(n % 7)) for n in range(36)]
    path = saved(data=structs((12, 3), spikes=trains))
    with pytest.raises(ValueError, match=r'12 × 3.*axes="trial,unit"'):
        jn.read_spikes(path, variable="data.spikes")
    with pytest.raises(ValueError, match="trial_window="):
        jn.read_spikes(path, axes="trial,unit")
    data = jn.read_spikes(path, axes="trial,unit", trial_window=(0, 1)).bin(1.0)
    assert_array_equal(data.counts.ravel(), np.arange(36) % 7)
    assert_trains(jn.read_spikes(path, axes="unit,unit"), [t for t in trains if len(t)])


def test_fieldtrip_keeps_its_trials_apart(saved):
    trials = [np.sort(RNG.choice([1.0, 2, 4], size)) for size in (90, 50)]
    times = [RNG.uniform(-0.5, 1, len(each)) for each in trials]
    spike = {"label": cells(["sig1", "sig2"]), "timestamp": cells(3e4 * t for t in trials)}
    spike |= {"time": cells(times), "trial": cells(trials), "trialtime": [[-0.5, 1.0]] * 4}
    spikes = jn.read_spikes(saved(spike=spike))
    data = spikes.bin(0.5, align=0, window=(-0.5, 1))
    for unit, rows in enumerate(zip(trials, times, strict=True)):
        expected = np.histogram2d(*rows, [np.arange(1, 6), [-0.5, 0, 0.5, 1]])[0]
        assert_array_equal(data.counts[..., unit], expected)
    assert data.unit_ids.tolist() == ["sig1", "sig2"] and data.mask is None
    assert_array_equal(spikes.bin(0.5).counts, data.counts)
    stamps = [3e4 * np.sort(5 * own + t) for own, t in zip(trials, times, strict=True)]
    path = saved(spike=spike | {"timestamp": cells(stamps)})
    assert jn.read_spikes(path, variable="spike.timestamp", sample_rate=3e4).dropped == {}


def test_vectors_and_matrices_are_read_as_tables_are(saved):
    times, units, trials = RNG.random(300), RNG.integers(1, 4, 300), RNG.integers(1, 11, 300)
    expected = np.histogram2d(trials, units, (10, 3))[0][:, None]
    for variables, options in [
        ({"spike_times": times, "unit": units * 1.0, "trial": trials}, {}),
        ({"st": times, "a": units, "b": trials}, {"unit_variable": "a", "trial_column": "b"}),
        ({"rows": np.c_[trials, units, times]}, {"unit_column": 1, "trial_column": 0}),
    ]:
        with pytest.raises(ValueError, match="trial_window="):
            jn.read_spikes(saved(**variables), **options)
        spikes = jn.read_spikes(saved(**variables), **options, trial_window=(0, 1))
        assert_array_equal(spikes.bin(1.0).counts, expected)


@pytest.mark.parametrize("options", [{}, {"variable": "spikes"}])
def test_unused_variables_are_never_loaded(saved, options):
    huge = RNG.random((1000, 1000))
    jn.read_spikes(path := saved(lfp=huge, raw={"data": huge}, spikes=cells(TRAINS)), **options)
    tracemalloc.start()
    assert_trains(jn.read_spikes(path, **options))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < huge.nbytes / 2


@pytest.mark.parametrize(("shape", "bin_width"), [((50, 2000), 0.001), ((1000, 40), 0.1)])
def test_one_unit_in_many_trials_is_not_taken_for_many_units(saved, shape, bin_width):
    path = saved(raster=(raster := RNG.poisson(0.1, shape)))
    with pytest.raises(ValueError, match='axes="trial,time"'):
        jn.read_counts(path, bin_width=bin_width)
    data = jn.read_counts(path, bin_width=bin_width, axes="trial,time")
    assert_array_equal(data.counts, raster[..., None])


def test_a_setting_that_is_named_for_spikes_hides_nothing(saved):
    data = structs((1, 3), spike_times=TRAINS)
    assert_trains(jn.read_spikes(saved(data=data, stim_onsets=TRAINS[0], spike_threshold=4.5)))
    path = saved(
        spike_times=np.concatenate(TRAINS), sorting={"cluster": np.repeat([1, 2, 3], [40, 25, 60])}
    )
    with pytest.raises(ValueError, match=r"unit_variable=.*sorting\.cluster"):
        jn.read_spikes(path)
    assert_trains(jn.read_spikes(path, variable="spike_times", unit_variable="sorting.cluster"))


def test_unequal_numbers_of_trials_are_not_taken_for_tetrodes(saved):
    path = saved(spikes=cells(cells(np.sort(RNG.random((n, 5)))) for n in (30, 28)))
    with pytest.raises(ValueError, match="axes="):
        jn.read_spikes(path)
    assert jn.read_spikes(path, axes="unit,trial", trial_window=(0, 1)).num_units == 2


@pytest.mark.parametrize("options", [{}, {"unit_variable": "tetrode.cluster"}])
def test_each_cell_may_label_its_own_spikes(saved, options):
    labels = [np.arange(len(times)) % 2 for times in TRAINS]
    path = saved(tetrode=structs((1, 3), spike_times=TRAINS, cluster=labels))
    assert_trains(jn.read_spikes(path, **options), [t[n::2] for t in TRAINS for n in (0, 1)])
