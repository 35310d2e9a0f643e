"""Times and signals as quantities, Neo, pynapple and pandas hold them."""

import warnings
from datetime import timedelta

import neo
import numpy as np
import pandas as pd
import pytest
import quantities as pq
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxneuro as jn

with warnings.catch_warnings(action="ignore"):
    import pynapple as nap

RNG = np.random.default_rng(0)
TRAINS = {unit: np.sort(RNG.uniform(0, 20, 200)) for unit in (6, 191, 206)}
SPIKES, EVENTS = jn.spikes(TRAINS, obs_intervals=[(0, 20)]), np.array([2.0, 7.5, 12.0])


def assert_same(actual, desired):
    assert actual.bin_width == desired.bin_width
    for name in ("counts", "exposure", "times", "recording_times"):
        assert_allclose(getattr(actual, name), getattr(desired, name), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "timed",
    [
        lambda seconds: np.multiply(seconds, 1000) * pq.ms,
        lambda seconds: np.divide(seconds, 60) * pq.min,
        lambda seconds: np.multiply(seconds, 1e6).round().astype("m8[us]"),
    ],
)
def test_every_argument_that_is_a_time_takes_a_unit(timed):
    def results(t):
        table = {"start_time": t(EVENTS), "stop_time": t(EVENTS + 2), "go": t(EVENTS + 1)}
        spikes = jn.spikes(
            {unit: t(times.round(5)) for unit, times in TRAINS.items()},
            tables={"trials": table},
            obs_intervals=[(t(0.0), t(20.0))],
            invalid_times=t([[3, 3.25]]),
        )
        aligned = spikes.bin(t(0.02), align="go", window=(t(-0.2), t(0.6)))
        whole = spikes.bin(t(0.02), start=t(1.0), stop=t(19.0))
        features = {
            "cue": jn.Events(t(EVENTS + 1.1), t([0, 0.06])),
            "late": jn.Covariate(aligned.counts, lag=t(0.04)),
            "past": jn.Filter(aligned.counts, jn.BSpline(4, (t(0.0), t(0.2)))),
        }
        clock = np.arange(0, 20, 0.1)
        return (
            aligned.window(t(0.0), t(0.4)).rebin(t(0.1)),
            spikes.bin(t(0.02), align=t(EVENTS), window=t([0, 1.0])),
            jn.split(whole, test_fraction=0.25, block_duration=t(1.5))[1],
            jn.trials(np.ones((3, 5, 1)), bin_width=t(0.02), start_times=t(EVENTS)),
            jn.design(aligned, features)[1].inputs,
            jn.resample(np.sin(clock), t(clock), aligned, max_gap=t(0.15)),
            jn.decode(whole.counts, np.sin(whole.times), whole, lags=t([0.1])).weights,
            jn.plot.raster(aligned, window=t([0, 0.2]), ax=Figure().subplots()).get_xlim(),
            jn.GammaPoisson(rate=t(0.5)).rate,
        )

    for actual, desired in zip(results(timed), results(lambda s: s), strict=True):
        if isinstance(actual, jn.Trials):
            assert_same(actual, desired)
        else:
            assert_allclose(actual, desired, atol=1e-6)


@pytest.mark.slow
def test_the_blocks_of_a_glm_take_a_unit():
    data = SPIKES.bin(0.1).with_inputs(RNG.normal(size=200))
    model, params = jn.GLM(), jn.fit(jn.GLM(), data).params
    found = [model.infer(params, data, block_duration=d) for d in (2000 * pq.ms, 2.0)]
    assert_array_equal(*(each.robust_covariance for each in found))


def test_other_quantities_are_refused():
    with pytest.raises(ValueError, match="window is in mV"):
        SPIKES.bin(0.02, align=EVENTS, window=[0, 1] * pq.mV)
    with pytest.raises(ValueError, match="bin_width is in Hz"):
        SPIKES.bin(50 * pq.Hz)
    assert jn.spikes([30, 60], sample_rate=30 * pq.kHz).times[0].tolist() == [0.001, 0.002]
    assert SPIKES.bin(timedelta(milliseconds=9)).bin_width == 0.009


