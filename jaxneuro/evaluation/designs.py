"""Split data for an encoding model, with a design that has seen only the training part."""

from collections.abc import Mapping
from typing import Any

from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.partitions import into_two
from jaxneuro.features.design import Design, design


def split_design(
    data: Trials, features: Mapping[str, Any], *, standardize: bool = True, **how: Any
) -> tuple[Design, Trials, Trials]:
    """A design, and the training and test trials with its features as their inputs.

    Features are built before a continuous recording is cut, so the first bins of a block still see
    the stimulus that drove them. Their statistics come from the training bins alone.

    Args:
        data: What to split.
        features: As in `jn.design`.
        standardize: As in `jn.design`.
        **how: `test_fraction` and the other options of `jn.split`.
    """
    # The split keeps slow features from leaking, so it has to see them. Their scale is immaterial.
    partition = into_two(design(data, features, standardize=standardize)[1], **how)
    training = partition.by_bin(data) == 0
    fixed, data = design(data, features, standardize=standardize, training=training)
    return fixed, *partition.train_and_test(partition.pieces(data), 1)
