import jax
import numpy as np
import pytest
from cases import assert_close
from scipy import signal, stats

import jaxneuro as jn


def numbered(lengths, **options):
    """Trials whose first neuron counts the bins from 1, so that each bin can be traced."""
    numbers = np.split(1 + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return jn.trials([np.stack([n, n % 3], -1) for n in numbers], **options)


def bin_numbers(data):
    return np.asarray(data.counts[..., 0])[np.asarray(data.in_trial)].astype(int)


def test_the_default_split_takes_one_trial_in_each_five_and_never_changes():
    data = numbered([3] * 43, trial_info={"index": np.arange(43)})
    train, test = jn.split(data, test_fraction=0.2)
    tested = test.trial_info["index"]
    assert tested.tolist() == [2, 8, 11, 15, 24, 25, 32, 39] and (tested // 5).tolist() == list(
        range(8)
    )
    assert train.trial_info["index"].tolist() == np.delete(np.arange(43), tested).tolist()
    assert test.mask is None and test.ragged_lengths is None
    np.testing.assert_array_equal(jn.folds(data, 5)[-1][1].counts, test.counts)


@pytest.mark.parametrize("percent", [1, 10, 29, 50, 57, 99])
def test_the_test_set_has_the_share_asked_for(percent):
    train, test = jn.split(numbered([1] * 100), test_fraction=percent / 100)
    assert (len(train), len(test)) == (100 - percent, percent)


def test_a_key_shuffles_reproducibly_and_keeps_the_order():
    data = numbered([1] * 50)
    first, again, other = (
        bin_numbers(jn.split(data, test_fraction=0.2, key=jax.random.key(seed))[1]).tolist()
        for seed in (0, 0, 1)
    )
    assert first == again == sorted(first) and first != other and len(first) == 10


@pytest.mark.parametrize(
    "lengths", [[5], [1003], [50, 50], [1, 7, 50], [40, 0, 9, 30, 0], [4] * 12]
)
@pytest.mark.parametrize("pad", [False, True])
def test_every_bin_is_tested_once_and_never_trained_on_with_it(lengths, pad):
    everything = list(range(1, sum(lengths) + 1))
    pairs = jn.folds(numbered(lengths), 5, pad=pad)
    assert len(pairs) == 5 and len(pairs[1:3]) == 2
    assert sorted(np.concatenate([bin_numbers(test) for _, test in pairs])) == everything
    for train, test in pairs:
        assert bin_numbers(test).size
        assert sorted([*bin_numbers(train), *bin_numbers(test)]) == everything
        assert train.counts[..., 0].sum() + test.counts[..., 0].sum() == sum(everything)
    if pad:
        assert len({str(jax.tree.map(np.shape, pair)) for pair in pairs}) == 1


@pytest.mark.parametrize("test_fraction", [0.1, 0.2, 0.3, 0.5])
def test_a_recording_is_tested_from_start_to_end(test_fraction):
    _, test = jn.split(numbered([10_007]), test_fraction=test_fraction)
    per_quarter, _ = np.histogram(bin_numbers(test), 4, (0, 10_007))
    np.testing.assert_allclose(per_quarter / (10_007 / 4), test_fraction, atol=0.01)


def test_a_few_trials_are_not_all_tested_at_the_same_moment():
    _, test = jn.split(numbered([60] * 2), test_fraction=0.2)
    moments = (bin_numbers(test) - 1) % 60
    assert len(set(moments)) == len(moments)


def test_blocks_keep_everything_in_step():
    random = np.random.default_rng(0)
    counts = 1 + np.arange(2 * 103 * 2).reshape(2, 103, 2)
    observed = random.random(counts.shape) > [0, 0.3]
    data = jn.trials(
        counts,
        bin_width=0.02,
        lengths=[103, 77],
        observed=observed,
        exposure=random.uniform(0.5, 1, counts.shape),
        inputs=random.normal(size=(2, 103, 3)),
        unit_ids=["a", "b"],
        trial_info={"source": [0, 1]},
        start_times=[1.7e9, 1.7e9 + 60],
    )
    for part in jn.split(data, test_fraction=0.2):
        inside = np.asarray(part.in_trial)
        trial, time = np.divmod((bin_numbers(part) - 1) // 2, 103)
        for name in ("counts", "observed", "exposure", "inputs"):
            ours, source = np.asarray(getattr(part, name)), np.asarray(getattr(data, name))
            np.testing.assert_array_equal(ours[inside], source[trial, time])
            assert not ours[~inside].any()
        np.testing.assert_allclose(part.times[inside], data.times[trial, time], rtol=0, atol=1e-6)
        np.testing.assert_array_equal(np.repeat(part.trial_info["source"], part.lengths), trial)
        assert part.unit_ids.tolist() == ["a", "b"]


def test_block_duration_is_in_seconds():
    train, test = jn.split(numbered([30] * 5, bin_width=0.1), test_fraction=0.2, block_duration=0.3)
    assert (train.shape, test.shape) == ((40, 3, 2), (10, 3, 2))
    assert train.ragged_lengths is None


@pytest.mark.parametrize("lengths", [[103], [40, 23], [3] * 10])
def test_splits_work_under_jit(lengths):
    data, key = numbered(lengths), jax.random.key(0)
    parts = jax.jit(lambda data: jn.split(data, test_fraction=0.2, key=key))(data)
    assert sorted(np.concatenate([bin_numbers(p) for p in parts])) == bin_numbers(data).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: jn.split(data, test_fraction=20), "test_fraction is 20"),
        (lambda data: jn.split(data, test_fraction=0), "test_fraction is 0"),
        (lambda data: jn.split(data, test_fraction=np.nan), "test_fraction is nan"),
        (lambda data: jn.split(data, test_fraction=0.2), "only 3 blocks"),
        (lambda data: jn.split(data, test_fraction=0.5, block_duration=0.1), "bin width"),
        (lambda data: jn.folds(data, 2, block_duration=9), "Shorten block_duration"),
        (lambda data: jn.folds(data, 1), "num_folds is 1"),
        (lambda data: jn.folds(data, 2.5), "num_folds is 2.5"),
    ],
)
def test_impossible_splits_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(numbered([3]))


