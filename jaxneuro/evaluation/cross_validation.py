"""K-fold cross-validation, with one compilation for all folds."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.held_out import co_smoothing, hold_out, predictive_score
from jaxneuro.evaluation.scores import check_scorable
from jaxneuro.evaluation.splits import folds
from jaxneuro.fitting.driver import as_key, fit
from jaxneuro.fitting.restarts import best, fit_restarts
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.tracing import is_traced
from jaxneuro.solvers.result import ConvergenceWarning, Fit, FitError, Status


class CrossValidation(NamedTuple):
    """Each fold's score, by default in bits per spike, and the fit behind it.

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
    score: Callable[[Model, Any, Trials], Any] | None = None,
    held_out: Any = None,
    num_restarts: int = 1,
    key: PRNGKeyArray | None = None,
    block_duration: float | None = None,
    stratify: Any = None,
    group: Any = None,
    **fit_options: Any,
) -> CrossValidation:
    """Fit to all folds but one and score that one, for each of `jn.folds` in turn.

    The score is the bits per spike of all the neurons. An encoding model predicts them from its
    inputs and from earlier spikes, their own included. A latent model predicts each quarter of
    them from the rest. For real values, the score is the neurons' mean R².

    Args:
        model: Any model.
        data: A continuous recording is split into blocks.
        num_folds: Folds interleave. They are padded to one shape, so they compile once.
        score: `score(model, params, test)` gives another number for each fold.
        held_out: Score `jn.co_smoothing` on these neurons instead.
        num_restarts: In each fold, the restart with the best training objective is scored.
        key: Starts the fits. The folds do not depend on it, so all models meet the same ones.
        block_duration, stratify, group: As in `jn.split`.
        fit_options: Passed to `jn.fit`, such as `max_steps` and `tol`.
    """
    if score is not None and (held_out is not None or not callable(score)):
        raise ValueError(
            "score must be a function of (model, params, test), and leaves no use for held_out."
        )
    how = {"block_duration": block_duration, "stratify": stratify, "group": group}
    pairs = folds(data, num_folds, pad=True, **how)
    if score is None:
        for fold, (_, test) in enumerate(pairs):
            scored = test if held_out is None else hold_out(test, held_out)[1]
            if held_out is not None or not data.real_valued:
                check_scorable(scored, name=f"The scored neurons of fold {fold}")
        score = predictive_score if held_out is None else partial(co_smoothing, held_out=held_out)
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
                value = score(model, result.params, test)
                if np.ndim(value):
                    raise ValueError(f"score must give one number, but gave {np.shape(value)}.")
                scores[fold] = jnp.where(result.failed, jnp.nan, value)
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
