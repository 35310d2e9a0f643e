"""Files as people save them. Every table here holds the same eight spikes."""

import warnings
from importlib.resources import files

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

import jaxneuro as jn

UNITS = ["u1", "u2", "u2", "u1", "u1", "u2", "u10", "u1"]
NUMBERS = np.array([int(unit[1:]) for unit in UNITS])
MILLISECONDS = np.array([5, 10, 11, 20, 45, 60, 80, 99])
SECONDS = MILLISECONDS / 1000
COUNTS = [[1, 1, 1, 0, 1], [2, 0, 0, 1, 0], [0, 0, 0, 0, 1]]
POOLED = [np.sum(COUNTS, 0)]


def counts_of(path, **options):
    data = jn.read_spikes(path, **options).bin(0.02, start=0, stop=0.1)
    return np.asarray(data.counts[0]).T


def table(header, row, end="\n"):
    cells = zip(UNITS, NUMBERS, SECONDS, MILLISECONDS, strict=True)
    rows = [
        row.format(
            i=i,
            u=u,
            n=n,
            s=s,
            c=str(s).replace(".", ","),
            ms=ms,
            samples=30 * ms,
            ch=n % 2,
            own=n // 10,
        )
        for i, (u, n, s, ms) in enumerate(cells)
    ]
    return end.join([header, *rows] if header else rows) + end


CLEAN = table("unit,time", "{u},{s}")
TABLES = {
    "clean": (CLEAN, {}),
    "Excel": (("\ufeff" + table("Unit,Time (s)", "{u},{s}", "\r\n") + ",\r\n,\r\n").encode(), {}),
    "UTF-16": (table("unit\ttime", "{u}\t{s}", "\r\n").encode("utf-16"), {}),
    "Windows microseconds": (table("unit,time (µs)", "{u},{ms}000").encode("cp1252"), {}),
    "old Mac": (table("unit,time", "{u},{s}", "\r"), {}),
    "decimal commas": (table("unit;time", "{u};{c}"), {}),
    "quoted decimal commas": (table('"unit","time"', '"{u}","{c}"'), {}),
    "titles": ("Spike times, rat 7\nrate,30000\n\n" + CLEAN, {}),
    "comments": ("# spike times\n" + CLEAN.replace("u10", "# pause\nu10"), {}),
    "milliseconds": (table("spike_time_ms\tcluster_id\tamplitude", "{ms}\t{u}\t4{i}"), {}),
    "a row of units": (table("unit,time\n-,[ms]", "{u},{ms}"), {}),
    "fenced": (f"```csv\n{CLEAN}```\n", {}),
    "camel case": (table("spikeTimeMs,clusterID", "{ms},{n}"), {}),
    "samples": (table("sample_index,unit_id", "{samples},{n}"), {"sample_rate": 30_000}),
    "stated unit": (table("unit,time", "{u},{ms}"), {"time_unit": "ms"}),
    "pandas": (table(",unit,time", "{i},{u},{s}"), {}),
    "R": (table('"unit" "time"', '"{i}" "{u}" {s}'), {}),
    "savetxt": (table("# unit time", "{n:.18e} {s:.18e}"), {}),
    "aligned": (table("unit   time (s)", "{u:>5}   {s}"), {}),
    "spaces and a last comma": (table("unit , time,", " {u} , {s} ,"), {}),
    "no header": (table("", "{s},{n}"), {}),
    "no header, text units": (table("", "{u}\t{s}"), {}),
    "other language": (table("Zelle;Zeit", "{u};{c}"), {}),
    "channels agree": (table("channel,unit,time", "{ch},{n},{s}"), {}),
    "chosen": (table("a,b,c", "{n},{s},{s}"), {"time_column": "b", "unit_column": 0}),
    "SpikeInterface": (
        table("sample_index,unit_index,segment_index", "{samples},{n},0"),
        {"sample_rate": 30_000},
    ),
    "NEST": (table("sender\ttimems", "{n}\t{ms}"), {}),
    "other times": (table("unit,spike_time,tone_time", "{u},{s},0.5"), {}),
    "a measure of time": (table("unit,time,spike_rise_time", "{u},{s},0.{i}"), {}),
    "a measure in ms": (table("unit,spike,width_ms", "{u},{s},0.{i}"), {}),
    "Phy's labels": (table("cluster_id,time,cluster_label", "{n},{s},good"), {}),
    "wide, numbered": ("1,2,10\n.005,.01,.08\n.02,.011\n.045,.06\n.099\n", {"wide": True}),
    "wide, zeros": ("u1,u2,u10\n.005,.01,.08\n.02,.011,0\n.045,.06,0\n.099,0,0\n", {"wide": True}),
    "wide, indexed and padded with -1": (
        "Unnamed: 0,u1,u2,u10\n0,.005,.01,.08\n1,.02,.011,-1\n2,.045,.06,-1\n3,.099,-1,-1\n",
        {"wide": True},
    ),
    "an open quote in a title": ('Probe 2" deep\n"Rat 7\n' + CLEAN, {}),
    "one id spelt two ways": (table("unit,time", "{n},{s}").replace("2,0.06", "2.0 ,0.06"), {}),
    "wide": ("u1,u2,u10\n.005,.01,.08\n.02,.011,\n.045,.06,\n.099,,\n", {"wide": True}),
}


