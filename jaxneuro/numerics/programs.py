"""How the library compiles, and the guard that keeps its programs from filling the process."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from jaxneuro.numerics.tracing import full_precision

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_MOST_USED = 0.6


def compiled[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Compile at full precision. Arrays are traced, and other arguments are static."""

    @functools.wraps(function)
    def traced(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return _with_auto_axes(functools.partial(function, *args, **kwargs))

    return full_precision(eqx.filter_jit(traced))


def _with_auto_axes[Result](call: functools.partial[Result]) -> Result:
    """Let XLA divide the work, also where `jax.set_mesh` would have every operation say how."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return call()
    arrays, others = eqx.partition((call.args, call.keywords), eqx.is_array)
    static = []

    def of_arrays(arrays: Any) -> Any:
        args, kwargs = eqx.combine(arrays, others)
        results, rest = eqx.partition(call.func(*args, **kwargs), eqx.is_array)
        static.append(rest)
        return results

    results = jax.sharding.auto_axes(of_arrays, out_sharding=jax.P())(arrays)
    return eqx.combine(results, *static)


def make_room() -> None:
    """Drop JAX's compiled programs if they are about to use up Linux's memory mappings.

    Each CPU kernel takes a mapping, Linux allows about 65,000, and JAX keeps every program. A
    script that fits a hundred shapes would end in a segmentation fault. Counting is slow, so call
    this while a fit is being traced, which is only when it is of a new kind.
    """
    if _LIMIT.exists() and _MAPS.read_bytes().count(b"\n") > _MOST_USED * int(_LIMIT.read_text()):
        jax.clear_caches()
        gc.collect()
