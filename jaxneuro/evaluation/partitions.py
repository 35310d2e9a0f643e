"""The one splitter: which fold each trial, or each block of a recording, belongs to."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray

from jaxneuro.data.blocks import cut_into_blocks, keep_entries, known_lengths, take_padded
from jaxneuro.data.checks import listed, warn
from jaxneuro.data.dealing import Dealer, independent_runs
from jaxneuro.data.overlap import covered_bins, repeated_bins
from jaxneuro.data.times import seconds_if_timed
from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import array_module, is_traced, on_host

# By default a recording goes round the folds 2 to 20 times, as often as keeps blocks this long.
_MIN_ROUNDS, _MAX_ROUNDS, _WANTED_BLOCK_BINS = 2, 20, 50
_MOST_SHARED = 0.9

type Codes = Int[np.ndarray, " trial"]


class Partition(NamedTuple):
    """Pieces are trials or, if each is cut into `num_blocks`, blocks.

    `folds` is traced where the inputs are, but the folds' `sizes` never depend on them.
    """

    num_blocks: Int[np.ndarray, " trial"] | None
    folds: Int[Any, " piece"]
    sizes: list[int]

    def pieces(self, data: Trials) -> Trials:
        return data if self.num_blocks is None else cut_into_blocks(data, self.num_blocks)

    def by_bin(self, data: Trials) -> Int[Any, "trial time"]:
        """The fold of each bin of the data before it is cut. Padding's is arbitrary."""
        number = np.ones(len(data), int) if self.num_blocks is None else self.num_blocks
        lengths, ends = known_lengths(data).clip(1)[:, None], 1 + np.arange(data.num_bins)[None]
        blocks = np.minimum((ends * number[:, None] - 1) // lengths, number[:, None] - 1)
        return self.folds[(number.cumsum() - number)[:, None] + blocks]

    def train_and_test(self, pieces: Trials, fold: int, pad: bool = False) -> tuple[Trials, Trials]:
        order = array_module(self.folds).argsort(self.folds != fold, stable=True)
        tested, trained = order[: self.sizes[fold]], order[self.sizes[fold] :]
        trainable = _without_shared(pieces, self.folds == fold, always_mask=pad)
        if not pad or min(self.sizes) == max(self.sizes):
            return trainable[trained], pieces[tested]
        return (
            take_padded(trainable, trained, len(pieces) - min(self.sizes)),
            take_padded(pieces, tested, max(self.sizes)),
        )


def into_folds(data: Trials, num_folds: int, **how: Any) -> Partition:
    if not isinstance(num_folds, int | np.integer) or num_folds < 2:
        raise ValueError(f"num_folds is {num_folds}. Give a whole number, at least 2.")
    dealer = Dealer(lambda number: number % num_folds, num_folds, num_folds, num_folds)
    return _partition(data, dealer, **how)


def into_two(data: Trials, test_fraction: float, **how: Any) -> Partition:
    """Fold 1 is the test set."""
    if not 1e-6 <= test_fraction <= 1 - 1e-6:
        raise ValueError(f"test_fraction is {test_fraction}. Give a share between 0 and 1.")
    # In floating point, 0.29 × 100 falls short of 29.
    share = Fraction(float(test_fraction)).limit_denominator(10**6)
    above, below = share.as_integer_ratio()
    dealer = Dealer(
        lambda number: (number + 1) * above // below - number * above // below,
        num_folds=2,
        period=max(min(below, 20), math.ceil(1 / share)),
        fewest=math.ceil(1 / min(share, 1 - share)),
    )
    return _partition(data, dealer, **how)


def _partition(
    data: Trials,
    dealer: Dealer,
    *,
    key: PRNGKeyArray | None = None,
    block_duration: float | None = None,
    stratify: Any = None,
    group: Any = None,
) -> Partition:
    """Whole trials, unless a fold would then be empty."""
    if not isinstance(data, Trials):
        raise TypeError(f"data is {type(data).__name__}, not Trials. Build it with jn.trials.")
    strata, groups = codes_of("stratify", stratify, data), codes_of("group", group, data)

    def attempt(num_blocks: Codes | None) -> Partition | None:
        pieces = data if num_blocks is None else cut_into_blocks(data, num_blocks)
        sources = np.repeat(np.arange(len(data)), 1 if num_blocks is None else num_blocks)
        if group is not None:
            folds = _dealt_by_group(dealer, groups[sources], strata[sources], key)
        else:
            folds = _dealt(dealer, strata[sources], key)
        if not np.bincount(folds, known_lengths(pieces), dealer.num_folds).all():
            return None
        sizes = np.bincount(folds).tolist()
        if group is None and pieces.inputs is not None:
            folds = _in_runs(dealer, folds, strata[sources], pieces, key)
        return Partition(num_blocks, folds, sizes)

    if block_duration is None and (whole := attempt(None)) is not None:
        return whole
    num_blocks = _blocks_per_trial(data, dealer.period, block_duration)
    if (cut := attempt(num_blocks)) is not None:
        return cut
    found, hint = f"The data make only {num_blocks.sum()} blocks", "Use more data or narrower bins"
    if group is not None:
        found, hint = f"group has only {groups.max() + 1} values", "Group by another column"
    elif block_duration is not None:
        hint = "Shorten block_duration"
    raise ValueError(
        f"{found}, too few for this split. {hint}, or ask for a larger test_fraction or fewer "
        "folds."
    )


def _dealt(dealer: Dealer, strata: Codes, key: PRNGKeyArray | None) -> Codes:
    """Each stratum takes the next numbers, so it gets its share of every fold to within one."""
    folds, first = np.zeros(len(strata), int), 0
    order = np.arange(len(strata))
    if key is not None:
        with jax.ensure_compile_time_eval():
            order = np.asarray(jax.random.permutation(key, len(strata))).argsort()
    for stratum in np.unique(strata):
        members = order[strata[order] == stratum]
        folds[members] = dealer.deal(len(members), int(stratum), first)
        first += len(members)
    return folds


def _dealt_by_group(
    dealer: Dealer, groups: Codes, strata: Codes, key: PRNGKeyArray | None
) -> Codes:
    _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
    if (strata != strata[firsts][groups]).any():
        raise ValueError(
            "stratify changes within a group, and a group cannot be divided. Leave out either."
        )
    return _dealt(dealer, strata[firsts], key)[groups]


def _in_runs(
    dealer: Dealer, folds: Codes, strata: Codes, pieces: Trials, key: PRNGKeyArray | None
) -> Any:
    used = array_module(pieces).arange(pieces.num_bins)[None] < on_host(pieces.lengths)[:, None]
    if pieces.mask is not None and pieces.mask.ndim == 3:
        used = used & on_host(pieces.mask).any(-1)
    num_runs, seed = independent_runs(on_host(pieces.inputs), used), 0
    if key is not None:
        with jax.ensure_compile_time_eval():
            seed = int(jax.random.bits(key))
    order = np.argsort(strata, kind="stable")
    by_stratum = np.split(folds[order], np.flatnonzero(np.diff(strata[order])) + 1)
    gathered = [dealer.in_runs(each, num_runs, seed) for each in by_stratum]
    return array_module(num_runs).concatenate(gathered)[order.argsort()]


def codes_of(name: str, labels: Any, data: Trials) -> Codes:
    """Each trial's value as a number, counted in order of first appearance."""
    if labels is None:
        return np.zeros(len(data), int)
    table = data.trial_info or {}
    names = [labels] if isinstance(labels, str) else labels
    are_names = isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)
    if are_names and names and table.keys() >= set(names):
        columns = [table[each] for each in names]
    elif are_names and len(names) != len(data):
        known = f"trial_info has the columns {listed(list(table)) or 'none'}"
        if data.labels is None:
            known = "trial_info is dropped inside a JAX transformation"
        raise ValueError(f"{name} is {labels!r}, but {known}. Give a column, or the values.")
    elif is_traced(labels) or np.shape(labels)[:1] != (len(data),):
        raise ValueError(
            f"{name} needs a column of trial_info, or a concrete value for each of the "
            f"{len(data)} trials, but has shape {np.shape(labels)}."
        )
    else:
        columns = [np.asarray(labels)]
    # As text, NaN equals NaN, and values of mixed types can be told apart.
    rows = zip(*(map(repr, column.tolist()) for column in columns), strict=True)
    seen: dict[tuple[str, ...], int] = {}
    return np.array([seen.setdefault(row, len(seen)) for row in rows])


