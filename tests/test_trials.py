import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxneuro as jn

COUNTS = np.random.default_rng(0).poisson(2.0, (4, 6, 3))


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(assert_array_equal, first, second)


def changed(values, index, value):
    values = np.array(values, float)
    values[index] = value
    return values


@pytest.mark.parametrize(
    ("counts", "shape"),
    [
        (COUNTS[0, :, 0], (1, 6, 1)),
        (COUNTS[0], (1, 6, 3)),
        (COUNTS[0].tolist(), (1, 6, 3)),
        (COUNTS, (4, 6, 3)),
        (list(COUNTS), (4, 6, 3)),
        (list(COUNTS[..., 0]), (4, 6, 1)),
        (jnp.asarray(COUNTS), (4, 6, 3)),
    ],
)
def test_complete_counts_have_three_axes_and_no_other_leaf(counts, shape):
    data = jn.trials(counts)
    assert_array_equal(data.counts, np.reshape(counts, shape))
    assert data.observed.shape == shape and data.observed.all()
    assert len(jax.tree.leaves(data)) == 1


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.float16])
def test_small_types_equal_int64(dtype):
    counts = np.minimum(COUNTS, 1)
    assert_same(
        jn.trials(counts.astype(dtype), observed=COUNTS < 4), jn.trials(counts, observed=COUNTS < 4)
    )


@pytest.mark.parametrize("fill", [np.nan, np.inf, 1e6, -0.5])
def test_padding_may_hold_anything(fill):
    lengths, rng = np.array([1, 7, 50]), np.random.default_rng(1)
    arrays = {
        "counts": rng.poisson(2.0, (3, 50, 2)),
        "inputs": rng.normal(size=(3, 50, 4)),
        "exposure": rng.uniform(0.5, 1, (3, 50, 1)),
    }
    padding = np.arange(50) >= lengths[:, None]
    data = jn.trials(lengths=lengths, **{k: changed(v, padding, fill) for k, v in arrays.items()})
    lists = {k: [v[trial, :n] for trial, n in enumerate(lengths)] for k, v in arrays.items()}
    assert_same(data, jn.trials(**lists))
    assert data.mask is None and data.num_observed == 2 * 58
    assert_array_equal(data.in_trial, ~padding)


@pytest.mark.parametrize(
    ("index", "mask_shape"),
    [
        ((1, 2, 0), (4, 6, 3)),
        ((1, 2), (4, 6, 3)),
        (1, (4, 6, 3)),
        (np.s_[:2, :, 1], (4, 6, 3)),
        (np.s_[..., 1], (3,)),
    ],
)
def test_every_way_to_say_missing_gives_the_same_data(index, mask_shape):
    observed = changed(np.ones(COUNTS.shape), index, 0).astype(bool)
    data = jn.trials(changed(COUNTS, index, np.nan))
    assert_same(data, jn.trials(changed(COUNTS, index, -1e6), observed=observed))
    assert_same(data, jn.trials(np.ma.array(COUNTS, mask=~observed)))
    assert_same(data, jn.trials(COUNTS * observed, exposure=observed))
    assert_array_equal(data.counts, COUNTS * observed)
    assert_array_equal(data.observed, observed)
    assert data.mask.shape == mask_shape and data.ragged_lengths is None
    assert data.num_observed == observed.sum()


def test_exposure_takes_its_most_compact_form():
    assert jn.trials(COUNTS, exposure=np.ones(COUNTS.shape)).partial_exposure is None
    data = jn.trials(COUNTS, exposure=np.full(COUNTS.shape, 0.6))
    assert data.mask is None and data.partial_exposure.shape == (4, 6, 1)
    data = jn.trials(COUNTS, exposure=[0.5, 1, 0.25], observed=[True, False, True])
    assert_array_equal(data.exposure, np.broadcast_to([0.5, 0, 0.25], COUNTS.shape))


def test_data_is_immutable_and_shares_no_memory():
    counts, ids = COUNTS.astype(np.float32), np.array([6, 191, 206])
    data = jn.trials(counts, unit_ids=ids)
    counts[:], ids[:] = 0, 0
    assert_array_equal(data.counts, COUNTS)
    assert_array_equal(data.unit_ids, [6, 191, 206])
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.bin_width = 2.0


@pytest.fixture
def labelled():
    return jn.trials(
        changed(COUNTS, (2, 0, 2), np.nan),
        bin_width=0.5,
        lengths=[6, 5, 4, 3],
        exposure=[0.25, 0.5, 1],
        inputs=COUNTS[..., :2],
        unit_ids=[6, 191, 206],
        unit_info={"area": list("xyz")},
        trial_info={"name": list("abcd")},
        start_times=[0, 10, 20, 30],
    )


@pytest.mark.parametrize(
    "index", [2, -1, slice(1, 3), [3, 0], jnp.array([2, 2]), np.arange(4) % 2 == 0]
)
def test_indexing_keeps_everything_in_step(labelled, index):
    rows, data = np.arange(4)[index].reshape(-1), labelled[index]
    for name in ("counts", "observed", "exposure", "inputs", "lengths", "times"):
        assert_array_equal(getattr(data, name), getattr(labelled, name)[rows])
    assert list(data.trial_info["name"]) == ["abcd"[row] for row in rows]


def test_selecting_and_hiding_units(labelled):
    data = labelled.select_units([2, 0])
    assert_array_equal(data.counts, labelled.counts[..., [2, 0]])
    assert_array_equal(data.exposure, labelled.exposure[..., [2, 0]])
    assert list(data.unit_ids) == [206, 6] and list(data.unit_info["area"]) == ["z", "x"]
    hidden = labelled.hide_units(np.array([False, True, False]))
    assert not hidden.counts[..., 1].any() and not hidden.observed[..., 1].any()
    assert_same(hidden.select_units([2, 0]), data)
    for units, message in [([191], "out of range"), ([1, 1], "repeated"), ([], "no neurons")]:
        with pytest.raises(ValueError, match=message):
            labelled.select_units(units)


