"""Find units whose counts are identical, which usually means that one was exported twice."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxneuro.data.checks import warn
from jaxneuro.data.trials import Trials


def warn_of_duplicates(data: Trials) -> None:
    fingerprints = np.asarray(_fingerprints(data.counts))
    values, repeats = np.unique(fingerprints[fingerprints != 0], return_counts=True)
    groups = []
    for value in values[repeats > 1]:
        columns = np.flatnonzero(fingerprints == value)
        counts = np.asarray(data.counts)[..., columns]
        if (counts == counts[..., :1]).all():
            names = columns if data.unit_ids is None else data.unit_ids[columns]
            groups.append(" and ".join(map(str, names)))
    if groups:
        warn(
            f"Duplicate units, with identical counts: {'; '.join(groups)}. Each predicts its twin, "
            "which inflates co-smoothing. Keep one of each with data.select_units."
        )


@jax.jit
def _fingerprints(counts: Float[Array, "trial time neuron"]) -> UInt32[Array, " neuron"]:
    """A hash of each column, 0 for a silent one. Integer sums are exact in any order."""
    rows = counts.reshape(-1, counts.shape[-1]).astype(jnp.float32)
    bits = jax.lax.bitcast_convert_type(rows, jnp.uint32)
    weights = jnp.arange(1, len(rows) + 1, dtype=jnp.uint32) * np.uint32(2654435761)
    weights = (weights ^ (weights >> 15)) * np.uint32(2246822519) | 1
    return ((bits ^ (bits >> 16)) * weights[:, None]).sum(0, dtype=jnp.uint32)
