"""Training and test sets. They interleave, since rates drift and the last fifth is no fair test."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray

from jaxneuro.data.blocks import (
    cut_into_blocks,
    keep_entries,
    known_lengths,
    shared_bins,
    take_padded,
)
from jaxneuro.data.checks import warn
from jaxneuro.data.trials import Trials

# By default a recording goes round the groups 2 to 20 times, as often as keeps blocks this long.
MIN_ROUNDS, MAX_ROUNDS, WANTED_BLOCK_BINS = 2, 20, 50
_MOST_SHARED = 0.9

type Dealer = Callable[[Int[np.ndarray, " trial"]], Int[np.ndarray, " trial"]]
"""Gives the group of each trial from its index."""


def split(
    data: Trials,
    *,
    test_fraction: float,
    key: PRNGKeyArray | None = None,
    block_duration: float | None = None,
) -> tuple[Trials, Trials]:
    """Training and test trials, each in their original order.

    A continuous recording, or too few trials to split, is first cut into blocks. Every block
    becomes a trial, so no history or latent state crosses a cut, and no bin is lost. Where trials
    overlap in time, the bins that are tested become missing in training.

    Args:
        data: What to split.
        test_fraction: The share of trials to test on. 0.2 takes those with `index % 5 == 4`.
        key: Choose the test trials at random instead.
        block_duration: Cut even many trials, into blocks of at most this many seconds.
    """
    if not 1e-6 <= test_fraction < 1:
        raise ValueError(f"test_fraction is {test_fraction}. Give a share between 0 and 1.")
    # In floating point, 0.29 × 100 falls short of 29.
    share = Fraction(float(test_fraction)).limit_denominator(10**6)
    above, below = share.as_integer_ratio()
    data, groups = _deal(
        data,
        lambda index: (index + 1) * above // below - index * above // below,
        num_groups=2,
        period=max(min(below, 20), math.ceil(1 / share)),
        key=key,
        block_duration=block_duration,
    )
    return _without_shared(data, groups == 1)[groups == 0], data[groups == 1]


@dataclass(frozen=True, eq=False)
class Folds(Sequence[tuple[Trials, Trials]]):
    """`(train, test)` pairs, each built when it is asked for so that memory stays flat."""

    data: Trials
    fold_of_trial: Int[np.ndarray, " trial"]
    pad: bool

    def __len__(self) -> int:
        return int(self.fold_of_trial.max()) + 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[fold] for fold in chosen]
        tested, sizes = self.fold_of_trial == chosen, np.bincount(self.fold_of_trial)
        trainable = _without_shared(self.data, tested, always_mask=self.pad)
        if not self.pad or sizes.min() == sizes.max():
            return trainable[~tested], self.data[tested]
        return (
            take_padded(trainable, np.flatnonzero(~tested), int(sizes.sum() - sizes.min())),
            take_padded(self.data, np.flatnonzero(tested), int(sizes.max())),
        )


def folds(
    data: Trials,
    num_folds: int = 5,
    *,
    key: PRNGKeyArray | None = None,
    block_duration: float | None = None,
    pad: bool = False,
) -> Folds:
    """A sequence of `(train, test)` pairs in which every bin is tested once.

    Fold `k` tests the trials with `index % num_folds == k`. `key` and `block_duration` are as in
    `split`. `pad` gives all folds one shape, and so one compilation, by adding trials of length 0.
    """
    if not isinstance(num_folds, int | np.integer) or num_folds < 2:
        raise ValueError(f"num_folds is {num_folds}. Give a whole number, at least 2.")
    data, groups = _deal(
        data,
        lambda index: index % num_folds,
        num_groups=num_folds,
        period=num_folds,
        key=key,
        block_duration=block_duration,
    )
    return Folds(data, groups, pad)


def _without_shared(
    data: Trials, tested: Bool[np.ndarray, " trial"], always_mask: bool = False
) -> Trials:
    """Windows may overlap, and a model must not be tested on spikes that it was trained on."""
    shared = shared_bins(data, tested)
    if shared is None or not (shared.any() or always_mask):
        return data
    if (share := shared.sum() / known_lengths(data)[~tested].sum()) > _MOST_SHARED:
        raise ValueError(
            f"The trials overlap in time, so that {share:.0%} of the training bins lie in test "
            "trials too. Use shorter windows, or bin the recording whole. If start_times are not "
            "on one clock, leave them out."
        )
    if share:
        warn("Trials overlap in time. Training bins that lie in test trials are marked as missing.")
    return keep_entries(data, ~shared[..., None])


def _deal(
    data: Trials,
    dealer: Dealer,
    *,
    num_groups: int,
    period: int,
    key: PRNGKeyArray | None,
    block_duration: float | None,
) -> tuple[Trials, Int[np.ndarray, " trial"]]:
    """The trials, cut into blocks if a group would be empty otherwise, and the group of each."""
    if not isinstance(data, Trials):
        raise TypeError(f"data is {type(data).__name__}, not Trials. Build it with jn.trials.")

    def groups_of(pieces: Trials) -> Int[np.ndarray, " trial"] | None:
        groups = dealer(np.arange(pieces.num_trials))
        if key is not None:
            with jax.ensure_compile_time_eval():
                groups = groups[np.asarray(jax.random.permutation(key, len(groups)))]
        return groups if np.bincount(groups, known_lengths(pieces), num_groups).all() else None

    if block_duration is None and (groups := groups_of(data)) is not None:
        return data, groups
    blocks = cut_into_blocks(data, _blocks_per_trial(data, period, block_duration))
    if (groups := groups_of(blocks)) is not None:
        return blocks, groups
    mend = "Use more data or narrower bins" if block_duration is None else "Shorten block_duration"
    raise ValueError(
        f"The data make only {blocks.num_trials} blocks, too few for this split. "
        f"{mend}, or ask for a larger test_fraction or fewer folds."
    )


def _blocks_per_trial(
    data: Trials, period: int, block_duration: float | None
) -> Int[np.ndarray, " trial"]:
    lengths = known_lengths(data)
    if block_duration is not None:
        if not data.bin_width <= block_duration < math.inf:
            raise ValueError(
                f"block_duration is {block_duration}. Give a number of seconds that is at least "
                f"the bin width, {data.bin_width:g}."
            )
        return -(-lengths // math.floor(round(block_duration / data.bin_width, 6)))
    rounds = np.clip(lengths.sum() // (period * WANTED_BLOCK_BINS), MIN_ROUNDS, MAX_ROUNDS)
    num_blocks = -(-lengths * rounds * period // lengths.sum())
    if np.count_nonzero(lengths) > 1:
        # A whole number of rounds in each trial would test the same moments of every trial.
        num_blocks += num_blocks % period == 0
    return np.minimum(num_blocks, lengths)
