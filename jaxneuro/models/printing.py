"""Reprs that fit on a line or two: settings that are not the default, and shapes of arrays."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxneuro.numerics.tracing import is_traced

_MOST_VALUES = 4


def short_repr(module: Any) -> str:
    shown = []
    for field in sorted(dataclasses.fields(module), key=lambda field: bool(field.kw_only)):
        text = _text(getattr(module, field.name))
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if text != _text(None if default is dataclasses.MISSING else default):
            shown.append(f"{field.name}={text}")
    return f"{type(module).__name__}({', '.join(shown)})"


def _text(value: Any) -> str:
    if isinstance(value, float) or eqx.is_array(value):
        if is_traced(value) or not 0 < np.size(value) <= _MOST_VALUES or np.ndim(value) > 1:
            return f"<{'×'.join(map(str, np.shape(value))) or 'traced'}>"
        numbers = ", ".join(f"{number:.4g}" for number in np.ravel(value))
        return f"[{numbers}]" if np.ndim(value) else numbers
    if isinstance(value, dict):
        if value.keys() == {""}:  # A GLM's priors on all its weights.
            return _text(value[""])
        return "{" + ", ".join(f"{key!r}: {_text(item)}" for key, item in value.items()) + "}"
    if hasattr(value, "update"):
        return "an optax optimiser"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]" if len(value) <= 8 else f"{len(value)} entries"
    if isinstance(value, eqx.Module) and len(leaves := jax.tree.leaves(value)) > _MOST_VALUES:
        return f"{type(value).__name__}({sum(map(np.size, leaves)):,} numbers)"
    return short_repr(value) if isinstance(value, eqx.Module) else repr(value)