def test_events_and_epochs_of_other_libraries():
    expected = SPIKES.bin(0.1, align=EVENTS, window=(0, 1))
    event = neo.Event(EVENTS * 1000 * pq.ms, labels=np.array(list("aba")))
    for align in (nap.Ts(EVENTS), nap.Tsd(EVENTS, np.ones(3)), pd.Series(EVENTS, [4, 5, 6]), event):
        assert_same(data := SPIKES.bin(0.1, align=align, window=(0, 1)), expected)
        if not isinstance(align, pd.Series):
            inputs = jn.design(data, {"x": jn.Events(align, (0, 0))}, standardize=False)[1].inputs
            assert_array_equal(inputs[..., 0], np.eye(10)[[0, 0, 0]])
    assert len(data.select_trials(label="a")) == 2
    epoch = neo.Epoch(
        EVENTS[:2] * pq.s, durations=[1000, 1000] * pq.ms, labels=np.array(["l", "r"])
    )
    data = SPIKES.bin(0.1, table=epoch)
    assert_array_equal(data.counts, expected.counts[:2])
    assert data.trial_info["label"].tolist() == ["l", "r"]


def test_events_are_binned_as_spikes_are():
    times = (np.arange(1, 29) * 0.02).astype(np.float32)
    data = jn.spikes(times).bin(0.02, start=0, stop=0.6)
    design = jn.design(data, {"x": jn.Events(times, (0, 0))}, standardize=False)
    assert_array_equal(design[1].inputs, data.counts)


def test_a_series_of_trains_and_a_ragged_column_of_events():
    table = {"start_time": EVENTS, "stop_time": EVENTS + 2, "licks": [[2.5, 3.0], [], [13.0]]}
    for rows in (table, pd.DataFrame(table, index=[7, 8, 9])):
        spikes = jn.spikes(pd.Series(TRAINS), tables={"trials": rows})
        assert spikes.unit_ids.tolist() == [6, 191, 206]
        data = spikes.bin(0.5)
        for licks in (data.trial_info["licks"], rows["licks"]):
            inputs = jn.design(data, {"x": jn.Events(licks, (0, 0))}, standardize=False)[1].inputs
            assert inputs[..., 0].tolist() == [[0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 1, 0]]
        with pytest.warns(UserWarning, match="1 have no finite event"):
            data = spikes.bin(0.1, align="licks", window=(0, 1))
        assert_same(data, SPIKES.bin(0.1, align=[2.5, 3, 13], window=(0, 1)))


def block_of(orders, start=lambda trial: 0):
    block = neo.Block()
    for trial, names in enumerate(orders):
        block.segments.append(segment := neo.Segment())
        for name in names:
            times = start(trial) + 0.25 + 0.1 * trial + 0.01 * np.arange(" abc".index(name))
            span = {"t_start": start(trial), "t_stop": start(trial) + 1}
            segment.spiketrains.append(neo.SpikeTrain(times, units="s", name=name, **span))
    return block


def test_neo_trains_are_matched_by_name():
    block = block_of(["abc", "cab", "ba"])
    for given in (block, [block], block.segments):
        data = jn.spikes(given).bin(1.0)
        assert data.unit_ids.tolist() == list("abc")
        assert data.counts[:, 0].tolist() == [[1, 2, 3], [1, 2, 3], [1, 2, 0]]
        assert not data.observed[2, 0, 2]


def test_events_may_count_within_each_segment():
    spikes, cues = jn.spikes(block_of(["ab"] * 3)), [0.25, 0.35, 0.45]
    laid = spikes.tables["trials"]["start_time"] + cues
    for align in (cues, laid, [neo.Event([1000 * cue] * pq.ms) for cue in cues]):
        data = spikes.bin(0.05, align=align, window=(-0.05, 0.05))
        assert data.counts.tolist() == [[[0, 0], [1, 2]]] * 3
    more = jn.spikes(block_of(["ab"] * 4))
    with pytest.warns(UserWarning, match="1 have their event outside"):
        late = more.bin(0.05, align=[*cues, 1.3], window=(-0.05, 0.05))
    assert_array_equal(late.counts, data.counts)
    with pytest.raises(ValueError, match="one for each of the 4"):
        more.bin(0.05, align=cues, window=(0, 0.05))
    with pytest.raises(ValueError, match="later than the first trial"):
        jn.spikes(block_of(["ab"] * 3, lambda n: 5 * n)).bin(0.05, align=cues, window=(0, 0.1))


