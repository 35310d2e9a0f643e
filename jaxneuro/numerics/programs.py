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
# That library is fast at matrix products, but slow at sums over narrow arrays.
_ALWAYS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# The older code generator takes half the time, but its loops can be three times slower.
_WHEN_SMALL = {"xla_cpu_use_fusion_emitters": False}
_SMALL_BYTES = 2**25


class compiled(Generic[Arguments, Result]):
    """A function compiled at full precision. Arrays are traced, and other arguments are static."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        @functools.wraps(function)
        def traced(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            Programs.grew = True
            return function(*args, **kwargs)

        functools.update_wrapper(self, function)
        self._traced, self._nested = traced, eqx.filter_jit(traced)
        self._by_size: dict[bool, Any] = {}
        self._compiling: list[Future] = []

    @full_precision
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_transformed(args, kwargs):
            return self._nested(*args, **kwargs)
        while self._compiling:
            wait([self._compiling.pop()])
        return self._outermost(args, kwargs)(*args, **kwargs)

    @full_precision
    def prepare(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        """Compile in another thread, for a later call with arguments of these types."""
        lowered = self._outermost(args, kwargs).lower(*args, **kwargs)
        self._compiling.append(_COMPILERS.submit(lowered.compile))

    def _outermost(self, *arguments: Any) -> Any:
        """With compiler options, which a nested program may not have."""
        arrays = filter(eqx.is_inexact_array, jax.tree.leaves(arguments))
        small = sum(array.size * array.dtype.itemsize for array in arrays) < _SMALL_BYTES
        if small not in self._by_size:
            options: Any = {"compiler_options": _compiler_options(small)}
            self._by_size[small] = eqx.filter_jit(self._traced, **options)
        return self._by_size[small]


@functools.cache
def _compiler_options(small: bool) -> dict[str, Any] | None:
    """Those that this release of JAX knows."""

    def is_known(name: str, value: Any) -> bool:
        try:
            jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if jax.default_backend() != "cpu":
        return None
    wanted = _ALWAYS | _WHEN_SMALL if small else _ALWAYS
    return dict(option for option in wanted.items() if is_known(*option)) or None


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
