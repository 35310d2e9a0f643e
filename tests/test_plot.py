"""Each figure shows the numbers that it was given, in the units that its axes name."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxneuro as jn

BROKEN = r"_$\nonsense{$"
COUNTS = np.array([[[2, 0], [0, 1], [1, 0]], [[0, 0], [4, 0], [9, 9]]])
DATA = jn.trials(
    COUNTS,
    bin_width=0.5,
    lengths=[3, 2],
    unit_ids=[BROKEN, "b"],
    trial_info={"side": [BROKEN, "R"]},
)


@pytest.fixture
def ax():
    """Axes that must end up labelled, and must render with a user's odd names on them."""
    yield (ax := Figure().subplots())
    assert ax.get_xlabel()
    ax.figure.savefig(io.BytesIO(), dpi=20)


def test_raster(ax):
    assert jn.plot.raster(DATA, ax=ax) is ax
    ticks = [segment.mean(0) for segment in ax.collections[0].get_segments()]
    assert_allclose(ticks, [[0.125, 0], [0.375, 0], [0.75, 1], [1.25, 0]])


def test_states(ax):
    jn.plot.states([[0, 0, 1], [1, 0, -1]], DATA, trial=1, ax=ax)
    assert ax.images[0].get_array().tolist() == [[1, 0]] and ax.get_xlim() == (0, 1)


def test_psth_is_in_spikes_per_second_and_skips_padding(ax):
    jn.plot.psth(DATA, np.full(COUNTS.shape, 1.5), ax=ax)
    assert_allclose([line.get_ydata() for line in ax.lines], [[2, 4, 2], [3, 3, 3]])


def test_trajectories_by_condition(ax):
    jn.plot.trajectories(COUNTS * 1.0, DATA, by="side", ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), [[0, 0], [4, 0], [np.nan, np.nan]])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["side R", f"side {BROKEN}"]


def test_counts_against_a_mixture(ax):
    jn.plot.counts(DATA, jn.MixtureParams([[1, 1], [6, 1]], [0.25, 0.75], bin_width=0.5), ax=ax)
    assert_allclose([bar.get_height() for bar in ax.patches], [0.4, 0.2, 0.2, 0, 0.2])
    pmf = stats.poisson.pmf(np.arange(5)[:, None], [0.5, 3]) @ [0.25, 0.75]
    assert_allclose(ax.lines[0].get_ydata(), pmf, rtol=1e-6)


def test_prior_and_posterior(ax):
    jn.plot.prior_and_posterior(jn.GammaPoisson(2.0, 1.0), DATA, ax=ax)
    rates, density = ax.lines[1].get_data()
    assert_allclose(density, stats.gamma.pdf(rates, 2 + 7, scale=1 / (1 + 2.5)), rtol=1e-5)


def test_filters(ax):
    values = np.arange(12.0).reshape(3, 2, 2)
    jn.plot.filters(jn.Curve(np.arange(3), values, values, values - 1, values + 1), neuron=1, ax=ax)
    assert_allclose(ax.lines[2].get_ydata(), values[:, 1, 1])
    assert len(ax.collections) == 2


def test_eigenvalues_are_in_hertz(ax):
    turn = np.exp(0.02 * (2j * np.pi * 3 - 5))
    dynamics = [[turn.real, -turn.imag], [turn.imag, turn.real]]
    jn.plot.eigenvalues(
        jn.PLDSParams(dynamics, np.eye(2), np.eye(2), [0, 0], bin_width=0.02), ax=ax
    )
    assert_allclose(np.sort(ax.lines[-1].get_xydata(), 0), [[-5, -3], [-5, 3]], rtol=1e-4)


def test_traces_end_where_each_restart_did(ax):
    trace = np.array([[-9.0, -5, -5], [-7, -3, -1]])
    jn.plot.traces(jn.Fit(None, trace[:, -1], trace, np.array([1, 2]), np.array([0, 1])), ax=ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[8, 4], [6, 2, 0]]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: jn.plot.raster(DATA, window=(50, 60), ax=ax), "the trial lasts 1.5 s"),
        (lambda ax: jn.plot.psth(DATA, neuron=2, ax=ax), "out of range"),
        (lambda ax: jn.plot.psth(DATA, by="hand", ax=ax), r"trial_info has \['side'\]"),
        (lambda ax: jn.plot.trajectories(COUNTS[:1], DATA, ax=ax), "data has 2 trials"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises(ValueError, match=message):
        draw(Figure().subplots())


def test_padding_in_a_prediction_changes_nothing(ax):
    jn.plot.psth(DATA, np.where(DATA.observed, 1.0, np.nan), ax=ax)
    assert ax.lines[1].get_ydata().tolist() == [2, 2, 2]


@pytest.mark.parametrize("plot", [jn.plot.psth, jn.plot.counts])
def test_a_prediction_for_other_neurons_is_refused(plot):
    with pytest.raises(ValueError, match="expected has shape"):
        plot(DATA, np.ones((2, 3, 5)), ax=Figure().subplots())


def test_float_states_one_latent_and_a_missing_condition(ax):
    jn.plot.states(np.array([[0, 1, 1], [1, 0, np.nan]]), DATA, ax=ax)
    assert len(ax.get_legend().get_texts()) == 2
    jn.plot.trajectories(np.ones((2, 3)), DATA, by=["L", None], dimensions=[0], ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["L", "None"]