def written(tmp_path, contents, name="spikes.csv"):
    (path := tmp_path / name).write_bytes(
        contents if isinstance(contents, bytes) else contents.encode()
    )
    return path


@pytest.mark.parametrize(("contents", "options"), TABLES.values(), ids=TABLES)
def test_a_table_reads_as_the_clean_one(tmp_path, contents, options):
    path = written(tmp_path, contents)
    assert_array_equal(counts_of(path, **options), COUNTS)
    assert jn.read_spikes(path, **options).unit_ids.tolist() in (["u1", "u2", "u10"], [1, 2, 10])
    if isinstance(contents, str):
        assert_array_equal(counts_of(written(tmp_path, contents.rstrip()), **options), COUNTS)


@pytest.mark.parametrize(
    "contents",
    [
        table("", "{s}"),
        table("Spike times of rat 7\ntime", "{s}"),
        table("time", "{c}"),
        table("# time: 12:00\n# gain: 3", "{s}"),
        table("time,amplitude", "{s},{n}"),
        " ".join(map(str, SECONDS)),
        ", ".join(map(str, SECONDS)),
    ],
)
def test_a_list_of_times_is_one_unit(tmp_path, contents):
    assert_array_equal(counts_of(written(tmp_path, contents, "times.txt")), POOLED)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CLEAN.replace("0.01\n", "0.0l0\n"), "line 3, '0.0l0' is not a number"),
        (CLEAN.replace("0.005", "O.005"), "line 2"),
        ("0.0l0\n0.02\n0.03\n", "line 1"),
        ("Rat 7\n\n" + CLEAN + "Total,eight\n", "line 12"),
        (CLEAN + "Total,0.33\n", "line 10, 'Total' is a summary"),
        (CLEAN.replace("u10", ""), "line 8, the unit is missing"),
        (CLEAN.replace("0.08", "0,08"), "Line 8 has more"),
        (table("unit,time", "{u},{ms}"), "whole numbers.*time_unit=.*sample_rate="),
        (table("unit,time", "{u},{ms}.5"), "implausibly long.*time_unit="),
        (table("unit,sample", "{u},{samples}"), "sample_rate="),
        (table("", "{s},{s}"), "time_column="),
        (table("unit,time,timestamp", "{u},{s},{s}"), "time_column="),
        (table("time,x", "{s},{n}"), "unit_column="),
        (table("unit,cluster,time", "{u},{n},{s}"), "unit_column="),
        (table("tetrode,cluster,time", "{ch},{own},{s}"), r"unit_column=\['tetrode', 'cluster'\]"),
        (table("trial,unit,time", "{ch},{u},{s}"), "restart.*trial_window="),
        ("unit\ttime_ms\nu1\t1,250\nu1\t2,500\n", "line 2.*decimal="),
        (table("channel,sort code,time", "{ch},{own},{s}"), "unit_column="),
        (table("animal,unit,time", "{ch},{own},{s}"), r"unit_column=\['animal', 'unit'\]"),
        (table("group,time", "{n},{s}"), "unit_column="),
        (table("condition,time", "c{ch},{s}"), "unit_column="),
        (table("block,unit,time", "{ch},{u},{s}"), "restart in each block"),
        (table("unit,time,count", "{u},{s},{n}"), "may be bins"),
        (table("unit,time (h)", "{u},{s}"), "hours"),
        (table("unit,time (0.1 ms)", "{u},{ms}0"), "sample_rate="),
        (table("unit,time", "{n},{s}") + "NaN,0.1\n", "line 10, the unit is missing"),
        (table("unit,time", "{n},{s}") + "#4,0.1\n", "line 10, '#4' could be a unit or a comment"),
        ("# unit 1\n0.1\n0.3\n# unit 2\n0.2\n", "start again.*one_clock=True"),
        (table("unit,time,num_spikes", "{u},{s},{n}"), "may be bins"),
        (table("time,neuron1", "{s},{ch}"), "may be bins"),
        (table("ISI (s)", "{s}"), "time_column="),
        (table("", "{c}"), "one number or two.*decimal="),
        (table("time,outcome,note", "{s},hit,{u}"), "unit_column="),
        ("", "no spike times"),
        ("unit,time\n", "no spike times"),
        (b"PK\x03\x04" + bytes(range(256)), "not text"),
    ],
)
def test_a_bad_or_ambiguous_table_names_the_cause(tmp_path, contents, message):
    with pytest.raises(ValueError, match=f"spikes.csv: .*{message}"):
        jn.read_spikes(written(tmp_path, contents))


