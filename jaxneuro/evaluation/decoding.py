"""`jn.decode`: cross-validated ridge regression from rates or latents to behaviour."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxneuro.data.arrays import trials as as_trials
from jaxneuro.data.checks import refuse_entries
from jaxneuro.data.overlap import repeated_bins
from jaxneuro.data.padding import as_array
from jaxneuro.data.resampling import on_bins
from jaxneuro.data.times import as_seconds
from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.partitions import codes_of, into_folds

MAX_COLUMNS = 5000
_PENALTIES = np.logspace(-7, 1, 17)


class Decoding(NamedTuple):
    """Each bin's prediction comes from the other folds. It is NaN where the bin was not used.

    Attributes:
        r_squared: Of those predictions, for each behavioural variable.
        weights, bias: Of a last fit to all folds, in the units given.
        penalty: That fit's, per bin, on standardised features.
    """

    r_squared: Float[np.ndarray, " variable"]
    predictions: Float[np.ndarray, "trial time variable"]
    weights: Float[np.ndarray, "lag feature variable"]
    bias: Float[np.ndarray, " variable"]
    penalty: float

    def __repr__(self) -> str:
        return f"Decoding(r_squared={self.r_squared.round(3)}, penalty={self.penalty:.2g})"


def decode(
    features: Any,
    behavior: Any,
    like: Trials,
    *,
    lags: Sequence[float] = (0.0,),
    num_folds: int = 5,
    stratify: Any = None,
    group: Any = None,
) -> Decoding:
    """How well a linear readout predicts behaviour. The penalty is chosen without the test fold.

    Args:
        features: `(trial, time, feature)`, such as counts, rates or latents.
        behavior: `(trial, time, variable)`. NaN bins are left out. One trial needs no trial axis.
            A series of pynapple, NWB or Neo is resampled onto the bins.
        like: The data that both belong to, for its bin width and lengths. Where trials overlap in
            time, only the earliest copy of a bin is used.
        lags: Seconds by which activity precedes behaviour, rounded to bins. A bin for which one
            falls outside its trial, or where no neuron was observed, is left out.
        num_folds, stratify, group: As in `jn.folds`. The slower the behaviour, the longer the runs
            of trials or blocks that stay together.
    """
    features, behavior = _by_bin("features", features, like), _by_bin("behavior", behavior, like)
    if num_folds < 3:
        raise ValueError(f"num_folds is {num_folds}. Choosing the penalty takes at least 3.")
    shifts = np.round(np.atleast_1d(as_seconds("lags", lags)) / like.bin_width).astype(int)
    if not shifts.size:
        raise ValueError("lags is empty. Give at least one, such as [0].")
    if (size := len(shifts) * features.shape[-1]) > MAX_COLUMNS:
        raise ValueError(f"lags × features is {size}, above the limit of {MAX_COLUMNS}.")
    # Counts read as zero where nothing was recorded, and that is not silence.
    recorded = np.asarray(like.observed).sum(-1) > 0
    bad = ~np.isfinite(features) & recorded[..., None]
    refuse_entries("features", features, bad, "Give finite values.", ("trial", "bin", "feature"))
    usable = np.asarray(like.in_trial) & np.isfinite(behavior).all(-1)
    if like.overlap_starts is not None:  # One moment must not fall in two folds.
        usable &= ~repeated_bins(like.overlap_starts, like.lengths, like.num_bins)
    for shift in shifts:
        source = np.arange(like.num_bins) - shift
        usable &= (source >= 0) & (source < like.num_bins) & np.roll(recorded, shift, 1)
    trials, bins = np.nonzero(usable)
    if len(bins) < num_folds:
        raise ValueError(
            f"Only {len(bins)} bins have behaviour and every lag. Give lags in seconds."
        )
    folds = _folds(behavior, usable, like, num_folds, stratify=stratify, group=group)

    # Shifting by overall means keeps the sums accurate. Each fit centres its own folds again.
    origin, level = features[recorded].mean(0), behavior[trials, bins].mean(0)

    def rows(chosen: np.ndarray) -> np.ndarray:
        lagged = features[trials[chosen, None], bins[chosen, None] - shifts] - origin
        targets = behavior[trials[chosen], bins[chosen]] - level
        return np.column_stack([np.ones(len(targets)), lagged.reshape(len(targets), -1), targets])

    products = np.stack([(each := rows(folds == k)).T @ each for k in range(num_folds)])
    predictions = np.full(behavior.shape, np.nan)
    for fold in range(num_folds):
        readout, chosen = _validated(np.delete(products, fold, 0), size)[0], folds == fold
        predictions[trials[chosen], bins[chosen]] = rows(chosen)[:, : size + 1] @ readout + level
    actual, predicted = behavior[trials, bins], predictions[trials, bins]
    spread = np.where(np.ptp(actual, axis=0) > 0, actual.var(0), np.nan)
    readout, penalty = _validated(products, size)
    weights = readout[1:].reshape(len(shifts), len(origin), -1)
    bias = readout[0] + level - origin @ weights.sum(0)
    return Decoding(
        1 - ((actual - predicted) ** 2).mean(0) / spread, predictions, weights, bias, penalty
    )


def _by_bin(name: str, values: Any, like: Trials) -> np.ndarray:
    values = as_array(name, on_bins(values, like)).astype(float)
    shaped = values[None] if len(like) == 1 and values.shape[:1] == (like.num_bins,) else values
    if shaped.shape[:2] != like.shape[:2] or shaped.ndim > 3:
        raise ValueError(
            f"{name} has shape {values.shape}, but like has {len(like)} trials of {like.num_bins} "
            "bins. Give (trial, time, column), with jn.resample for a signal on another clock."
        )
    return shaped.reshape(*like.shape[:2], -1)


def _folds(
    behavior: np.ndarray, usable: np.ndarray, like: Trials, num_folds: int, **columns: Any
) -> Int[np.ndarray, " usable"]:
    """Split the usable bins alone, with the behaviour as their input."""
    kept, lengths = usable.any(1), usable.sum(1)
    inside = np.arange(lengths.max()) < lengths[kept, None]
    packed = np.zeros((*inside.shape, behavior.shape[-1]))
    packed[inside] = behavior[usable] - behavior[usable].mean(0)
    outline = as_trials(inside[..., None], lengths=lengths[kept], inputs=packed)
    how = {
        name: codes_of(name, column, like)[kept]
        for name, column in columns.items()
        if column is not None
    }
    return into_folds(outline, num_folds, **how).by_bin(outline)[inside]


def _validated(products: np.ndarray, size: int) -> tuple[np.ndarray, float]:
    """The readout of these folds, at the penalty with which they best predict one another."""
    total, errors, inputs = products.sum(0), np.zeros(len(_PENALTIES)), slice(size + 1)
    scales = np.maximum(np.diag(total)[size + 1 :], 1e-300)
    for held in products:
        readouts = _ridges(total - held, size)
        slopes = held[inputs, inputs] @ readouts - 2 * held[inputs, size + 1 :]
        errors += (readouts * slopes / scales).sum((1, 2))
    return _ridges(total, size)[errors.argmin()], float(_PENALTIES[errors.argmin()])


def _ridges(products: np.ndarray, size: int) -> Float[np.ndarray, "penalty 1+size variable"]:
    """From the summed products of the rows [1, features, targets]."""
    means = products[0, 1:] / products[0, 0]
    covariance = products[1:, 1:] / products[0, 0] - np.outer(means, means)
    variances = np.diag(covariance)[:size]
    varies = variances > 1e-12 * means[:size] ** 2
    gains = np.where(varies, 1 / np.sqrt(np.where(varies, variances, 1)), 0)[:, None]
    values, vectors = np.linalg.eigh(gains * covariance[:size, :size] * gains.T)
    rotated = vectors.T @ (gains * covariance[:size, size:])
    weights = gains * (vectors @ (rotated / (values + _PENALTIES[:, None])[..., None]))
    return np.concatenate([(means[size:] - means[:size] @ weights)[:, None], weights], 1)
