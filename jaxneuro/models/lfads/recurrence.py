"""A scan for recurrent networks, whose weight gradients are formed once, after the backward pass.

Plain autodiff adds a small product to each weight's gradient in every step. One large product over
all steps does the same arithmetic several times faster.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

type Weights = dict[str, Float[Array, "in out"]]
type Times = Callable[[str, Array], Array]
type Step = Callable[[Times, Any, Any], tuple[Any, Any]]
_STORED = "stored"


def stored(values: Array) -> Array:
    """Mark what a step keeps for the backward pass. Everything else is recomputed there."""
    return checkpoint_name(values, _STORED)


def dot(values: Float[Array, "*batch in"], weights: Float[Array, "in out"]) -> Array:
    """At the device's own precision, which is ample for a network and much faster."""
    flat = values.reshape(-1, values.shape[-1])
    return jnp.dot(flat, weights, precision="default").reshape(*values.shape[:-1], -1)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def recur(step: Step, reverse: bool, weights: Weights, carry: Any, inputs: Any) -> tuple[Any, Any]:
    """`lax.scan` of `step(times, carry, inputs)`, which uses each weight once, by `times`."""
    times = lambda name, values: dot(values, weights[name])  # noqa: E731
    return jax.lax.scan(partial(step, times), carry, inputs, reverse=reverse, unroll=_unroll())


def _forward(step: Step, reverse: bool, weights: Weights, carry: Any, inputs: Any) -> tuple:
    def tapped(carry: Any, each: tuple[Any, Weights]) -> tuple:
        (inputs, taps), factors = each, {}

        def times(name: str, values: Array) -> Array:
            factors[name] = values
            return _tap(dot(values, weights[name]), taps[name])

        carry, outputs = step(times, carry, inputs)
        return carry, (outputs, factors)

    def run(carry: Any, inputs: Any, taps: Weights) -> tuple:
        policy = jax.checkpoint_policies.save_only_these_names(_STORED)
        body = jax.checkpoint(tapped, prevent_cse=False, policy=policy)
        carry, (outputs, factors) = jax.lax.scan(
            body, carry, (inputs, taps), reverse=reverse, unroll=_unroll()
        )
        return (carry, outputs), factors

    leading = jax.tree.leaves(inputs)[0].shape[:2]
    taps = {name: jnp.zeros((*leading, matrix.shape[1])) for name, matrix in weights.items()}
    result, pull_back, factors = jax.vjp(run, carry, inputs, taps, has_aux=True)
    return result, (pull_back, factors)


def _backward(step: Step, reverse: bool, residuals: tuple, cotangent: Any) -> tuple:
    pull_back, factors = residuals
    of_carry, of_inputs, of_products = pull_back(cotangent)

    def of_weights(values: Array, of_product: Array) -> Array:
        left, right = (jax.lax.collapse(each, 0, 2) for each in (values, of_product))
        return jax.lax.dot_general(left, right, (((0,), (0,)), ((), ())), precision="default")

    return jax.tree.map(of_weights, factors, of_products), of_carry, of_inputs


recur.defvjp(_forward, _backward)


@jax.custom_vjp
def _tap(product: Array, tap: Array) -> Array:
    """The product itself. The gradient for `tap` is a copy of the product's."""
    return product


_tap.defvjp(lambda product, tap: (product, None), lambda _, cotangent: (cotangent, cotangent))


def _unroll() -> int:
    """An accelerator pays for each turn of a loop, and a CPU for each compiled copy."""
    return 1 if jax.default_backend() == "cpu" else 10
