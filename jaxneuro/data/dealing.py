"""Deal a sequence of trials into folds: evenly through time, repeatably, and with no period.

Every fifth trial would be one condition of five shown in a cycle. Instead, each round of five
trials gives one to each fold in a shuffled order, and the orders of five rounds form a Latin
square, so that even a cycle of five is shared out equally.

Neighbouring trials of a slow covariate give each other away, since a drifting unit tells the time.
Runs of trials, much longer than the covariate's memory, are then dealt in place of single ones.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.tracing import array_module

_MEMORIES_PER_RUN = 6
_LEAST_SLOW_SHARE = 0.02  # Of a covariate's variance.
# It shares out short cycles evenly, and puts a test set of one run inside the recording.
_FIRST_SEED = 3630


class Dealer(NamedTuple):
    """`fold_of` maps the numbers 0, 1, 2, … to folds.

    A round of `period` numbers gives each fold about its share, and `fewest` reach every fold.
    """

    fold_of: Callable[[Int[np.ndarray, " trial"]], Int[np.ndarray, " trial"]]
    num_folds: int
    period: int
    fewest: int

    def deal(self, size: int, seed: int = 0, first: int = 0) -> Int[np.ndarray, " trial"]:
        """The folds of the numbers from `first` on, shuffled within each round."""
        return self.fold_of(first + shuffled_rounds(size, self.period, seed))

    def in_runs(self, folds: Int[np.ndarray, " trial"], num_runs: Any, seed: int = 0) -> Any:
        """These folds, each as large as before, but gathered into about this many runs."""
        xp, size = array_module(num_runs), len(folds)
        whole = xp.minimum(xp.maximum(num_runs // self.fewest, 1) * self.fewest, size)
        runs = (xp.arange(size) * (whole / size) + 1e-3).astype(int)
        of_runs = xp.asarray(self._replace(period=self.fewest).deal(size, seed))
        ranks = xp.argsort(xp.argsort(of_runs[runs], stable=True))
        return xp.where(num_runs < size, xp.asarray(np.sort(folds))[ranks], folds)


def shuffled_rounds(size: int, period: int, seed: int = 0) -> Int[np.ndarray, " size"]:
    """0 to `size` − 1, with each round of `period` shuffled. More rounds change no earlier one."""
    square, place = np.divmod(np.arange(size), period**2)
    # NumPy promises the same raw bits in every release, but not the same permutations.
    bits = np.random.PCG64(_FIRST_SEED + seed).random_raw((size // period**2 + 1, 3, period))
    rows, columns, symbols = bits.argsort(-1).swapaxes(0, 1)
    cells = (rows[square, place // period] + columns[square, place % period]) % period
    return np.lexsort((symbols[square, cells], np.arange(size) // period)).argsort()


def independent_runs(
    covariates: Float[Array, "trial time column"], used: Bool[Array, "trial time"]
) -> Int[Array, ""]:
    """How many runs of these trials are nearly independent. All, unless a covariate is slow."""
    xp, size = array_module(covariates, used), len(covariates)
    if size < 3 or not covariates.shape[-1]:
        return xp.asarray(size)
    values = np.asarray(covariates) if xp is np else jax.lax.stop_gradient(covariates)
    weights = xp.asarray(used, values.dtype)[:, None]
    counts = xp.maximum(weights.sum(2), 1)
    level = (weights @ values).sum((0, 1)) / counts.sum()
    centered = values - level[None, None]
    variance = (weights @ centered**2).sum((0, 1)) / counts.sum()
    means = (weights @ centered)[:, 0] / counts
    means = means - means.mean(0, keepdims=True)

    # Von Neumann's test for a dependence between neighbours, allowing for the number of columns.
    power, steps = (means**2).mean(0), xp.diff(means, axis=0)
    shared = power - (steps**2).mean(0) / 2
    chance = min(math.sqrt((6 + 2 * math.log(len(power))) / size), 0.7)
    rounding = 1e-5 * (abs(level) + xp.sqrt(variance))
    slow = (shared > chance * power) & (shared > _LEAST_SLOW_SHARE * variance)
    slow &= power > rounding**2
    # Trials are often sorted by condition, and whole runs would leave some out of training.
    changes, values_less_one = (
        (abs(each) > rounding[None]).sum(0) for each in (steps, xp.diff(xp.sort(means, 0), axis=0))
    )
    slow &= (changes >= size / 2) | (changes > 2 * values_less_one + 1)

    spectrum = xp.fft.rfft(means / xp.sqrt(xp.where(slow, size * power, 1))[None], 2 * size, 0)
    correlations = xp.fft.irfft(abs(spectrum) ** 2, 2 * size, 0)[1:size]
    memory = (correlations * xp.cumprod(correlations > 0, 0)).sum(0)
    return (size / xp.where(slow, xp.maximum(_MEMORIES_PER_RUN * memory, 1), 1).max()).astype(int)
