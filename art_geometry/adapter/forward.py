"""The module that ART runs, made to return one tensor for any batch, with nothing changed on the user's model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_geometry.runtime.modes import SavedBuffers, kept_buffers
from art_geometry.runtime.randomness import seeded


class ModelCall(nn.Module):
    """Stands in for ART's wrapper of the model, which returns a list that ends in the output.

    Attributes:
        drifting: Buffers to put back before each pass, for a model that changes its own even in eval mode.
    """

    def __init__(self, classifier: PyTorchClassifier) -> None:
        super().__init__()
        self._wrapper, self._model = classifier._model, classifier.model
        self.drifting: SavedBuffers | None = None
        # Autograd cannot use tensors that were made under inference_mode, but it can use their copies.
        stored = (*self._wrapper.named_parameters(), *self._wrapper.named_buffers())
        self._copies = {name: tensor.detach().clone() for name, tensor in stored if tensor.is_inference()}
        self._fixed_batch = _exported_batch_size(classifier.model)

    def train(self, mode: bool = True) -> ModelCall:
        """The caller sets the mode, where ART's `predict` would leave eval mode on."""
        return self

    def forward(self, x: Tensor) -> list[Tensor]:
        if self._fixed_batch is None:
            return [self._output(x)]
        filled = torch.cat([x, x[:1].expand(-len(x) % self._fixed_batch, *x.shape[1:])])
        return [torch.cat([self._output(part) for part in filled.split(self._fixed_batch)])[: len(x)]]

    def _output(self, x: Tensor) -> Tensor:
        if self.drifting is not None:
            self.drifting.restore()
        outputs = torch.func.functional_call(self._wrapper, self._copies, x) if self._copies else self._wrapper(x)
        return main_output(outputs[-1])


def with_model_call(classifier: PyTorchClassifier, call: ModelCall) -> PyTorchClassifier:
    """A twin whose `predict` is the classifier's own. `copy.copy` would make ART write files to the home folder."""
    twin = object.__new__(type(classifier))
    vars(twin).update(vars(classifier), _model=call)
    return twin


def main_output(output: Any) -> Tensor:
    """The tensor that holds a model's class scores: its output, that output's `logits`, or its first item."""
    if isinstance(output, Tensor):
        return output
    scores = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if scores is None and isinstance(output, tuple | list) and output:
        scores = output[0]
    if not isinstance(scores, Tensor):
        raise TypeError(
            "The model must return a tensor, a tuple that starts with one, or an object with `logits`, not a "
            f"{type(output).__name__}."
        )
    return scores


@torch.no_grad()
def art_skips_forward(model: nn.Module, x: Tensor) -> bool:
    """ART calls the children of a top-level `Sequential` in turn, and never its own `forward` or its hooks."""
    if not isinstance(model, nn.Sequential):
        return False

    def agree(first: Callable[[Tensor], Any], second: Callable[[Tensor], Any]) -> bool:
        outputs = []
        for run in (first, second):
            with kept_buffers(model), seeded(0):
                outputs.append(main_output(run(x.clone())))
        one, other = outputs
        return one.shape == other.shape and torch.allclose(one, other, rtol=1e-3, atol=1e-5, equal_nan=True)

    try:
        # A model with a random generator of its own differs even from itself.
        return not agree(model, partial(nn.Sequential.forward, model)) and agree(model, model)
    except RuntimeError, TypeError:
        return True


def _exported_batch_size(model: nn.Module) -> int | None:
    """`torch.export` fixes the batch size, unless it is told not to."""
    inputs = model.graph.find_nodes(op="placeholder") if isinstance(model, torch.fx.GraphModule) else []
    example = inputs[0].meta.get("val") if inputs else None
    return example.shape[0] if isinstance(example, Tensor) and isinstance(example.shape[0], int) else None
