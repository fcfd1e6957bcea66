"""A model from the name of its factory, as a classifier, and back to a file."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.adapter.modules import as_classifier
from art_geometry.runtime import ranks


def build(spec: str) -> nn.Module:
    """Calls `module:factory` or `file.py:factory` with no arguments."""
    where, _, name = spec.rpartition(":")
    if not where or not name.isidentifier():
        raise ValueError(
            f"Give the model as module:factory, file.py:factory, or timm:, hf: or torchvision:NAME; got {spec!r}."
        )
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


def wrap(
    model: nn.Module,
    x: np.ndarray,
    *,
    clip: Sequence[Any] | None = (0.0, 1.0),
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
