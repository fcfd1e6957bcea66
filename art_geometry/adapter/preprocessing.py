"""The classifier's preprocessing as differentiable functions on tensors.

ART's own `_apply_preprocessing` drops the graph by default, and turns a whole chain to numpy for one numpy step.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from art.estimators.classification import PyTorchClassifier
from art.preprocessing.standardisation_mean_std.numpy import StandardisationMeanStd
from art.preprocessing.standardisation_mean_std.pytorch import StandardisationMeanStdPyTorch
from art.preprocessing.standardisation_mean_std.utils import broadcastable_mean_std
from torch import Tensor

type Transform = Callable[[Tensor], Tensor]
_STANDARDISATION = (StandardisationMeanStd, StandardisationMeanStdPyTorch)


class Preprocessing:
    """Three chains: `for_prediction`; and for training, `augment` and then `for_training`."""

    def __init__(self, classifier: PyTorchClassifier, sample: Tensor) -> None:
        self._classes = classifier.nb_classes
        self._sample = sample
        operations = classifier.preprocessing_operations
        self._predicting = [operation for operation in operations if operation.apply_predict]
        fitting = [operation for operation in operations if operation.apply_fit]
        # A step that runs only in training is data augmentation, and nothing is differentiated through it.
        augmenting = max((i + 1 for i, operation in enumerate(fitting) if not operation.apply_predict), default=0)
        self._augmenting, self._training = fitting[:augmenting], fitting[augmenting:]
        self.has_defences = any(not isinstance(operation, _STANDARDISATION) for operation in operations)

    @cached_property
    def for_prediction(self) -> Transform:
        return self._chain(self._predicting)

    @cached_property
    def for_training(self) -> Transform:
        return self._chain(self._training)

    def numpy_steps(self, *, training: bool) -> list[str]:
        """The names of the steps that have a first derivative only."""
        operations = self._training if training else self._predicting
        return [type(op).__name__ for op in operations if not isinstance(op, (PreprocessorPyTorch, *_STANDARDISATION))]

    def deviation(self) -> Tensor | None:
        """The standard deviation by which inputs are divided, if any."""
        scalings = [operation for operation in self._predicting if isinstance(operation, _STANDARDISATION)]
        return self._mean_and_std(scalings[0])[1] if scalings else None

    @torch.no_grad()
    def augment(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The steps that run only in training. They may soften the labels and change the number of rows."""
        if not self._augmenting:
            return x, labels
        y = labels if labels.ndim == 2 else torch.nn.functional.one_hot(labels, self._classes).to(x.dtype)
        inputs = x.clone()
        for operation in self._augmenting:
            if isinstance(operation, PreprocessorPyTorch):
                inputs, y = operation.forward(inputs, y)  # type: ignore[assignment]
            else:
                inputs, y = (_like(x, array) for array in operation(inputs.cpu().numpy(), y.cpu().numpy()))
        return inputs.to(x.dtype), y.to(x.dtype)

    def _chain(self, operations: list[Preprocessor]) -> Transform:
        steps = [self._differentiable(operation) for operation in operations if not _is_identity(operation)]

        def run(x: Tensor) -> Tensor:
            x = x.clone()  # a step, or the model's first layer, may work in place
            for step in steps:
                x = step(x)
            return x

        return run

    def _differentiable(self, operation: Any) -> Transform:
        if type(operation) in _STANDARDISATION:
            mean, std = self._mean_and_std(operation)
            return lambda x: (x - mean) / std
        if not isinstance(operation, PreprocessorPyTorch):
            return lambda x: _NumpyStep.apply(x, operation)
        if type(operation).estimate_forward is PreprocessorPyTorch.estimate_forward:
            return lambda x: operation.forward(x, None)[0]
        return lambda x: _with_estimated_gradient(operation, x)

    def _mean_and_std(self, operation: Any) -> tuple[Tensor, Tensor]:
        mean, std = broadcastable_mean_std(self._sample, operation.mean, operation.std)  # type: ignore[arg-type]
        return _like(self._sample, mean), _like(self._sample, std)


def _is_identity(operation: Any) -> bool:
    return type(operation) in _STANDARDISATION and bool((operation.mean == 0).all() and (operation.std == 1).all())


def _with_estimated_gradient(operation: PreprocessorPyTorch, x: Tensor) -> Tensor:
    """The value of `forward`, with the gradient of the smooth stand-in that the defence offers."""
    with torch.no_grad():
        value = operation.forward(x.detach(), None)[0]
    if not (x.requires_grad and torch.is_grad_enabled()):
        return value
    estimate = operation.estimate_forward(x)
    return value + (estimate - estimate.detach())


class _NumpyStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operation: Preprocessor) -> Tensor:
        ctx.inputs, ctx.operation = x.detach().cpu().numpy(), operation
        return _like(x, operation(ctx.inputs.copy(), None)[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _like(grad, ctx.operation.estimate_gradient(ctx.inputs, grad.detach().cpu().numpy())), None


def _like(reference: Tensor, array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(reference.device, reference.dtype)
