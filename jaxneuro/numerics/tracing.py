"""Small tools for code that runs both on the host and under JAX's transformations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value the host cannot read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_transformed(*trees: Any) -> bool:
    """Whether a transformation is under way. Under `jit`, closed-over arrays do not show it."""
    return is_traced(trees) or is_traced(_probe())


@jax.jit
def _probe() -> bool:
    return True


def array_module(*trees: Any) -> Any:
    """NumPy for concrete values, which spares a compilation per operation; otherwise JAX."""
    return jnp if is_traced(*trees) else np


def float_dtype() -> np.dtype:
    """The precision that the user configured: float32 unless JAX's x64 mode is on."""
    return jax.dtypes.canonicalize_dtype(float)


def to_device(values: Any, dtype: Any) -> Array:
    """A JAX array of this type that shares no memory with the caller's mutable one."""
    if is_traced(values) or (isinstance(values, jax.Array) and values.dtype == dtype):
        return jnp.asarray(values, dtype)
    values, dtype = np.asarray(values), np.dtype(dtype)
    # On a CPU, JAX adopts a buffer that is aligned to 64 bytes, and would copy any other again.
    raw = np.empty(values.size * dtype.itemsize + 64, np.uint8)
    start = -raw.ctypes.data % 64
    copy = raw[start : start + len(raw) - 64].view(dtype).reshape(values.shape)
    np.copyto(copy, values, casting="unsafe")
    return jax.device_put(copy)


def is_divided(values: Any) -> bool:
    """Whether a concrete array lies in parts on several devices."""
    return (
        not is_traced(values) and isinstance(values, jax.Array) and not values.is_fully_replicated
    )


def on_host(values: Any) -> Any:
    """`to_host`, unless the values are traced."""
    return values if is_traced(values) else to_host(values)


def to_host(values: Any) -> np.ndarray:
    """The whole array, even if other processes hold parts of it. They must all ask at once."""
    if isinstance(values, jax.Array) and not (
        values.is_fully_addressable or values.is_fully_replicated
    ):
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(values, tiled=True)
    return np.asarray(values)


def as_float(values: ArrayLike | Any) -> Float[Array, "..."]:
    """A JAX array in the configured precision."""
    return to_device(values, float_dtype())


def as_float_or_none(values: Any) -> Float[Array, "..."] | None:
    return None if values is None else as_float(values)


def full_precision[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Keep matrix products out of TF32 on GPUs and bfloat16 on TPUs."""

    @functools.wraps(function)
    def pinned(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return pinned


def select[Tree](condition: Bool[ArrayLike, "..."], if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` over two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def choose[Tree](condition: Bool[ArrayLike, ""], if_true: Tree, if_false: Tree) -> Tree:
    """The same as `select`, for trees of many leaves. It compiles no kernel for each."""
    return jax.lax.cond(condition, lambda: if_true, lambda: if_false)


def unfilled[Tree](function: Callable[[], Tree]) -> Tree:
    """Room for this function's result, for a loop to carry until it has one."""
    shapes = jax.eval_shape(function)
    return jax.tree.map(jnp.zeros_like, shapes)


def branch[Tree](condition: Bool[Array, ""] | None, function: Callable[[bool], Tree]) -> Tree:
    """`function(condition)`, with None for False. Under `vmap`, only sides in use run."""
    if condition is None:
        return function(False)
    if_true, if_false = (jax.jit(functools.partial(function, side)) for side in (True, False))
    first = jax.lax.cond(in_any_lane(condition), if_true, lambda: unfilled(if_true))
    return jax.lax.cond(
        in_any_lane(~condition), lambda: choose(condition, first, if_false()), lambda: first
    )


@jax.custom_batching.custom_vmap
def in_any_lane(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether the condition holds in any lane of the enclosing `vmap`s.

    The result is not batched, so a `lax.cond` on it still runs only one branch.
    """
    return condition


@in_any_lane.def_vmap
def _reduce_lanes(size: int, batched: Any, condition: Array) -> tuple[Array, bool]:
    return in_any_lane(condition.any()), False
