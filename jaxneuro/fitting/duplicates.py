"""Find units whose counts are identical, which usually means that one was exported twice."""

import numpy as np

from jaxneuro.data.checks import warn
from jaxneuro.data.trials import Trials
from jaxneuro.numerics.moments import fingerprints
from jaxneuro.numerics.tracing import to_host


def warn_of_duplicates(data: Trials) -> None:
    hashes = to_host(fingerprints(data.counts))
    values, repeats = np.unique(hashes[hashes != 0], return_counts=True)
    groups = []
    for value in values[repeats > 1]:
        columns = np.flatnonzero(hashes == value)
        counts = to_host(data.counts)[..., columns]
        if (counts == counts[..., :1]).all():
            names = columns if data.unit_ids is None else data.unit_ids[columns]
            groups.append(" and ".join(map(str, names)))
    if groups:
        warn(
            f"Duplicate units, with identical counts: {'; '.join(groups)}. Each predicts its twin, "
            "which inflates co-smoothing. Keep one of each with data.select_units."
        )
