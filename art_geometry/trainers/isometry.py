"""Training with the partial-isometry penalty."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_geometry.adapter.art_attacks import check_attack
from art_geometry.adapter.capabilities import require_trainable_jacobian
from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import non_negative, per_feature
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.jacobians import Linearization, rows_per_chunk
from art_geometry.geometry.penalties import IsometryPenalty
from art_geometry.runtime.arguments import require_number
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.modes import module_mode
from art_geometry.trainers.adversarial import ATRMExamples, examples_from
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective, Terms
from art_geometry.trainers.spread import spread
from art_geometry.trainers.trainee import Trainee

_RADIUS_PER_SPREAD = 0.75
_VALIDATION_PER_RADIUS = 0.25
_MOST_EXACT_CLASSES = 20


class PartialIsometryTrainer(Trainer):
    """Adds the partial-isometry penalty (Eq. 25) to the classifier's loss. It needs no adversarial examples.

    Args:
        classifier: The classifier to train in place.
        radius: The paper's epsilon: an L2 length, or an array of semi-axes per feature. It is not an attack's radius,
            and a small one makes the model less robust. "auto" is 0.75 times the training data's spread, taken per
            feature if the features have different units.
        weight: The paper's lambda. "auto" follows from the radius and the number of classes.
        probes: None is exact, an integer is as in `geometry.isometry_penalty`, and "auto" is exact up to 20 classes.
        condition: "isometry", or "bound" to penalize only a Jacobian that is too large.
        matrix_norm: "fro" or "spectral".
        attack: Any untargeted ART attack, to train on its examples too.
        mask: Zero on the features that an attacker cannot change. The penalty and the attack leave them alone.
        ratio: With `attack`, the share of each batch that is replaced by adversarial examples.
        ramp: With `attack`, the epochs over which its perturbations grow from zero.
        outputs: As in `Trainer`.
        threshold: As in `Trainer`.

    Attributes:
        radius_: The radius of the latest run.
        weight_: Its weight.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        radius: float | np.ndarray | str = "auto",
        weight: float | str = "auto",
        probes: int | str | None = "auto",
        condition: str = "isometry",
        matrix_norm: str = "fro",
        attack: EvasionAttack | None = None,
        mask: np.ndarray | None = None,
        ratio: float = 1.0,
        ramp: float = 1.0,
        outputs: str = "auto",
        threshold: float | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(classifier, outputs=outputs, threshold=threshold, **unknown)
        self.radius, self.weight, self.probes, self.condition = radius, weight, probes, condition
        self.matrix_norm, self.attack, self.mask, self.ratio, self.ramp = matrix_norm, attack, mask, ratio, ramp
        if not _is_auto(radius) and not non_negative(radius, "radius").any():
            raise ValueError("radius must be positive, or 'auto'.")
        if not _is_auto(weight):
            require_number("weight", weight)
        if attack is not None:
            check_attack(attack, "attack")
        require_number("ratio", ratio, positive=True, at_most=1)
        require_number("ramp", ramp)
        self._penalty()

    def _penalty(self) -> IsometryPenalty:
        automatic = None if self.classifier.nb_classes <= _MOST_EXACT_CLASSES else 1
        probes: Any = automatic if _is_auto(self.probes) else self.probes
        return IsometryPenalty(probes, self.condition, self.matrix_norm)

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        network = trainee.network
        movable = None if self.mask is None else network.tensor(per_feature(self.mask, "mask", source.shape) != 0)
        radii = self._radii(network, source)
        radius, m = float(np.sqrt(np.mean(radii**2))), network.nb_classes - 1
        self.radius_ = radius if radii.min() == radii.max() else radii[0] if len(radii) == 1 else radii
        self.weight_ = _weight_factor(m) * (radius * m) ** 2 if _is_auto(self.weight) else float(self.weight)
        require_trainable_jacobian(network, trainee.options.freeze_batchnorm, "use ATRMTrainer(metric='euclidean')")
        with module_mode(network.model, training=True, freeze_batchnorm=trainee.options.freeze_batchnorm):
            objective = _Isometry(trainee, self._penalty(), network.tensor(radii), movable, self.weight_)
        if self.attack is not None:
            objective.examples = examples_from(self.attack, trainee, source.shape, self.ratio, self.ramp, movable)
        if isinstance(objective.examples, ATRMExamples):
            objective.threat = objective.examples.threat
        return objective

    def _radii(self, network: Network, source: Source) -> np.ndarray:
        one_range = network.box is not None and network.box[0].numel() == 1
        axes = spread(source.preview, one_range=one_range)[None]
        if _is_auto(self.radius):
            return _RADIUS_PER_SPREAD * (axes if axes.min() < axes.max() else axes.max(keepdims=True))
        radii = per_feature(self.radius, "radius", source.shape).astype(np.float64)
        share = np.sqrt(np.mean((radii / axes) ** 2))
        if self.condition == "isometry" and share < 0.5:
            warnings.warn(
                f"radius is {share:.2f} of the training data's spread. Under 0.5 the penalty enlarges the Jacobian, "
                "which can leave the model less robust than plain training. Use radius='auto' or condition='bound'.",
                stacklevel=5,
            )
        return radii


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _weight_factor(m: int) -> float:
    """Measured best at ten classes. With more, the norm grows as sqrt(m); with fewer, tables lose clean accuracy."""
    return 0.025 * min(m / 9, (9 / m) ** 0.5)


class _Isometry(Objective):
    examples: Callable[[Batch], Batch] | None = None
    _chunk: int | None

    def __init__(
        self, trainee: Trainee, penalty: IsometryPenalty, radii: Tensor, movable: Tensor | None, weight: float
    ) -> None:
        super().__init__(trainee)
        self._penalty, self._radii, self._movable, self._weight = penalty, radii, movable, weight
        network, reach = trainee.network, _VALIDATION_PER_RADIUS * radii
        self.threat = ThreatModel(2, reach if movable is None else reach * movable, network.box)
        trial = Linearization(network.training_logits, network.sample)
        self._chunk = rows_per_chunk(trial) if penalty.probes is None else 2 * network.trial.chunk_size
        if trial.batchnorm.used_batch_statistics or not self.loss_function.is_sum_over_rows:
            self._chunk = None

    def perturb(self, batch: Batch) -> Batch:
        return batch if self.examples is None else self.examples(batch)

    def terms(self, batch: Batch) -> Terms:
        n = len(batch.x)
        radii, movable = batch.own(self._radii), None if self._movable is None else batch.own(self._movable)
        if {len(radii), 1 if movable is None else len(movable)} - {1, n}:
            raise ValueError("A radius or mask per sample cannot follow a defence that changes the number of rows.")

        def penalty(at: Linearization, rows: slice) -> Tensor:
            mask = 1.0 if movable is None else movable.expand(n, *movable.shape[1:])[rows]
            return self._penalty(at, radii.expand(n, *radii.shape[1:])[rows], mask).sum() * (self._weight / n)

        mass, logits = self.loss_function.mass(batch.labels), []

        def part(rows: slice) -> dict[str, Tensor]:
            at, labels = (
                Linearization(self.trainee.twice_differentiable, batch.x[rows], update_running=True),
                batch.labels[rows],
            )
            loss = self.loss_function(at.logits, labels) * (self.loss_function.mass(labels) / mass)
            terms = {"loss": loss, "penalty": penalty(at, rows)}
            logits.append(at.logits.detach())
            return terms

        yield from [part(slice(None))] if self._chunk is None else in_chunks(part, n, self._chunk)
        self.logits = torch.cat(logits)