def test_arguments_settle_ambiguous_tables(tmp_path):
    path = written(tmp_path, table("tetrode,cluster,time", "{ch},{own},{s}"))
    spikes = jn.read_spikes(path, unit_column=["tetrode", "cluster"])
    assert dict(zip(spikes.unit_ids, map(len, spikes.times), strict=True)) == {
        "0/0": 3,
        "0/1": 1,
        "1/0": 4,
    }
    path = written(tmp_path, "unit\ttime_ms\nNA\t1,250\n007\t2,500\n")
    for decimal, times in ((",", [0.0025, 0.00125]), (".", [2.5, 1.25])):
        spikes = jn.read_spikes(path, decimal=decimal)
        assert spikes.unit_ids.tolist() == ["007", "NA"]
        assert_allclose(np.ravel(spikes.times), times)
    path = written(tmp_path, "unit;time_ms\nu1;999,5\nu1;1.000,25\n")
    assert_allclose(jn.read_spikes(path).times[0], [0.9995, 1.00025])
    path = written(tmp_path, "trial,time\n1,0.01\n1,0.07\n3,0.03\n3,0.02\n")
    data = jn.read_spikes(path, trial_window=(0, 0.08)).bin(0.04)
    assert_array_equal(data.counts[..., 0], [[1, 1], [0, 0], [2, 0]])
    assert data.mask is None and data.trial_info["trial"].tolist() == [1, 2, 3]


def long_table(header, row):
    """Forty rows. `tick` is a 30 Hz clock, and `t` rises unevenly to 13.8 s."""
    rows = [
        row.format(
            tick=i / 30, lap=i % 10 / 30, trial=i // 10, k=i * i % 3, on=i % 7 == 0, t=i**1.5 / 17.6
        )
        for i in range(40)
    ]
    return "\n".join([header, *rows]).lstrip()


