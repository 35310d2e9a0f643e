import jax
import numpy as np
import pytest
from scipy import interpolate

import jaxneuro as jn

BASES = [
    jn.RaisedCosine(5, (-1, 2)),
    jn.RaisedCosine(5, (-1, 2), stretch=20),
    jn.BSpline(6, (-1, 2)),
    jn.Cyclic(5, period=3),
]


@pytest.mark.parametrize("degree", range(5))
def test_splines_match_scipy(degree):
    values = np.linspace(-1, 2, 38)
    knots = np.pad(np.linspace(-1, 2, 8 - degree), degree, mode="edge")
    expected = interpolate.BSpline.design_matrix(values, knots, degree).toarray()
    np.testing.assert_allclose(jn.BSpline(7, (-1, 2), degree)(values), expected, atol=1e-12)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_cyclic_is_a_periodic_spline(size):
    degrees = np.linspace(-400, 800, 51)
    weights = np.random.default_rng(0).normal(size=size)
    wrapped = weights[np.arange(-1, size + 2) % size]
    spline = interpolate.BSpline(np.arange(-3, size + 4) * 360 / size, wrapped, 3, "periodic")
    np.testing.assert_allclose(jn.Cyclic(size, 360)(degrees) @ weights, spline(degrees), atol=1e-12)


@pytest.mark.parametrize(("stretch", "peaks"), [(0, [1, 2.75, 4.5, 6.25, 8]), (7, [1, 2, 4, 8])])
def test_raised_cosines_peak_evenly_or_geometrically(stretch, peaks):
    size = len(peaks)
    expected = np.eye(size) + (np.eye(size, k=1) + np.eye(size, k=-1)) / 2
    np.testing.assert_allclose(jn.RaisedCosine(size, (1, 8), stretch)(peaks), expected, atol=1e-12)


@pytest.mark.parametrize("basis", BASES[:3], ids=repr)
def test_functions_are_constant_beyond_the_bounds(basis):
    np.testing.assert_array_equal(basis([-50, 70]), basis([-1, 2]))


@pytest.mark.parametrize("basis", BASES, ids=repr)
def test_a_value_means_the_same_in_any_company(basis):
    values = np.array([[0.3, np.nan], [-9, 1.5]])
    assert basis(values).shape == (2, 2, basis.num_functions)
    np.testing.assert_array_equal(basis(values)[0, 0], basis(0.3))
    assert np.isnan(basis(values)[0, 1]).all()


@pytest.mark.parametrize("basis", BASES, ids=repr)
def test_traced_values_and_slopes(basis):
    values = np.array([-1, -0.4, 0, 0.7, 1.9, 5])
    traced, slopes = jax.jit(lambda x: jax.jvp(basis, (x,), (x * 0 + 1,)))(values)
    np.testing.assert_allclose(traced, basis(values), atol=1e-5)
    np.testing.assert_allclose(slopes, (basis(values + 1e-8) - basis(values)) / 1e-8, atol=1e-4)


def test_bases_are_hashable_by_value():
    same = {jn.BSpline(5, [0, 1]), jn.BSpline(5, np.array([0.0, 1.0]))}
    assert len(same) == 1
    assert jn.RaisedCosine(5, (0, 1)) not in same


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.RaisedCosine(2.5, (0, 1)), "whole number"),
        (lambda: jn.RaisedCosine(5, (1, 1)), "low < high"),
        (lambda: jn.RaisedCosine(5, 0.1), "low < high"),
        (lambda: jn.RaisedCosine(5, (0, 1), stretch=-1), "stretch"),
        (lambda: jn.BSpline(3, (0, 1)), "at least 4"),
        (lambda: jn.Cyclic(5, period=0), "period"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