def test_labels_neither_recompile_nor_go_stale():
    traces = []

    @jax.jit
    def identity(data):
        traces.append(data.unit_ids)
        return data

    for day in range(3):
        data = jn.trials(COUNTS + day, observed=day < COUNTS, unit_ids=np.arange(3) + day)
        assert identity(data).unit_ids is None
    assert traces == [None]


def test_bin_width_is_static_and_the_same_in_float32():
    def structure(bin_width):
        return jax.tree.structure(jn.trials(COUNTS, bin_width=bin_width))

    assert structure(0.02) == structure(np.float32(0.02)) == structure(jnp.asarray(0.02))
    assert structure(0.02) != structure(0.05)


def test_gradients_reach_counts_and_inputs_but_not_padding():
    lengths = np.array([6, 5, 4, 1])
    padding = np.arange(6) >= lengths[:, None]

    def total(counts, inputs):
        data = jn.trials(counts, lengths=lengths, inputs=inputs)
        return (data.counts**2).sum() + (data.inputs**2).sum()

    values = jnp.asarray(changed(COUNTS, padding, np.nan))
    for gradient in jax.jit(jax.grad(total, (0, 1)))(values, values):
        assert_allclose(gradient, 2 * changed(COUNTS, padding, 0))


@pytest.mark.parametrize(("shape", "kind"), [((3,), (3,)), ((4, 6, 1), (4, 6, 3))])
def test_a_traced_mask_takes_its_kind_from_its_shape(shape, kind):
    data = jax.jit(lambda observed: jn.trials(COUNTS, observed=observed))(np.ones(shape, bool))
    assert data.mask.shape == kind


@pytest.mark.parametrize("traced", ["counts", "lengths", "observed", "exposure", "inputs"])
def test_any_one_argument_may_be_traced(traced):
    arguments = {
        "counts": COUNTS * [1, 0, 1],
        "lengths": np.array([6, 5, 4, 3]),
        "observed": COUNTS < 4,
        "exposure": np.array([0.5, 0, 1]),
        "inputs": COUNTS / 2,
    }
    eager = jn.trials(**arguments)
    jitted = jax.jit(lambda value: jn.trials(**arguments | {traced: value}))(arguments[traced])
    for name in ("counts", "observed", "exposure", "inputs", "num_observed"):
        assert_array_equal(getattr(jitted, name), getattr(eager, name))


def test_inputs_may_be_nan_only_where_nothing_was_observed():
    inputs = changed(COUNTS, (1, 2), np.nan)
    filled = np.where(np.isnan(inputs), np.nanmean(inputs, (0, 1)), inputs)
    assert_array_equal(jn.trials(inputs, inputs=inputs).inputs, np.float32(filled))
    with pytest.raises(ValueError, match="inputs is nan at trial 1, bin 2, feature 0"):
        jn.trials(COUNTS).with_inputs(inputs)


def test_inputs_take_the_leading_axes_of_counts():
    assert jn.trials(COUNTS[0], inputs=np.ones(6)).inputs.shape == (1, 6, 1)
    assert jn.trials(COUNTS, inputs=np.ones((4, 6))).inputs.shape == (4, 6, 1)
    assert jn.trials(COUNTS, inputs=np.ones((6, 2))).inputs.shape == (4, 6, 2)


def test_real_values_need_asking_for():
    assert_allclose(jn.trials(COUNTS - 0.5, real_valued=True).counts, COUNTS - 0.5)


def test_a_matrix_of_units_by_time_looks_transposed():
    with pytest.warns(UserWarning, match="looks transposed"):
        jn.trials(np.ones((20, 1000)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": changed(COUNTS, (1, 2, 0), -1)}, "trial 1, bin 2, neuron 0"),
        ({"counts": changed(COUNTS, (3, 0, 1), 0.5)}, "trial 3, bin 0, neuron 1.*real_valued"),
        ({"counts": changed(COUNTS, (0, 5, 2), np.inf)}, "inf at trial 0, bin 5, neuron 2"),
        ({"counts": []}, "no trials"),
        ({"counts": COUNTS[:0]}, "no trials"),
        ({"counts": COUNTS[None]}, "counts has shape"),
        ({"counts": [COUNTS[0], COUNTS[1, :, :2]]}, "in trial 1"),
        ({"counts": ["a"]}, "real numbers"),
        ({"bin_width": -1}, "bin_width"),
        ({"bin_width": None}, "bin_width"),
        ({"bin_width": [0.1, 0.2]}, "bin_width"),
        ({"lengths": [6, 7, 6, 6]}, "lengths is 7 at trial 1"),
        ({"lengths": [6]}, "lengths has 1"),
        ({"observed": np.ones((4, 6), bool)}, "observed has shape"),
        ({"observed": 0.5}, "exposure="),
        ({"exposure": -0.1}, "from 0 to 1"),
        ({"exposure": 20.0}, "from 0 to 1"),
        ({"exposure": 0.0}, "can hold no spike"),
        ({"inputs": np.ones((4, 5, 2))}, "inputs has shape"),
        ({"unit_ids": [1]}, "unit_ids needs 3"),
    ],
)
def test_bad_input_names_the_argument_and_the_place(options, message):
    with pytest.raises(ValueError, match=message):
        jn.trials(**{"counts": COUNTS} | options)


def test_transposed_trials_are_noticed():
    with pytest.warns(UserWarning, match="looks transposed"):
        jn.trials([np.ones((20, 1000))] * 5)
