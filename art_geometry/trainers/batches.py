"""Training data as an epoch of batches, from arrays, an ART generator or a torch DataLoader."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from art.data_generators import DataGenerator, NumpyDataGenerator, PyTorchDataGenerator
from art.estimators.classification import PyTorchClassifier
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler

from art_geometry.adapter.arrays import check_inputs, check_labels, class_indices
from art_geometry.adapter.schema import NO_SCHEMA
from art_geometry.runtime import ranks
from art_geometry.runtime.arguments import require_integer
from art_geometry.runtime.checkpoints import digest
from art_geometry.runtime.randomness import draw_seed, seeded

_PREVIEW_ROWS, _IDENTIFYING_ROWS = 2048, 512


class HostBatch(NamedTuple):
    """This rank's part of a batch. `rows` are its positions in the training arrays, if there are such."""

    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray | None


class ArraySource:
    """Shuffled batches of arrays, which are read only as needed.

    Attributes:
        preview: Inputs from which to set defaults.
        preview_labels: Their labels.
        shape: The shape against which `eps` and `mask` broadcast.
        schema: The columns' names and constraints.
    """

    generator: torch.Generator | None = None
    schema = NO_SCHEMA

    def __init__(self, classifier: PyTorchClassifier, x: Any, y: Any, batch_size: int, drop_last: bool) -> None:
        require_integer("batch_size", batch_size)
        self.preview = self._x = check_inputs(classifier, x)
        self.preview_labels = self._y = check_labels(classifier, y, len(self._x))
        self.shape: tuple[int, ...] = self._x.shape
        full, left = divmod(len(self._x), batch_size)
        if drop_last and not full:
            raise ValueError(f"drop_last leaves no batch: batch_size is {batch_size} and x has {len(self._x)} rows.")
        # BatchNorm cannot train on one row, so a last batch of one joins the one before.
        self.steps = max(1, full + (left > 1 and not drop_last))
        self._ends = [*range(batch_size, self.steps * batch_size, batch_size), len(self._x) - drop_last * left]
        self.batch_size = min(batch_size, len(self._x))
        self.identity: Any = [self._x, self._y, batch_size, drop_last]

    def contents(self) -> Any:
        """What tells this data from other data with the same `identity`."""
        return None

    def epoch(self, number: int) -> Iterator[HostBatch]:
        order = ranks.from_first(torch.randperm(len(self._x), device="cpu").numpy())
        for start, end in itertools.pairwise([0, *self._ends]):
            index = order[start:end][ranks.shard()]
            yield HostBatch(self._x[index], self._y[index], index)


