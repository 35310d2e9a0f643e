"""`jn.save` and `jn.load`."""

import contextlib
import json
import zipfile
from collections import ChainMap
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np

from jaxneuro.features.design import Design
from jaxneuro.io.storage.migrations import from_format_1
from jaxneuro.io.storage.replacing import Writer, replace_files
from jaxneuro.io.storage.trees import describe, rebuild
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.tracing import is_traced
from jaxneuro.solvers.result import Fit

FORMAT = 2
MAX_BYTES = 16e9
_HEADER = "header"


def save(
    path: str | PathLike[str],
    model: Model,
    fit: Any,
    *,
    unit_ids: Any = None,
    design: Design | None = None,
) -> None:
    """Write a model and its fit to one file. An earlier file stays whole until this one is.

    Args:
        path: Used as given. `np.load` can read the file, so ".npz" suits it.
        model: An optax optimiser of your own is left out, since it is code.
        fit: One fit, all the restarts, or bare parameters, such as an ensemble's.
        unit_ids: What the columns were, such as `data.unit_ids`. See `jn.saved_unit_ids`.
        design: What made the inputs. See `jn.saved_design`.
    """
    replace_files({path: writer(model, fit, unit_ids=unit_ids, design=design)})


def load(path: str | PathLike[str]) -> tuple[Any, Any]:
    """The model and the fit that `jn.save` wrote, in the precision that JAX is set to."""
    with opened(path) as (header, arrays):
        return rebuild(header["model"], arrays), rebuild(header["fit"], arrays)


def saved_unit_ids(path: str | PathLike[str]) -> np.ndarray | None:
    """The unit of each column of a saved fit, or None if `jn.save` was not given them."""
    with opened(path) as (header, arrays):
        if header.get("unit_ids") is None:
            return None
        ids = [
            rebuild(each, arrays) if isinstance(each, dict) else each for each in header["unit_ids"]
        ]
    return np.array(ids, object if len({*map(type, ids)}) > 1 else None)


def saved_design(path: str | PathLike[str]) -> Design | None:
    """The design of a saved fit, or None if `jn.save` was not given one."""
    with opened(path) as (header, arrays):
        return rebuild(header.get("design"), arrays)


def writer(
    model: Model, fit: Any, *, unit_ids: Any = None, design: Design | None = None, **notes: str
) -> Writer:
    """Check and gather all that a file will hold."""
    params = fit.params if isinstance(fit, Fit) else fit
    if not isinstance(model, Model) or isinstance(params, Model | Design | None):
        given = f"{type(model).__name__} and a {type(fit).__name__}"
        raise TypeError(
            f"save takes a path, a model and its fit or parameters, but was given a {given}. "
            "A design goes in design=."
        )
    if not isinstance(design, Design | None):
        raise TypeError(f"design is a {type(design).__name__}, not what jn.design returns first.")
    if is_traced(model, fit, design):
        raise TypeError(
            "save cannot run under jit, vmap or grad. Return the fit, and save it then."
        )
    arrays: dict[str, Any] = {}
    trees = {"model": model, "fit": fit, "design": design}
    header = {name: describe(tree, name, arrays) for name, tree in trees.items()}
    model.check_params(params)
    if unit_ids is not None:
        ids = np.asarray(unit_ids, object).tolist()
        if len(ids) != (size := getattr(params, "num_neurons", len(ids))):
            raise ValueError(f"unit_ids has {len(ids)} entries, but the fit has {size} neurons.")
        header["unit_ids"] = ids

    def as_json(unit_id: Any) -> Any:
        known = isinstance(unit_id, bytes | np.generic)
        return describe(unit_id, "unit_ids", arrays) if known else str(unit_id)

    text = json.dumps(
        {"jaxneuro_format": FORMAT, "unit_ids": None} | notes | header, default=as_json
    )
    arrays[_HEADER] = np.array(text.encode())
    return lambda file: np.savez(file, **arrays)


@contextlib.contextmanager
def opened(path: str | PathLike[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    """The header and the arrays. Whatever goes wrong in reading them names the file."""
    with Path(path).expanduser().open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is truncated, or was not written by jn.save")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header, stored = _checked_header(archive), cast(Any, archive)
                arrays = ChainMap({}, stored)  # A migration may add some.
                if header["jaxneuro_format"] == 1:
                    from_format_1(header, arrays)
                yield header, arrays
        except Exception as error:  # Damage shows as any of a dozen types, by where it falls.
            cause = error if isinstance(error, ValueError) else f"it is damaged ({error!r})"
            raise ValueError(f"{path} cannot be loaded: {cause}.") from error


def _checked_header(arrays: Any) -> dict[str, Any]:
    if sum(member.file_size for member in arrays.zip.infolist()) > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES / 1e9:g} GB")
    if _HEADER not in arrays:
        raise ValueError("it has no header, so it was not written by jn.save")
    header = json.loads(arrays[_HEADER].item())
    if header["jaxneuro_format"] > FORMAT:
        raise ValueError(
            f"it has format {header['jaxneuro_format']}, and this release reads up to {FORMAT}. "
            "Upgrade jaxneuro"
        )
    return header
