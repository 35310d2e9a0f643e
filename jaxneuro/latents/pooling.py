"""A cheaper E-step, in which all trials share one posterior covariance.

That covariance comes from the sites' precision, averaged over trials. A pass then costs latents ×
neurons for each bin, and not latents² × neurons. The ELBO is a looser bound, and favours loadings
that are too small where trials differ, so it serves only to bring a fit near its end.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxneuro.latents.sites import ByTrial, Emissions, Guess, Pass, Series, Sites, Smoother
from jaxneuro.numerics import stacks
from jaxneuro.numerics.densities import positive, safe_divide
from jaxneuro.numerics.tracing import select, unfilled

_MOST_PASSES = 10


class _Means(NamedTuple):
    """Shifts, the means that they lead to, and the ELBO's gradient in those means."""

    shift: Series
    mean: Series
    gradient: Series


class _Climb(NamedTuple):
    moments: Any
    shortfall: Array
    kept: _Means
    length: ByTrial
    num_passes: Array


def pooled_e_step(
    smoother: Smoother, emissions: Emissions, guess: Guess, tolerance: Array
) -> tuple[Pass, Array]:
    """The last pass, and about how many nats its means fall short.

    The covariance is set once, which leaves each trial a concave problem of its own. Its mean moves
    along covariance × gradient, by a length that the last step's change in slope decides.
    """
    mean, variance = guess.mean(), guess._replace(spread=guess.spread[..., :1]).variance()
    gradient, precision = emissions.derivatives(mean, variance)
    precision = precision.mean(-1, keepdims=True)
    # From nothing, a whole step would overshoot in any trial that fires far more than the others.
    shift = jnp.where(guess.blank, 0, emissions.shift(gradient, precision, mean))
    precision = emissions.on_latents(precision)
    curvature = positive(2 * stacks.packed_diagonal(precision))

    def take_pass(before: _Climb) -> _Climb:
        kept, first = before.kept, before.num_passes == 0
        # A search that runs out of passes ends on the best means, not on a step that overshot.
        length = before.length * (before.num_passes + 1 < _MOST_PASSES)
        shift = kept.shift + length[None, None] * kept.gradient
        result = emissions.run(smoother, sites := Sites(precision, shift))
        mean = result.moments.mean
        tried = _Means(shift, mean, emissions.slope(sites, result))
        slope, later = (
            (place.gradient * (mean - kept.mean)).sum((0, 1)) for place in (kept, tried)
        )
        best = jnp.clip(safe_divide(slope, slope - later, 1.0), 0.1, 2)
        return _Climb(
            result.moments,
            (tried.gradient**2 / curvature).sum(),
            select((first | (slope + later >= 0))[None, None], tried, kept),
            jnp.where(first, 0.8, jnp.minimum(best * before.length, 1)),
            before.num_passes + 1,
        )

    def unfinished(search: _Climb) -> Array:
        short = (search.shortfall > tolerance) & (search.num_passes < _MOST_PASSES)
        return (search.num_passes == 0) | short

    blank, zeros = unfilled(lambda: smoother(precision, shift)), 0 * shift
    start = _Climb(blank, zeros[0, 0, 0], _Means(shift, zeros, zeros), zeros[0, 0], jnp.array(0))
    found = jax.lax.while_loop(unfinished, take_pass, start)
    return emissions.at(found.moments), found.shortfall
