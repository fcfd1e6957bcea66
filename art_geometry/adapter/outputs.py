"""From whatever a model returns to logits, and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from art_geometry.runtime.arguments import require_choice, require_number

_SOFTMAX = {F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax}
_SIGMOID = {F.sigmoid, torch.sigmoid, Tensor.sigmoid, torch.special.expit}
# A logit this low marks an unused class. It is raised to where its probability is still zero, but sums stay finite.
_MASKED, _MASKED_GAP = -1e9, 200


def check_output_options(outputs: str, threshold: float | None, nb_classes: int) -> None:
    require_choice("outputs", outputs, ("auto", "logits", "log_probabilities", "probabilities"))
    if threshold is not None:
        require_number("threshold", threshold, positive=True, at_most=1 - 1e-12)
        if nb_classes != 2:
            raise ValueError(f"threshold is for binary classifiers, and this one has {nb_classes} classes.")


@dataclass(frozen=True)
class Outputs:
    """What a model's outputs are.

    Attributes:
        kind: "logits", "log_probabilities", "probabilities", or "sigmoids" for one probability per column.
        width: The number of columns: 1 for a one-output binary model.
        shift: The log-odds of a binary model's decision threshold.
        masked: Whether the model rules classes out by a logit of minus infinity.
    """

    kind: str
    width: int
    shift: float = 0.0
    masked: bool = False

    @classmethod
    def detect(cls, run: Callable[[], Tensor], classifier: Any, outputs: str, threshold: float | None) -> Outputs:
        with _LastSquashing() as last:
            output = run()
        nb_classes, loss = classifier.nb_classes, classifier.loss
        values = output.detach().reshape(len(output), -1).double()
        width = values.shape[1]
        if output.ndim > 2 or (width != nb_classes and (width, nb_classes) != (1, 2)):
            raise ValueError(f"The model returns rows of shape {tuple(output.shape[1:])}, but nb_classes={nb_classes}.")
        in_unit_range = not ((values < 0) | (values > 1 + 1e-5)).any()
        sigmoids = last.function in _SIGMOID and bool(last.produced(values.to(output.dtype)).all())
        if outputs == "probabilities" and not in_unit_range:
            raise ValueError("outputs='probabilities', but the model returns values outside 0 to 1.")
        if outputs == "auto":
            if in_unit_range and (sigmoids or isinstance(loss, nn.BCELoss) or (width > 1 and _sums_to_one(values))):
                outputs = "probabilities"
            else:
                outputs = "log_probabilities" if width > 1 and _sums_to_one(values.exp()) else "logits"
        if outputs == "probabilities" and (width == 1 or sigmoids):
            outputs = "sigmoids"
        if outputs == "log_probabilities" and width == 1:
            raise ValueError("outputs='log_probabilities' needs one column per class; return the logit instead.")
        detected = cls(outputs, width, 0.0 if threshold is None else math.log(threshold / (1 - threshold)))
        return replace(detected, masked=bool((detected._before_squashing(output, last) <= _MASKED).any()))

    def logits(self, run: Callable[[], Tensor]) -> Tensor:
        """One logit per class, whose largest is the decision, from the model call `run`."""
        if self.kind == "logits":
            z = run()
        else:
            with _LastSquashing() as last:
                output = run()
            z = self._before_squashing(output, last)
        if z.ndim != 2 or z.dtype == torch.bfloat16:
            z = z.reshape(-1, self.width).to(torch.promote_types(z.dtype, torch.float32))
        if self.masked:
            unused = z <= _MASKED
            z = torch.where(unused, z.detach().masked_fill(unused, torch.inf).amin(1, keepdim=True) - _MASKED_GAP, z)
        if self.width == 1:
            return F.pad(z - self.shift, (1, 0))
        return torch.stack([z[:, 0], z[:, 1] - self.shift], 1) if self.shift else z

    def unshifted(self, logits: Tensor) -> Tensor:
        """The model's own logits, `width` per row."""
        if self.width == 1:
            return logits[:, 1:] - logits[:, :1] + self.shift
        return torch.stack([logits[:, 0], logits[:, 1] + self.shift], 1) if self.shift else logits

    def restore(self, logits: Tensor) -> Tensor:
        """What the model itself returned."""
        z = self.unshifted(logits)
        if self.kind == "logits":
            return z
        if self.kind == "sigmoids":
            return z.sigmoid()
        return z.softmax(1) if self.kind == "probabilities" else z.log_softmax(1)

    def decide(self, predictions: np.ndarray) -> np.ndarray:
        """The class in each row of `classifier.predict`, or -1 where that row is not a prediction."""
        scores = predictions.astype(np.float64)
        if self.width == 1:
            threshold = 1 / (1 + math.exp(-self.shift)) if self.kind == "sigmoids" else self.shift
            labels: np.ndarray = scores[:, 0] > threshold
        elif not self.shift:
            labels = scores.argmax(1)
        elif self.kind == "sigmoids":
            labels = scores[:, 1] * (1 - scores[:, 0]) > math.exp(self.shift) * scores[:, 0] * (1 - scores[:, 1])
        elif self.kind == "probabilities":
            labels = scores[:, 1] > math.exp(self.shift) * scores[:, 0]
        else:
            labels = scores[:, 1] > scores[:, 0] + self.shift
        return np.where(np.isfinite(scores.max(1)), labels, -1).astype(np.int64)

    def _before_squashing(self, output: Tensor, last: _LastSquashing) -> Tensor:
        """A saturated probability has lost its logit, so take that from before the squashing where possible."""
        output = output.reshape(-1, self.width)
        if self.kind == "logits":
            return output
        untouched = last.produced(output, log=self.kind == "log_probabilities")[:, None]
        before = last.input.reshape(output.shape) if last.fits(output) else output
        if self.kind == "log_probabilities" and last.fits(output):
            return before if untouched.all() else self._invert(output)  # the log's derivative is infinite at 0
        return torch.where(untouched, before, self._invert(output))

    def _invert(self, output: Tensor) -> Tensor:
        limits = torch.finfo(output.dtype)
        if self.kind == "log_probabilities":
            return output.clamp_min(limits.min / 4)
        log_p = output.clamp_min(limits.tiny).log()
        return log_p - (1 - output).clamp_min(limits.tiny).log() if self.kind == "sigmoids" else log_p


class _LastSquashing(TorchFunctionMode):
    """Remembers the last softmax or sigmoid of a forward pass. The model may edit either end of it afterwards."""

    function: Any = None
    input: Tensor
    _output: Tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and ((func in _SIGMOID and args[0].ndim <= 2) or (func in _SOFTMAX and _over_classes(args, kwargs))):
            self.function, self.input, self._output = func, args[0].clone(), result
            return result.clone()
        return result

    def fits(self, output: Tensor) -> bool:
        return self.function is not None and self._output.numel() == output.numel()

    def produced(self, output: Tensor, *, log: bool = False) -> Tensor:
        """Whether each row of `output` is that function's result, or with `log`, its logarithm."""
        if not self.fits(output):
            return output.new_zeros(len(output), dtype=torch.bool)
        own = self._output.detach().reshape(output.shape)
        return (output == (own.log() if log else own)).all(1)


def _over_classes(args: Any, kwargs: dict[str, Any] | None) -> bool:
    return bool(args[0].ndim == 2 and (args[1] if len(args) > 1 else (kwargs or {}).get("dim")) in (1, -1, None))


def _sums_to_one(values: Tensor) -> bool:
    return bool(((values.sum(1) - 1).abs() < 1e-3).all())