@pytest.fixture
def group():
    trains = {unit: nap.Ts(times) for unit, times in TRAINS.items()}
    return nap.TsGroup(trains, nap.IntervalSet(0, 20), metadata={"area": list("abc")})


def test_a_restricted_train_keeps_its_epochs():
    train = nap.Ts(TRAINS[6]).restrict(nap.IntervalSet([0, 15], [5, 20]))
    for given in (train, [train], {6: train}):
        assert jn.spikes(given).summary()["rate"][0] == pytest.approx(train.rate)


@pytest.mark.parametrize("width", [0.02, 0.25, 1.0])
def test_touching_intervals_lose_no_bin(group, width):
    with warnings.catch_warnings(action="ignore"):
        trials = nap.IntervalSet(np.arange(20.0), np.arange(20.0) + 1)
    for chosen in (trials, trials[::2]):
        counts = group.count(width, chosen)
        for data in (jn.spikes(group).bin(width, table=chosen), jn.trials(counts)):
            assert_array_equal(data.counts.reshape(-1, 3), counts.values)
            assert data.partial_exposure is None and data.bin_width == width
    assert jn.spikes(group.restrict(trials)).bin(width).partial_exposure is None


def test_counts_come_from_pynapple_and_go_back(group):
    epochs = nap.IntervalSet([1, 9.5], [4.015, 11.5], metadata={"side": ["L", "R"]})
    counts = group.count(0.02, epochs)
    data = jn.trials(counts, inputs=counts.t)
    assert (data.bin_width, data.lengths.tolist()) == (0.02, [151, 100])
    assert (data.unit_ids.tolist(), data.unit_info["area"].tolist()) == ([6, 191, 206], list("abc"))
    assert data.exposure[0, 150, 0] == pytest.approx(0.75)
    assert_allclose(data.inputs[1, :100, 0], data.times[1, :100] + 0.01, rtol=1e-6)
    back = data[::-1].to_pynapple()
    assert_allclose(back.t, counts.t)
    assert_array_equal(back.values, counts.values)
    assert list(back.columns) == [6, 191, 206] and list(back.time_support["side"]) == ["L", "R"]
    assert isinstance(data.to_pynapple(data.counts.sum(-1)), nap.Tsd)
    assert jn.trials(group[6].count(0.02)).shape == (1, 1000, 1)
    with pytest.raises(ValueError, match="one width"):
        jn.trials(counts, bin_width=0.05)
    with pytest.raises(ValueError, match="overlap"):
        SPIKES.bin(0.1, align=[1.0, 1.5], window=(0, 1)).to_pynapple()


def test_series_are_put_on_the_bins():
    clock = np.arange(0, 20, 0.01)
    values, data = np.c_[clock, np.sin(clock)], SPIKES.bin(0.1, align=EVENTS, window=(-0.5, 1))
    expected = jn.resample(values, clock, data)
    signal = neo.AnalogSignal(values, "cm", sampling_rate=100 * pq.Hz)
    for series in (nap.TsdFrame(clock, values), signal):
        assert_allclose(jn.resample(series, data), expected)
        assert_allclose(data.with_inputs(series).inputs, expected, atol=1e-6)
        inputs = jn.design(data, {"x": series}, standardize=False)[1].inputs
        assert_allclose(inputs, expected, atol=1e-6)
    broken = nap.Tsd(clock, clock).restrict(nap.IntervalSet([0, 2.5], [2, 20]))
    assert np.isnan(jn.resample(broken, data, max_gap=1)[0, 5:10]).all()
    noise = RNG.normal(size=data.shape)
    assert_allclose(data.with_inputs(data.to_pynapple(noise)).inputs, noise, atol=1e-6)


def test_an_angle_is_not_averaged_across_its_wrap():
    clock, data, basis = np.arange(0, 20, 0.01), SPIKES.bin(0.1), jn.Cyclic(6)
    series = jn.Tuning(nap.Tsd(clock, 3 * clock % (2 * np.pi)), basis)
    inputs = jn.design(data, {"x": series}, standardize=False)[1].inputs
    assert_allclose(inputs, basis(3 * (data.times + 0.05)), atol=0.01)
