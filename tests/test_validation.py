"""What any source can get wrong is caught whichever way it came, and the argument named works."""

from datetime import UTC, datetime

import numpy as np
import pynwb
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

import jaxneuro as jn


def poisson(rate, stop, seed=0):
    rng = np.random.default_rng(seed)
    return np.sort(rng.uniform(0, stop, rng.poisson(rate * stop)))


def through(source, folder, trains, trials=None, **options):
    """The same trains, in the order given, by each route."""
    units, times = np.repeat(range(len(trains)), [*map(len, trains)]), np.concatenate(trains)
    if source == "arrays":
        return jn.spikes(trains, tables=trials and {"trials": trials}, **options)
    if source == "table":
        np.savetxt(path := folder / "t.txt", np.c_[times, units], header="time unit", comments="")
    elif source == "named columns":
        np.savetxt(path := folder / "t.txt", np.c_[times, units])
        options |= {"time_column": 0, "unit_column": 1}
    elif source == "matlab":
        savemat(path := folder / "t.mat", {"a": np.fromiter(trains, object)})
        options |= {"variable": "a"}
    elif source == "ibl":
        np.save((path := folder) / "spikes.times.npy", times)
        np.save(folder / "spikes.clusters.npy", units)
        (folder / "cluster_group.tsv").write_text("cluster_id\tgroup\n0\tgood\n")
    else:
        path = pynwb.NWBFile("a test", "test", datetime(2020, 1, 1, tzinfo=UTC))
        for train in trains:
            path.add_unit(spike_times=train)
        for start, stop in trials or ():
            path.add_trial(start, stop)
    return jn.read_spikes(path, **options)


each_source = pytest.mark.parametrize(
    "source", ["arrays", "table", "named columns", "matlab", "ibl", "nwb"]
)


@each_source
@pytest.mark.parametrize("rate", [2, 30])
def test_a_clock_that_restarts_is_refused_unless_vouched_for(tmp_path, source, rate):
    restarting = np.concatenate([poisson(rate, 1, seed) for seed in range(200)])
    with pytest.raises(ValueError, match=r"units 1 restart.*one_clock=True"):
        through(source, tmp_path, [poisson(1, 200), restarting])
    spikes = through(source, tmp_path, [poisson(1, 200), restarting], one_clock=True)
    assert_allclose(spikes.times[1], np.sort(restarting))


@pytest.mark.parametrize("source", ["table", "nwb"])
@pytest.mark.parametrize("seconds", [(100, 100), (100, 10), (10, 100)])
def test_two_sessions_in_one_file_are_refused(tmp_path, source, seconds):
    with pytest.raises(ValueError, match="restart"):
        through(source, tmp_path, [np.r_[poisson(5, seconds[0], 1), poisson(5, seconds[1], 2)]])


@each_source
@pytest.mark.parametrize("order", ["shuffled", "reversed", "jittered", "by condition"])
def test_disorder_on_one_clock_is_no_restart(tmp_path, source, order):
    rng, trains = np.random.default_rng(0), [poisson(rate, 300, rate) for rate in (1, 5, 20)]
    given = {
        "shuffled": rng.permutation,
        "reversed": lambda times: times[::-1],
        "jittered": lambda times: times[np.argsort(times + rng.normal(0, 0.05, len(times)))],
        "by condition": lambda times: times[np.argsort(times // 2 % 4, kind="stable")],
    }[order]
    spikes = through(source, tmp_path, [*map(given, trains)])
    assert_allclose(np.concatenate(spikes.times), np.concatenate(trains))


@each_source
def test_rates_that_no_neuron_has(tmp_path, source):
    trains = [poisson(1000, 1, seed) for seed in range(2)]
    with pytest.raises(ValueError, match=r"Units 0, 1 fire at up to 1,0\d\d.*max_rate="):
        through(source, tmp_path, trains)
    assert through(source, tmp_path, trains, max_rate=2000).num_units == 2
    with pytest.raises(ValueError, match=r"implausibly long.*sample_rate="):
        through(source, tmp_path, [1000 * poisson(10, 300)])
    spikes = through(source, tmp_path, [1000 * poisson(10, 300)], sample_rate=1000)
    assert_allclose(spikes.times[0], poisson(10, 300))


@pytest.mark.parametrize("source", ["arrays", "nwb"])
@pytest.mark.parametrize("rate", [1000, 30_000])
def test_spikes_in_another_unit_than_the_trials(tmp_path, source, rate):
    times, trials = poisson(200, 20), [(start, start + 2.0) for start in np.arange(0.0, 20, 2)]
    with pytest.raises(ValueError, match="sample_rate="):
        through(source, tmp_path, [rate * times], trials)
    data = through(source, tmp_path, [rate * times], trials, sample_rate=rate).bin(0.5)
    assert data.counts.sum() == len(times)


def test_spikes_and_trials_on_different_clocks():
    trials = [(1e4 + start, 1e4 + start + 1) for start in range(10)]
    with pytest.raises(ValueError, match=r"Only 0 of 1,012 spikes.*one_clock=True"):
        jn.spikes(poisson(10, 100), tables={"trials": trials})
    assert jn.spikes(poisson(10, 100), tables={"trials": trials}, one_clock=True).num_spikes
    in_milliseconds = 1000 * np.c_[np.arange(100), np.arange(100) + 0.001]
    with pytest.raises(ValueError, match="Nothing was recorded in 99% of the trials"):
        jn.spikes(poisson(10, 100)).bin(0.5, table=in_milliseconds)


@each_source
def test_what_is_dropped_is_counted_and_moves_no_other_spike(tmp_path, source):
    edges = np.arange(1, 500) * 0.02 - 1e-5
    with pytest.warns(UserWarning) as caught:
        spikes = through(source, tmp_path, [edges, np.array([-1, -1, 0.5, np.nan, 1e12])])
    assert spikes.dropped == {
        "NaN or infinite": 1,
        "placeholders of -1": 2,
        "months away from all others": 1,
    }
    assert len(caught) == 3 and "left out: 2 placeholders" in repr(spikes)
    assert_array_equal(spikes.bin(0.02).counts[0, :, 0], np.ones(499))


def rows_by_epoch(order):
    """Three epochs of twenty trials of a second, with times, units, epochs and trials."""
    rows = np.array(
        [
            (time, unit, epoch, trial)
            for epoch in (1, 2, 3)
            for trial in range(1, 21)
            for unit in (1, 2)
            for time in poisson(6, 1, [epoch, trial, unit])
        ]
    )
    return rows[np.lexsort(rows.T[order][::-1])]


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *((name, [2, 3, 1, 0]) for name in ("epoch", "day", "condition", "Abschnitt")),
        ("Abschnitt", [1, 3, 2, 0]),
        ("epoch", [0]),
        ("direction", [1, 3, 0]),
    ],
)
def test_trial_numbers_that_restart_are_kept_apart(tmp_path, name, order):
    rows, path = rows_by_epoch(order), tmp_path / "t.txt"
    np.savetxt(path, rows, "%.8g", header=f"time unit {name} trial", comments="")
    for options in ({}, {"trial_column": "trial"}, {"time_column": 0, "unit_column": 1}):
        with pytest.raises(ValueError, match=r"restart.*trial_column="):
            jn.read_spikes(path, trial_window=(0, 1), **options)
    data = jn.read_spikes(path, trial_column=[name, "trial"], trial_window=(0, 1)).bin(1.0)
    expected = np.histogramdd(rows[:, [2, 3, 1]], (3, 20, 2))[0].reshape(60, 1, 2)
    assert_array_equal(data.counts, expected)
    assert_array_equal(data.select_trials(**{name: 2, "trial": 7}).counts[0], expected[26])