@pytest.mark.parametrize(
    ("header", "row", "options", "message"),
    [
        ("time,neuron", "{tick:.3f},{k}", {}, "bins.*'neuron'.*wide=False"),
        ("time,unit1,unit2", "{tick},{k},{on:d}", {}, "bins"),
        ("time,unit1,unit2", "{tick},{k},{on:d}", {"time_column": 0}, "bins"),
        ("time,cell_id_3", "{tick},{k}", {}, "bins"),
        ("", "{tick},{k}", {}, "bins"),
        ("time,spike", "{tick},{on}", {"unit_column": False}, "bins"),
        ("time,unit,spikes", "{tick},a,{k}\n{tick},b,0", {}, "bins.*'spikes'"),
        ("trial,time,cell", "{trial},{lap},{k}", {"trial_window": (0, 1)}, "bins"),
        ("time,a,b", "{tick},{k},{t}", {"wide": True}, "not a unit each"),
        ("a,b", "{k},{on:d}", {"wide": True, "time_unit": "ms"}, "as counts do"),
        ("", "{k}", {"time_unit": "ms"}, "as counts do"),
        ("40", "{t}", {}, "40 is out of order"),
        ("stimulus,unit,time", "s{trial},a,{lap}", {}, "restart in each stimulus"),
    ],
)
def test_tables_of_other_things_are_not_read_as_spikes(tmp_path, header, row, options, message):
    with pytest.raises(ValueError, match=message):
        jn.read_spikes(written(tmp_path, long_table(header, row)), **options)


def test_rows_of_units_are_not_read_as_columns(tmp_path):
    np.savetxt(path := tmp_path / "rows.txt", np.outer([0.3, 0.1, 0.2], np.arange(1, 20)))
    with pytest.raises(ValueError, match="Each row rises"):
        jn.read_spikes(path, wide=True)


@pytest.mark.parametrize(
    ("header", "row", "options", "sizes"),
    [
        ("time,neuron1", "{tick},{k}", {"time_column": 0, "unit_column": 1}, [14, 26]),
        ("time,unit", "{tick},{k}", {"unit_column": "unit"}, [14, 26]),
        ("time,unit_id", "{tick},{k}", {}, [14, 26]),
        ("time,unit", "{tick},{k}", {}, [14, 26]),
        ("spike_time,amplitude", "{tick},{k}.5", {}, [40]),
        ("trial,time_ms", "{trial},1{k}", {"trial_window": (0, 0.05)}, [40]),
        ("time,unit", "{tick},u{k}", {}, [14, 26]),
        ("time,unit", "{tick},1\n{tick},2", {}, [40, 40]),
        ("time", "{tick}", {}, [40]),
        ("stimulus,unit,time", "s{trial},a,{lap}", {"one_clock": True}, [40]),
        ("time,neuron", "{tick},{k}", {"wide": False}, [14, 26]),
    ],
)
def test_regular_spikes_stay_readable(tmp_path, header, row, options, sizes):
    spikes = jn.read_spikes(written(tmp_path, long_table(header, row)), **options)
    assert [*map(len, spikes.times)] == sizes


@pytest.mark.parametrize(
    ("header", "row", "whole", "cut", "options"),
    [
        ("unit,time", "{k},{t:.4f}", "1,14.2500", "1,14.2", {}),
        ("unit,time", "{k},{t:.3e}", "1,1.425e+01", "1,1.425e+0", {}),
        ("unit,time", "{k},{t}", "1,13.9", "1,13.", {}),
        ("unit,time", "a,{t}\nb,9{t}", "a,14.25", "a,1", {}),
        ("unit,sample", "{k},{t:.0f}000", "1,15000", "1,150", {"sample_rate": 1000}),
        ("unit,time,amplitude", "{k},{t},{k}", "1,14.25,3", "1,14.2", {}),
        ("time,unit", "{t},u1{k}", "14.25,u11", "14.25,u1", {}),
        ("time,unit\n0.5,1", "{t},1{trial}", "14.25,13", "14.25,1", {}),
        ("", "{t:.3f}", "14.250", "14.2", {}),
        ("a,b", "{t:.3f},{t:.3f}", "14.250,14.250", "14.250,14", {"wide": True}),
    ],
)
def test_a_last_line_that_was_cut_is_refused(tmp_path, header, row, whole, cut, options):
    above = long_table(header, row) + "\n"
    with pytest.raises(ValueError, match=f"Line {len(above.splitlines()) + 1}, the last.*cut"):
        jn.read_spikes(written(tmp_path, above + cut), **options)
    contents = (above + whole, above + whole + "\n", above + cut + "\n")
    bare, ended, vouched = (jn.read_spikes(written(tmp_path, c), **options) for c in contents)
    assert_array_equal(np.concatenate(bare.times), np.concatenate(ended.times))
    assert vouched.num_spikes == ended.num_spikes


