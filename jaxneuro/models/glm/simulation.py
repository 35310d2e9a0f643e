"""Draw spikes from a GLM, with feedback."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.models.glm.params import GLMParams
from jaxneuro.numerics.tracing import is_traced
from jaxneuro.regression.objective import Regression

# Feedback has run away when it multiplies the intensity this much, to this many spikes in a bin.
_RUNAWAY_GAIN = 1e3
_RUNAWAY_INTENSITY = 100.0


class RunawayError(RuntimeError):
    """A self-exciting model exploded in simulation."""


def simulate(
    problem: Regression, params: GLMParams, like: Trials, key: PRNGKeyArray
) -> Float[Array, "trial time neuron"]:
    """Counts, which are infinite from the bin at which a trial's feedback runs away."""
    likelihood, design = problem.likelihood, problem.design
    log_dispersion = likelihood.log_dispersion(params)
    history, num_inputs = design.history, design.shared.shape[1]
    predictors = design.shared @ params.weights[:num_inputs] + params.bias[None]
    if design.refractory is not None:  # It depends on what is observed, and on no spike.
        weights = params.weights[design.num_shared :].T
        predictors += design.stack(
            lambda chunk: chunk.suppression and chunk.suppression.predictor(weights)
        )
    predictors = predictors.reshape(like.shape)
    if history is None:
        return likelihood.sample(key, likelihood.mean(predictors), like.exposure, log_dispersion)

    coupled, own = jnp.split(params.weights[num_inputs:], [history.num_coupled])

    def feedback(past: Float[Array, "trial lag neuron"]) -> Float[Array, "trial neuron"]:
        total = jnp.zeros_like(past[:, 0])
        if (basis := history.coupling_basis) is not None:
            features = jnp.einsum("bls,lj->bsj", past[:, : len(basis), history.sources], basis)
            total += features.reshape(len(past), -1) @ coupled
        if (basis := history.own_basis) is not None:
            total += (past[:, : len(basis)] * (basis @ own)[None]).sum(1)
        return total

    def is_excessive(predictor: Array, at_rest: Array) -> Array:
        if likelihood.real_valued:
            deviation = jnp.sqrt(likelihood.variance(predictor[None], log_dispersion))[0]
            return abs(predictor - at_rest) > _RUNAWAY_GAIN**2 * deviation
        limit = likelihood.log_intensity(at_rest) + math.log(_RUNAWAY_GAIN)
        return likelihood.log_intensity(predictor) > jnp.maximum(
            limit, math.log(_RUNAWAY_INTENSITY)
        )

    def draw(carry: tuple[Array, Array], inputs: tuple[Array, Array, Array]) -> tuple:
        (past, exploded), (external, exposure, key) = carry, inputs
        predictor = external + feedback(past)
        exploded |= (is_excessive(predictor, external + resting) & (exposure > 0)).any(
            -1, keepdims=True
        )
        means = jnp.where(exploded, 0, likelihood.mean(predictor))
        counts = likelihood.sample(key, means[None], exposure[None], log_dispersion)[0]
        seen = counts * exposure if likelihood.real_valued else counts
        latest = seen + (1 - exposure) * history.mean_counts[None]
        past = jnp.concatenate([latest[:, None], past[:, :-1]], 1)
        return (past, exploded), jnp.where(exploded, jnp.inf, counts)

    shape = (like.num_trials, max(map(len, history.bases)), like.num_neurons)
    before = jnp.broadcast_to(history.mean_counts, shape)
    resting = feedback(before)
    inputs = (
        predictors.swapaxes(0, 1),
        like.exposure.swapaxes(0, 1),
        jax.random.split(key, like.num_bins),
    )
    start = (before, jnp.zeros((like.num_trials, 1), bool))
    return jax.lax.scan(draw, start, inputs)[1].swapaxes(0, 1)


def refuse_runaway(data: Trials) -> None:
    if is_traced(data):
        return
    exploded = np.isinf(np.asarray(data.counts)).any(-1)
    if exploded.any():
        trial, first_bin = np.argwhere(exploded)[0]
        raise RunawayError(
            f"The simulation ran away in {exploded.any(-1).sum()} of {len(data)} trials, first in "
            f"trial {trial} at bin {first_bin}: its own spikes raised a rate over a thousandfold. "
            'Fit with a stronger prior on history and coupling, or with link="softplus".'
        )
