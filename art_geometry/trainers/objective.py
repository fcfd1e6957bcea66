"""What a training method has to provide."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from art_geometry.adapter.losses import Loss
from art_geometry.geometry import ThreatModel
from art_geometry.trainers.trainee import Trainee

Terms = Iterator[dict[str, Tensor]]


@dataclass(frozen=True)
class Batch:
    """`labels` are class indices or probabilities, `rows` their positions in the training arrays, and `epochs` the
    training so far, this batch included."""

    x: Tensor
    labels: Tensor
    rows: Tensor | None
    epochs: float

    def growth(self, ramp: float) -> float:
        """A factor that rises from 0 to 1 over `ramp` epochs."""
        return min(1.0, self.epochs / ramp) if ramp else 1.0

    def with_inputs(self, chosen: Tensor | slice, x: Tensor) -> Batch:
        inputs = self.x.clone()
        inputs[chosen] = x
        return replace(self, x=inputs)

    def share(self, ratio: float) -> Tensor | slice:
        """A random `ratio` of the rows, rounded up as in ART."""
        if ratio == 1:
            return slice(None)
        return torch.randperm(len(self.x), device=self.x.device)[: math.ceil(ratio * len(self.x))]

    def own(self, values: Tensor) -> Tensor:
        """This batch's part of `values`, which are shared (one row) or given for each training sample."""
        return values if len(values) == 1 else values[self.rows]


class Objective:
    """Plain training. A method overrides `perturb`, `terms` or both.

    Attributes:
        threat: The threat model for robust validation, if the method has one.
        logits: The latest batch's logits, from which the loop reports accuracy.
    """

    threat: ThreatModel | None = None
    logits: Tensor

    def __init__(self, trainee: Trainee) -> None:
        self.trainee, self.network, self.loss_function = trainee, trainee.network, Loss(trainee.network)

    def perturb(self, batch: Batch) -> Batch:
        """Replaces inputs by adversarial ones, before any training-time augmentation."""
        return batch

    def terms(self, batch: Batch) -> Terms:
        """Parts of the batch's mean "loss" and "penalty". Each yield is differentiated and freed before the next."""
        yield {"loss": self.loss(self.trainee.forward(batch.x), batch)}

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        self.logits = logits.detach()
        return self.loss_function(logits, batch.labels)
