"""From the model and the data that a user has, to a classifier and labelled parts."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.adapter.arrays import (
    BOX_ROUNDING,
    as_numeric,
    blocks,
    check_inputs,
    check_labels,
    class_indices,
    may_be_pixels,
)
from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.labels import by_index
from art_geometry.adapter.modules import as_classifier, bounds
from art_geometry.adapter.network import check_classifier, opened
from art_geometry.adapter.schema import Schema
from art_geometry.evaluation.sources import Part, source_of
from art_geometry.runtime import ranks


@dataclass(frozen=True)
class DataOptions:
    """The keywords of `evaluate` that concern the model's wrapping and the data."""

    clip_values: Any = None
    preprocessing: Any = None
    flip_from: Any = None
    keep_examples: bool | None = None


class Feed:
    """Reads the data once. `classifier` and the other attributes are known from the first part on.

    Attributes:
        own_labels: Whether the data has no labels, so that the model's decisions stand in for them.
        decided: The classes that the model gave to any point, where labels or `flip_from` called for its decisions.
        inputs_hash: Of all inputs so far. It does not depend on how they were batched.
    """

    classifier: PyTorchClassifier

    def __init__(self, model: Any, x: Any, y: Any, data: DataOptions) -> None:
        if not isinstance(model, nn.Module):
            check_classifier(model)
            if data.clip_values is not None or data.preprocessing is not None:
                raise ValueError("clip_values and preprocessing are for an nn.Module. A classifier has its own.")
        self._model, self.data, self.source = model, data, source_of(x, y)
        self.own_labels, self.inputs_hash = False, hashlib.sha256()
        self.decided: set[int] = set()
        self.class_names: Sequence[str] | None = None
        self.flip_from: list[int] | None = None

    def unlabelled(self, batch_size: int | None) -> Iterator[Part]:
        """The parts as they come. With `batch_size` None there is just one."""
        for part in self.source.parts(batch_size):
            if not hasattr(self, "classifier"):
                self.classifier = self._wrapped(part.x) if isinstance(self._model, nn.Module) else self._model
            yield part
            del part  # before the next one is read
        if not hasattr(self, "classifier"):
            raise ValueError("x has no rows.")

    def labelled(
        self, batch_size: int | None, *, class_names: Sequence[str] | None, outputs: str, threshold: float | None
    ) -> Iterator[Part]:
        """The parts with class indices as labels, less the points that `flip_from` leaves out."""
        total = 0
        for part in self.unlabelled(batch_size):
            x = check_inputs(self.classifier, part.x)
            self._note(x, class_names)
            self.own_labels, labels = part.y is None, part.y
            if self.own_labels or self.flip_from is not None:
                with opened(self.classifier, x, outputs=outputs, threshold=threshold) as network:
                    decided = ranks.from_first(Decisions(network, x).predictions(x))
                self.decided |= set(decided.tolist())
                labels = decided.clip(0) if self.own_labels else labels
            labels = check_labels(self.classifier, by_index(labels, self.class_names), len(x))
            part = part._replace(y=class_indices(labels))
            if self.flip_from is not None:
                part = part.rows(np.flatnonzero(np.isin(part.y, self.flip_from)))
            total += len(part.ids)
            if part.ids:
                yield part
            del part, x
        if not total:
            raise ValueError(f"No point is of the class {self.data.flip_from!r} that flip_from names.")

    def _note(self, x: np.ndarray, class_names: Sequence[str] | None) -> None:
        classes = self.classifier.nb_classes
        if class_names is not None and len(class_names) != classes:
            raise ValueError(f"class_names has {len(class_names)} names for {classes} classes.")
        own = self.source.classes
        self.class_names = own if class_names is None and own is not None and len(own) == classes else class_names
        if self.data.flip_from is not None:
            wanted = by_index(np.atleast_1d(self.data.flip_from), self.class_names, "flip_from")
            self.flip_from = check_labels(self.classifier, wanted, len(wanted), "flip_from").tolist()
        for block in blocks(x):
            self.inputs_hash.update(np.ascontiguousarray(block, np.float32).data)
        if self.source.streamed and len(set(ranks.gather(self.inputs_hash.hexdigest()))) > 1:
            raise ValueError("Each process must get the same data, and evaluate shares it out. Use no sampler.")

    def _wrapped(self, given: Any) -> PyTorchClassifier:
        x, clip_values = as_numeric(given, "x"), self.data.clip_values
        if x.ndim < 2 or not x.size:
            raise ValueError(f"x has shape {x.shape}, but needs one row for each point.")
        schema, preprocessing = Schema.of(given), self.data.preprocessing
        if preprocessing is not None:
            mean, std = preprocessing
            preprocessing = schema.by_position(mean, "mean", missing=0), schema.by_position(std, "std", missing=1)
        if clip_values is not None:
            clip_values = bounds(clip_values, schema)
        elif not isinstance(given, pd.DataFrame) or may_be_pixels(x):
            clip_values = _unit_range(x)
        return as_classifier(self._model, x, clip_values=clip_values, preprocessing=preprocessing)


def _unit_range(x: np.ndarray) -> tuple[float, float]:
    low, high = float(x.min()), float(x.max())
    if low < -BOX_ROUNDING or high > 1 + BOX_ROUNDING:
        raise ValueError(
            f"x runs from {low:g} to {high:g}, so its range is not 0 to 1. If it was normalized, pass it as it was "
            "before, with preprocessing=(mean, std). Otherwise pass clip_values=(low, high), in the units of eps; "
            "None is no bound."
        )
    return 0.0, 1.0
