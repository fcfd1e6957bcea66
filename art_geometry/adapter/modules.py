"""A plain `nn.Module` as an ART classifier."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd
import torch
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.adapter.arrays import as_numeric
from art_geometry.adapter.forward import art_skips_forward, main_output
from art_geometry.adapter.schema import Schema, is_named
from art_geometry.runtime.modes import borrowed, frozen, kept_buffers
from art_geometry.runtime.randomness import seeded


def as_classifier(
    model: nn.Module,
    x: np.ndarray,
    *,
    clip_values: Any,
    preprocessing: Any = None,
    optimizer: torch.optim.Optimizer | None = None,
    shape_remedy: str = "",
) -> PyTorchClassifier:
    """For inputs like `x`. The model stays on its device, and a trial pass counts its classes."""
    stored = (tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point())
    weight = next(stored, torch.zeros(()))
    if weight.device.type not in ("cpu", "cuda"):
        raise ValueError(f"The model is on {weight.device}, and ART runs on the CPU or on CUDA. Call model.cpu().")
    sample = torch.tensor(np.array(x[[0, -1]], np.float64)).to(weight)
    with borrowed(model), frozen(model), kept_buffers(model), seeded(0), torch.no_grad():
        try:
            width = main_output(model(sample.clone())).reshape(2, -1).shape[1]
        except (RuntimeError, ValueError, AssertionError) as error:
            raise ValueError(f"The model fails on inputs of shape {x.shape[1:]}{shape_remedy}. {error}") from error
        nested = nn.Sequential(model) if art_skips_forward(model, sample) else model

    mean, std = (0.0, 1.0) if preprocessing is None else preprocessing
    with torch.cuda.device(weight.device) if weight.is_cuda else nullcontext():  # ART takes the current card
        return PyTorchClassifier(
            nested,
            nn.CrossEntropyLoss(),
            x.shape[1:],
            max(width, 2),
            optimizer,
            clip_values=None if clip_values is None else tuple(np.broadcast_arrays(*clip_values)),
            preprocessing=(np.squeeze(mean), np.squeeze(std)),
            device_type="gpu" if weight.is_cuda else "cpu",
        )


def bounds(clip_values: Any, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """From a pair (low, high), or from such pairs by column name. None is no bound."""
    pairs = list(dict(clip_values).values()) if is_named(clip_values) else [clip_values]
    if not all(pd.api.types.is_list_like(pair) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"clip_values must be a pair (low, high), or a dict of pairs by column; got {clip_values!r}.")
    if is_named(clip_values):
        clip_values = zip(*schema.by_position(clip_values, "clip_values", missing=(None, None)), strict=True)
    low, high = (as_numeric(schema.by_position(bound, "clip_values", np.nan), "clip_values") for bound in clip_values)
    return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
