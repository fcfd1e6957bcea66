"""Clean and robust accuracy on held-out data, quick enough for every epoch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from art_geometry.adapter.arrays import check_inputs, check_labels, class_indices
from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import points_of
from art_geometry.geometry import ThreatModel
from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.modes import frozen
from art_geometry.runtime.randomness import seeded
from art_geometry.search.margin import GLANCE, MarginSearch
from art_geometry.search.model import SearchModel

ROBUST_POINTS, _BATCH_SIZE = 500, 250


class Validation:
    def __init__(
        self, network: Network, model: Callable[[], SearchModel], data: Any, threat: ThreatModel | None
    ) -> None:
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise ValueError("validation_data must be a pair (x, y).")
        if threat is not None and len(threat.radius) > 1:
            raise ValueError("An eps or mask per training sample does not fit validation_data: pass validation_eps.")
        self._network, self._model, self._threat = network, model, threat
        self._x = check_inputs(network.classifier, data[0], "validation_data's x")
        self._y = class_indices(check_labels(network.classifier, data[1], len(self._x), "validation_data's y"))

    def __call__(self) -> dict[str, float]:
        network, x, y = self._network, self._x, self._y
        # Its own random numbers, so that validating does not change the training.
        with seeded(0), frozen(network.model):
            correct = network.predict(x[ranks.shard()]) == y[ranks.shard()]
            scores = {"val_accuracy": sum(ranks.gather(int(correct.sum()))) / len(x)}
            if self._threat is not None:
                chosen = np.random.permutation(len(x))[:ROBUST_POINTS]  # the data may be sorted by class
                mine = chosen[ranks.shard()]
                survivors = sum(in_chunks(lambda part: self._survivors(mine[part]), len(mine), _BATCH_SIZE))
                scores["val_robust_accuracy"] = sum(ranks.gather(survivors)) / len(chosen)
        return scores

    def _survivors(self, rows: np.ndarray) -> int:
        assert self._threat is not None
        result = MarginSearch(self._model(), points_of(self._network, self._x, self._y, self._threat, rows)).run(GLANCE)
        assert result.margin is not None and result.failed is not None
        return int(torch.count_nonzero((result.margin > 0) & ~result.failed))
