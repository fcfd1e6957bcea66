"""Files of tensors, as training scripts save them. No pickled code is ever run."""

import argparse
import json
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from art_geometry.runtime import ranks
from art_geometry.runtime.files import atomic_writer, save_tensors

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_COMPILED = "_orig_mod."
_COLUMNS = "art_geometry.columns.v1"
_REMEDY = "Save with torch.save(model.state_dict(), path), or as safetensors; a pickled model is never loaded."


def is_safetensors(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".safetensors"


def read_tensors(path: str | Path, remedy: str) -> Any:
    try:
        if is_safetensors(path):
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_plain_data()):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, safetensors.SafetensorError:
        raise ValueError(
            f"{path} is damaged, holds more than tensors, or has the format of torch before 1.6. {remedy}"
        ) from None


def save_weights(model: nn.Module, path: str, *, columns: Sequence[str] | None, overwrite: bool) -> None:
    """A table's `columns` go where each format keeps its metadata, so that any loader still reads the file."""
    state: Any = OrderedDict((k, value.detach().cpu().contiguous().clone()) for k, value in model.state_dict().items())
    metadata = {} if columns is None else {_COLUMNS: json.dumps(list(columns))}
    if ranks.is_first():
        with atomic_writer(path, overwrite=overwrite) as file:
            if is_safetensors(path):
                file.write(safetensors.torch.save(state, metadata or None))
            else:
                state._metadata = metadata
                save_tensors(state, file)


def saved_columns(path: str) -> list[str] | None:
    """The columns of the table that these weights were trained on, if `save_weights` noted them."""
    metadata = getattr(read_tensors(path, _REMEDY), "_metadata", None)
    if is_safetensors(path):
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
    return json.loads((metadata or {}).get(_COLUMNS, "null"))


def load_weights(model: nn.Module, path: str) -> None:
    state = read_tensors(path, _REMEDY)
    if not hasattr(state, "get"):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict.")
    for key in _WRAPPERS:
        state = state[key] if isinstance(state.get(key), dict) else state
    own = model.state_dict(keep_vars=True)
    if set(state) != set(own):
        state = _renamed(state, own, path)
        # safetensors keeps just one of the names of tied weights.
        by_tensor = {id(own[name]): value for name, value in state.items() if name in own}
        state = {name: by_tensor[id(value)] for name, value in own.items() if id(value) in by_tensor} | state
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit the model. {str(error)[:600]}") from None


def _renamed(state: dict[str, Any], own: dict[str, Any], path: str) -> dict[str, Any]:
    """Less what torch.compile adds, and the prefix of a wrapper such as DataParallel or a Lightning module."""
    state = {str(name).replace(_COMPILED, ""): value for name, value in state.items()}
    starts = {name[: at + 1] for name in state for at, character in enumerate(name) if character == "."}
    matches = {prefix: sum(prefix + name in state for name in own) for prefix in ("", *sorted(starts))}
    best, *tied = (prefix for prefix, count in matches.items() if count == max(matches.values()))
    if best and tied:
        raise ValueError(f"{path} holds the model's weights under both {best!r} and {tied[0]!r}. Save one set alone.")
    return {name.removeprefix(best): value for name, value in state.items() if name.startswith(best)}


def _plain_data() -> list[Any]:
    """What else a checkpoint may hold: numpy's numbers, under numpy 1's names too, and a script's arguments."""
    builders = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    older = [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]  # type: ignore[union-attr]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?U"}
    return [*builders, *older, *dtypes, np.dtype, np.ndarray, argparse.Namespace]
