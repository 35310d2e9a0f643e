"""K-fold co-smoothing, with one compilation for all folds."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.held_out import held_out_score, hold_out
from jaxneuro.evaluation.scores import check_scorable
from jaxneuro.evaluation.splits import folds
from jaxneuro.fitting.driver import as_key, fit
from jaxneuro.fitting.restarts import best, fit_restarts
from jaxneuro.fitting.result import ConvergenceWarning, Fit, FitError, Status
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.tracing import is_traced


class CrossValidation(NamedTuple):
    """Each fold's co-smoothing score in bits per spike, and the fit behind it.

    A fold that failed or was not finished scores NaN, which makes the mean NaN too.
    """

    scores: Float[Array, " fold"]
    fits: list[Fit]

    @property
    def mean(self) -> Float[Array, ""]:
        return self.scores.mean(-1)

    @property
    def standard_error(self) -> Float[Array, ""]:
        """Of the mean, as though folds were independent, although their training sets overlap."""
        return self.scores.std(-1, ddof=1) / self.scores.shape[-1] ** 0.5


def cross_validate(
    model: Model,
    data: Trials,
    *,
    num_folds: int = 5,
    held_out: Any = None,
    num_restarts: int = 1,
    key: PRNGKeyArray | None = None,
    block_duration: float | None = None,
    **fit_options: Any,
) -> CrossValidation:
    """Fit to all folds but one and co-smooth that one, for each of `jn.folds` in turn.

    Args:
        model: Any model.
        data: Spike counts. A continuous recording is split into blocks.
        num_folds: Folds interleave. They are padded to one shape, so they compile once.
        held_out: As in `jn.co_smoothing`. By default, every fourth neuron, as in `jn.compare`.
        num_restarts: In each fold, the restart with the best training objective is scored.
        key: Starts the fits. The folds do not depend on it, so all models meet the same ones.
        block_duration: As in `jn.split`.
        fit_options: Passed to `jn.fit`, such as `max_steps` and `tol`.
    """
    pairs = folds(data, num_folds, block_duration=block_duration, pad=True)
    for fold, (_, test) in enumerate(pairs):
        check_scorable(hold_out(test, held_out)[1], name=f"The held-out neurons of fold {fold}")
    key = as_key(key)

    scores, fits = [jnp.full((), jnp.nan)] * num_folds, []
    try:
        for fold, (train, test) in enumerate(pairs):
            fold_key = jax.random.fold_in(key, fold)
            result = fit_best(model, train, key=fold_key, num_restarts=num_restarts, **fit_options)
            fits.append(result)
            if was_interrupted(result):
                break
            if is_traced(result.failed) or not result.failed:
                score = held_out_score(model, result.params, *hold_out(test, held_out))
                scores[fold] = jnp.where(result.failed, jnp.nan, score)
    except KeyboardInterrupt:
        if not fits or is_traced(fits):
            raise
        warnings.warn("Cross-validation was interrupted. Unfinished folds score NaN.", stacklevel=2)
    return CrossValidation(jnp.stack(scores), fits)


def fit_best(
    model: Model, data: Trials, *, key: PRNGKeyArray, num_restarts: int, **options: Any
) -> Fit:
    """One of many fits in a loop: a failure only warns, and an interruption is never hidden."""
    if num_restarts == 1:
        try:
            return fit(model, data, key=key, **options)
        except FitError as error:
            warnings.warn(error.fit.message, ConvergenceWarning, stacklevel=3)
            return error.fit
    fits = fit_restarts(model, data, key=key, num_restarts=num_restarts, **options)
    result = best(fits)
    if was_interrupted(fits):
        # The best restart may have converged before the others were stopped.
        return replace(result, status=jnp.full_like(result.status, Status.INTERRUPTED))
    return result


def was_interrupted(fits: Fit) -> bool:
    return not is_traced(fits.status) and bool((fits.status == Status.INTERRUPTED).any())