def test_a_new_unit_may_start_on_an_unended_last_line(tmp_path):
    spikes = jn.read_spikes(written(tmp_path, long_table("unit,time", "a,{t}") + "\nb,1"))
    assert spikes.times[1].tolist() == [1]


@pytest.mark.parametrize("cell", ["#{n}", "1.{n:02}e+00"])
def test_unusual_ids_stay_apart(tmp_path, cell):
    assert_array_equal(counts_of(written(tmp_path, table("unit,time", cell + ",{s}"))), COUNTS)


@pytest.mark.parametrize(("header", "scale"), [("a (ms),b (ms)", 1e-3), ("MS_a,MS_b", 1)])
def test_a_wide_header_may_name_the_unit_of_time(tmp_path, header, scale):
    spikes = jn.read_spikes(written(tmp_path, header + "\n0.5,1.5\n2.5\n3.5\n4.5\n"), wide=True)
    assert_allclose(np.concatenate(spikes.times) / scale, [0.5, 2.5, 3.5, 4.5, 1.5])


def test_other_columns_about_trials_lose_no_silent_trial(tmp_path):
    path = written(tmp_path, "session,trial,trial_outcome,time\n1,1,hit,0.01\n1,3,miss,0.03\n")
    data = jn.read_spikes(path, trial_window=(0, 0.04)).bin(0.04)
    assert data.counts.ravel().tolist() == [1, 0, 1]


def test_the_grasshopper_needs_its_time_unit():
    path = files("nitime") / "data" / "grasshopper_spike_times1.txt"
    assert jn.read_spikes(path, time_unit="us").bin(0.001).counts.sum() == 929
    for options, bin_width in (({}, 0.02), ({"time_unit": "s"}, 0.02), ({"time_unit": "s"}, 5.0)):
        with pytest.raises(ValueError, match="time_unit="):
            jn.read_spikes(path, **options).bin(bin_width)


@pytest.fixture
def phy(tmp_path):
    np.save(tmp_path / "spike_times.npy", np.append(30 * MILLISECONDS, 7).astype("u8")[:, None])
    np.save(tmp_path / "spike_clusters.npy", np.append(NUMBERS, 4).astype("i4"))
    np.save(tmp_path / "spike_templates.npy", np.zeros(9, "u4"))
    (tmp_path / "cluster_group.tsv").write_text("cluster_id\tgroup\n1\tgood\n2\tmua\n4\tnoise\n")
    (tmp_path / "params.py").write_text(
        "dat_path = 'C:\\Users\\x.bin'\r\n# sample_rate = 1\r\n"
        "sample_rate = 30000.\r\nraise SystemExit"
    )
    return tmp_path


def test_phy_keeps_all_but_noise_and_never_runs_its_params(phy):
    assert_array_equal(counts_of(phy), COUNTS)
    assert jn.read_spikes(phy / "params.py").unit_info["group"].tolist() == [
        "good",
        "mua",
        "unsorted",
    ]
    assert_array_equal(counts_of(phy, groups="good"), COUNTS[:1])
    with pytest.raises(ValueError, match="No cluster is labelled 'fine'"):
        jn.read_spikes(phy, groups="fine")


