import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxneuro as jn

RATE = 30_000


def histogram(samples, start, width, num_bins):
    """The oracle: integer arithmetic on sample numbers."""
    bins = (np.asarray(samples) - start) // width
    return np.bincount(bins[(bins >= 0) & (bins < num_bins)], minlength=num_bins)


def is_complete(data):
    return data.mask is None and data.partial_exposure is None


def rates(data):
    counts, exposure = np.asarray(data.counts, float), np.asarray(data.exposure, float)
    return counts.sum((0, 1)) / exposure.sum((0, 1)) / data.bin_width


def regular(stop=10.0):
    """One spike in the middle of every 10 ms."""
    return np.arange(0.005, stop, 0.01)


@pytest.mark.parametrize("origin", [0, 3 * 3600, -77, 1_700_000_000])
@pytest.mark.parametrize("as_samples", [False, True])
def test_spikes_on_and_beside_edges_match_integer_arithmetic(origin, as_samples):
    edges = origin * RATE + 30 * np.arange(7, 3000)
    samples = np.concatenate([edges, edges[1::2] - 1, edges[::3] + 1])
    spikes = jn.spikes(samples, sample_rate=RATE) if as_samples else jn.spikes(samples / RATE)
    whole = spikes.bin(0.001)
    assert_array_equal(whole.counts[0, :, 0], histogram(samples, edges[0], 30, len(edges)))
    assert_allclose(whole.times[0, 0], edges[0] / RATE, rtol=0, atol=1e-6)

    events = edges[500:2000:100] + np.arange(15) % 2
    aligned = spikes.bin(0.001, align=events / RATE, window=(-0.1, 0.3))
    assert_array_equal(
        aligned.counts[..., 0], [histogram(samples, event - 3000, 30, 400) for event in events]
    )
    assert is_complete(whole) and is_complete(aligned)


def test_a_clock_that_was_reset_still_bins_exactly():
    times = (3 * 3600 * RATE + 30 * np.arange(2000)) / RATE - 3 * 3600
    assert_array_equal(jn.spikes(times).bin(0.001).counts[0, :, 0], np.ones(2000))


def test_float32_times_mean_their_decimals():
    times = (np.arange(200) * 0.02).astype(np.float32)
    data = jn.spikes(times).bin(np.float32(0.02), table=np.float32([[0.8, 1.5], [2.4, 3.1]]))
    assert_array_equal(data.counts, np.ones((2, 35, 1)))
    assert is_complete(data)


@pytest.mark.parametrize("origin", [0, 10_000, 1.7e9])
def test_a_window_has_the_same_bins_wherever_it_starts(origin):
    events = origin + np.random.default_rng(0).uniform(0, 8, 200)
    spikes = jn.spikes(origin + regular())
    by_window = spikes.bin(0.02, align=events, window=(0.4, 1.4))
    by_table = spikes.bin(0.02, table=np.column_stack([events + 0.4, events + 1.4]))
    for data in (by_window, by_table):
        assert data.shape == (200, 50, 1)
        assert is_complete(data) and data.ragged_lengths is None


def test_trials_drop_a_final_partial_bin():
    spikes = jn.spikes(regular())
    data = spikes.bin(0.02, table=[(0, 0.119), (1, 1.05)])
    assert_array_equal(data.lengths, [5, 2])
    assert_array_equal(data.counts[..., 0], [[2, 2, 2, 2, 2], [2, 2, 0, 0, 0]])
    assert is_complete(data)
    assert spikes.bin(0.02, align=[1.0], window=(0, 0.05)).num_bins == 2


def test_a_whole_recording_keeps_its_partial_bin_without_a_mask():
    spikes = jn.spikes([[0.5, 1.0001], [0.2]], tables={"epochs": [(0, 1.0002)]})
    data = spikes.bin(0.02)
    assert data.mask is None and data.partial_exposure.shape == (1, 51, 1)
    assert_allclose(data.exposure[0, :, 1], [1] * 50 + [0.01], rtol=1e-6)
    assert_allclose(rates(data), np.array([2, 1]) / 1.0002, rtol=1e-6)


