"""Write files so that an earlier one stays whole until the new one is."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import BinaryIO

type Writer = Callable[[BinaryIO], object]


def replace_files(writers: Mapping[str | PathLike[str], Writer]) -> None:
    """Write each beside its target, and rename them only once all are written."""
    targets = [Path(path).expanduser().resolve() for path in writers]
    partials = [target.with_name(f".{uuid.uuid4().hex}.partial") for target in targets]
    for target in targets:
        if not target.parent.is_dir():
            raise FileNotFoundError(
                f"Cannot save {target.name}: there is no folder {target.parent}."
            )
        if target.is_dir():
            raise IsADirectoryError(f"Cannot write {target}: it is a folder.")
    try:
        for target, partial, write in zip(targets, partials, writers.values(), strict=True):
            with _naming(target), partial.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        for target, partial in zip(targets, partials, strict=True):
            with _naming(target):
                partial.replace(target)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _naming(target: Path) -> Iterator[None]:
    """A full disk's error names no file, and others would name the hidden one."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        message = f"Cannot write {target}: {reason}. Any earlier file there is unchanged."
        raise type(error)(message) from error
