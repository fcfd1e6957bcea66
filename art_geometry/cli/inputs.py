"""From the shared flags to a model, its data and checked output files."""

import tempfile
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.adapter.modules import bounds
from art_geometry.adapter.schema import Schema
from art_geometry.loading import data, hubs, models, photos, pixels
from art_geometry.loading.classes import Classes, in_model_classes
from art_geometry.loading.settings import read_json
from art_geometry.loading.split import Split
from art_geometry.loading.weights import load_weights, saved_columns
from art_geometry.runtime import ranks

_INPUT_FILES = ("data", "weights", "labels", "class_map", "threat", "baseline")
_IMAGE_AXES = 3


class Loaded(NamedTuple):
    """`x` is an array, a DataFrame, or photos that are read as they are needed. `resizing` says how, in words."""

    model: nn.Module
    classifier: PyTorchClassifier
    x: Any
    split: Split
    resizing: str | None


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def load(
    args: Namespace, split: str, learning_rate: float | None
) -> tuple[nn.Module, PyTorchClassifier, np.ndarray, Split]:
    """With all inputs in one array."""
    model, classifier, x, labelled, _ = load_lazily(args, split, learning_rate)
    return model, classifier, x.stacked() if isinstance(x, photos.Photos) else np.asarray(x), labelled


def load_lazily(args: Namespace, split: str, learning_rate: float | None = None, clip_values: Any = None) -> Loaded:
    """`clip_values` may go by column, and stands in for --clip."""
    for name in ("clip", "data_range"):
        if (pair := getattr(args, name)) and pair[0] >= pair[1]:
            raise ValueError(f"--{name.replace('_', '-')} needs LOW under HIGH.")
    class_map = read_json(args.class_map) if args.class_map else None
    file = data.FileOptions(**given(args, *data.FileOptions._fields))
    if args.weights and not file.columns and data.is_table(args.data):
        file = file._replace(columns=saved_columns(args.weights))
    raw = data.find(args.data, split, root=args.data_root, points=args.points, seed=args.seed, file=file)

    with ranks.first_goes_first():
        hub = hubs.published(args.model, pretrained=not args.weights, nb_classes=args.classes and len(args.classes))
    if hub and (clash := given(args, "mean", "std", "clip", "input_shape")):
        raise ValueError(f"{args.model} has its own preprocessing, so leave out --{min(clash).replace('_', '-')}.")
    model = hub.model if hub else models.build(args.model)
    if args.weights:
        load_weights(model, args.weights)

    images, transform, resizing = _photos(args, raw, hub)
    if transform is None:
        x, clip = _in_memory(args, raw, as_table=bool(vars(args).get("threat")))
        sample = np.asarray(x[:2])
    else:
        sample, clip = photos.Photos(images[:2], transform).stacked(), args.clip or (0.0, 1.0)
    clip = clip if clip_values is None else bounds(clip_values, Schema.of(raw.x))
    normalization = {"mean": hub.mean, "std": hub.std} if hub else given(args, "mean", "std")
    classifier = models.wrap(model, sample, clip=clip, learning_rate=learning_rate, device=args.device, **normalization)

    classes = Classes(args.classes) if args.classes else hub and hub.classes
    if args.classes and args.data in data.NAMED:  # their order is fixed, so other names only rename them
        raw = raw._replace(class_names=None)
    labelled = in_model_classes(raw, classifier.nb_classes, classes, class_map)
    if transform is not None:
        _check_photos(images, verbose=not args.quiet)
        x = photos.Photos(images, transform, labelled.y)
    return Loaded(model, classifier, x, labelled, resizing)


def _photos(args: Namespace, raw: Split, hub: hubs.Published | None) -> tuple[Any, photos.Transform | None, str | None]:
    """The images, with their transform and its description if they are to be resized."""
    if hub and not raw.is_pixels:
        return pixels.as_bytes(raw, layout=args.layout, data_range=args.data_range), hub.transform, hub.description
    if hub:
        return raw.x, hub.transform, hub.description
    shape: Sequence[int] = args.input_shape or ()
    if photos.are_files(raw.x) and len(shape) == _IMAGE_AXES:
        transform = partial(pixels.fitted, shape=tuple(shape), data_range=args.data_range, clip=args.clip)
        return raw.x, transform, f"a bicubic resize and centre crop to {'x'.join(map(str, shape))}"
    return raw.x, None, None


def _in_memory(args: Namespace, raw: Split, *, as_table: bool) -> tuple[Any, Any]:
    is_frame = isinstance(raw.x, pd.DataFrame) and not (args.input_shape or args.data_range)
    if is_frame and as_table:
        return raw.x.reset_index(drop=True), args.clip
    x, clip = pixels.as_model_inputs(data.decoded(raw), **given(args, "input_shape", "layout", "data_range", "clip"))
    return raw.x.reset_index(drop=True) if is_frame else x, clip


def _check_photos(images: np.ndarray, *, verbose: bool) -> None:
    """A damaged file must not end the run after hours of work."""
    files = list(images) if photos.are_files(images) else []
    with ranks.progress_bar(len(files), "Checking photos", verbose) as progress:
        for file in files:
            photos.read(file)
            progress.update(1)


def check_outputs(args: Namespace, *outputs: str | None) -> None:
    """Before the work, so that none of it is lost."""
    paths = [Path(output).resolve() for output in outputs if output]
    inputs = (*map(vars(args).get, _INPUT_FILES), args.model.rpartition(":")[0])
    read = {Path(name).resolve() for name in inputs if name}
    written = [*paths, *([Path(args.checkpoint).resolve()] if args.checkpoint else [])]
    if len(set(written) - read) < len(written):
        raise ValueError("Each output needs a file of its own, apart from the files that are read and the checkpoint.")
    for path in paths:
        check_writable(path, replace=args.force)


def check_writable(path: Path, *, replace: bool) -> None:
    if path.is_dir() or (path.exists() and not replace):
        raise FileExistsError(f"{path} exists. Choose another name, or pass --force to replace a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()
