"""Compiled programs, and what they cost on a CPU: time to build, and memory mappings to keep."""

import functools
import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from jaxneuro.numerics.tracing import full_precision

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_MOST_USED = 0.6
_COMPILERS = ThreadPoolExecutor(2)


class compiled[**Arguments, Result]:
    """A function compiled at full precision. Arrays are traced, and other arguments are static."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        @functools.wraps(function)
        def traced(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            Programs.grew = True
            return _with_auto_axes(functools.partial(function, *args, **kwargs))

        functools.update_wrapper(self, function)
        self._jitted: Any = eqx.filter_jit(traced)
        self._compiling: list[Future] = []

    @full_precision
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        wait(self._compiling)
        self._compiling = []
        return self._jitted(*args, **kwargs)

    @full_precision
    def prepare(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        """Compile in another thread, for a later call with arguments of these types."""
        self._compiling.append(_COMPILERS.submit(self._jitted.lower(*args, **kwargs).compile))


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


class Programs:
    """Each kernel takes a few mappings, Linux allows about 65,000, and JAX keeps every program.

    A script that fits some dozens of shapes would end in a segmentation fault. Counting the
    mappings is slow, so it waits until something has been traced.
    """

    grew = False

    @classmethod
    def release_if_crowded(cls) -> None:
        grew, cls.grew = cls.grew, False
        if not (grew and _MAPS.exists() and _LIMIT.exists()):
            return
        if _MAPS.read_bytes().count(b"\n") > _MOST_USED * int(_LIMIT.read_text()):
            jax.clear_caches()
            gc.collect()
