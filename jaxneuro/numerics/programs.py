"""What compiled programs cost on a CPU: time to build, and memory mappings to keep."""

import functools
import gc
from pathlib import Path

import jax

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_MOST_USED = 0.6


@functools.cache
def compiler_options() -> dict[str, bool] | None:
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
