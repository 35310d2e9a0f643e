"""`jn.save` and `jn.load`."""

import contextlib
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.fitting.result import Fit
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.tracing import is_traced
from jaxneuro.storage.trees import describe, rebuild

FORMAT = 1
MAX_BYTES = 16e9
_HEADER = "header"


def save(path: str | PathLike[str], model: Model, fit: Fit, *, unit_ids: Any = None) -> None:
    """Write a model and its fit to one file. An earlier file stays whole until this one is.

    Args:
        path: Used as given. `np.load` can read the file, so ".npz" suits it.
        model: An optax optimiser of your own is left out, since it is code.
        fit: One fit, or all the restarts.
        unit_ids: What the columns were, such as `data.unit_ids`. See `jn.saved_unit_ids`.
    """
    if not isinstance(model, Model) or not isinstance(fit, Fit):
        given = f"{type(model).__name__} and a {type(fit).__name__}"
        raise TypeError(f"save takes a path, a model and a Fit, but was given a {given}.")
    if is_traced(model, fit):
        raise TypeError(
            "save cannot run under jit, vmap or grad. Return the fit, and save it then."
        )
    ids = None if unit_ids is None else np.asarray(unit_ids).tolist()
    if ids is not None and len(ids) != (size := getattr(fit.params, "num_neurons", len(ids))):
        raise ValueError(f"unit_ids has {len(ids)} entries, but the fit has {size} neurons.")
    write(path, model, fit, unit_ids=ids)


def load(path: str | PathLike[str]) -> tuple[Any, Fit]:
    """The model and the fit that `jn.save` wrote, in the precision that JAX is set to."""
    with opened(path) as (header, arrays):
        return rebuild(header["model"], arrays), rebuild(header["fit"], arrays)


def saved_unit_ids(path: str | PathLike[str]) -> np.ndarray | None:
    """The unit of each column of a saved fit, or None if `jn.save` was not given them."""
    with opened(path) as (header, _):
        return None if header.get("unit_ids") is None else np.array(header["unit_ids"])


def write(path: str | PathLike[str], model: Model, fit: Fit, **notes: Any) -> None:
    arrays: dict[str, Any] = {}
    trees = {"model": describe(model, "model", arrays), "fit": describe(fit, "fit", arrays)}
    header = json.dumps({"jaxneuro_format": FORMAT} | notes | trees, default=str)
    arrays[_HEADER] = np.array(header.encode())
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target.name}: there is no folder {target.parent}.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(path: str | PathLike[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    """The header and the arrays. Whatever goes wrong in reading them names the file."""
    with Path(path).expanduser().open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is truncated, or was not written by jn.save")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                yield _checked_header(arrays), arrays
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
