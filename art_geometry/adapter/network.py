"""An ART classifier as a differentiable function from raw inputs to logits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_geometry.adapter.arrays import clip_bounds
from art_geometry.adapter.outputs import Outputs, check_output_options
from art_geometry.adapter.preprocessing import Preprocessing, Step
from art_geometry.runtime.chain import Chain
from art_geometry.runtime.chunks import chunk_size, in_chunks
from art_geometry.runtime.constants import once
from art_geometry.runtime.kernels import Kernels, MeasuredKernels, native_layout
from art_geometry.runtime.modes import frozen, module_mode, seeded
from art_geometry.runtime.precision import has_bfloat16, rounding

_SMOOTHING = {"RandomizedSmoothingMixin", "DeRandomizedSmoothingMixin"}


def check_classifier(classifier: Any, name: str = "classifier") -> None:
    if not isinstance(classifier, PyTorchClassifier):
        remedy = " Wrap the model in one." if isinstance(classifier, torch.nn.Module) else ""
        raise TypeError(f"{name} must be an ART PyTorchClassifier, not a {type(classifier).__name__}.{remedy}")
    if _SMOOTHING & {base.__name__ for base in type(classifier).__mro__}:
        raise TypeError(
            f"{name} is a smoothed classifier, which predicts by a vote that its model does not compute. Use its "
            "certify method, or wrap the model together with its noise in a plain PyTorchClassifier."
        )


class Network:
    """The classifier for the length of one public call. `sample` holds inputs to try it on.

    Attributes:
        passes: Rows sent through the model so far, as "forward" only or with a "gradient".
        rounding: How far two runs of one input can differ, as a share of the largest logit.
        unit: The size of the input's range, per feature: `clip_values`, or else the standardization.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        sample: np.ndarray,
        *,
        outputs: str = "auto",
        threshold: float | None = None,
        mixed_precision: bool = False,
    ) -> None:
        check_output_options(outputs, threshold, classifier.nb_classes)
        self.classifier, self.device, self.mixed_precision = classifier, classifier.device, False
        self.model: torch.nn.Module = classifier._model
        self.nb_classes: int = classifier.nb_classes
        stored = [*self.model.parameters(), *self.model.buffers()]
        self.dtype = next((tensor.dtype for tensor in stored if tensor.is_floating_point()), torch.float32)
        if self.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The model's weights are {self.dtype}. Call model.float(), and pass mixed_precision=True.")
        self.numpy_dtype = np.dtype(np.float64 if self.dtype == torch.float64 else np.float32)
        self.rounding = rounding(self.device, self.dtype)
        self.passes = {"forward": 0, "gradient": 0}
        self._takes_channels_last = True
        with frozen(self.model):
            self.sample = self.tensor(sample[np.arange(2) % len(sample)])
            bounds = clip_bounds(classifier)
            self.box = None if bounds is None else (self.tensor(bounds[0]), self.tensor(bounds[1]))
            self.preprocessing = Preprocessing(classifier, self.sample)
            self.unit = self._unit()
            with torch.no_grad():
                self.outputs = Outputs.detect(
                    lambda: self._run(self.preprocessing.for_prediction(self.sample)),
                    self.nb_classes,
                    classifier.loss,
                    outputs,
                    threshold,
                )
            try:
                self._try_gradient()
            except RuntimeError:
                self._takes_channels_last = False
                self._try_gradient()
        self._is_bare = self.preprocessing.is_idle and self.outputs == Outputs("logits", self.nb_classes)
        self._rows_per_pass = chunk_size(self.device, self.row_bytes, sum(tensor.nbytes for tensor in stored))
        self.mixed_precision = mixed_precision and self.dtype == torch.float32 and has_bfloat16(self.device)

    def tensor(self, array: np.ndarray) -> Tensor:
        """A contiguous copy on the model's device and in its dtype."""
        return torch.from_numpy(np.array(array, self.numpy_dtype, order="C")).to(self.device)

    def labels(self, array: np.ndarray) -> Tensor:
        return self.tensor(array) if array.ndim == 2 else torch.from_numpy(np.array(array, np.int64)).to(self.device)

    def logits(self, x: Tensor) -> Tensor:
        """The logits behind `predict`, for code that chooses its own kernels."""
        return self._logits(x, self.preprocessing.for_prediction)

    def training_logits(self, x: Tensor) -> Tensor:
        return self._logits(x, self.preprocessing.for_training)

    def fast_training_logits(self, x: Tensor) -> Tensor:
        return self._logits(x, self.preprocessing.for_training, fast=True)

    def __call__(self, x: Tensor) -> Tensor:
        """`logits` with the fastest kernels, in chunks that suit the device."""
        if len(x) <= self.rows_per_pass() and x.is_cpu:
            return self._fast_logits(x)
        parts = list(in_chunks(lambda rows: self._fast_logits(x[rows]), len(x), self.rows_per_pass()))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def gradient(self, x: Tensor, slope: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The logits at `x`, and the input gradient of a loss whose gradient in the logits is `slope(logits)`."""
        if self._is_bare and len(x) <= self.rows_per_pass() and (chain := self._chain()):
            self.passes["gradient"] += len(x)
            with torch.no_grad():
                values, pull = chain.with_pullback(x)
                return values, pull(slope(values))
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            logits = self(x)
        values = logits.detach()
        return values, torch.autograd.grad(logits, x, slope(values))[0] if self.differentiable else torch.zeros_like(x)

    def rows_per_pass(self) -> int:
        return self._rows_per_pass * (1 + self.mixed_precision)

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        mixed, self.mixed_precision = self.mixed_precision, False
        try:
            yield
        finally:
            self.mixed_precision = mixed

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The class that the classifier's own `predict` gives each row, or -1 where its output is not finite."""
        size = max(2, min(self.rows_per_pass(), 256))

        def scores(rows: slice) -> np.ndarray:
            batch = np.array(x[rows], self.numpy_dtype, order="C")
            count = len(batch)
            if count == 1:  # a model that ends in squeeze() loses the axis of a single row
                batch = np.concatenate([batch, batch])
            predictions = self.classifier.predict(batch, batch_size=2**31)
            return predictions.reshape(len(batch), -1, predictions.shape[1]).mean(1, dtype=np.float64)[:count]

        self.passes["forward"] += len(x)
        with module_mode(self.model, training=False):
            labels = [self.outputs.decide(part) for part in in_chunks(scores, len(x), size)]
        return np.concatenate(labels) if labels else np.empty(0, np.int64)

    def behaviour(self, x: np.ndarray) -> list[Any]:
        """What tells two classifiers with the same weights apart: their defences, and their decisions on `x`."""
        defences = [*self.classifier.preprocessing_operations, *(self.classifier.postprocessing_defences or [])]
        settings = [
            (type(d).__name__, [getattr(d, key, None) for key in d.params if key != "verbose"]) for d in defences
        ]
        with seeded(0):
            return [settings, repr(self.outputs), self.predict(x)]

    def _fast_logits(self, x: Tensor) -> Tensor:
        if (chain := self._chain()) is None:
            return self._logits(x, self.preprocessing.for_prediction, fast=True)
        self._count(x)
        return chain(x) if self._is_bare else self.outputs.logits(lambda: chain(self.preprocessing.for_prediction(x)))

    def _chain(self) -> Chain | None:
        if self.mixed_precision or self.preprocessing.has_defences or type(self.classifier) is not PyTorchClassifier:
            return None
        return once(self, lambda: Chain.of(self.classifier.model, self.sample.ndim))

    def _count(self, x: Tensor) -> None:
        self.passes["gradient" if x.requires_grad and torch.is_grad_enabled() else "forward"] += x.shape[0]

    def _logits(self, x: Tensor, preprocess: Step, *, fast: bool = False) -> Tensor:
        self._count(x)
        rows, inputs = x.shape[0], preprocess(x)
        fast = fast and (self.mixed_precision or rows >= self._least_fast_rows)
        logits = self.outputs.logits(lambda: self._run(inputs, fast=fast))
        copies, left_over = divmod(logits.shape[0], rows)
        if left_over:
            raise ValueError(f"The classifier turns {rows} inputs into {len(logits)} predictions.")
        # Expectation over transformations repeats each row.
        return logits if copies == 1 else logits.view(rows, copies, -1).mean(1)

    def _run(self, inputs: Tensor, *, fast: bool = False) -> Tensor:
        precision = torch.autocast(self.device.type, torch.bfloat16) if self.mixed_precision else nullcontext()
        layout = nullcontext() if self._takes_channels_last else native_layout()
        with precision, layout, Kernels() if fast else nullcontext():
            return self.model(inputs)[-1]

    def _try_gradient(self) -> None:
        x = self.sample.clone().requires_grad_()
        with MeasuredKernels() as kernels:
            logits = self.logits(x)
        self.differentiable = logits.requires_grad
        if self.differentiable:
            torch.autograd.grad(logits.sum(), x)
        self.row_bytes = (kernels.activation_bytes + x.nbytes) / len(x)
        # Channels last speeds up the activations and costs a pass over the weights.
        self._least_fast_rows = max(kernels.least_rows, kernels.weight_bytes / (2 * self.row_bytes))

    def _unit(self) -> Tensor:
        deviation = self.preprocessing.deviation()
        fallback = self.sample.new_ones(()) if deviation is None else deviation.abs()
        if self.box is None:
            return fallback
        width = self.box[1] - self.box[0]
        return torch.where(width.isfinite(), width, fallback)
