import jax
import numpy as np
import pytest

import jaxneuro as jn


def numbered(lengths, **options):
    """Trials whose first neuron counts the bins from 1, so that each bin can be traced."""
    numbers = np.split(1 + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return jn.trials([np.stack([n, n % 3], -1) for n in numbers], **options)


def bin_numbers(data):
    return np.asarray(data.counts[..., 0])[np.asarray(data.in_trial)].astype(int)


def test_default_split_takes_every_fifth_trial():
    data = numbered([3] * 23, trial_info={"index": np.arange(23)})
    train, test = jn.split(data, test_fraction=0.2)
    assert test.trial_info["index"].tolist() == [4, 9, 14, 19]
    assert train.trial_info["index"].tolist() == [i for i in range(23) if i % 5 != 4]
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
    trained, tested = ({*d.times[np.asarray(d.observed)[..., 0]].round(6)} for d in (train, test))
    assert not trained & tested and trained | tested == {*data.times.ravel().round(6)}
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
    assert [int((~train.mask).sum()) for train in trains] == [0, 0, 0, 2, 2]


def test_decoding_cannot_memorise_overlapping_trials():
    starts, rng = np.arange(0, 200, 2), np.random.default_rng(0)
    bins = starts[:, None] + np.arange(20)
    features, behavior = rng.normal(size=(220, 150))[bins], rng.normal(size=220)[bins]
    decoded = jn.decode(features, behavior, jn.trials(np.ones((100, 20, 1)), start_times=starts))
    assert decoded.r_squared[0] < 0.05 and np.isfinite(decoded.predictions).sum() == 218