@pytest.mark.parametrize("name", ["cluster_group.tsv", "cluster_KSLabel.tsv"])
def test_kilosort_labels_are_read_with_a_message(phy, name):
    (phy / "cluster_group.tsv").unlink()
    (phy / name).write_text("cluster_id\tKSLabel\n1\tgood\n2\tmua\n")
    with pytest.warns(UserWarning, match="uncurated"):
        assert_array_equal(counts_of(phy, groups="good"), COUNTS[:1])


@pytest.mark.parametrize("stale", ["1\tnoise\n2\tnoise\n", "\tgood\n1\tnoise\n"])
def test_cluster_info_counts_only_when_it_stands_alone(phy, stale):
    (phy / "cluster_info.tsv").write_text("cluster_id\tgroup\n" + stale)
    assert_array_equal(counts_of(phy), COUNTS)
    assert jn.read_spikes(phy).dropped == {"in 1 units labelled noise": 1}
    (phy / "cluster_group.tsv").write_text("cluster_id\tKSLabel\n1\tgood\n")
    with pytest.warns(UserWarning, match="uncurated"):
        assert_array_equal(counts_of(phy, groups="good"), COUNTS[:1])
    (phy / "cluster_group.tsv").unlink()
    assert 1 not in jn.read_spikes(phy).unit_ids


def test_an_ibl_folder_is_in_seconds_whatever_its_params_say(phy):
    for name in ("spike_times", "spike_clusters"):
        (phy / f"{name}.npy").unlink()
    np.save(phy / "spikes.times.npy", SECONDS)
    np.save(phy / "spikes.clusters.npy", NUMBERS.astype("u4"))
    assert_array_equal(counts_of(phy), COUNTS)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_phy_times_may_be_slightly_negative(phy, dtype):
    np.save(phy / "spike_times.npy", np.append(30 * MILLISECONDS - 180, 7).astype(dtype))
    assert_allclose(jn.read_spikes(phy).times[0], [-0.001, 0.014, 0.039, 0.093])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda phy: (phy / "params.py").unlink(), "no params.py.*sample_rate="),
        (lambda phy: (phy / "params.py").write_text("sample_rate = 30 * 1000"), "sample_rate="),
        (lambda phy: (phy / "spike_times.npy").unlink(), "not a Phy or Kilosort folder"),
        (
            lambda phy: np.save(phy / "spike_clusters.npy", NUMBERS),
            "9 spike times, but clusters for 8",
        ),
        (lambda phy: np.save(phy / "spike_times.npy", np.array([{}])), "never unpickled"),
        (lambda phy: (f := phy / "spike_times.npy").write_bytes(f.read_bytes()[:-9]), "truncated"),
    ],
)
def test_a_bad_phy_folder_names_the_cause(phy, spoil, message):
    spoil(phy)
    with pytest.raises(ValueError, match=message):
        jn.read_spikes(phy)


def cells(arrays):
    return np.fromiter(arrays, object)


TRAINS = [SECONDS[n == NUMBERS] for n in (1, 2, 10)]
MATLAB = {
    "cells": {"anything": cells(TRAINS), "fs": 30000},
    "nested": {"spikes": {"times": cells(TRAINS), "amplitudes": cells(TRAINS)}},
    "struct array": {"units": np.array([(t, 1.0) for t in TRAINS], [("times", "O"), ("x", "O")])},
    "flat": {"spike_times_ms": MILLISECONDS[:, None], "spike_clusters": NUMBERS * 1.0},
    "beside a clock": {"st": SECONDS, "clu": NUMBERS, "time": np.arange(100) / 1000},
    "decoys": {"units": cells(TRAINS), "tone_times": SECONDS, "spike_width": [0.3, 0.5, 0.4]},
    "CellExplorer": {"spikes": {"times": cells(TRAINS), "ts": cells(3e4 * t for t in TRAINS)}},
    "text ids": {"spike_times": SECONDS, "unit": cells(UNITS)},
    "templates too": {"st": SECONDS, "clu": NUMBERS, "spike_templates": NUMBERS % 2},
    "as many trials as units": {"spikes": cells(TRAINS), "nTrials": 3, "unit_ids": [1, 2, 10]},
    "two columns": {"data": np.column_stack([NUMBERS, SECONDS])},
}


