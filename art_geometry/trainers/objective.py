"""What a training method has to provide."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from art_geometry.adapter.losses import Loss
from art_geometry.adapter.network import Network
from art_geometry.geometry import ThreatModel

Terms = Iterator[dict[str, Tensor]]


@dataclass(frozen=True)
class Batch:
    """`labels` are class indices or probabilities, `index` the rows in the training arrays, and `epochs` the
    training so far, this batch included."""

    x: Tensor
    labels: Tensor
    index: Tensor | None
    epochs: float

    def growth(self, ramp: float) -> float:
        """A factor that rises from 0 to 1 over `ramp` epochs."""
        return min(1.0, self.epochs / ramp) if ramp else 1.0

    def with_inputs(self, rows: Tensor | slice, x: Tensor) -> Batch:
        inputs = self.x.clone()
        inputs[rows] = x
        return replace(self, x=inputs)

    def share(self, ratio: float) -> Tensor | slice:
        """A random `ratio` of the rows, rounded up as in ART."""
        if ratio == 1:
            return slice(None)
        return torch.randperm(len(self.x), device=self.x.device)[: -int(-ratio * len(self.x) // 1)]

    def own(self, values: Tensor) -> Tensor:
        """This batch's part of `values`, which are shared (one row) or given for each training sample."""
        return values if len(values) == 1 else values[self.index]


class Objective:
    """Plain training. A method overrides `perturb`, `terms` or both.

    Attributes:
        threat: The threat model for robust validation, if the method has one.
        logits: The latest batch's logits, from which the loop reports accuracy.
    """

    threat: ThreatModel | None = None
    logits: Tensor

    def __init__(self, network: Network) -> None:
        self.network, self.loss_function = network, Loss(network)

    def perturb(self, batch: Batch) -> Batch:
        """Replaces inputs by adversarial ones, before any training-time augmentation."""
        return batch

    def terms(self, batch: Batch) -> Terms:
        """Parts of the batch's mean "loss" and "penalty". Each yield is differentiated and freed before the next."""
        yield {"loss": self.loss(self.network.fast_training_logits(batch.x), batch)}

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        self.logits = logits.detach()
        return self.loss_function(logits, batch.labels)
