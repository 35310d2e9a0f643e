"""Linear algebra that several models share."""

import jax
from jaxtyping import Array, Float


def sum_of_outer_products(
    left: Float[Array, "*bin left"], right: Float[Array, "*bin right"]
) -> Float[Array, "left right"]:
    """leftᵀ right, in the one form that XLA multiplies without first transposing a copy."""
    rows = [values.reshape(-1, values.shape[-1]) for values in (left, right)]
    return jax.lax.dot_general(rows[0], rows[1], (((0,), (0,)), ((), ())))
