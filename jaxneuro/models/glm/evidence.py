"""The Laplace evidence: log p(data) ≈ log p(data, mode) + the log volume of the peak.

The bias, and any direction that a prior leaves free, has a flat prior of unit density.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.data.trials import Trials
from jaxneuro.models.glm.params import GLMParams, coefficients_of
from jaxneuro.models.glm.placement import PlacedPriors
from jaxneuro.models.glm.priors import Ridge, Smooth
from jaxneuro.models.glm.structure import GLMStructure
from jaxneuro.regression.identification import curvature_in, frame_of
from jaxneuro.regression.objective import Regression
from jaxneuro.regression.uncertainty import Laplace


def log_evidences(model: GLMStructure, params: GLMParams, data: Trials) -> Float[Array, " neuron"]:
    problem = model.regression(data, params)
    problem, points = (
        replace(problem, design=problem.design.stored()),
        coefficients_of(params, problem),
    )
    gaussian = _gaussian_part(problem, model.history is not None)

    def log_occam_factor(inputs: tuple[Array, Array]) -> Array:
        laplace = Laplace(problem, *inputs)
        weights, total = problem.split(laplace.point)[0], laplace.log_volume()
        if problem.prior is not None:
            total += problem.prior(weights, laplace.neuron)
        if gaussian is not None:
            total -= _log_integral(gaussian, laplace)
        return total

    factors = jax.lax.map(jax.checkpoint(log_occam_factor), (points, problem.neurons))
    return problem.log_likelihoods(points) + jnp.where(problem.silent, 0, factors)


def _log_integral(gaussian: PlacedPriors, laplace: Laplace) -> Array:
    """A product of Gaussian densities is not normalised, even where each of them is."""
    neuron, free = laplace.neuron, laplace.movable[:-1]
    zeros = jnp.zeros(len(free))

    def form_in(basis: Array) -> Array:
        return curvature_in(basis * free[:, None], lambda weights: gaussian(weights, neuron), zeros)

    frame = frame_of(form_in, zeros)
    return gaussian(zeros, neuron) + frame.in_units(laplace.units[:-1]).log_volume(
        form_in(frame.basis)
    )


def _gaussian_part(problem: Regression, has_own_history: bool) -> PlacedPriors | None:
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
    taken = [*placed.ranges, *(held if has_own_history else [])]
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