def _blocks_per_trial(data: Trials, blocks_per_round: int, block_duration: float | None) -> Codes:
    lengths = known_lengths(data)
    if block_duration is not None:
        block_duration = float(seconds_if_timed("block_duration", block_duration))
        if not data.bin_width <= block_duration < math.inf:
            raise ValueError(
                f"block_duration is {block_duration}. Give a number of seconds that is at least "
                f"the bin width, {data.bin_width:g}."
            )
        return -(-lengths // math.floor(round(block_duration / data.bin_width, 6)))
    rounds = lengths.sum() // (blocks_per_round * _WANTED_BLOCK_BINS)
    wanted = np.clip(rounds, _MIN_ROUNDS, _MAX_ROUNDS) * blocks_per_round
    return np.minimum(-(-lengths * wanted // lengths.sum()), lengths)


def _without_shared(data: Trials, tested: Bool[Any, " trial"], always_mask: bool) -> Trials:
    """Windows may overlap, and a model must not be tested on spikes that it was trained on."""
    if data.overlap_starts is None:
        return data
    starts, lengths = on_host(data.overlap_starts), on_host(data.lengths)
    shared = covered_bins(starts, data.num_bins, starts, lengths * tested)
    shared &= np.arange(data.num_bins)[None] < (lengths * ~tested)[:, None]
    if is_traced(shared):
        return keep_entries(data, ~shared[..., None])
    if (share := shared.sum() / (lengths * ~tested).sum()) > _MOST_SHARED:
        raise ValueError(
            f"The trials overlap in time, so that {share:.0%} of the training bins lie in test "
            "trials too. Use shorter windows, or bin the recording whole. If start_times are not "
            "on one clock, leave them out."
        )
    if share:
        warn("Trials overlap in time. Training bins that lie in test trials are marked as missing.")
    if share or (always_mask and repeated_bins(starts, lengths, data.num_bins).any()):
        return keep_entries(data, ~shared[..., None])
    return data