@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_a_spike_on_the_last_edge_is_kept(origin):
    times, span = origin + np.array([0.0, 0.3, 1.0]), [(origin, origin + 1)]
    for options, num_bins in [
        ({}, 51),
        ({"obs_intervals": span}, 50),
        ({"tables": {"epochs": span}}, 50),
    ]:
        data = jn.spikes(times, **options).bin(0.02)
        assert data.num_bins == num_bins and is_complete(data)
        assert data.counts.sum() == 3 and data.counts[0, -1, 0] == 1


def test_spans_that_meet_share_no_spike():
    spikes = jn.spikes([0.0, 0.5, 1.0, 1.5])
    assert [spikes.bin(0.1, start=t, stop=t + 1).counts.sum() for t in (0, 1)] == [2, 2]


def test_the_span_comes_from_the_first_source_that_gives_one():
    def span(start=None, stop=None, **options):
        data = jn.spikes([3.25, 4.61], **options).bin(0.5, start=start, stop=stop)
        assert is_complete(data) and data.counts.sum() == 2
        return data.times[0, 0], data.times[0, -1] + 0.5

    epochs = {"epochs": [(1, 7)]}
    assert span(2.5, 5.5, obs_intervals=[(2, 6)], tables=epochs) == (2.5, 5.5)
    assert span(0, 9, tables=epochs) == (0, 9)
    assert span(obs_intervals=[(2, 6)], tables=epochs) == (2, 6)
    assert span(tables=epochs) == (1, 7)
    assert span(tables={"epochs": [(1, 3), (4, 7)]}) == (1, 7)
    assert span(tables={"epochs": [(1, 4)]}) == (3, 5)
    assert span() == (3, 5)
    assert span(start=0.25) == (0.25, 4.75)
    assert span(stop=8) == (3, 8)


def test_a_silent_gap_between_epochs_is_missing():
    data = jn.spikes([0.5, 3.5], tables={"epochs": [(0, 1), (3, 4)]}).bin(1.0)
    assert_array_equal(data.observed[0, :, 0], [True, False, False, True])


def test_a_window_is_missing_outside_the_span():
    spikes = jn.spikes(regular(1.0))
    data = spikes.bin(0.1, align=[0.05, 0.9, 5.0], window=(-0.2, 0.2))
    assert_allclose(data.exposure[..., 0], [[0, 0.5, 1, 1], [1, 1, 1, 0], [0] * 4])
    assert_allclose(rates(data), 100)
    data = spikes.bin(0.1, align=[0.5], window=(-0.2, 0.2), start=0.4, stop=0.6)
    assert_array_equal(data.observed[0, :, 0], [False, True, True, False])


def test_named_tables_are_offered_when_there_are_no_trials():
    spikes = jn.spikes(regular(), tables={"cues": [(1, 2)], "rewards": [(3, 4), (5, 6)]})
    with pytest.warns(UserWarning, match="cues.*rewards") as caught:
        assert spikes.bin(0.1).shape == (1, 100, 1)
    assert caught[0].filename == __file__
    assert spikes.bin(0.1, table="rewards").shape == (2, 10, 1)


def with_cues(cues):
    starts = np.arange(1.0, 5)
    rows = {"start_time": starts, "stop_time": starts + 1, "cue": cues, "name": list("abcd")}
    return jn.spikes(regular(), tables={"trials": rows})


def test_nan_and_stray_events_are_dropped_with_their_labels():
    with pytest.warns(UserWarning, match=r"Dropped 2 of 4.*\(rows 1\).*outside.*\(rows 2\)"):
        data = with_cues([1.5, np.nan, 0.0, 4.25]).bin(0.1, align="cue", window=(-0.1, 0.1))
    assert list(data.trial_info["name"]) == ["a", "d"]
    assert_allclose(data.recording_times[:, 1], [1.5, 4.25])


@pytest.mark.parametrize(
    ("cues", "message"),
    [([0.5, 1.5, 2.5, 3.5], "All 4 events lie outside"), ([1.5, 2, 3, 4.5], "2 of 4.*no event")],
)
def test_doubtful_events_are_kept_and_counted(cues, message):
    with pytest.warns(UserWarning, match=message):
        data = with_cues(cues).bin(0.1, align="cue", window=(0, 0.2))
    assert_array_equal(data.trial_info["align_time"], cues)


