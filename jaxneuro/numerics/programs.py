"""Keep compiled programs from using up the process's memory mappings.

On a CPU each kernel takes a few mappings, and Linux allows about 65,000. JAX keeps every program,
so a script that fits some dozens of shapes would end in a segmentation fault.
"""

import gc
from pathlib import Path

import jax

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_MOST_USED = 0.6


class Programs:
    """Counting the mappings is slow, so it waits until something has been traced."""

    grew = False

    @classmethod
    def release_if_crowded(cls) -> None:
        grew, cls.grew = cls.grew, False
        if not (grew and _MAPS.exists() and _LIMIT.exists()):
            return
        if _MAPS.read_bytes().count(b"\n") > _MOST_USED * int(_LIMIT.read_text()):
            jax.clear_caches()
            gc.collect()
