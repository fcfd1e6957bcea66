"""Defensive distillation (Papernot et al. 2016)."""

import copy
from dataclasses import replace
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier

from art_geometry.runtime.arguments import require_number
from art_geometry.runtime.modes import module_mode
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective, Terms
from art_geometry.trainers.options import FitOptions
from art_geometry.trainers.trainee import Trainee


class DistillationTrainer(Trainer):
    """Trains a teacher at `temperature`, and the classifier on the teacher's soft labels at the same temperature.

    Prediction is at temperature 1. It hides the cross-entropy's gradient, and is here for comparison. The other
    arguments are as in `Trainer`. A checkpoint gets a second file for the teacher, with ".teacher" added to its name.

    Attributes:
        teacher_history_: The teacher's `history`.
    """

    def __init__(self, classifier: PyTorchClassifier, *, temperature: float = 20.0, **options: Any) -> None:
        super().__init__(classifier, **options)
        require_number("temperature", temperature, positive=True)
        self.temperature = temperature
        self._teacher: dict[str, torch.Tensor] | None = None

    def _train(self, source: Source, options: FitOptions) -> None:
        """The classifier first plays the teacher, then starts again from where it was."""
        parts = [
            part for part in (self.classifier.model, self.classifier.optimizer, options.scheduler) if part is not None
        ]
        initial = copy.deepcopy([part.state_dict() for part in parts])
        if checkpoint := self._checkpoint(source, options):
            checkpoint.load()  # refuses a foreign file before the teacher's hours are spent
        path = None if options.checkpoint is None else f"{options.checkpoint}.teacher"
        try:
            super()._train(source, replace(options, checkpoint=path, callback=None, keep_best=False, patience=None))
            self.teacher_history_ = self.history
            self._teacher = copy.deepcopy(self.classifier._model.state_dict(prefix="model."))
            for part, state in zip(parts, initial, strict=True):
                part.load_state_dict(state)
            super()._train(source, options)
        finally:
            self._teacher = None

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        return _Tempered(trainee, self.temperature, self._teacher)


class _Tempered(Objective):
    def __init__(self, trainee: Trainee, temperature: float, teacher: dict[str, torch.Tensor] | None) -> None:
        super().__init__(trainee)
        self._temperature, self._teacher, self._module = temperature, teacher, _AsModule(trainee)

    def terms(self, batch: Batch) -> Terms:
        if self._teacher is not None:
            with torch.no_grad(), module_mode(self.network.model, training=False):
                logits = torch.func.functional_call(self._module, self._teacher, batch.x, tie_weights=False)
            batch = replace(batch, labels=(logits / self._temperature).softmax(1))
        yield {"loss": self.loss(self.trainee.forward(batch.x) / self._temperature, batch)}


class _AsModule(torch.nn.Module):
    """Lets the classifier run on the teacher's weights; ART's classifiers cannot be copied cleanly."""

    def __init__(self, trainee: Trainee) -> None:
        super().__init__()
        self.model, self.forward = trainee.network.model, trainee.forward
