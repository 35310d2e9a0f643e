"""TensorFlow Probability, imported on first use because that takes a second."""

import warnings
from typing import Any


def distributions() -> Any:
    """TensorFlow Probability's distributions on JAX."""
    with warnings.catch_warnings():
        # It imports names that JAX has deprecated, which our users can do nothing about.
        warnings.simplefilter("ignore", DeprecationWarning)
        from tensorflow_probability.substrates import jax as tfp

        return tfp.distributions
