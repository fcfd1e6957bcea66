"""The ART interface that all our trainers share."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from art.defences.trainer import Trainer as ARTTrainer
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.forward import ModelCall, with_model_call
from art_geometry.adapter.keywords import refuse_unknown
from art_geometry.adapter.network import Network, check_classifier
from art_geometry.adapter.outputs import check_output_options
from art_geometry.adapter.schema import Schema
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime.checkpoints import Checkpoint
from art_geometry.runtime.files import PathLike
from art_geometry.runtime.modes import borrowed, frozen, kept_buffers, module_mode
from art_geometry.runtime.randomness import seeded
from art_geometry.trainers.batches import ArraySource, GeneratorSource, Source
from art_geometry.trainers.loop import Loop
from art_geometry.trainers.objective import Objective, Penalty
from art_geometry.trainers.options import FitOptions, Record
from art_geometry.trainers.resuming import checkpoint_of
from art_geometry.trainers.scoring import Scoring
from art_geometry.trainers.trainee import Trainee

_FIT_OPTIONS = [field.name for field in fields(FitOptions)]


class Trainer(ARTTrainer):
    """Plain training, and the base of every method's trainer. It uses the classifier's own optimizer and loss.

    Args:
        classifier: The classifier to train in place.
        penalty: Your own regularizer, ``penalty(f, x, labels)``, where `f` maps raw inputs to logits. It returns one
            number or one for each row, and the mean is added to the loss. Every trainer takes it.
        outputs: "logits", "log_probabilities" or "probabilities", where "auto" mistakes what the model returns.
        threshold: The probability of class 1 above which a binary model predicts it. None is 0.5.

    Attributes:
        history: One record per epoch of the latest run: `epoch`, `loss`, `penalty`, `accuracy` (on the inputs
            trained on), `lr`, `seconds` and `cpu_seconds`; `clean_accuracy` and `robust_accuracy` on a few training
            points; and with validation data, `val_accuracy` and `val_robust_accuracy`.
    """

    mask: Any = None
    constraints: Constraints | None = None

    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        penalty: Penalty | None = None,
        outputs: str = "auto",
        threshold: float | None = None,
        **unknown: Any,
    ) -> None:
        refuse_unknown(unknown, type(self), type(self).__name__)
        check_classifier(classifier)
        check_output_options(outputs, threshold, classifier.nb_classes)
        if penalty is not None and not callable(penalty):
            raise ValueError(f"penalty must be a function of (f, x, labels), got {penalty!r}.")
        super().__init__(classifier)
        self.penalty, self.outputs, self.threshold = penalty, outputs, threshold
        self.history: list[Record] = []

    def fit(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        *,
        validation_data: Any = None,
        batch_size: int = 128,
        nb_epochs: int = 20,
        scheduler: Any = None,
        scheduler_interval: str = "epoch",
        freeze_batchnorm: bool = False,
        checkpoint: PathLike | None = None,
        validation_eps: float | np.ndarray | None = None,
        validation_norm: float | str | None = None,
        keep_best: bool = False,
        patience: int | None = None,
        average: float | None = None,
        augment: Callable[..., Any] | None = None,
        clip_norm: float | None = None,
        callback: Callable[[Record], Any] | None = None,
        drop_last: bool = False,
        mixed_precision: bool = False,
        verbose: bool = True,
        **unknown: Any,
    ) -> None:
        """Train on arrays. A non-finite loss or gradient raises `FloatingPointError` with the last good weights.

        A `TrainingWarning` reports a fall in robust accuracy, a lost class or a collapse.

        Args:
            x: Inputs as an array, a memory map or a tensor.
            y: Labels as indices, one-hot rows or probabilities.
            validation_data: A pair (x, y) or a `DataLoader`, scored after each epoch. Robust accuracy there comes from
                a short search on up to 500 points: it ranks epochs, and is no substitute for `evaluate`.
            batch_size: Rows per step, over all processes together.
            nb_epochs: Epochs in all, those in a checkpoint included.
            scheduler: Any torch scheduler on `classifier.optimizer`. `ReduceLROnPlateau` follows the validation
                error, or else the training loss; with ``mode="max"``, the accuracy.
            scheduler_interval: Step the scheduler each "epoch" or each "batch".
            freeze_batchnorm: Keep BatchNorm's running statistics, and normalize by them.
            checkpoint: A file that is saved after each epoch, and resumed from if it exists.
            validation_eps: The radius for every robust accuracy in `history`. None is the method's own.
            validation_norm: Its norm. None is the method's own, or else L-infinity.
            keep_best: End with the weights of the best validation epoch, by robust and then clean accuracy.
            patience: Stop after so many epochs in which that score has not improved.
            average: The decay per step of a running average of the weights, such as 0.995; 1 weights all steps
                alike. The average is what is scored and delivered, with BatchNorm's statistics measured for it.
            augment: A transform of each batch's tensors, before any attack or noise: ``augment(x)``, or
                ``augment(x, labels)``, which returns both. torchvision's v2 transforms work as they are.
            clip_norm: The longest gradient that a step may take, in the L2 norm over all weights.
            callback: Called with each epoch's record. Returning True ends the training.
            drop_last: Leave out an epoch's last, smaller batch.
            mixed_precision: Run the model's passes in bfloat16. The weights stay in float32.
            verbose: Show a progress bar.
        """
        refuse_unknown(unknown, self.fit, "fit")
        options = FitOptions(
            validation_data=validation_data,
            nb_epochs=nb_epochs,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            freeze_batchnorm=freeze_batchnorm,
            checkpoint=checkpoint,
            validation_eps=validation_eps,
            validation_norm=validation_norm,
            keep_best=keep_best,
            patience=patience,
            average=average,
            augment=augment,
            clip_norm=clip_norm,
            callback=callback,
            mixed_precision=mixed_precision,
            verbose=verbose,
        )
        self._check(options)
        source = ArraySource(self.classifier, x, y, batch_size, drop_last)
        source.schema = Schema.of(x, self.constraints)
        self._train(source, options)

    def fit_generator(self, generator: Any, nb_epochs: int = 20, **options: Any) -> None:
        """Train on an ART `DataGenerator` or a torch `DataLoader` of (inputs, labels).

        Args:
            generator: The batches. Defaults that depend on the data come from its first 2,048 rows.
            nb_epochs: Epochs in all.
            **options: The keywords of `fit`, apart from `batch_size` and `drop_last`.
        """
        refuse_unknown(options, _FIT_OPTIONS, "fit_generator")
        given: dict[str, Any] = (Trainer.fit.__kwdefaults__ or {}) | options | {"nb_epochs": nb_epochs}
        checked = FitOptions(**{name: given[name] for name in _FIT_OPTIONS})
        self._check(checked)
        source = GeneratorSource(self.classifier, generator)
        source.schema = Schema.of(None, self.constraints)
        self._train(source, checked)

    def predict(self, x: np.ndarray, **kwargs: Any) -> np.ndarray:
        """The classifier's own `predict`."""
        with module_mode(self.classifier.model, training=False):
            return with_model_call(self.classifier, ModelCall(self.classifier)).predict(x, **kwargs)

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        return Objective(trainee)

    def _settings(self) -> dict[str, Any]:
        """What a checkpoint must agree on."""
        # A trailing underscore marks a value derived from the data.
        return {k: v for k, v in vars(self).items() if k != "history" and not k.startswith("_") and not k.endswith("_")}

    def _check(self, options: FitOptions) -> None:
        optimizer = self.classifier.optimizer
        if optimizer is None:
            raise ValueError("classifier has no optimizer: pass optimizer= to PyTorchClassifier.")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("classifier's optimizer is LBFGS, which needs a fixed objective. Use SGD or Adam.")
        weights = {id(p) for p in self.classifier.model.parameters() if p.requires_grad}
        if not any(id(p) in weights for group in optimizer.param_groups for p in group["params"]):
            raise ValueError("classifier's optimizer holds none of its model's trainable parameters.")
        if any(weight.is_inference() for weight in self.classifier.model.parameters()):
            raise ValueError("The model was built under inference_mode, so it cannot train. Build it outside.")
        options.check(optimizer)

    def _train(self, source: Source, options: FitOptions) -> None:
        model = self.classifier.model
        with borrowed(model):
            checkpoint = self._checkpoint(source, options)
            saved = None if checkpoint is None else checkpoint.load()
            # Trial passes must not use up the run's random numbers, nor leave a mark on the model.
            with seeded(0), kept_buffers(model):
                with frozen(model):
                    network = Network(self.classifier, source.preview, outputs=self.outputs, threshold=self.threshold)
                source.schema.check(network, source.preview)
                objective = self._objective(Trainee(network, source, options), source)
                _ = network.trial  # it refuses some models, and that must come before the work
                objective.penalty = self.penalty
                scoring = Scoring(objective, source, self.mask)
            self.history = []
            Loop(objective, source, self.history).run(scoring, checkpoint, saved)

    def _checkpoint(self, source: Source, options: FitOptions) -> Checkpoint | None:
        return checkpoint_of(self.classifier, type(self).__name__, self._settings(), source, options)
