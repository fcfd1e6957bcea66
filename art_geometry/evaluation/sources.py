"""Arrays, tables, data sets and loaders, as parts that fit in memory."""

import os
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset, SequentialSampler, Subset

from art_geometry.adapter.arrays import as_numeric
from art_geometry.runtime.chunks import require_memory

_BATCHES_PER_PART = 4  # as many as the gradient searches take at once
_PART_BYTES = 2**27
_INPUT_KEYS = ("pixel_values", "image", "inputs", "input", "x")
_LABEL_KEYS = ("labels", "label", "target", "y")


class Part(NamedTuple):
    """`x` is an array or a DataFrame, and `y` is None if the data has no labels. `ids` name the points."""

    x: Any
    y: Any
    ids: list[str]

    def rows(self, chosen: np.ndarray) -> Part:
        x = self.x.iloc[chosen] if isinstance(self.x, pd.DataFrame) else self.x[chosen]
        return Part(x, self.y[chosen], [self.ids[row] for row in chosen])


class InMemory:
    """An array, a memory map, a tensor or a DataFrame, of which `y` may name a column."""

    streamed, classes, transform = False, None, None

    def __init__(self, x: Any, y: Any) -> None:
        self.description = type(x).__name__
        if isinstance(x, pd.DataFrame):
            self._part = Part(*_without_labels(x, y), list(map(str, x.index)))
        else:
            array = as_numeric(x, "x")
            self._part = Part(array, y, list(map(str, range(len(np.atleast_1d(array))))))

    def parts(self, batch_size: int | None) -> Iterator[Part]:
        yield self._part


class Streamed:
    """A `DataLoader` or a `Dataset`, read once."""

    streamed = True

    def __init__(self, data: DataLoader | Dataset, y: Any) -> None:
        if y is not None:
            raise ValueError("With a DataLoader or a Dataset, leave y out: its batches hold the labels.")
        self._loader = data if isinstance(data, DataLoader) else DataLoader(data, batch_size=16)
        dataset = self._loader.dataset
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        self.classes, self.transform = getattr(dataset, "classes", None), getattr(dataset, "transform", None)
        self.description = f"{type(dataset).__name__} {getattr(dataset, 'root', '')}".strip()

    def parts(self, batch_size: int | None) -> Iterator[Part]:
        """A few batches of `batch_size` at a time, or with None, all of the data."""
        points, ids = self._points(), self._ids()
        for first in points:
            size = None
            if batch_size is not None:
                size = batch_size * int(np.clip(_PART_BYTES // (batch_size * first[0].nbytes), 1, _BATCHES_PER_PART))
            yield _stacked([first], islice(points, size and size - 1), ids)

    def _points(self) -> Iterator[tuple[np.ndarray, Any]]:
        for batch in self._loader:
            inputs, labels = _inputs_and_labels(batch)
            # A copy, since a loader may fill the same buffer again.
            inputs = as_numeric(inputs, "Each batch of x").copy()
            labels = labels.tolist() if torch.is_tensor(labels) else labels
            yield from zip(inputs, [None] * len(inputs) if labels is None else labels, strict=True)

    def _ids(self) -> Iterator[str]:
        batches = self._loader.batch_sampler
        in_order = isinstance(getattr(batches, "sampler", None), SequentialSampler)
        return iter((in_order and _file_names(self._loader.dataset)) or map(str, count()))


def source_of(x: Any, y: Any) -> InMemory | Streamed:
    return Streamed(x, y) if isinstance(x, DataLoader | Dataset) else InMemory(x, y)


def _without_labels(frame: pd.DataFrame, y: Any) -> tuple[pd.DataFrame, Any]:
    if isinstance(y, str):
        if y not in frame.columns:
            raise ValueError(f"y names {y!r}, which is not a column of x.")
        return frame.drop(columns=y), frame[y]
    if isinstance(y, pd.Series) and not y.index.equals(frame.index) and set(y.index) == set(frame.index):
        raise ValueError("y has the rows of x in another order. Pass y.loc[x.index], or y.to_numpy() to keep it.")
    return frame, y


def _inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        inputs, labels = (next((batch[k] for k in keys if k in batch), None) for keys in (_INPUT_KEYS, _LABEL_KEYS))
        if inputs is None or (labels is None and len(batch) > 1):
            raise ValueError(f"Which of a batch's {list(batch)} are inputs and labels? Make the data yield (x, y).")
        return inputs, labels
    if isinstance(batch, list | tuple):
        return batch[0], batch[1] if len(batch) > 1 else None
    return batch, None


def _stacked(points: list[tuple[np.ndarray, Any]], more: Iterator[tuple[np.ndarray, Any]], ids: Iterator[str]) -> Part:
    for point in more:
        if point[0].shape != points[0][0].shape:
            raise ValueError(f"x holds inputs of shapes {points[0][0].shape} and {point[0].shape}. Resize them.")
        points.append(point)
        require_memory(len(points) * point[0].nbytes, torch.device("cpu"), "Holding x", "Pass fewer points.")
    inputs, labels = zip(*points, strict=True)
    return Part(np.stack(inputs), None if labels[0] is None else np.array(labels), list(islice(ids, len(points))))


def _file_names(dataset: Any) -> list[str] | None:
    """Those of a torchvision `ImageFolder`, or of a data set like it."""
    if isinstance(dataset, Subset):
        names = _file_names(dataset.dataset)
        return names and [names[index] for index in dataset.indices]
    samples = getattr(dataset, "samples", None)
    if not (hasattr(dataset, "root") and isinstance(samples, list) and len(samples) == len(dataset)):
        return None
    if not all(isinstance(sample, tuple) and isinstance(sample[0], str | os.PathLike) for sample in samples):
        return None
    return [os.path.relpath(sample[0], dataset.root) for sample in samples]
