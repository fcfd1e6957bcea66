"""Clean and robust accuracy, quick enough for every epoch."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from art.data_generators import DataGenerator
from torch.utils.data import DataLoader

from art_geometry.adapter.arrays import check_inputs, check_labels, class_indices
from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import points_of
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constrained import ConstrainedThreat
from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.modes import frozen, kept_buffers
from art_geometry.runtime.randomness import seeded
from art_geometry.search.constrained import constrained_search
from art_geometry.search.margin import GLANCE, MarginSearch
from art_geometry.search.model import SearchModel
from art_geometry.trainers.batches import GeneratorSource

ROBUST_POINTS, _BATCH_SIZE = 500, 250
type Arrays = tuple[np.ndarray, np.ndarray]


def robust_accuracy(network: Network, model: SearchModel, data: Arrays, threat: ThreatModel, rows: np.ndarray) -> float:
    """The share of all ranks' `rows` that outlast a short search. One that gave it no gradient to follow does not."""

    def survivors(part: slice) -> int:
        points = points_of(network, *data, threat, rows[part])
        constrained = isinstance(threat, ConstrainedThreat)
        found = constrained_search(model, points) if constrained else MarginSearch(model, points).run(GLANCE)
        assert found.margin is not None and found.failed is not None and found.flat is not None
        return int(torch.count_nonzero((found.margin > 0) & ~found.failed & ~(found.flat & points.threat.movable)))

    return _share(sum(in_chunks(survivors, len(rows), _BATCH_SIZE)), len(rows))


class Validation:
    """Scores held-out data: a pair of arrays, or a loader, which is read once for each score."""

    def __init__(
        self, network: Network, model: Callable[[], SearchModel], data: Any, threat: ThreatModel | None
    ) -> None:
        if threat is not None and len(threat.radius) > 1:
            raise ValueError("An eps or mask per training sample does not fit validation_data: pass validation_eps.")
        self._network, self._model, self._threat = network, model, threat
        self._batches = _own_batches(network, data)
        with seeded(0):
            self._searched = _sample(iter(()) if threat is None else self._batches(), ROBUST_POINTS // ranks.count())
        self.searched_points = sum(ranks.gather(len(self._searched[0])))

    def __call__(self) -> dict[str, float]:
        network = self._network
        # Its own random numbers, so that validating does not change the training.
        with seeded(0), frozen(network.model), kept_buffers(network.model):
            correct = np.concatenate([network.predict(x) == y for x, y in self._batches()])
            scores = {"val_accuracy": _share(int(correct.sum()), len(correct))}
            if self._threat is not None:
                data, rows = self._searched, np.arange(len(self._searched[0]))
                scores["val_robust_accuracy"] = robust_accuracy(network, self._model(), data, self._threat, rows)
        return scores


def _own_batches(network: Network, data: Any) -> Callable[[], Iterator[Arrays]]:
    """A function that yields this rank's part of `data`, with labels as indices."""
    if isinstance(data, DataLoader | DataGenerator):
        source = GeneratorSource(network.classifier, data, "validation_data")
        return lambda: ((batch.x, class_indices(batch.y)) for batch in source.epoch(0))
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError("validation_data must be a pair (x, y), or a DataLoader of such pairs.")
    x = check_inputs(network.classifier, data[0], "validation_data's x")
    y = class_indices(check_labels(network.classifier, data[1], len(x), "validation_data's y"))
    return lambda: iter([(x[ranks.shard()], y[ranks.shard()])])


def _sample(batches: Iterator[Arrays], count: int) -> Arrays:
    """Up to `count` rows at random, in one pass: the data may be sorted by class, and too large to hold."""
    kept: list[tuple[float, np.ndarray, int]] = []
    for x, y in batches:
        keys = np.random.rand(len(x))
        kept += [(keys[row], np.array(x[row]), y[row]) for row in keys.argsort()[:count]]
        kept = sorted(kept, key=lambda entry: entry[0])[:count]
    return np.array([x for _, x, _ in kept]), np.array([y for _, _, y in kept])


def _share(count: int, total: int) -> float:
    counts, totals = zip(*ranks.gather((count, total)), strict=True)
    return sum(counts) / sum(totals)
