"""The default PLDS fit: L-BFGS on the bound, with one or two passes over the sites at each try.

The posterior is at its optimum, so the slope with it held is the slope of the maximised bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxneuro.models.plds.bound import Change, Training, evaluate, no_change, whitened
from jaxneuro.models.plds.information import fisher_scoring
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.models.plds.sites import settle
from jaxneuro.models.protocol import Info, State
from jaxneuro.numerics.tracing import select
from jaxneuro.solvers import lbfgs

_MEMORY = 30
_SITE_SHARE = 0.2  # Of the gain ahead, the sites may fall this far short.
_WINDOW = 20


class History(NamedTuple):
    """The search, and the objectives of the last few steps, newest first."""

    search: lbfgs.Search
    recent: Float[Array, " step"]

    def noting(self, objective: Float[Array, ""]) -> "History":
        return self._replace(recent=jnp.append(objective, self.recent[:-1]))

    @property
    def remaining(self) -> Float[Array, ""]:
        """In a curved valley the quadratic model sees little of it, and recent gains say more."""
        predicted = self.search.remaining
        return jnp.clip(self.recent[0] - self.recent[-1], 10 * predicted, 1e4 * predicted)


def start_history(params: PLDSParams) -> History:
    search = lbfgs.start_search(params, len(ravel_pytree(no_change(params))[0]), _MEMORY)
    return History(search, jnp.full(_WINDOW + 1, -jnp.inf, float))


def try_step(state: State, tolerance: Array) -> tuple[State, Info]:
    """Evaluate the parameters of this state, and propose the next to try."""
    params, search, training = state.params, state.optimizer.search, state.cache
    size = abs(search.value) + (training.observations.exposure > 0).sum()
    resolution = 3 * jnp.finfo(size.dtype).eps * size
    model = whitened(params, training.observations, at_mode=False)
    slack = jnp.where(
        search.length == 0, jnp.minimum(resolution, 1e-4 * tolerance), search.remaining
    )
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
    exact = (settled.mismatch.sum() <= resolution) | (state.optimizer.search.length == 0)
    history = History(search, state.optimizer.recent).noting(search.value)
    info = Info(
        search.value, remaining=jnp.where(moved & exact, history.remaining, jnp.inf), keep=moved
    )
    # A fit ends only on a second look at its best point, if the first left the sites unsettled.
    length = jnp.where(history.remaining <= tolerance, 0, search.length)
    length, following = _within_prior(search, unravel(search.direction), training, length)
    history = history._replace(search=search._replace(length=length))
    sites = select(moved, settled.following, state.posterior)
    return State(following, sites, history, training), info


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
