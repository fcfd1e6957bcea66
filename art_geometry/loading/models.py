"""A model from the name of its factory and a weights file. No pickled code is ever run."""

from __future__ import annotations

import importlib
import importlib.util
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.adapter.modules import as_classifier
from art_geometry.runtime import ranks
from art_geometry.runtime.files import atomic_writer, save_tensors


def build(spec: str) -> nn.Module:
    """Calls `module:factory` or `file.py:factory` with no arguments."""
    where, _, name = spec.rpartition(":")
    if not where or not name.isidentifier():
        raise ValueError(f"The model must be given as module:factory or file.py:factory, got {spec!r}.")
    factory = getattr(_import(where), name, None)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise ValueError(f"{where} has no function or class {name!r}.")
    model = factory()
    if not isinstance(model, nn.Module):
        raise TypeError(f"{spec} must return a torch.nn.Module, not a {type(model).__name__}.")
    return model


def _import(where: str) -> Any:
    path = Path(where)
    # As under `python file.py` or `python -m module`, the model's code can import its neighbours.
    sys.path.insert(0, str(path.resolve().parent if path.suffix == ".py" else Path.cwd()))
    if path.suffix != ".py":
        return importlib.import_module(where)
    spec = importlib.util.spec_from_file_location(f"art_geometry_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_weights(model: nn.Module, path: str) -> None:
    state: Any
    try:
        state = (
            safetensors.torch.load_file(path) if _is_safetensors(path) else torch.load(path, "cpu", weights_only=True)
        )
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, safetensors.SafetensorError):
        raise ValueError(
            f"{path} is damaged, or holds more than tensors. Save with torch.save(model.state_dict(), path), or as "
            "safetensors; a pickled model is never loaded."
        ) from None
    if not hasattr(state, "get"):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict.")
    # Training scripts save the weights beside other state, and DataParallel prefixes their names.
    for key in ("state_dict", "model_state_dict", "model", "net"):
        state = state[key] if isinstance(state.get(key), dict) else state
    if set(state) != set(model.state_dict()):
        nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit the model. {str(error)[:600]}") from None


def save_weights(model: nn.Module, path: str, *, overwrite: bool) -> None:
    state = {name: value.detach().cpu().contiguous().clone() for name, value in model.state_dict().items()}
    if ranks.is_first():
        with atomic_writer(path, overwrite=overwrite) as file:
            if _is_safetensors(path):
                file.write(safetensors.torch.save(state))
            else:
                save_tensors(state, file)


def _is_safetensors(path: str) -> bool:
    return Path(path).suffix.lower() == ".safetensors"


def wrap(
    model: nn.Module,
    x: np.ndarray,
    *,
    clip: Sequence[float] | None = (0.0, 1.0),
    learning_rate: float | None = None,
    mean: Sequence[float] | float = 0.0,
    std: Sequence[float] | float = 1.0,
    device: str = "auto",
) -> PyTorchClassifier:
    """An ART classifier for inputs like `x`, with Adam if it is to be trained."""
    model.to("cuda" if ranks.start_device(device).type == "cuda" else "cpu").eval()
    return as_classifier(
        model,
        x,
        clip_values=clip,
        preprocessing=(mean, std),
        optimizer=None if learning_rate is None else torch.optim.Adam(model.parameters(), learning_rate, fused=True),
        shape_remedy="; see --input-shape",
    )