@pytest.mark.parametrize("variables", MATLAB.values(), ids=MATLAB)
def test_matlab_layouts(tmp_path, variables):
    savemat(tmp_path / "file.mat", variables)
    assert_array_equal(counts_of(tmp_path / "file.mat"), COUNTS)


def test_ambiguous_or_damaged_matlab_files(tmp_path):
    savemat(path := tmp_path / "file.mat", {"a": SECONDS, "b": NUMBERS})
    with pytest.raises(ValueError, match=r"variable=, of a \(8\), b \(8\)"):
        jn.read_spikes(path)
    assert_array_equal(counts_of(path, variable="a", unit_variable="b"), COUNTS)
    assert_array_equal(counts_of(path, variable="a", unit_variable=False), POOLED)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated"):
        jn.read_spikes(path)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"spikes": cells(TRAINS * 2).reshape(2, 3), "tone": SECONDS}, "grid of cells"),
        ({"trials": {"spike_times": cells(TRAINS)}}, "trials, not units"),
        ({"spikes": cells(TRAINS), "trial_type": [1, 2, 1]}, "trials, not units"),
        ({"spikes": cells(TRAINS), "nTrials": 3}, "trials, not units"),
        ({"spike_times": SECONDS, "spike_clusters": NUMBERS[1:]}, "unit_variable="),
        ({"spikes": {"times": SECONDS}, "clusters": NUMBERS}, "unit_variable="),
        ({"spikes": np.arange(100) % 7 == 0}, "read_counts"),
    ],
)
def test_matlab_layouts_that_would_be_misread(tmp_path, variables, message):
    savemat(tmp_path / "file.mat", variables)
    with pytest.raises(ValueError, match=message):
        jn.read_spikes(tmp_path / "file.mat", time_unit="s")


def test_a_grid_of_cells_is_refused_in_version_7_3(tmp_path):
    with h5py.File(path := tmp_path / "file.mat", "w", userblock_size=512) as file:
        links = [file.create_dataset(f"#refs#/{n}", data=SECONDS + n).ref for n in range(6)]
        file["spikes"] = np.array(links, h5py.ref_dtype).reshape(2, 3)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    with pytest.raises(ValueError, match="grid of cells"):
        jn.read_spikes(path)


@pytest.mark.parametrize("padding", [0, np.nan])
def test_padded_times_are_never_counts(tmp_path, padding):
    matrix = np.array([np.r_[MILLISECONDS[:n], [padding] * (8 - n)] for n in (8, 3, 6)])
    for each in (matrix, matrix.T):
        savemat(path := tmp_path / "file.mat", {"spikes": each})
        spikes = jn.read_spikes(path, time_unit="ms")
        assert_allclose(np.concatenate(spikes.times), np.r_[SECONDS, SECONDS[:3], SECONDS[:6]])
    np.save(tmp_path / "times.npy", np.arange(600) ** 2)
    for each in (path, tmp_path / "times.npy"):
        with pytest.raises(ValueError, match="only rises"):
            jn.read_counts(each, bin_width=0.1)


def test_counts_are_oriented_or_refused(tmp_path):
    counts = np.random.default_rng(0).poisson(1.0, (4, 600, 5))
    np.save(tmp_path / "one.npy", counts[0].T)
    np.savez(tmp_path / "all.npz", spikes=counts.T, speed=np.random.default_rng(0).random((600, 4)))
    savemat(tmp_path / "cells.mat", {"y": cells([counts[0].T, counts[1, :9].T])})
    assert_array_equal(jn.read_counts(tmp_path / "one.npy", bin_width=0.1).counts, counts[:1])
    data = jn.read_counts(tmp_path / "all.npz", bin_width=0.1, axes="units, time, trials")
    assert_array_equal(data.counts, counts)
    ragged = jn.read_counts(tmp_path / "cells.mat", bin_width=0.1, axes=("neuron", "time"))
    assert ragged.lengths.tolist() == [600, 9] and ragged.num_neurons == 5
    np.save(tmp_path / "square.npy", counts[0, :30])
    for name in ("all.npz", "square.npy", "cells.mat"):
        with pytest.raises(ValueError, match=r"orientation is ambiguous.*axes="):
            jn.read_counts(tmp_path / name, bin_width=0.1)


