"""Turn a tree of modules into JSON and named arrays, and back.

The library's classes go by their names in `schema.py`, and a user's by their own. Rebuilding
imports no module and calls no code that a file names, except for the
constructors of TensorFlow Probability's distributions and bijectors.
"""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import equinox as eqx
import jax
import numpy as np

from jaxneuro.features.bases import Basis
from jaxneuro.features.terms import Term
from jaxneuro.io.storage.schema import KINDS
from jaxneuro.models.distributions import tensorflow_probability
from jaxneuro.numerics.tracing import to_host

_BASES = eqx.Module, Basis, Term
_NAMES = {kind.type: name for name, kind in KINDS.items()}


class UnsavedOptimizer:
    """Stands where a model held an optax optimiser, which is code and so was not saved."""

    def init(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "This model was trained with an optimizer of your own, which files do not hold. "
            "To go on training, give it again: dataclasses.replace(model, optimizer=...)."
        )

    update = init


def describe(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for `value`. Its arrays are added to `arrays`, under their paths from `name`."""

    def each(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: describe(field, f"{name}.{key}", arrays) for key, field in fields.items()}

    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype) or (isinstance(value, type) and hasattr(value, "dtype")):
        return {"dtype": np.dtype(value).name}
    if eqx.is_array(value):
        # A user's names may hold anything, and may even spell another array's path.
        unique = "".join(c if c.isalnum() or c in "._" else "_" for c in name)
        while unique in arrays:
            unique += "_"
        arrays[unique] = to_host(value)
        return {"array": unique}
    if type(value) in _NAMES:
        attributes = KINDS[kind := _NAMES[type(value)]].attributes
        return {"kind": kind, "fields": each({k: getattr(value, a) for k, a in attributes.items()})}
    if isinstance(value, _BASES) and _package(type(value)) != "jaxneuro":
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": _name_of(type(value)), "fields": each(fields)}
    if type(value) in (tuple, list):
        items = [describe(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]
        return {type(value).__name__: items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": each(value)}
    if getattr(value, "__module__", "").startswith("tensorflow_probability"):
        for node in ("distribution", "bijector"):
            if _tfp_class(node, type(value).__name__) is not None:
                # Defaults include functions, which a file cannot hold and does not need.
                defaults = inspect.signature(type(value).__init__).parameters
                given = {
                    key: field
                    for key, field in value.parameters.items()
                    if key not in defaults or field is not defaults[key].default
                }
                return {node: type(value).__name__, "fields": each(given)}
    if hasattr(value, "init") and hasattr(value, "update"):
        return {"optimizer": None}
    raise TypeError(
        f"{name} is a {type(value).__name__}, which cannot be saved. Files hold arrays, numbers, "
        "text, lists, tuples, dicts with text keys, and your own Equinox modules of those."
    )


def rebuild(description: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `describe`."""

    def each(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: rebuild(field, arrays) for key, field in fields.items()}

    match description:
        case None | bool() | int() | float() | str():
            return description
        case {"array": name}:
            return jax.device_put(arrays[name])
        case {"tuple": items}:
            return tuple(rebuild(item, arrays) for item in items)
        case {"list": items}:
            return [rebuild(item, arrays) for item in items]
        case {"dict": fields}:
            return each(fields)
        case {"kind": name, "fields": fields} if name in KINDS:
            attributes = KINDS[name].attributes
            _check_fields(name, attributes, fields)
            return _instance(KINDS[name].type, {attributes[k]: v for k, v in each(fields).items()})
        case {"class": name, "fields": fields}:
            return _users_instance(name, each(fields))
        case {"distribution": name, "fields": fields} if kind := _tfp_class("distribution", name):
            return kind(**each(fields))
        case {"bijector": name, "fields": fields} if kind := _tfp_class("bijector", name):
            return kind(**each(fields))
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"dtype": name}:
            return np.dtype(name).type
        case {"optimizer": None}:
            return UnsavedOptimizer()
    raise ValueError(f"its header holds {str(description)[:80]}")


def _tfp_class(node: str, name: str) -> type | None:
    module = getattr(tensorflow_probability(), f"{node}s")
    kind = getattr(module, name, None)
    return (
        kind if isinstance(kind, type) and issubclass(kind, getattr(module, node.title())) else None
    )


def _users_instance(name: str, fields: dict[str, Any]) -> Any:
    # Of classes that were defined twice, as in a notebook, the later one counts.
    kinds = (kind for base in _BASES for kind in _subclasses(base) if _package(kind) != "jaxneuro")
    if (kind := {_name_of(kind): kind for kind in kinds}.get(name)) is None:
        raise ValueError(f"it holds a {name}. If that class is your own, define or import it first")
    # A base class of ours may have gained fields since, and their defaults change nothing.
    ours = [base for base in kind.__mro__ if _package(base) == "jaxneuro"]
    for field in dataclasses.fields(ours[0]) if ours else ():
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if default is not dataclasses.MISSING and field.name not in fields:
            fields[field.name] = field.metadata.get("converter", lambda value: value)(default)
    _check_fields(name, [field.name for field in dataclasses.fields(kind)], fields)
    return _instance(kind, fields)


def _check_fields(name: str, expected: Iterable[str], fields: Iterable[str]) -> None:
    if differing := {*expected} ^ {*fields}:
        raise ValueError(f"its {name} differs from that class in the fields {sorted(differing)}")


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    for key, value in attributes.items():
        object.__setattr__(instance, key, value)
    return instance


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _name_of(kind: type) -> str:
    """A user's class may move from a script into a module, but Equinox's may share its name."""
    return f"{'equinox' if _package(kind) == 'equinox' else 'user'}:{kind.__name__}"


def _subclasses(base: type) -> Iterator[type]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)
