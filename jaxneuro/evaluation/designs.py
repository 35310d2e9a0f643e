"""Split data for an encoding model, with a design that has seen only the training part."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxneuro.data.design import Design, design
from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.splits import split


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
    # Splitting the bins' own numbers, counted from 1 since padding is 0, shows where each one goes.
    size = data.num_trials * data.num_bins
    numbers: Any = np.arange(1, size + 1, dtype=np.int32).reshape(*data.shape[:2], 1)
    outline = replace(data, counts=numbers, inputs=None, mask=None, partial_exposure=None)
    numbered, _ = split(outline, **how)
    training = jnp.zeros(size + 1, bool).at[numbered.counts].set(True)[1:].reshape(data.shape[:2])
    fixed, data = design(data, features, standardize=standardize, training=training)
    return fixed, *split(data, **how)
