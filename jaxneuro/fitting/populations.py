"""Population-based training (Jaderberg et al. 2017): a search that tunes models as they train.

Members start with random hyperparameters and train side by side. After each round, the worst
quarter by validation score take over the weights of members of the best quarter (exploit), with
those members' hyperparameters perturbed (explore).
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxneuro.data.checks import check_size, warn
from jaxneuro.data.trials import Trials
from jaxneuro.fitting.driver import as_key, problem_of
from jaxneuro.fitting.interactive import Run
from jaxneuro.fitting.lanes import Lanes, layout_of, with_settings
from jaxneuro.fitting.loop import Carry, Constants
from jaxneuro.fitting.restarts import ranking_objectives
from jaxneuro.fitting.sharding import Devices, choosing_devices
from jaxneuro.models.ensemble import Ensemble
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import as_float, is_transformed
from jaxneuro.solvers.result import ConvergenceWarning, Fit, Status
from jaxneuro.solvers.stochastic_gradient import StochasticGradient

_LARGEST_CHANGE = 1.5


class Population(eqx.Module):
    """The result of `jn.fit_population`.

    Attributes:
        model: What the members share.
        fits: Each member's best weights, on a leading axis. Objectives are on validation data.
        settings: The hyperparameters with which each member ran each round.
        scores: The validation score of its weights at the end of that round.
        parents: The member whose weights it began that round with.
    """

    model: Model
    fits: Fit
    settings: dict[str, Float[Array, "round member"]]
    scores: Float[Array, "round member"]
    parents: Int[Array, "round member"]

    def best(self) -> tuple[Model, Fit]:
        """The best member: its model, with its last hyperparameters, and its fit."""
        winner = ranking_objectives(self.fits).argmax()
        settings = {name: values[-1, winner] for name, values in self.settings.items()}
        fit = jax.tree.map(lambda leaf: leaf[winner], self.fits)
        return with_settings(self.model, settings), fit

    def ensemble(self, size: int | None = None) -> tuple[Ensemble, Any]:
        """A model and parameters that average the best members, by default a quarter of all."""
        size = max(self.scores.shape[1] // 4, 2) if size is None else size
        check_size("size", size)
        objectives = np.asarray(ranking_objectives(self.fits))
        chosen = np.argsort(-objectives)[: min(size, max(np.isfinite(objectives).sum(), 1))]
        return Ensemble(self.model), jax.tree.map(lambda leaf: leaf[chosen], self.fits.params)

    def __repr__(self) -> str:
        rounds, size = self.scores.shape
        return f"Population({size} members, {rounds} rounds, best {self.best()[1]!r})"


@choosing_devices
def fit_population(
    model: Model,
    data: Trials,
    *,
    key: PRNGKeyArray | None = None,
    size: int = 32,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    num_rounds: int = 8,
    batch_size: int | None = None,
    devices: Devices | None = None,
    progress: bool | None = None,
) -> Population:
    """Train many copies of an LFADS in one program, and tune their hyperparameters meanwhile.

    Args:
        model: The first member starts with its hyperparameters, and the others at random.
        size: The number of members.
        ranges: `(low, high)` for each hyperparameter to vary, on a log scale. By default, the
            solver's `search_ranges`.
        num_rounds: The schedule is cut into this many. 1 gives a plain random search.
        batch_size, devices: As in `jn.fit_restarts`. Other arguments are those of `jn.fit`.
    """
    check_size("size", size)
    check_size("num_rounds", num_rounds)
    problem, key = problem_of(model, data, None, None, None, True, False), as_key(key)
    if is_transformed(problem, key):
        raise TypeError(
            "fit_population compiles its own rounds. Call it outside jit, vmap or grad."
        )
    ranges = _checked_ranges(model, ranges)
    random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    lows, highs = np.log(list(ranges.values())).T
    logs = random.uniform(lows, highs, (size, len(ranges)))
    values = np.vstack([[getattr(model, name) for name in ranges], np.exp(logs[1:])])

    def settings_of(values: np.ndarray) -> dict[str, Array]:
        return {name: as_float(values[..., column]) for column, name in enumerate(ranges)}

    lanes = Lanes(problem, layout_of(problem, batch_size, devices), settings_of(values))
    ends = np.linspace(0, problem.max_steps + 1, num_rounds + 1)[1:].round()
    history = [(values, np.arange(size))]
    scores: list[np.ndarray] = []
    with Run(lanes, jax.random.split(key, size), progress, f" × {size}") as run:
        for end in ends:
            while run.running and run.num_tried < end:
                run.take_chunk(end)
            if not run.running:
                break
            latest = np.asarray(_scores(run.lanes, run.constants, run.carry))
            parents = _parents(latest, np.asarray(run.carry.objective), random)
            changes = np.log(_LARGEST_CHANGE) * random.uniform(-1, 1, values.shape)
            explored = np.exp(np.clip(np.log(values[parents].clip(1e-30)) + changes, lows, highs))
            values = np.where((parents != np.arange(size))[:, None], explored, values)
            run.carry = _inherited(run.carry, parents)
            run.lanes = replace(lanes, settings=settings_of(values))
            history.append((values, parents))
            scores.append(latest)
    scores.append(np.asarray(_scores(run.lanes, run.constants, run.carry)))
    all_values, all_parents = map(np.stack, zip(*history, strict=True))
    population = Population(
        model, run.result(), settings_of(all_values), as_float(scores), jnp.asarray(all_parents)
    )
    winner = population.best()[1]
    if run.running:
        message = "The population was interrupted. Each member's best weights so far are kept."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    elif winner.status != Status.CONVERGED:
        warnings.warn(f"Of the best member: {winner.message}", ConvergenceWarning, stacklevel=2)
    for remark in model.remarks(winner.diagnostics):
        warn(remark)
    return population


def _checked_ranges(model: Model, ranges: Mapping | None) -> dict[str, tuple[float, float]]:
    if not isinstance(solver := model.solver, StochasticGradient):
        raise TypeError(
            f"{type(model).__name__} is not judged on validation data as it trains. "
            "Choose its settings with jn.cross_validate."
        )
    ranges = dict(solver.search_ranges if ranges is None else ranges)
    tunable = [name for name, value in vars(model).items() if eqx.is_inexact_array(value)]
    if not ranges or not ranges.keys() <= set(tunable):
        raise ValueError(f"ranges names {list(ranges)}. Choose from {tunable}.")
    for name, bounds in ranges.items():
        if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1] < np.inf:
            raise ValueError(f"ranges[{name!r}] is {bounds}. Give (low, high), both above 0.")
        replace(model, **{name: bounds[1]})  # The model knows its own limits.
    return ranges


def _parents(latest: np.ndarray, best: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Whose weights each member goes on with. The best weights so far are never given up."""
    order, parents = np.argsort(-latest), np.arange(len(latest))  # NaN sorts last.
    number = (len(latest) + 2) // 4
    parents[order[len(order) - number :]] = random.choice(order[: max(number, 1)], number)
    holder = np.nan_to_num(best, nan=-np.inf).argmax()
    parents[holder] = holder
    return parents


@compiled
def _scores(lanes: Lanes, constants: Constants, carry: Carry) -> Float[Array, " member"]:
    def of_member(problem: Any, state: Any) -> Array:
        return problem.solver.validation_score(replace(state, cache=constants.cache), problem.data)

    return lanes.map(of_member, carry.candidate)


@jax.jit
def _inherited(carry: Carry, parents: Int[Array, " member"]) -> Carry:
    return jax.tree.map(lambda leaf: leaf[parents], carry)