class GeneratorSource:
    """Batches as a generator gives them, each checked on arrival."""

    schema = NO_SCHEMA

    def __init__(self, classifier: PyTorchClassifier, generator: Any, name: str = "generator") -> None:
        self._classifier, self._batches, self._name = classifier, generator, name
        if isinstance(generator, DataGenerator):
            if generator.size is None:
                raise ValueError(f"{name}.size is None: give the generator the number of samples in an epoch.")
            self.steps = -(-generator.size // generator.batch_size)
            if isinstance(generator, PyTorchDataGenerator) and _length(generator.iterator) == self.steps:
                self._batches = generator.iterator  # starts each epoch afresh, so that a resumed run repeats exactly
        elif isinstance(generator, DataLoader):
            self.steps = _length(generator)
        else:
            raise TypeError(f"{name} must be an ART DataGenerator or a DataLoader, not {type(generator).__name__}.")
        if not self.steps:
            raise ValueError(f"{name} is empty or has no length; an IterableDataset needs __len__.")
        self.generator: torch.Generator | None = (
            self._batches.generator if isinstance(self._batches, DataLoader) else None
        )
        self._held: list[Any] = []
        self.preview, self.preview_labels = ranks.from_first(self._preview())
        self.batch_size = getattr(generator, "batch_size", None) or len(self.preview)
        self.shape: tuple[int, ...] = (1, *self.preview.shape[1:])
        self.identity: Any = [self.steps, self.shape]

    def contents(self) -> Any:
        """What tells this data from other data with the same `identity`, however it is shuffled or augmented."""
        if isinstance(self._batches, NumpyDataGenerator):
            return [self._batches.x, self._batches.y]
        if not isinstance(self._batches, DataLoader):
            return None
        dataset, (first, again) = self._batches.dataset, (self._identifying_rows() for _ in range(2))
        # Whatever differs between two readings comes from a random generator that we cannot seed.
        stable = [part for part, repeat in zip(first, again, strict=True) if np.array_equal(part, repeat)]
        stored = getattr(dataset, "tensors", None) or getattr(dataset, "targets", None)
        return [stable, stored, _subset(self._batches)]

    def epoch(self, number: int) -> Iterator[HostBatch]:
        for sampler in _samplers(self._batches):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)
        # With one seed, all ranks shuffle alike. If their batches still differ, the loader has split the rows itself.
        with seeded(ranks.from_first(draw_seed())) if ranks.count() > 1 else nullcontext():
            batches = map(self._checked, self._raw_epoch())
            first = next(batches)
        mine = ranks.shard() if ranks.count() > 1 and len(set(ranks.gather(digest(first)))) == 1 else slice(None)
        for x, y in itertools.chain([first], batches):
            yield HostBatch(x[mine], y[mine], None)

    def _identifying_rows(self) -> tuple[np.ndarray, np.ndarray]:
        loader = self._batches
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            return self._preview() if self.generator is None else (np.empty(0), np.empty(0))
        rows = np.unique(np.linspace(0, len(loader.dataset) - 1, _IDENTIFYING_ROWS).astype(int)).tolist()
        with seeded(0):
            return self._checked(loader.collate_fn([loader.dataset[row] for row in rows]))

    def _raw_epoch(self) -> Iterator[Any]:
        if isinstance(self._batches, DataLoader):
            return iter(self._batches)
        return (self._held.pop(0) if self._held else self._batches.get_batch() for _ in range(self.steps))

    def _checked(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise ValueError(f"{self._name} must yield (inputs, labels) pairs.")
        x = check_inputs(self._classifier, batch[0], f"{self._name}'s x")
        return x, check_labels(self._classifier, batch[1], len(x), f"{self._name}'s y")

    def _preview(self) -> tuple[np.ndarray, np.ndarray]:
        batches, count = [], 0
        with seeded(0):  # the same preview, and so the same defaults, when a run resumes
            for batch in self._raw_epoch():
                batches.append(tuple(np.array(part) for part in self._checked(batch)))
                if (count := count + len(batches[-1][0])) >= _PREVIEW_ROWS:
                    break
        if not isinstance(self._batches, DataLoader):
            self._held = batches  # such a generator cannot rewind
        alike = [(x, class_indices(y)) for x, y in batches if x.shape[1:] == batches[0][0].shape[1:]]
        return np.concatenate([x for x, _ in alike]), np.concatenate([y for _, y in alike])


def _samplers(loader: Any) -> Iterator[Any]:
    for name in ("sampler", "batch_sampler"):
        if (sampler := getattr(loader, name, None)) is not None:
            yield sampler
            yield from _samplers(sampler)


def _subset(loader: DataLoader[Any]) -> list[np.ndarray]:
    """The indices that choose a fold of the data set."""
    owners = [loader.dataset, *_samplers(loader)]
    chosen = [owner.indices for owner in owners if isinstance(owner, Subset | SubsetRandomSampler)]
    listed = [owner for owner in owners[1:] if isinstance(owner, list | tuple | range | np.ndarray | torch.Tensor)]
    return [np.sort(indices) for indices in chosen + [np.hstack(list(sampler)) for sampler in listed]]


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        return 0


type Source = ArraySource | GeneratorSource
