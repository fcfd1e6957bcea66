"""Measures BatchNorm's running statistics afresh, where those from training do not fit the model that is delivered."""

from typing import Any

import numpy as np
import torch

from art_geometry.runtime.modes import module_mode
from art_geometry.runtime.randomness import seeded
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective

_ROWS, _LEAST_BATCH = 1024, 64


def refit_batchnorm(objective: Objective, source: Source, epochs: float) -> None:
    """Sets them to the mean over some batches, on which every rank agrees. Dropout is off, as it is in `predict`."""
    network = objective.network
    with module_mode(network.model, training=True, freeze_batchnorm=objective.trainee.options.freeze_batchnorm):
        layers: list[Any] = [layer for layer in network.model.modules() if layer.training and _keeps_statistics(layer)]
    if not layers:
        return
    settings = [(layer.momentum, layer.num_batches_tracked.clone()) for layer in layers]
    try:
        with seeded(0), module_mode(network.model, training=False):
            # All are made first, because an attack needs the statistics that are there now.
            inputs = [objective.as_deployed(batch).x for batch in _some_batches(objective, source, epochs)]
            for count, x in enumerate(inputs, start=1):
                for layer in layers:
                    layer.training, layer.momentum = True, 1 / count
                with torch.no_grad():
                    network.logits(x)
    finally:
        for layer, (momentum, batches) in zip(layers, settings, strict=True):
            layer.momentum = momentum
            layer.num_batches_tracked.copy_(batches)


def _keeps_statistics(layer: Any) -> bool:
    return getattr(layer, "num_batches_tracked", None) is not None and hasattr(layer, "momentum")


def _some_batches(objective: Objective, source: Source, epochs: float) -> list[Batch]:
    network, chosen = objective.network, np.random.permutation(len(source.preview))[:_ROWS]
    size = min(max(source.batch_size, _LEAST_BATCH), 4 * _LEAST_BATCH)
    return [
        Batch(
            network.tensor(source.preview[rows]),
            network.labels(source.preview_labels[rows]),
            network.labels(rows),
            epochs,
        )
        for rows in np.array_split(chosen, max(1, len(chosen) // size))
    ]
