"""L-BFGS on an objective that brings its own coordinates and preconditioner.

An objective may hold an approximate posterior, which it need only refine as far as the gain ahead
warrants. At that posterior's optimum, the gradient with it held is the whole gradient.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import choose, select
from jaxneuro.solvers import lbfgs
from jaxneuro.solvers.line_search import backtrack, has_risen, resolution, scaled
from jaxneuro.solvers.protocol import Info, Solver, State

_CAUTION = 10
_FINISHING_WINDOW, _FINISHING_CAUTION = 2, 3
_POSTERIOR_SHARE = 0.2  # Of the gain ahead, the posterior may fall this far short.


class Evaluation(NamedTuple):
    """An objective at a point.

    Attributes:
        precondition: About the inverse curvature, from a gradient to a change.
        posterior: Where the next evaluation should start.
        shortfall: About how far the posterior was from its optimum, in nats.
    """

    value: Float[Array, ""]
    gradient: PyTree
    precondition: Callable[[PyTree], PyTree]
    posterior: Any = None
    shortfall: Float[Array, ""] | float = 0.0


class Objective(eqx.Module):
    """A function of a *point*, which stands for parameters and moves by a *change*.

    Attributes:
        num_terms: The number of observed entries.
        constant: What its values leave out.
        starts_rough: Whether a search should first maximise a cheaper stand-in.
    """

    num_terms: Float[Array, ""]
    constant: Float[Array, ""]
    starts_rough: bool = eqx.field(static=True, default=False, kw_only=True)

    @abc.abstractmethod
    def point(self, params: Any) -> Any: ...

    @abc.abstractmethod
    def params(self, point: Any) -> Any: ...

    @abc.abstractmethod
    def no_change(self, point: Any) -> PyTree: ...

    @abc.abstractmethod
    def moved(self, point: Any, change: PyTree) -> Any: ...

    @abc.abstractmethod
    def longest_length(self, change: PyTree) -> Float[Array, ""]:
        """How much of this change to try at most."""

    @abc.abstractmethod
    def evaluate(
        self, point: Any, posterior: Any, slack: Float[Array, ""], rough: Any = None
    ) -> Evaluation:
        """The posterior may be left `slack` nats from its optimum. `rough` is for the stand-in."""

    @abc.abstractmethod
    def scoring_step(self, params: Any, posterior: Any) -> tuple[State, Float[Array, ""]]:
        """A differentiable map whose fixed point is the optimum, and the value before it."""


class _Progress(NamedTuple):
    """The search, the point that it will try next, and its last few values, newest first.

    `rough` is True while it climbs the objective's cheaper stand-in, and None if there is none.
    """

    search: lbfgs.Search
    point: Any
    recent: Float[Array, " step"]
    rough: Bool[Array, ""] | None


class QuasiNewton(Solver):
    """For a model whose `state.cache` is an `Objective`. Each step is one evaluation.

    Args:
        history: How many steps L-BFGS remembers.
        window: The remaining gain is taken to be that of this many past steps, within 10 to 10,000
            times what the quadratic model predicts, which sees little of a curved valley.
    """

    history: int = eqx.field(static=True, default=30)
    window: int = eqx.field(static=True, default=20)

    differentiable: ClassVar[bool] = False

    def init(self, state: State, data: Trials) -> _Progress:
        point = state.cache.point(state.params)
        size = len(ravel_pytree(state.cache.no_change(point))[0])
        recent = jnp.full(self.window + 1, -jnp.inf, float)
        rough = jnp.array(True) if state.cache.starts_rough else None
        return _Progress(lbfgs.start_search(point, size, self.history), point, recent, rough)

    def step(
        self, model: Any, state: State, memory: _Progress, data: Trials, tolerance: Float[Array, ""]
    ) -> tuple[State, _Progress, Info]:
        objective, before = state.cache, memory.search
        least = resolution(before.value, objective.num_terms)
        second_look, rough = before.length == 0, memory.rough
        slack = jnp.where(second_look, jnp.minimum(least, 1e-4 * tolerance), before.remaining)
        usual = self.tol * objective.num_terms
        if rough is not None:
            anew = memory.recent[0] == -jnp.inf
            slack = jnp.where(rough | anew, jnp.minimum(before.remaining, usual), slack)
        at = objective.evaluate(memory.point, state.posterior, _POSTERIOR_SHARE * slack, rough)
        gradient, unravel = ravel_pytree(at.gradient)
        search, moved = lbfgs.after_trying(
            before,
            memory.point,
            at.value,
            gradient,
            precondition=lambda gradient: ravel_pytree(at.precondition(unravel(gradient)))[0],
            longest_length=lambda direction: objective.longest_length(unravel(direction)),
            resolution=least,
            least_gain=jnp.maximum(1e-4 * least, 10 * at.shortfall),
        )
        recent = jnp.append(search.value, memory.recent[:-1])
        if rough is not None:
            recent = jnp.where(anew & ~rough, search.value, recent)
        window, caution = self._wariness(rough, tolerance > usual / 2)
        remaining = recent[0] - recent[window]
        remaining = jnp.clip(remaining, caution * search.remaining, 1e4 * search.remaining)

        # A fit ends only on a second look at its best point, if the first left the posterior short.
        looks_again, exact = remaining <= tolerance, second_look | (at.shortfall <= least)
        if rough is not None:  # The first look at the objective itself is such a look.
            hands_over = rough & (remaining <= jnp.maximum(tolerance, usual))
            recent = jnp.where(hands_over, -jnp.inf, recent)
            looks_again, exact, rough = looks_again | hands_over, exact & ~rough, rough ^ hands_over
        search = search._replace(length=jnp.where(looks_again, 0, search.length))
        point = objective.moved(search.point, unravel(search.step))
        following = State(objective.params(point), choose(moved, at.posterior, state.posterior))
        remaining = jnp.where(moved & exact, remaining, jnp.inf)
        info = Info(search.value + objective.constant, remaining=remaining, keep=moved)
        return following, _Progress(search, point, recent, rough), info

    def _wariness(self, rough: Array | None, at_usual_tolerance: Array) -> tuple[Any, Any]:
        """The `window`, and the least multiple of the quadratic model's gain that may remain.

        By the time that an objective takes over, its stand-in has crossed the valleys.
        """
        if rough is None:
            return self.window, _CAUTION
        brief = ~rough & at_usual_tolerance
        window = jnp.where(rough, self.window // 2, self.window)
        finishing = min(self.window, _FINISHING_WINDOW), _FINISHING_CAUTION
        return select(brief, finishing, (window, _CAUTION))

    def fixed_point(self, model: Any, state: State, data: Trials) -> tuple[State, Info]:
        fresh = model.resume(state.params, data)
        following, value = fresh.cache.scoring_step(fresh.params, state.posterior)
        return following, Info(value + fresh.cache.constant)


def uphill(objective: Objective, point: Any, at: Evaluation, change: PyTree) -> Any:
    """The point after a change, shortened until it gains. Differentiable, but for that length."""
    change = scaled(change, jnp.minimum(objective.longest_length(change), 1))
    fixed, start, direction, value, gradient, posterior = jax.lax.stop_gradient(
        (objective, point, change, at.value, at.gradient, at.posterior)
    )

    def gains(length: Array) -> Array:
        step = scaled(direction, length)
        tried = fixed.evaluate(fixed.moved(start, step), posterior, jnp.zeros(()))
        before, after, flat = (ravel_pytree(each)[0] for each in (gradient, tried.gradient, step))
        integrated = (before + after) @ flat / 2
        return has_risen(tried.value - value, integrated, resolution(value, fixed.num_terms))

    return objective.moved(point, scaled(change, backtrack(gains, jnp.ones_like(value))))
