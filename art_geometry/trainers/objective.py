"""What a training method has to provide."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_geometry.adapter.arrays import class_indices
from art_geometry.adapter.losses import Loss
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.jacobians import Model
from art_geometry.runtime.modes import kept_buffers
from art_geometry.search.stages import Points
from art_geometry.trainers.trainee import Trainee

type Terms = Iterator[dict[str, Tensor]]
type Penalty = Callable[[Model, Tensor, Tensor], Tensor]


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

    def points(self, threat: ThreatModel, ramp: float, chosen: Tensor | slice = slice(None)) -> Points:
        """The `chosen` rows under their part of a threat model, whose radius grows over `ramp` epochs."""
        x, grown = self.x[chosen], replace(threat, radius=self.own(threat.radius) * self.growth(ramp))
        return Points(x, class_indices(self.labels)[chosen], grown[chosen], np.arange(len(x)))


class Objective:
    """Plain training. A method overrides `perturb`, `terms` or both.

    Attributes:
        threat: The threat model for robust validation, if the method has one.
        penalty: The user's own, on top of the method's terms.
        logits: The latest batch's logits, from which the loop reports accuracy.
    """

    threat: ThreatModel | None = None
    penalty: Penalty | None = None
    logits: Tensor

    def __init__(self, trainee: Trainee) -> None:
        self.trainee, self.network, self.loss_function = trainee, trainee.network, Loss(trainee.network)

    @property
    def skews_statistics(self) -> bool:
        """Whether training leaves BatchNorm's running statistics unfit for the inputs of `as_deployed`."""
        return False

    def perturb(self, batch: Batch) -> Batch:
        """Replaces inputs by adversarial ones, before any training-time augmentation."""
        return batch

    def as_deployed(self, batch: Batch) -> Batch:
        """The inputs that BatchNorm's running statistics should fit. It leaves the run's state alone."""
        return batch

    def terms(self, batch: Batch) -> Terms:
        """Parts of the batch's mean "loss" and "penalty". Each yield is differentiated and freed before the next."""
        yield {"loss": self.loss(self.trainee.forward(batch.x), batch)}

    def all_terms(self, batch: Batch) -> Terms:
        yield from self.terms(batch)
        if self.penalty is None:
            return
        with kept_buffers(self.network.model):  # running statistics update once in a step
            value = self.penalty(self.network.training_logits, batch.x, batch.labels)
            if not isinstance(value, Tensor) or value.shape not in ((), (len(batch.x),)) or not value.requires_grad:
                raise ValueError(
                    "penalty must return a tensor with a gradient in the weights: one number, or one for each row."
                )
            yield {"penalty": value.mean()}

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        self.logits = logits.detach()
        return self.loss_function(logits, batch.labels)

    def after_step(self) -> None:
        """Runs on every rank, even on one that had no rows."""

    def record(self) -> dict[str, float]:
        """The method's own entries in an epoch's record."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold of the method."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `state_dict` gave."""
