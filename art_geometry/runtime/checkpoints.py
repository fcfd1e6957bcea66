"""Versioned checkpoint files that know which run they belong to."""

import hashlib
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from art_geometry.runtime import ranks
from art_geometry.runtime.files import PathLike, atomic_writer, save_tensors

FORMAT, VERSION = "art_geometry.checkpoint", 2


class Checkpoint:
    """A file tied to a run by `identity`, whose keys name what must match: "model", "data" and so on.

    `in_version_1` gives the identity that format version 1 recorded for the same run.
    """

    def __init__(self, path: PathLike, identity: dict[str, Any], in_version_1: Callable[[], dict[str, Any]]) -> None:
        self.path, self._in_version_1 = Path(path), in_version_1
        self.identity = _digests(identity)

    def load(self) -> dict[str, Any] | None:
        """The saved state, or None before the first save. The first rank reads it for all."""
        outcome: dict[str, Any] | Exception | None = None
        if ranks.is_first():
            try:
                outcome = self._read()
            except (OSError, ValueError) as error:
                outcome = error
        outcome = ranks.from_first(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def save(self, state: dict[str, Any]) -> None:
        if ranks.is_first():
            with atomic_writer(self.path) as file:
                content = {"format": FORMAT, "version": VERSION, "identity": self.identity, "state": _plain(state)}
                save_tensors(content, file)
                file.seek(0)
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                    raise ValueError(f"checkpoint: the run's state holds objects that cannot load safely: {unsafe}.")

    def _read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            # An unwritable place should fail now, not after the first hour of work.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
            return None
        remedy = "The file is untouched; choose another path."
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(f"checkpoint {self.path} is damaged or is not a checkpoint. {remedy}") from error
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(f"checkpoint {self.path} was not written by art_geometry. {remedy}")
        if content["version"] > VERSION:
            raise ValueError(f"checkpoint {self.path} has format version {content['version']}: upgrade art_geometry.")
        expected = _digests(self._in_version_1()) if content["version"] == 1 else self.identity
        if different := [name for name, value in expected.items() if content["identity"].get(name) != value]:
            raise ValueError(f"checkpoint {self.path} was made for a different {' and '.join(different)}. {remedy}")
        return dict(content["state"])


def architecture(model: nn.Module) -> list[Any]:
    """What identifies a model apart from the values of its weights."""
    layers = [(type(module).__name__, _without_addresses(module.extra_repr())) for module in model.modules()]
    return [layers, [(name, tuple(value.shape), str(value.dtype)) for name, value in model.named_parameters()]]


def digest(value: Any) -> str:
    """A hash of nested containers, arrays and plain values that is the same in every process."""
    if isinstance(value, Tensor):
        value = (value.dequantize() if value.is_quantized else value).detach().cpu().double().numpy()
    state = hashlib.sha256()
    if isinstance(value, np.ndarray):
        state.update(repr(value.shape).encode())
        rows = np.atleast_1d(value)
        for block in np.array_split(rows, max(1, rows.size >> 20)):
            state.update(np.ascontiguousarray(block, np.float64).data)
    elif isinstance(value, dict):
        return digest(sorted(value.items(), key=lambda item: item[0]))
    elif isinstance(value, list | tuple):
        state.update("".join(map(digest, value)).encode())
    elif isinstance(value, int | float | np.number):
        state.update(repr(float(value)).encode())
    else:
        state.update(_without_addresses(repr(value)).encode())
    return state.hexdigest()


def _digests(identity: dict[str, Any]) -> dict[str, str]:
    return {name: digest(value) for name, value in identity.items()}


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def _plain(value: Any) -> Any:
    """numpy scalars, which schedulers pick up from users' formulas, do not load under `weights_only`."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value
