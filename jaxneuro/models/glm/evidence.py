"""The Laplace evidence: log p(data) ≈ log p(data, mode) + the log volume of the peak.

The bias, and any direction that a prior leaves free, has a flat prior of unit density.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.data.trials import Trials
from jaxneuro.models.glm.params import GLMParams
from jaxneuro.models.glm.placement import PlacedPriors
from jaxneuro.models.glm.priors import Ridge, Smooth
from jaxneuro.models.glm.structure import GLMStructure
from jaxneuro.regression.design import Chunk
from jaxneuro.regression.identification import curvature_in, frame_of
from jaxneuro.regression.objective import Regression
from jaxneuro.regression.uncertainty import Laplace


def log_evidences(model: GLMStructure, params: GLMParams, data: Trials) -> Float[Array, " neuron"]:
    problem = model.regression(data, params)
    problem, points = replace(problem, design=problem.design.stored()), params.coefficients()
    gaussian = _gaussian_part(problem)

    def log_likelihoods(chunk: Chunk) -> Array:
        ratios = problem.log_ratios(chunk, problem.neurons)(*problem.entry_inputs(chunk, points))
        reference = jax.lax.stop_gradient(problem.mean_counts)[None]
        return (ratios + problem.family.baseline(chunk.counts, chunk.exposure, reference)).sum(0)

    def log_occam_factor(inputs: tuple[Array, Array]) -> Array:
        laplace = Laplace(problem, *inputs)
        weights, total = problem.split(laplace.point)[0], laplace.log_volume()
        if problem.prior is not None:
            total += problem.prior(weights, laplace.neuron)
        if gaussian is not None:
            total -= _log_integral(gaussian, laplace.neuron, laplace.movable[:-1])
        return total

    factors = jax.lax.map(jax.checkpoint(log_occam_factor), (points, problem.neurons))
    return problem.design.total(log_likelihoods) + jnp.where(problem.silent, 0, factors)


def _log_integral(gaussian: PlacedPriors, neuron: Array, free: Bool[Array, " feature"]) -> Array:
    """A product of Gaussian densities is not normalised, even where each of them is."""
    zeros = jnp.zeros(len(free))

    def form_in(basis: Array) -> Array:
        return curvature_in(basis * free[:, None], lambda weights: gaussian(weights, neuron), zeros)

    frame = frame_of(form_in, zeros)
    return gaussian(zeros, neuron) + frame.log_volume(form_in(frame.basis))


def _gaussian_part(problem: Regression) -> PlacedPriors | None:
    """The `Ridge` and `Smooth` priors. Any other must be normalised as it stands."""
    placed = problem.prior
    if problem.sparsity is not None:
        raise ValueError(
            "A lasso has a kink at zero, so it has no Laplace evidence. Choose its strength with "
            "jn.cross_validate, or use jn.Ridge or jn.Smooth."
        )
    if not isinstance(placed, PlacedPriors):
        return None
    held = [(g.start, g.stop) for g in placed.groups if g.name == "coupling"]
    taken = [*placed.ranges, *(held if problem.free is not None else [])]
    kept = []
    for prior, (start, stop) in zip(placed.priors, placed.ranges, strict=True):
        if isinstance(prior, Ridge | Smooth):
            kept.append((prior, (start, stop)))
        elif sum(start < end and first < stop for first, end in taken) > 1:
            raise ValueError(
                "The evidence cannot normalise a distribution that shares weights with another "
                "prior, or with the self-coupling that history replaces. Give it a group of its "
                "own, or use jn.Ridge and jn.Smooth there."
            )
    if not kept:
        return None
    return replace(placed, priors=[prior for prior, _ in kept], ranges=tuple(r for _, r in kept))
