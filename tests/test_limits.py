"""Sizes that would end in a bare memory error are refused by name."""

import numpy as np
import pytest

import jaxneuro as jn

SIGNAL = np.zeros(400_000)
DATA = jn.trials(SIGNAL, bin_width=0.001)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.design(DATA, {"x": jn.Filter(SIGNAL, (0, 300))}), "300,001 lags"),
        (lambda: jn.design(DATA, {"x": jn.Filter(SIGNAL, (0, 6))}), "400,000 × 6,001"),
        (lambda: jn.spike_triggered_average(DATA.with_inputs(SIGNAL), lags=(0, 6)), "6,001"),
        (lambda: jn.fit(jn.GLM(history=jn.BSpline(4, (0, 300))), DATA), "300,001 lags"),
        (lambda: jn.GLM(history=10**6), "lags is 1,000,000"),
        (lambda: jn.fit(jn.GLM(coupling=30), jn.trials(np.ones((999, 999)))), "is 29,970"),
        (lambda: jn.spikes(np.arange(1e5), np.arange(10**5)).summary(), "100,000 is above"),
        (lambda: jn.fit(jn.GammaPoisson(), DATA, max_steps=10**9), "is 1,000,000,000, above"),
        (lambda: jn.LFADS(num_steps=10**9), "num_steps is 1,000,000,000"),
        (lambda: jn.PoissonHMM(10**6), "num_states is 1,000,000"),
        (lambda: jn.fit_restarts(jn.GammaPoisson(), DATA, num_restarts=10**9), "num_restarts is"),
        (
            lambda: jn.fit_restarts(jn.GammaPoisson(), DATA, num_restarts=999, max_steps=10**7),
            "999 × 10,000,000",
        ),
    ],
)
def test_a_size_past_its_limit_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "values", [1e9 + np.arange(9.0), 1e-25 * np.arange(9), 1e25 * np.arange(9)]
)
def test_real_values_that_float32_cannot_hold_are_refused(values):
    with pytest.raises(ValueError, match="float32 cannot resolve"):
        jn.trials(values, real_valued=True)