def overlapping(step):
    spikes = jn.spikes([np.random.default_rng(0).uniform(0, 60, 900)])
    return spikes.bin(0.02, align=np.arange(2, 52, step), window=(-0.5, 1))


@pytest.mark.parametrize(
    "divide",
    [lambda data: jn.split(data, test_fraction=0.2), lambda data: jn.folds(data, 7, pad=True)[1]],
)
def test_overlapping_windows_put_no_test_bin_in_training(divide):
    data = overlapping(0.5)
    with pytest.warns(UserWarning, match="overlap in time"):
        train, test = divide(data)
    trained, tested = (
        {*d.recording_times[np.asarray(d.observed)[..., 0]].round(6)} for d in (train, test)
    )
    assert not trained & tested and trained | tested == {*data.recording_times.ravel().round(6)}
    assert not np.asarray(train.counts)[~np.asarray(train.observed)].any()


def test_windows_that_overlap_almost_wholly_are_refused():
    with pytest.raises(ValueError, match="100% of the training bins"):
        jn.split(overlapping(0.1), test_fraction=0.2)


def test_blocks_of_trials_with_clocks_of_their_own_do_not_overlap():
    train, _ = jn.split(jn.trials(np.ones((2, 600, 1))), test_fraction=0.2)
    assert jn.split(train, test_fraction=0.2)[0].mask is None


def test_padded_folds_keep_one_structure_when_only_some_overlap():
    data = jn.trials(np.ones((10, 4, 1)), start_times=[0, 4, 8, 12, 14, 20, 24, 28, 32, 36])
    with pytest.warns(UserWarning, match="overlap in time"):
        trains = [train for train, _ in jn.folds(data, 5, pad=True)]
    overlaps = [len({12, 14} & {*train.times[:, 0]}) == 1 for train in trains]
    assert any(overlaps) and not all(overlaps)
    assert [int((~train.mask).sum()) for train in trains] == [2 * each for each in overlaps]


