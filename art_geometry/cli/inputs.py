"""From the shared flags to a model, its data and checked output files."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.loading import data, models
from art_geometry.loading.pixels import as_model_inputs


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def load(
    args: Namespace, split: str, learning_rate: float | None
) -> tuple[nn.Module, PyTorchClassifier, np.ndarray, data.Split]:
    for name in ("clip", "data_range"):
        if (bounds := getattr(args, name)) and bounds[0] >= bounds[1]:
            raise ValueError(f"--{name.replace('_', '-')} needs LOW under HIGH.")
    model = models.build(args.model)
    if args.weights:
        models.load_weights(model, args.weights)
    raw = data.read(
        args.data, split, root=args.data_root, points=args.points, seed=args.seed, keys=args.keys, classes=args.classes
    )
    x, clip = as_model_inputs(
        raw, input_shape=args.input_shape, layout=args.layout, data_range=args.data_range, clip=args.clip
    )
    classifier = models.wrap(
        model, x, clip=clip, learning_rate=learning_rate, mean=args.mean, std=args.std, device=args.device
    )
    return model, classifier, x, raw


def check_outputs(args: Namespace, *outputs: str | None) -> None:
    """Before the work, so that none of it is lost."""
    paths = [Path(output).resolve() for output in outputs if output]
    inputs = (args.data, args.weights, args.model.rpartition(":")[0])
    read = {Path(name).resolve() for name in inputs if name}
    written = [*paths, *([Path(args.checkpoint).resolve()] if args.checkpoint else [])]
    if len(set(written) - read) < len(written):
        raise ValueError("Each output needs a file of its own, apart from the model, weights, data and checkpoint.")
    for path in paths:
        if path.is_dir() or (path.exists() and not args.force):
            raise FileExistsError(f"{path} exists. Choose another name, or pass --force to replace a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
