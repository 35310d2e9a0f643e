"""TensorFlow Probability, imported on first use because that takes a second."""

import warnings
from typing import Any


def distributions() -> Any:
    return tensorflow_probability().distributions


def tensorflow_probability() -> Any:
    """Its JAX substrate."""
    with warnings.catch_warnings():
        # It imports names that JAX has deprecated, which our users can do nothing about.
        warnings.simplefilter("ignore", DeprecationWarning)
        from tensorflow_probability.substrates import jax as tfp

        tfp.distributions  # noqa: B018, since each part loads on its first use.
        return tfp