def test_trials_with_no_header_go_by_position(tmp_path):
    np.savetxt(path := tmp_path / "t.dat", rows := rows_by_epoch([2, 3, 1, 0]))
    options = {"format": "table", "time_column": 0, "unit_column": 1}
    for more in ({}, {"trial_column": 3, "trial_window": (0, 1)}, {"trial_column": [2, 3]}):
        with pytest.raises(ValueError, match=r"restart.*trial_window="):
            jn.read_spikes(path, **options, **more)
    data = jn.read_spikes(path, **options, trial_column=[2, 3], trial_window=(0, 1)).bin(0.1)
    assert (data.shape, data.counts.sum()) == ((60, 10, 2), len(rows))


@pytest.mark.parametrize("restarts", [False, True])
def test_labels_that_take_turns_in_time_are_no_restart(tmp_path, restarts):
    times = poisson(8, 100)
    rows = np.c_[times % 2 if restarts else times, times // 2, times % 2 > 1, times // 2 % 3]
    np.savetxt(path := tmp_path / "t.txt", rows, header="time trial epoch condition", comments="")
    spikes = jn.read_spikes(path, **{"trial_window": (0, 2)} if restarts else {})
    assert spikes.num_spikes == len(times)
    assert not restarts or spikes.tables["trials"]["condition"][:4].tolist() == [0, 1, 2, 0]


def test_times_on_a_coarse_grid_name_no_suspects():
    trains = [np.round(poisson(5, 600, seed) / 0.02) * 0.02 for seed in range(5)]
    summary = jn.spikes(trains).summary()
    assert not len(summary.suspects) and np.isnan(summary["refractory_violations"]).all()
    assert_allclose(summary["rate"], 5, rtol=0.1)


def test_labels_of_units_and_blanks_between_trials_are_harmless(tmp_path):
    rows = [
        f"{time},{unit},{['FS', 'RS'][unit % 2]},{int(time) if time % 1 < 0.7 else ''}"
        for unit in range(4)
        for time in poisson(10, 30, unit)
    ]
    (path := tmp_path / "t.csv").write_text("\n".join(["time,unit,cell_type,trial", *rows, ""]))
    assert jn.read_spikes(path).num_spikes == len(rows)
    with pytest.raises(ValueError, match="spikes have no trial"):
        jn.read_spikes(path, trial_window=(0, 1))


def test_trials_that_were_left_out_of_a_table_are_not_silent_ones(tmp_path):
    rows = [(time, trial) for trial in (1, 2, 4, 5) for time in poisson(40, 1, trial)]
    np.savetxt(path := tmp_path / "t.txt", rows, header="time trial", comments="")
    spikes = jn.read_spikes(path, trial_window=(0, 1))
    assert spikes.tables["trials"]["trial"].tolist() == [1, 2, 4, 5]


def test_placeholders_are_dropped_beside_a_real_negative_time():
    with pytest.warns(UserWarning, match="3 spike times.*placeholders"):
        spikes = jn.spikes([[-1000, -1000, -1000, 500], [-2, 300]], time_unit="ms")
    assert np.concatenate(spikes.times).tolist() == [0.5, -0.002, 0.3]
