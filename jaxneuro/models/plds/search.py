"""The default PLDS fit: L-BFGS on the bound, with one or two passes over the sites at each try.

The posterior is at its optimum, so the slope with it held is the slope of the maximised bound.
"""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxneuro.models.plds.bound import Change, Training, evaluate, no_change, whitened
from jaxneuro.models.plds.information import fisher_scoring
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.models.plds.sites import settle
from jaxneuro.models.protocol import Info, State
from jaxneuro.numerics import lbfgs
from jaxneuro.numerics.tracing import select

_MEMORY = 30
_SITE_SHARE = 0.2  # Of the gain ahead, the sites may fall this far short.
_CAUTION = 10  # In a curved valley, the quadratic model sees only part of what remains.


def start_search(params: PLDSParams) -> lbfgs.Search:
    return lbfgs.start_search(params, len(ravel_pytree(no_change(params))[0]), _MEMORY)


def try_step(state: State, tolerance: Array) -> tuple[State, Info]:
    """Evaluate the parameters of this state, and propose the next to try."""
    params, search, training = state.params, state.optimizer, state.cache
    size = abs(search.value) + (training.observations.exposure > 0).sum()
    resolution = 3 * jnp.finfo(size.dtype).eps * size
    model = whitened(params, training.observations, at_mode=False)
    slack = jnp.where(search.length == 0, jnp.minimum(resolution, tolerance), search.remaining)
    settled = settle(model.smoother, model.emissions, state.posterior, _SITE_SHARE * slack)
    at = evaluate(params, model, settled.result, training)
    value, (gradient, unravel) = settled.merit.sum() + at.log_prior, ravel_pytree(at.slope)
    scoring = fisher_scoring(at, training)

    def longest_length(direction: Array) -> Array:
        """No covariance changes by more than its own size."""
        change = unravel(direction)
        changes = jnp.stack([change.dynamics_noise, change.initial_covariance])
        return 1 / jnp.maximum(((changes @ changes) ** 2).sum((1, 2)).max() ** 0.25, 1)

    search, moved = lbfgs.after_trying(
        search,
        params,
        value,
        gradient,
        precondition=lambda gradient: ravel_pytree(scoring(unravel(gradient)))[0],
        longest_length=longest_length,
        resolution=resolution,
    )
    # A fit ends only on a second look at its best point, if the first left the sites unsettled.
    ending = _CAUTION * search.remaining <= tolerance
    exact = (settled.mismatch.sum() <= resolution) | (state.optimizer.length == 0)
    remaining = jnp.where(moved & exact, _CAUTION * search.remaining, jnp.inf)
    length, following = _within_prior(
        search, unravel(search.direction), training, jnp.where(ending, 0, search.length)
    )
    sites = select(moved, settled.following, state.posterior)
    info = Info(search.value, remaining=remaining, keep=moved)
    return State(following, sites, search._replace(length=length), training), info


def _within_prior(
    search: lbfgs.Search, direction: Change, training: Training, length: Array
) -> tuple[Array, PLDSParams]:
    """Halve a step that the prior alone rules out, which takes no pass over the data."""

    def halve(carry: tuple) -> tuple:
        length = carry[0] / 2
        params = training.moved(search.point, jax.tree.map(lambda leaf: length * leaf, direction))
        return length, params, training.log_prior(params)

    def ruled_out(carry: tuple) -> Array:
        length, _, log_prior = carry
        allowed = 4 * length * search.remaining + 2 * (1 + training.prior.pseudo_counts)
        return ~(log_prior > before - allowed) & (length > 1e-9)

    before, untried = training.log_prior(search.point), jnp.array(-jnp.inf, float)
    return jax.lax.while_loop(ruled_out, halve, (2 * length, search.point, untried))[:2]
