"""Versioned JSON files, with arrays stored exactly."""

import base64
import json
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from art_geometry.reporting.migration import upgraded
from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import require_memory
from art_geometry.runtime.files import PathLike, atomic_writer

VERSIONS = {"report": 2, "curve": 2, "result": 1, "certificates": 1}


def write_text(path: PathLike, text: str, overwrite: bool) -> None:
    if ranks.is_first():
        with atomic_writer(path, overwrite=overwrite) as file:
            file.write(text.encode())


def dumps(kind: str, content: dict[str, Any]) -> str:
    return json.dumps(
        {"format": f"art_geometry.{kind}", "version": VERSIONS[kind], **content}, default=_encode, allow_nan=False
    )


def load[Loaded](path: PathLike, kind: str, build: Callable[[dict[str, Any]], Loaded]) -> Loaded:
    try:
        content = json.loads(Path(path).read_bytes(), object_hook=_decode)
    except (ValueError, TypeError, KeyError, RecursionError, zlib.error) as error:
        raise ValueError(f"{path} is damaged or is not JSON: {error}") from None
    found = content.get("format") if isinstance(content, dict) else None
    if found != f"art_geometry.{kind}":
        raise ValueError(f"{path} is not an art_geometry {kind}; its format is {found!r}.")
    if content.get("version") not in range(1, VERSIONS[kind] + 1):
        raise ValueError(f"{path} has format version {content.get('version')}: upgrade art_geometry to read it.")
    try:
        return build(upgraded(kind, content))
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}.") from None
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from None


def _encode(array: np.ndarray) -> Any:
    if array.dtype.kind != "f":
        return array.tolist()
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    packed = base64.b64encode(zlib.compress(little_endian.tobytes(), 1)).decode()
    return {"dtype": little_endian.dtype.str, "shape": array.shape, "zlib_base64": packed}


def _decode(value: dict[str, Any]) -> Any:
    if "zlib_base64" not in value:
        return value
    size = math.prod(map(int, value["shape"])) * np.dtype(value["dtype"]).itemsize
    require_memory(2 * size, torch.device("cpu"), "An array in this file", "Open it on a larger machine.")
    data = zlib.decompressobj().decompress(base64.b64decode(value["zlib_base64"]), max_length=max(size, 0) + 1)
    return np.frombuffer(data, value["dtype"]).reshape(value["shape"]).copy()
