"""Warnings for a finished run whose training figures look better than the model is."""

from __future__ import annotations

import warnings

import numpy as np

from art_geometry.adapter.arrays import class_indices
from art_geometry.adapter.network import Network
from art_geometry.runtime import ranks
from art_geometry.runtime.randomness import seeded
from art_geometry.trainers.batches import Source

_SAMPLE_ROWS, _LEAST_SCORED_ROWS, _MOST_ACCURACY_LOST = 256, 100, 0.15


def check_final_model(
    network: Network, source: Source, collapsed: int | None, minority: float, training_accuracy: float
) -> None:
    """Tries `predict` on clean inputs, which no training step does.

    `collapsed` is the one class predicted throughout the last epoch, and `minority` the share of its labels outside
    the commonest class.
    """
    rows = slice(None, None, -(-len(source.preview) // _SAMPLE_ROWS))
    with seeded(0):
        predicted = network.predict(source.preview[rows])
    accuracy = np.mean(predicted == class_indices(source.preview_labels[rows]))
    # In very unbalanced data, a sound model too may predict one class for a whole sample.
    if collapsed is None and minority * len(predicted) >= 4 and len(np.unique(predicted)) == 1:
        collapsed = int(predicted[0])
    if not ranks.is_first():
        return
    if collapsed is not None:
        warnings.warn(
            f"Training collapsed: the model predicts class {collapsed} for everything, which looks robust and is "
            "useless. Lower eps, the penalty's weight or the learning rate, or train for longer.",
            stacklevel=5,
        )
    elif len(predicted) >= _LEAST_SCORED_ROWS and accuracy < training_accuracy - _MOST_ACCURACY_LOST:
        warnings.warn(
            f"Training accuracy was {training_accuracy:.0%}, but predict gets {accuracy:.0%} of the clean training "
            "inputs right. BatchNorm's running statistics may lag, or fit only the perturbed inputs. Train for longer, "
            "or in adversarial training use noisy_start=True or ratio=0.5.",
            stacklevel=5,
        )
