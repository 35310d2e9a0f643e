"""Bring what an earlier release saved up to today's format, with the same predictions."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from jaxneuro.features import bases
from jaxneuro.features.terms import ON_GRID

_NO_ORIGIN = {"input_origin": {"tuple": []}}


def from_format_1(header: dict[str, Any], arrays: MutableMapping[str, np.ndarray]) -> None:
    """Changes both in place."""
    nodes = list(_objects(header))
    widths = [fields["bin_width"] for name, fields in nodes if name == "GLMParams"]

    def added(values: np.ndarray) -> dict[str, str]:
        arrays[name := f"migrated {len(arrays)}"] = values
        return {"array": name}

    for name, fields in nodes:
        if name == "LFADSParams":
            fields |= _NO_ORIGIN
        elif name == "GLMParams":
            fields |= _NO_ORIGIN | {"input_bounds": None}
        elif name == "PLDSParams":
            weights = arrays[fields["input_weights"]["array"]]
            fields |= _NO_ORIGIN | {"input_mean": added(np.zeros_like(weights[..., 0, :]))}
        elif name == "GLM" and widths:
            for setting in ("history", "coupling"):
                if (filters := _with_every_lag(fields[setting], widths[0])) is not None:
                    fields[setting] = added(filters)


def _with_every_lag(node: Any, bin_width: float) -> np.ndarray | None:
    """Format 1 read a basis from one bin back, whatever its bounds. None if that is the same."""
    kinds = {"RaisedCosine": bases.RaisedCosine, "BSpline": bases.BSpline}
    if node is None or node.get("class") not in kinds:
        return None
    low, high = node["fields"]["bounds"]["tuple"]
    num_lags = int(high / bin_width + 1e-6)
    if low / bin_width - ON_GRID <= 1 and num_lags == int(high / bin_width + ON_GRID):
        return None
    basis = kinds[node["class"]](**node["fields"] | {"bounds": (low, high)})
    return basis(bin_width * np.arange(1, num_lags + 1))


def _objects(node: Any) -> Any:
    """The name and fields of every instance of a class under this node."""
    if isinstance(node, dict) and isinstance(node.get("class"), str) and "fields" in node:
        yield node["class"], node["fields"]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    for child in children:
        yield from _objects(child)
