"""Writing a file so that a crash never leaves half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

type PathLike = str | os.PathLike[str]


@contextmanager
def atomic_writer(path: PathLike, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    path = Path(path)
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise type(error)(f"Could not write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def save_tensors(content: Any, file: BinaryIO) -> None:
    """`torch.save`, which hides a full disk behind a RuntimeError about its archive."""
    try:
        torch.save(content, file)
    except RuntimeError as error:
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
