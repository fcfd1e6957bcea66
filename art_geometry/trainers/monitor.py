"""Tries the model after each epoch as a user would: on clean inputs, and under a search that it was not trained on."""

import math
from typing import NamedTuple

import numpy as np

from art_geometry.adapter.arrays import class_indices
from art_geometry.geometry import ThreatModel
from art_geometry.runtime import ranks
from art_geometry.runtime.modes import frozen, kept_buffers
from art_geometry.runtime.randomness import seeded
from art_geometry.trainers.batches import Source
from art_geometry.trainers.trainee import Trainee
from art_geometry.trainers.validation import robust_accuracy

_CLEAN_ROWS, _LEAST_ROWS_PER_CLASS = 512, 8
_MOST_SEARCHED = 200


class CleanResult(NamedTuple):
    """For each class: its `share` of the training data, its `rows` that were tried, the `correct` ones among them, and
    how often it was `predicted`."""

    share: np.ndarray
    rows: np.ndarray
    correct: np.ndarray
    predicted: np.ndarray

    @property
    def recall(self) -> np.ndarray:
        return self.correct / np.maximum(self.rows, 1)

    @property
    def accuracy(self) -> float:
        return float(self.share @ self.recall)


class Monitor:
    """It uses the same few training points each time, and none of the run's random numbers."""

    def __init__(self, trainee: Trainee, source: Source, threat: ThreatModel) -> None:
        self._trainee, self._network, self._threat = trainee, trainee.network, threat
        self._x, self._labels = source.preview, class_indices(source.preview_labels)
        order = np.random.default_rng(0).permutation(len(self._x))
        # A searched point costs about ten training rows, so a short epoch gets fewer.
        self.searched_rows = order[: min(math.isqrt(source.steps * source.batch_size), _MOST_SEARCHED)]
        # As many of each class, or a rare one could be lost unseen.
        classes, shuffled = np.unique(self._labels), self._labels[order]
        per_class = max(_LEAST_ROWS_PER_CLASS, _CLEAN_ROWS // len(classes))
        self._clean_rows = np.sort(np.concatenate([order[shuffled == label][:per_class] for label in classes]))

    def clean(self) -> CleanResult:
        network, labels = self._network, self._labels[self._clean_rows]
        with seeded(0), kept_buffers(network.model):
            predicted = network.predict(self._x[self._clean_rows])
        groups = self._labels, labels, labels[predicted == labels], predicted[predicted >= 0]
        in_data, *counts = (np.bincount(group, minlength=network.nb_classes) for group in groups)
        return CleanResult(in_data / len(self._labels), *counts)

    def robust_accuracy(self) -> float:
        network, rows = self._network, self.searched_rows[ranks.shard()]
        with seeded(0):
            model = self._trainee.for_search.precise
            with frozen(network.model), kept_buffers(network.model):
                return robust_accuracy(network, model, (self._x, self._labels), self._threat, rows)
