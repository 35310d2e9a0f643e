"""From Gaussian GPFA's latents to expected counts.

Squaring a predicted root is biased at low rates, so counts come from a Poisson regression:

    log rate = weights · E[x] + ½ weights · Cov[x] weights + bias + known effects

Each neuron is regressed on latents inferred without it. Its own noise would otherwise inflate its
weights, and it would be predicted badly whenever it is hidden. A lone neuron has no others, so
each of its bins is regressed on the latent inferred without that bin.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxneuro.data.trials import Trials
from jaxneuro.latents.gaussian_process.inference import Evidence, Latents, posterior_moments
from jaxneuro.latents.gaussian_process.spectrum import spectrum_of
from jaxneuro.latents.readout import Inputs, KnownEffects, Regressors
from jaxneuro.likelihoods.poisson import Poisson
from jaxneuro.models.gpfa.observations import GaussianData
from jaxneuro.models.gpfa.params import GPFAParams
from jaxneuro.regression.optimum import ridge_poisson_regression

_NUM_FOLDS = 4


def with_readout(
    params: GPFAParams, observations: GaussianData, data: Trials, known: Regressors
) -> GPFAParams:
    num_neurons, num_latents = params.loadings.shape
    num_folds = min(_NUM_FOLDS, num_neurons)
    # Fold f holds the neurons f, f + num_folds, and so on. Short folds repeat their last.
    members = np.arange(-(-num_neurons // num_folds) * num_folds).reshape(-1, num_folds).T
    members = np.where(members < num_neurons, members, members - num_folds)
    (entries, observed), lone = data.exposure_factors(), num_neurons == 1

    def of_fold(neurons: Array) -> tuple[Array, Array]:
        visible = jnp.ones(num_neurons).at[neurons].set(float(lone))
        evidence = observations.evidence(params, visible)
        # The one ridge suits the latents, so the known regressors are scaled to keep their own.
        means = jnp.dstack([_regressors(params, evidence, lone), known.features * num_latents**0.5])
        exposure = entries if entries.shape[-1] == 1 else entries[..., neurons]
        arrays = (means, data.counts[..., neurons], exposure * observed[None, None, neurons])
        features, counts, exposure = (array.reshape(-1, array.shape[-1]) for array in arrays)
        # At this precision, the prior variance of a log rate is 1.
        weights, bias = ridge_poisson_regression(
            features, counts, exposure, num_latents, data.bin_width
        )
        precision = observations.mean_precision(evidence)
        return weights, bias - _half_variance(weights[:, :num_latents], params, precision)

    by_fold = jax.lax.map(of_fold, jnp.asarray(members))
    weights, bias = (jax.lax.collapse(a.swapaxes(0, 1), 0, 2)[:num_neurons] for a in by_fold)
    weights, of_known = jnp.split(weights, [num_latents], 1)
    effects = (
        known.with_weights(KnownEffects(), of_known * num_latents**0.5) if len(known) else None
    )
    return replace(params, readout_weights=weights, readout_bias=bias, readout_effects=effects)


def expected_values(
    params: GPFAParams, evidence: Evidence, inputs: Inputs, real_valued: bool
) -> Float[Array, "trial time neuron"]:
    """Expected counts or, for real values fitted without a readout, the expected values."""
    lone = params.num_neurons == 1 and params.readout_weights is not None
    means = _regressors(params, evidence, lone)
    precisions = evidence.precision[None]
    if evidence.precision.ndim > 2:  # Each trial has its own mean precision.
        precisions = (
            evidence.precision.sum(1) / jnp.maximum(evidence.in_trial.sum(1), 1)[:, None, None]
        )
    weights = params.loadings if params.readout_weights is None else params.readout_weights
    half_variance = jax.vmap(lambda p: _half_variance(weights, params, p))(precisions)[:, None]

    if params.readout_bias is not None:
        predictor = means @ weights.T + half_variance + params.readout_bias[None, None]
        if params.readout_effects is not None:
            predictor += params.readout_effects.known_effects(inputs)
        return Poisson(bin_width=params.bin_width).mean(predictor)
    assert params.noise is not None
    roots = params.predictor(means, inputs)
    return roots if real_valued else roots**2 + 2 * half_variance + params.noise[None, None]


def _regressors(params: GPFAParams, evidence: Evidence, lone: bool) -> Latents:
    """Posterior means. For a lone neuron, each bin's own evidence is divided out again."""
    _, means, squares = posterior_moments(params.timescales_in_bins, evidence)
    if not lone:
        return means
    if evidence.precision.ndim > 2:
        precision, variance = evidence.precision[..., 0], squares[..., 0] - means**2
    else:  # The variance is the same in all bins but those near an end.
        precision, used = evidence.precision[None], evidence.in_trial[..., None]
        variance = (squares.sum() - (used * means**2).sum()) / used.sum()
    return (means - variance * evidence.shifts) / jnp.maximum(1 - variance * precision, 1e-3)


def _half_variance(weights: Array, params: GPFAParams, precision: Array) -> Float[Array, " neuron"]:
    """Half the posterior variance of each neuron's predictor, far from the ends of a trial."""
    explained = spectrum_of(params.timescales_in_bins, precision).explained()
    return ((weights - weights @ explained) * weights).sum(1) / 2