@pytest.mark.parametrize(
    ("name", "options", "num_units", "num_spikes"),
    [
        ("phy_session", {"sample_rate": 20_000}, 27, 223_312),
        ("phy_session", {"sample_rate": 20_000, "groups": "good"}, 19, 203_336),
        ("d533101.cell_metrics.cellinfo.mat", {}, 1, 849),
    ],
)
def test_real_files(recordings, name, options, num_units, num_spikes):
    data = jn.read_spikes(recordings / name, **options).bin(0.1)
    assert (data.num_neurons, data.counts.sum()) == (num_units, num_spikes)


def test_real_files_that_need_a_decision(recordings):
    with pytest.raises(ValueError, match=r"'mua': 1, 'noise': 3"):
        jn.read_spikes(recordings / "phy_no_good_units", sample_rate=20_000, groups="good")
    with pytest.raises(ValueError, match="read_counts"):
        jn.read_spikes(recordings / "m1_stevenson_2011.mat")
    data = jn.read_counts(recordings / "m1_stevenson_2011.mat", bin_width=0.05)
    assert (data.shape, data.counts.sum()) == ((1, 15_536, 171), 2_352_815)


def test_pynapple_objects():
    with warnings.catch_warnings(action="ignore"):
        nap = pytest.importorskip("pynapple")
        trains = {n: nap.Ts(times) for n, times in zip((1, 2, 10), TRAINS, strict=True)}
        group = nap.TsGroup(trains, nap.IntervalSet(0, 0.1), metadata={"area": list("abc")})
    data = jn.spikes(group).bin(0.02)
    assert_array_equal(data.counts[0].T, COUNTS)
    assert (data.unit_ids.tolist(), data.unit_info["area"].tolist()) == ([1, 2, 10], list("abc"))
    epochs = nap.IntervalSet([0, 0.06], [0.04, 0.1], metadata={"side": ["L", "R"]})
    by_trial = jn.spikes(group).bin(0.02, table=epochs)
    assert_array_equal(by_trial.counts[1].T, np.array(COUNTS)[:, 3:])
    assert by_trial.trial_info["side"].tolist() == ["L", "R"]
    assert_array_equal(jn.spikes(trains[1]).times, TRAINS[:1])
    assert jn.spikes(trains).unit_ids.tolist() == [1, 2, 10]
    with pytest.raises(ValueError, match="to_tsgroup"):
        jn.spikes(group.to_tsd())


def test_neo_objects_keep_their_unit_and_their_trials():
    neo = pytest.importorskip("neo")
    trains = [
        neo.SpikeTrain(1000 * times, 100, "ms", name=f"n{n}") for n, times in enumerate(TRAINS)
    ]
    block, segment = neo.Block(), neo.Segment()
    segment.spiketrains.extend(trains)
    block.segments.append(segment)
    for given in (trains, segment, segment.spiketrains, block, [trains, trains]):
        data = jn.spikes(given).bin(0.02)
        assert_array_equal(data.counts[-1].T, COUNTS)
        assert data.unit_ids.tolist() == ["n0", "n1", "n2"] and data.mask is None
    assert len(data) == 2
    assert_allclose(jn.spikes(trains[0]).times, TRAINS[:1])
    flat = jn.spikes(MILLISECONDS * trains[0].units, UNITS).bin(0.02)
    assert_array_equal(flat.counts[0].T, COUNTS)
    assert_allclose(jn.spikes(list(trains[0])).times, TRAINS[:1])
    assert_allclose(jn.spikes([[], trains[1]]).times[1], TRAINS[1])
    with pytest.raises(ValueError, match="units or trials"):
        jn.spikes({"a": trains, "b": trains})