def test_decoding_cannot_memorise_overlapping_trials():
    starts, rng = np.arange(0, 200, 2), np.random.default_rng(0)
    bins = starts[:, None] + np.arange(20)
    features, behavior = rng.normal(size=(220, 150))[bins], rng.normal(size=220)[bins]
    decoded = jn.decode(features, behavior, jn.trials(np.ones((100, 20, 1)), start_times=starts))
    assert decoded.r_squared[0] < 0.05 and np.isfinite(decoded.predictions).sum() == 218


def indices(part):
    return np.asarray(part.counts[:, 0, 0], int) - 1


@pytest.mark.parametrize("num_folds", [2, 3, 5, 10])
def test_no_cycle_of_conditions_lines_up_with_a_fold(num_folds):
    for _, test in jn.folds(numbered([1] * 1200), num_folds):
        for period in range(2, 41):
            counts = np.bincount(indices(test) % period, minlength=period)
            # No further from even than shuffling would leave it.
            assert stats.chisquare(counts).pvalue > 1e-4, period
        assert np.ptp(np.bincount(indices(test) % num_folds)) <= 1


def stimuli(conditions):
    rng = np.random.default_rng(0)
    rates = 0.2 * np.exp(rng.normal(0, 0.8, (conditions.max() + 1, 20)))
    return jn.trials(rng.poisson(rates[conditions][:, None], (50, 50, 20)), bin_width=0.02)


@pytest.mark.parametrize("conditions", [np.arange(50) % 5, np.arange(50) % 10, np.arange(50) // 10])
def test_cycled_or_sorted_stimuli_decode_as_well_as_shuffled_ones(conditions):
    data, order = stimuli(conditions), np.random.default_rng(0).permutation(50)
    rates = np.asarray(data.counts).mean(1, keepdims=True).repeat(50, 1)
    values = np.broadcast_to(conditions[:, None] * 3 % 7, (50, 50))
    shuffled = jn.decode(rates[order], values[order], data).r_squared
    assert jn.decode(rates, values, data).r_squared > shuffled - 0.1 > 0.4


def test_cycled_stimuli_cross_validate_as_well_as_shuffled_ones():
    data, order = stimuli(np.arange(50) % 5), np.random.default_rng(0).permutation(50)
    cycled, shuffled = (
        jn.cross_validate(jn.PoissonHMM(5), each, num_restarts=3).mean
        for each in (data, data[order])
    )
    assert cycled > shuffled - 0.03 > 0.2


INFO = {"side": ["left"] * 35 + ["right"] * 15, "day": np.arange(50) // 5, "odd": [np.nan, 1] * 25}


@pytest.mark.parametrize("key", [None, jax.random.key(1)])
@pytest.mark.parametrize("stratify", ["side", ["side", "odd"], np.arange(50) % 7])
def test_each_stratum_gets_its_share_of_every_fold(stratify, key):
    data = numbered([1] * 50, trial_info=INFO)
    names = [stratify] if isinstance(stratify, str) else stratify
    columns = [INFO[name] for name in names] if isinstance(names, list) else [stratify]
    codes = np.unique(np.array(columns, str), axis=1, return_inverse=True)[1].ravel()
    for _, test in jn.folds(data, 5, stratify=stratify, key=key):
        found = np.bincount(codes[indices(test)], minlength=codes.max() + 1)
        assert len(test) == 10 and abs(found - np.bincount(codes) / 5).max() < 1


@pytest.mark.parametrize("how", [{}, {"stratify": "side"}, {"block_duration": 2}])
def test_a_group_is_never_divided(how):
    data = numbered([4] * 50, trial_info=INFO)
    for parts in jn.folds(data, 3, group="day", **how):
        trained, tested = ({*part.trial_info["day"]} for part in parts)
        assert not trained & tested and len(tested) in (3, 4) and len(trained | tested) == 10


def test_decoding_by_group_cannot_recognise_the_day():
    rng, day = np.random.default_rng(0), np.arange(60) % 12
    features = rng.normal(size=(12, 1, 30))[day] + rng.normal(size=(60, 5, 30))
    values, like = (
        rng.normal(size=(12, 1))[day].repeat(5, 1),
        numbered([5] * 60, trial_info={"day": day}),
    )
    assert jn.decode(features, values, like, group="day").r_squared < 0.1
    assert jn.decode(features, values, like).r_squared > 0.5


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"stratify": "sid"}, "has the columns side, day, odd"),
        ({"group": "side"}, "only 2 values"),
        ({"group": "day", "stratify": "odd"}, "changes within a group"),
        ({"group": np.arange(3)}, "each of the 50 trials"),
    ],
)
def test_bad_columns_are_refused(how, message):
    with pytest.raises(ValueError, match=message):
        jn.folds(numbered([1] * 50, trial_info=INFO), 5, **how)