def test_a_window_alone_counts_from_each_start_even_of_instants():
    data = jn.spikes(regular()).bin(0.1, table=[(1, 1), (2, 2)], window=(-0.1, 0.1))
    assert_allclose(data.times, [[0.9, 1], [1.9, 2]])


def test_bad_trials_are_named():
    rows = [(0, 1), (np.nan, 2), (3, 3), (5, 4), (6, 6.01), (7, 8)]
    message = r"Dropped 4 of 6.*\(rows 1\).*reversed \(rows 2, 3\).*one bin \(rows 4\)"
    with pytest.warns(UserWarning, match=message):
        data = jn.spikes(regular()).bin(0.1, table=rows)
    assert_array_equal(data.trial_info["start_time"], [0, 7])


def test_every_form_of_unsorted_times_in_overlapping_windows():
    rng = np.random.default_rng(1)
    trains = {6: rng.integers(0, RATE, 5000), 191: [], 206: rng.integers(0, RATE, 70)}
    units, order = np.repeat([6, 206], [5000, 70]), rng.permutation(5070)
    flat = np.concatenate([trains[6], trains[206]]).astype(np.uint64)
    starts = np.array([9000, 3000, 3300, 3000])
    expected = [
        [histogram(np.array(train, int), start, 3000, 4) for train in trains.values()]
        for start in starts
    ]
    for spikes in [
        jn.spikes(trains, sample_rate=RATE),
        jn.spikes(list(trains.values()), list(trains), sample_rate=RATE),
        jn.spikes(flat[order, None], units[order], unit_ids=list(trains), sample_rate=RATE),
    ]:
        data = spikes.bin(0.1, align=starts / RATE, window=(0, 0.4))
        assert_array_equal(data.counts, np.swapaxes(expected, 1, 2))
        assert_array_equal(data.unit_ids, [6, 191, 206])
        assert data.counts.max() > 255 and is_complete(data)


def test_named_units_come_in_natural_order():
    spikes = jn.spikes([0.08, 0.01, 0.02, 0.06], ["u10", "u2", "u1", "u2"])
    data = spikes.bin(0.02, start=0, stop=0.1)
    assert list(data.unit_ids) == ["u1", "u2", "u10"]
    assert_array_equal(data.counts[0].T, [[0, 1, 0, 0, 0], [1, 0, 0, 1, 0], [0, 0, 0, 0, 1]])
    assert repr(spikes) == "Spikes(3 units, 4 spikes, 0.010 to 0.080 s)"


@pytest.mark.parametrize("origin", [0, 10_800])
def test_unrecorded_time_matches_a_count_of_recorded_samples(origin):
    rng = np.random.default_rng(2)
    cuts = np.sort(rng.choice(np.arange(0, 3000, 5), (4, 12)), axis=1).reshape(4, 6, 2)
    samples = np.arange(3000)[:, None, None]
    inside = ((samples >= cuts[..., 0]) & (samples < cuts[..., 1])).any(-1)
    fired = inside[:, :3] & (rng.random((3000, 3)) < 0.3)
    recorded = inside[:, :3] & ~inside[:, 3:]
    spikes = jn.spikes(
        [origin + np.flatnonzero(column) / 1000 for column in fired.T],
        obs_intervals=list(origin + cuts[:3] / 1000),
        invalid_times=origin + cuts[3] / 1000,
    )
    exposure = recorded.reshape(150, 20, 3).mean(1)
    for choice in [{"start": origin, "stop": origin + 3}, {"table": [(origin, origin + 3)]}]:
        data = spikes.bin(0.02, **choice)
        assert_array_equal(data.counts[0], (fired & recorded).reshape(150, 20, 3).sum(1))
        assert_array_equal(data.observed[0], exposure > 0)
        assert_array_equal(data.exposure[0], exposure.astype(np.float32))


def test_blanking_part_of_every_bin_leaves_the_rate():
    starts = np.arange(100) * 0.25
    blanks = np.column_stack([starts + 0.15, starts + 0.25])
    data = jn.spikes(np.arange(0.025, 25, 0.05), invalid_times=blanks).bin(0.25)
    assert data.mask is None
    assert_allclose(data.exposure, 0.6, rtol=1e-6)
    assert_allclose(rates(data), 20, rtol=1e-6)


