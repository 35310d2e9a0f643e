"""Compiled programs, and what they cost on a CPU: time to build, and memory mappings to keep."""

import functools
import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Generic

import equinox as eqx
import jax

from jaxneuro.numerics.tracing import Arguments, Result, full_precision, is_transformed

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_MOST_USED = 0.6
_COMPILERS = ThreadPoolExecutor(2)


class compiled(Generic[Arguments, Result]):
    """A function compiled at full precision. Arrays are traced, and other arguments are static.

    `is_heavy` tells, from the arguments, when faster code is worth a slower compilation.
    """

    def __init__(
        self, function: Callable[Arguments, Result], is_heavy: Callable[..., bool] | None = None
    ) -> None:
        @functools.wraps(function)
        def traced(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            Programs.grew = True
            return function(*args, **kwargs)

        functools.update_wrapper(self, function)
        self._traced, self._plain, self._is_heavy = traced, eqx.filter_jit(traced), is_heavy
        self._compiling: list[Future] = []

    @full_precision
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_transformed(args, kwargs):  # A nested program may have no compiler options.
            return self._plain(*args, **kwargs)
        wait(self._compiling)
        self._compiling = []
        return self._outermost(*args, **kwargs)(*args, **kwargs)

    @full_precision
    def prepare(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        """Compile in another thread, for a later call with arguments of these types."""
        lowered = self._outermost(*args, **kwargs).lower(*args, **kwargs)
        self._compiling.append(_COMPILERS.submit(lowered.compile))

    def _outermost(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain if self._is_heavy and self._is_heavy(*args, **kwargs) else self._quick

    @functools.cached_property
    def _quick(self) -> Any:
        options: Any = {"compiler_options": _quick_options()}
        return eqx.filter_jit(self._traced, **options) if _quick_options() else self._plain


@functools.cache
def _quick_options() -> dict[str, bool] | None:
    """XLA's older CPU code generator takes half the time, in the releases that still have it."""
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options if jax.default_backend() == "cpu" else None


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