def test_overlapping_windows_are_kept_apart_under_jit_too():
    data = overlapping(0.5)
    with pytest.warns(UserWarning, match="overlap in time"):
        eager = jn.split(data, test_fraction=0.2)
    traced = jax.jit(lambda data: jn.split(data, test_fraction=0.2))(data)
    assert not eager[0].observed.all()
    assert_close(traced, eager)


def test_a_trial_that_is_drawn_twice_is_not_tested_on_its_own_copy():
    data = numbered([2] * 20, start_times=10 * np.arange(20))[np.arange(40) // 2]
    with pytest.warns(UserWarning, match="overlap in time"):
        train, test = jn.split(data, test_fraction=0.2)
    assert not {*bin_numbers(train)} & {*bin_numbers(test)}


def drifting(rng, num_columns, num_bins, memory):
    kept = np.exp(-1 / memory)
    noise = rng.normal(size=(num_bins, num_columns))
    noise[1:] *= np.sqrt(1 - kept**2)
    return signal.lfilter([1], [1, -kept], noise, axis=0)


@pytest.mark.parametrize(("num_trials", "memory"), [(1, 1200), (200, 1200), (1, 150)])
def test_drifting_units_do_not_decode_an_unrelated_slow_signal(num_trials, memory):
    scores = []
    for rng in map(np.random.default_rng, range(5)):
        counts = rng.poisson(0.5 * np.exp(0.3 * drifting(rng, 50, 12000, 2 * memory)))
        counts, values = (
            each.reshape(num_trials, -1, each.shape[-1])
            for each in (counts, drifting(rng, 2, 12000, memory))
        )
        scores.append(jn.decode(counts, values, jn.trials(counts, bin_width=0.05)).r_squared)
    assert np.mean(scores) <= 0


def test_a_slow_signal_that_does_drive_the_units_is_still_decoded():
    rng = np.random.default_rng(0)
    values, gains = drifting(rng, 1, 12000, 1200), 0.1 * drifting(rng, 50, 12000, 2400)
    counts = rng.poisson(0.5 * np.exp(0.3 * values * rng.normal(size=50) + gains))
    assert jn.decode(counts, values, jn.trials(counts, bin_width=0.05)).r_squared > 0.4


@pytest.mark.parametrize("pad", [False, True])
def test_a_slow_input_gathers_the_folds_into_runs_under_jit_too(pad):
    rng, data = np.random.default_rng(0), numbered([1] * 103)
    slow, fast = (data.with_inputs(drifting(rng, 1, 103, each)[:, None]) for each in (30, 1e-3))

    def tested(data):
        return jn.folds(data, 5, pad=pad)[4][1].counts[:20, 0, 0]

    assert (np.diff(tested(slow)) == 1).sum() >= 16
    np.testing.assert_array_equal(tested(fast), tested(data))
    for each in (slow, fast):
        np.testing.assert_array_equal(jax.jit(tested)(each), tested(each))