def test_a_unit_that_was_never_recorded_is_missing_as_a_whole():
    data = jn.spikes([[0.5], []], obs_intervals=[[(0, 1)], []]).bin(0.1)
    assert_array_equal(data.mask, [True, False])


@pytest.mark.parametrize(
    ("times", "options", "message", "totals"),
    [
        ([[0.1], [0.2, 0.3]], {"unit_ids": [4, 4]}, "Duplicate unit ids: 4", [1, 2]),
        ({3: [0.1], 9: [np.nan, 0.2]}, {}, "1 spike times of units 9 are NaN", [1, 1]),
        ([0.1, 2.0], {"obs_intervals": [(0, 1)]}, "1 spike .* outside obs_intervals", [1]),
        ([[0.1], [0.2]], {"obs_intervals": [[(0, 1)], []]}, "Units 1 have no obs", [1, 1]),
        ([0.1, 0.5], {"invalid_times": [(0.4, 0.6), (1, 0)]}, r"reversed rows \(1\)", [1]),
    ],
)
def test_flaws_in_a_recording_are_named(times, options, message, totals):
    with pytest.warns(UserWarning, match=message):
        spikes = jn.spikes(times, **options)
    assert_array_equal(spikes.bin(0.1).counts.sum((0, 1)), totals)


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ([30, 60], {}, "sample_rate="),
        ([30, 60], {"sample_rate": 0}, "sample_rate must be"),
        ([0.1, 0.2], {"units": [1]}, "units has 1 entries"),
        ([0.1, 0.2], {"units": [1, np.nan]}, "spike 1"),
        ([0.1, 0.2], {"units": [1, 2], "unit_ids": [1]}, "units has 2, which"),
        (np.ones((5, 2)), {}, r"shape \(5, 2\)"),
        ({}, {}, "no units"),
        ([0.1], {"tables": {"trials": {"start": [0]}}}, "start_time and stop_time"),
        ([0.1], {"obs_intervals": [[(0, 1)], [(0, 1)]]}, "there are 1 units"),
    ],
)
def test_bad_spikes_are_refused(times, options, message):
    with pytest.raises(ValueError, match=message):
        jn.spikes(times, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bin_width": 0}, "bin_width"),
        ({"bin_width": 2}, "shorter than one bin"),
        ({"table": "rewards"}, "no interval table 'rewards'.*trials"),
        ({"table": [1, 2, 3]}, "pairs"),
        ({"align": "cue"}, "needs window"),
        ({"align": "go", "window": (0, 1)}, "columns are.*cue"),
        ({"align": "cue", "window": (0, 1)}, "no trials to bin: 4 have no finite event"),
        ({"table": "trials", "align": [1.0], "window": (0, 1)}, "needs 4 entries"),
        ({"align": [5000.0], "window": (0, 1)}, "Nothing was recorded"),
        ({"window": (1, 0)}, "window is"),
        ({"start": 2, "stop": 1}, "is empty"),
        ({"stop": np.nan}, "stop must be"),
        ({"start": 0, "stop": 1e30}, "limit of 8 GB"),
        ({"max_bytes": 100}, "max_bytes="),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        with_cues([np.nan] * 4).bin(**{"bin_width": 0.1} | options)


def test_a_recording_without_spikes_needs_a_span():
    assert jn.spikes([[], []]).bin(0.1, start=0, stop=1).shape == (1, 10, 2)
    with pytest.raises(ValueError, match="no spikes"):
        jn.spikes([[], []]).bin(0.1)


@pytest.mark.parametrize("by_unit", [False, True])
def test_the_memory_estimate_bounds_what_is_used(by_unit):
    observed = [[(0, 99.9995 - by_unit * unit / 7)] for unit in range(30)]
    spikes = jn.spikes([regular(90)] * 30, obs_intervals=observed, invalid_times=[(3, 4)])
    tracemalloc.start()
    spikes.bin(0.001)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with pytest.raises(ValueError, match="would need"):
        spikes.bin(0.001, max_bytes=peak)
