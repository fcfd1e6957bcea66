"""An ART classifier as a differentiable function from raw inputs to logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_geometry.adapter.arrays import clip_bounds
from art_geometry.adapter.forward import ModelCall, art_skips_forward, with_model_call
from art_geometry.adapter.outputs import Outputs, check_output_options
from art_geometry.adapter.preprocessing import Preprocessing, Transform
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.modes import borrowed, frozen, kept_buffers, module_mode
from art_geometry.runtime.randomness import seeded
from art_geometry.runtime.speedups import MixedPrecision, Workload, in_full_precision
from art_geometry.runtime.trial import TRIAL_ROWS, Trial
from art_geometry.search.model import Passes, SearchModel

_SMOOTHING = {"RandomizedSmoothingMixin", "DeRandomizedSmoothingMixin"}
_MOST_PREDICTED_ROWS = 256
_RANDOMNESS_TRIALS = 3


def check_classifier(classifier: Any, name: str = "classifier") -> None:
    if not isinstance(classifier, PyTorchClassifier):
        remedy = " Wrap the model in one." if isinstance(classifier, torch.nn.Module) else ""
        raise TypeError(f"{name} must be an ART PyTorchClassifier, not a {type(classifier).__name__}.{remedy}")
    if _SMOOTHING & {base.__name__ for base in type(classifier).__mro__}:
        raise TypeError(
            f"{name} is a smoothed classifier, which predicts by a vote that its model does not compute. Use its "
            "certify method, or wrap the model together with its noise in a plain PyTorchClassifier."
        )


def varies(draws: np.ndarray) -> bool:
    """Whether several results (draws, n, c) of one call differ by more than rounding."""
    draws = np.nan_to_num(draws.astype(np.float64), posinf=0, neginf=0)
    return bool((np.ptp(draws, axis=0).max(1) > 1e-4 * np.abs(draws).max((0, 2))).any())


def defences(classifier: PyTorchClassifier) -> list[Any]:
    """The settings of the steps around the model, for a checkpoint to compare."""
    steps = [*classifier.preprocessing_operations, *(classifier.postprocessing_defences or [])]
    return [(type(s).__name__, [getattr(s, key, None) for key in s.params if key != "verbose"]) for s in steps]


@contextmanager
def opened(
    classifier: PyTorchClassifier, x: np.ndarray, *, outputs: str = "auto", threshold: float | None = None
) -> Iterator[Network]:
    """The classifier with constant weights in eval mode, for one public call. It ends as it was found."""
    with borrowed(classifier.model), frozen(classifier._model), kept_buffers(classifier.model) as buffers:
        network = Network(classifier, x, outputs=outputs, threshold=threshold)
        if buffers.restore():
            network.call.drifting = buffers
        yield network


class Network:
    """Build it in eval mode, on inputs `x` of which it keeps a `sample` for trials.

    Attributes:
        classifier: The user's own.
        model: ART's wrapper of the user's model.
        unit: The size of the input's range, per feature: `clip_values`, or else the standardization.
    """

    def __init__(
        self, classifier: PyTorchClassifier, x: np.ndarray, *, outputs: str = "auto", threshold: float | None = None
    ) -> None:
        check_output_options(outputs, threshold, classifier.nb_classes)
        self.classifier, self.device, self.passes = classifier, classifier.device, Passes()
        self.model: nn.Module = classifier._model
        self.nb_classes: int = classifier.nb_classes
        stored = (*self.model.parameters(), *self.model.buffers())
        self.dtype = next((tensor.dtype for tensor in stored if tensor.is_floating_point()), torch.float32)
        if self.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The model's weights are {self.dtype}. Call model.float(), and pass mixed_precision=True.")
        self.numpy_dtype = np.dtype(np.float64 if self.dtype == torch.float64 else np.float32)
        self.sample = self.tensor(x[np.linspace(0, len(x) - 1, TRIAL_ROWS).astype(int)])
        bounds = clip_bounds(classifier)
        self.box = None if bounds is None else (self.tensor(bounds[0]), self.tensor(bounds[1]))
        self.preprocessing = Preprocessing(classifier, self.sample)
        self.unit = self._unit()
        self.call = ModelCall(classifier)
        self.predictor = with_model_call(classifier, self.call)
        self.outputs = self._detect_outputs(outputs, threshold)

    def tensor(self, array: Any) -> Tensor:
        """A contiguous copy on the model's device and in its dtype."""
        return torch.from_numpy(np.array(array, self.numpy_dtype, order="C")).to(self.device)

    def labels(self, array: np.ndarray) -> Tensor:
        return self.tensor(array) if array.ndim == 2 else torch.from_numpy(np.array(array, np.int64)).to(self.device)

    def logits(self, x: Tensor) -> Tensor:
        """The logits behind `predict`, by the plain path."""
        return self._logits(x, self.preprocessing.for_prediction)

    def training_logits(self, x: Tensor) -> Tensor:
        return self._logits(x, self.preprocessing.for_training)

    @cached_property
    def trial(self) -> Trial:
        """The plain pass of `logits`."""
        with module_mode(self.model, training=False):
            model = self.classifier.model
            if art_skips_forward(model, self.preprocessing.for_prediction(self.sample)):
                raise ValueError(
                    "ART calls the layers of a top-level Sequential itself, so predict skips the forward method or "
                    f"hooks of this {type(model).__name__}, and differs from it. Give ART nn.Sequential(model)."
                )
            return Trial(self.logits, self.sample)

    def for_search(self, workload: Workload, mixed_precision: MixedPrecision = False) -> SearchModel:
        """Call it, and use the result, in eval mode."""
        forward = in_full_precision(self.trial, workload)
        model = SearchModel(self.trial, forward, workload, self.unit, self.passes, lambda: self.is_random)
        return model.with_bfloat16(mixed_precision)

    @cached_property
    def is_random(self) -> bool:
        """Whether the logits vary between calls, in eval mode."""
        with module_mode(self.model, training=False), torch.no_grad(), seeded(1):
            draws = [self.logits(self.sample) for _ in range(_RANDOMNESS_TRIALS)]
        return varies(torch.stack(draws).cpu().numpy())

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The class that the classifier's own `predict` gives each row, or -1 where its output is not finite."""

        def scores(rows: slice) -> np.ndarray:
            batch = np.array(x[rows], self.numpy_dtype, order="C")
            count = len(batch)
            if count == 1:  # a model that ends in squeeze() loses the axis of a single row
                batch = np.concatenate([batch, batch])
            predictions = self.predictor.predict(batch, batch_size=2**31)
            return predictions.reshape(len(batch), -1, predictions.shape[1]).mean(1, dtype=np.float64)[:count]

        self.passes.forward += len(x)
        size = min(self.trial.chunk_size, _MOST_PREDICTED_ROWS)
        with module_mode(self.model, training=False):
            labels = [self.outputs.decide(part) for part in in_chunks(scores, len(x), size)]
        return np.concatenate(labels) if labels else np.empty(0, np.int64)

    def _logits(self, x: Tensor, preprocess: Transform) -> Tensor:
        count, inputs = x.shape[0], preprocess(x)
        logits = self.outputs.logits(lambda: self.call(inputs)[-1])
        copies, left_over = divmod(logits.shape[0], count)
        if left_over:
            raise ValueError(f"The classifier turns {count} inputs into {len(logits)} predictions.")
        # Expectation over transformations repeats each row.
        return logits if copies == 1 else logits.view(count, copies, -1).mean(1)

    @torch.no_grad()
    def _detect_outputs(self, outputs: str, threshold: float | None) -> Outputs:
        inputs, model = self.preprocessing.for_prediction(self.sample), self.classifier.model
        try:
            return Outputs.detect(lambda: self.call(inputs)[-1], self.classifier, outputs, threshold)
        except RuntimeError as error:
            if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules()):
                raise ValueError(
                    "The model fails on real-valued inputs and has an embedding, so it seems to take token ids, which "
                    "no small perturbation changes. Attack the embeddings: wrap the layers that follow them."
                ) from error
            raise

    def _unit(self) -> Tensor:
        deviation = self.preprocessing.deviation()
        fallback = self.sample.new_ones(()) if deviation is None else deviation.abs()
        if self.box is None:
            return fallback
        width = self.box[1] - self.box[0]
        return torch.where(width.isfinite(), width, fallback)
