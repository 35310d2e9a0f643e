"""Training and test sets. They interleave, since rates drift and the last fifth is no fair test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.partitions import Partition, into_folds, into_two


def split(
    data: Trials,
    *,
    test_fraction: float,
    key: PRNGKeyArray | None = None,
    block_duration: float | None = None,
    stratify: Any = None,
    group: Any = None,
) -> tuple[Trials, Trials]:
    """Training and test trials, each in their original order.

    The test trials are spread evenly through the data, in a pattern that is fixed but has no
    period. A continuous recording, or too few trials to split, is first cut into blocks. Every
    block becomes a trial, so no history or latent state crosses a cut, and no bin is lost. Where
    trials overlap in time, the bins that are tested become missing in training. Where an input
    changes slowly from trial to trial, long runs of trials stay together.

    Args:
        data: What to split.
        test_fraction: The share of trials, or of groups, to test on.
        key: Choose the test trials at random instead.
        block_duration: Cut even many trials, into blocks of at most this many seconds.
        stratify: A column of `trial_info`, a list of columns, or a value for each trial. Each
            value gets its share of test trials.
        group: The same. Trials with one value stay together.
    """
    how = {"key": key, "block_duration": block_duration, "stratify": stratify, "group": group}
    partition = into_two(data, test_fraction, **how)
    return partition.train_and_test(partition.pieces(data), 1)


@dataclass(frozen=True, eq=False)
class Folds(Sequence[tuple[Trials, Trials]]):
    """`(train, test)` pairs, each built when it is asked for so that memory stays flat."""

    pieces: Trials
    partition: Partition
    pad: bool

    def __len__(self) -> int:
        return len(self.partition.sizes)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[fold] for fold in chosen]
        return self.partition.train_and_test(self.pieces, chosen, self.pad)


def folds(
    data: Trials,
    num_folds: int = 5,
    *,
    key: PRNGKeyArray | None = None,
    block_duration: float | None = None,
    stratify: Any = None,
    group: Any = None,
    pad: bool = False,
) -> Folds:
    """A sequence of `(train, test)` pairs in which every bin is tested once.

    `pad` gives all folds one shape, and so one compilation, by adding trials of length 0. Other
    arguments are as in `split`.
    """
    how = {"key": key, "block_duration": block_duration, "stratify": stratify, "group": group}
    partition = into_folds(data, num_folds, **how)
    return Folds(partition.pieces(data), partition, pad)
