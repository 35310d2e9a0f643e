"""The spike-triggered average: the mean input at a spike, less the mean input.

With counts y and exposure e, it is Σ y (x − m) / Σ y, where m = Σ e x / Σ e. Whitening multiplies
that by the inverse of the inputs' covariance, Σ e (x − m)(x − m)ᵀ / Σ e.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxneuro.data.checks import check_entries
from jaxneuro.data.trials import Trials
from jaxneuro.features.filtering import filtered
from jaxneuro.features.terms import Filter
from jaxneuro.numerics.densities import safe_divide, safe_sqrt
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.numerics.moments import weighted_mean
from jaxneuro.numerics.programs import compiled


def spike_triggered_average(
    data: Trials, *, lags: tuple[float, float] | None = None, whiten: bool = False
) -> Float[Array, "*lag feature neuron"]:
    """The average of `data.inputs` at each neuron's spikes. A silent neuron gets NaN.

    Args:
        data: Counts with inputs. Each neuron is averaged over its own observed bins.
        lags: (first, last) seconds before the spike, for a leading axis with one entry for each
            bin. Only spikes with all those bins observed, in their own trial, are counted.
        whiten: Undo the inputs' correlations. For Gaussian inputs this estimates the weights of a
            Poisson GLM with the exp link. Directions in which the inputs do not vary get 0.
    """
    if not isinstance(data, Trials) or data.inputs is None:
        raise ValueError("There are no inputs to average. Give data.with_inputs(stimulus).")
    if data.real_valued:
        raise ValueError("The data are real-valued, but a spike-triggered average needs counts.")
    bins, _ = Filter(None, (0, 0) if lags is None else lags).kernels(data.bin_width)
    if max(bins[-1], 0) - min(bins[0], 0) >= data.num_bins:
        raise ValueError(
            f"lags is {lags}, but trials last only {data.num_bins * data.bin_width:g} s. "
            "Give a shorter span, in seconds."
        )
    shape = (*data.inputs.shape, len(bins))
    check_entries("The lagged inputs", shape, "Give a shorter span of lags, or use wider bins.")
    average = _average(data, data.inputs, int(bins[0]), len(bins), whiten)
    return average[0] if lags is None else average


@compiled
def _average(
    data: Trials, inputs: Array, first_lag: int, num_lags: int, whiten: bool
) -> Float[Array, "lag feature neuron"]:
    seen = data.observed.any(-1, keepdims=True).astype(inputs.dtype)
    whole = filtered(seen, np.ones((num_lags, 1)), first_lag)[..., 0] > num_lags - 0.5
    # Centred first, since a large mean would cancel to rounding error below.
    inputs = inputs - weighted_mean(inputs, seen[..., 0])[None, None]
    lagged = filtered(inputs, np.eye(num_lags), first_lag).reshape(*data.shape[:2], -1)
    exposure = data.exposure_factors()[0] * whole
    counts = jnp.where(data.observed & whole, data.counts, 0)

    def mean_under(weights: Array) -> Float[Array, "feature column"]:
        return safe_divide(sum_of_outer_products(lagged, weights), weights.sum((0, 1))[None], 0)

    def precision_under(weights: Float[Array, "trial time"]) -> Float[Array, "feature feature"]:
        centred = lagged - weighted_mean(lagged, weights)[None, None]
        scatter = sum_of_outer_products(centred * weights[..., None], centred)
        # Inverting correlations keeps the features' units out of what counts as singular.
        spread = safe_sqrt(jnp.diag(scatter))
        units = safe_divide(jnp.ones(()), jnp.outer(spread, spread), 0)
        return jnp.linalg.pinv(scatter * units, hermitian=True) * units * weights.sum()

    average = mean_under(counts) - mean_under(exposure)
    if whiten:
        precisions = jax.lax.map(precision_under, jnp.moveaxis(exposure, -1, 0))
        average = (precisions @ average.T[..., None])[..., 0].T
    average = jnp.where(counts.sum((0, 1))[None] > 0, average, jnp.nan)
    return average.reshape(-1, num_lags, data.num_neurons).swapaxes(0, 1)
