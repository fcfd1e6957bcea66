"""One plain pass on a few real rows: what a model does, and the reference that each speed-up has to reproduce."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from art_geometry.runtime.chunks import chunk_size
from art_geometry.runtime.interception import Forward, Interception, tensors_in
from art_geometry.runtime.modes import without_autocast
from art_geometry.runtime.randomness import seeded
from art_geometry.runtime.second_order import RECURRENT, SecondOrder, result_bytes

TRIAL_ROWS = 3


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in([*self.args, *self.kwargs.values()])


class Observation(NamedTuple):
    """The logits, and gradients of a fixed function of them: in the input first, then of second order or in weights."""

    logits: Tensor
    gradients: list[Tensor]


class Trial:
    """Runs `forward` on `sample`, and records each torch function that it calls.

    With `second_order` it runs as it would for a Jacobian. With `in_weights` the weights' gradients count too.
    """

    def __init__(self, forward: Forward, sample: Tensor, *, second_order: bool = False, in_weights: bool = False):
        self.forward, self.sample, self.second_order, self.in_weights = forward, sample, second_order, in_weights
        self.calls: list[Call] = []
        self.reference = self.observe(self._recorded)
        self.differentiable = bool(self.reference.gradients)
        self.row_bytes = (sum(result_bytes(call.result) for call in self.calls) + sample.nbytes) / len(sample)

    def observe(self, forward: Forward) -> Observation:
        """The last row's logits are left out of the gradients, so any gradient there shows that rows mix."""
        x = self.sample.detach().requires_grad_()
        mode = SecondOrder() if self.second_order else None
        with seeded(0), torch.enable_grad():
            with mode or (nullcontext() if self.in_weights else Interception(RECURRENT)):
                logits = forward(x.clone())
            # Fixed, generic values: a trial must not use up the caller's random numbers.
            cotangent = torch.arange(1, logits.numel() + 1, device=x.device).to(logits.dtype).sin().view(logits.shape)
            cotangent[-1:] *= len(x) == 1
            with without_autocast(x.device.type), naming_checkpoints():
                return Observation(logits.detach(), self._gradients(x, (logits * cotangent).sum(), mode))

    def _gradients(self, x: Tensor, value: Tensor, mode: SecondOrder | None) -> list[Tensor]:
        if not value.requires_grad:
            return []
        sources = [x, *self._trained_weights]
        if mode is None:
            gradients = torch.autograd.grad(value, sources, allow_unused=True)
            return [] if gradients[0] is None and not self.in_weights else _with_zeros(gradients, sources)
        with mode.batchnorm.held():
            (pulled,) = torch.autograd.grad(value, x, create_graph=True, materialize_grads=True)
        squared = pulled.square().sum()
        again = torch.autograd.grad(value + squared / squared.detach().clamp_min(1e-30), sources, allow_unused=True)
        return [pulled.detach(), *_with_zeros(again, sources)]

    @cached_property
    def _trained_weights(self) -> list[Tensor]:
        tensors = dict.fromkeys(tensor for call in self.calls for tensor in call.tensors()) if self.in_weights else {}
        return [tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad]

    @cached_property
    def layers(self) -> list[Call]:
        """The calls of convolutions and dense layers, in order."""
        return [call for call in self.calls if call.function in (torch.conv2d, F.linear)]

    @cached_property
    def multiplications(self) -> float:
        """Those of the layers, for one row."""
        products = (call.result.numel() * call.argument(1, "weight").shape[1:].numel() for call in self.layers)
        return sum(products) / len(self.sample)

    @cached_property
    def chunk_size(self) -> int:
        sizes = [result_bytes(call.result) for call in self.layers]
        return chunk_size(self.sample.device, self.row_bytes, max(sizes, default=0) / len(self.sample))

    @cached_property
    def uses(self) -> Counter[Tensor]:
        """How many calls read or write each tensor's values. Asking for a shape or a type is no use."""
        with_values = (call for call in self.calls if call.result is None or result_bytes(call.result))
        return Counter(tensor for call in with_values for tensor in call.tensors())

    def _recorded(self, x: Tensor) -> Tensor:
        with _Recording(self.calls):
            return self.forward(x)


class _Recording(TorchFunctionMode):
    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._calls.append(Call(func, args, kwargs or {}, result))
        return result


def _with_zeros(gradients: tuple[Tensor | None, ...], sources: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(x) if grad is None else grad for grad, x in zip(gradients, sources, strict=True)]


@contextmanager
def naming_checkpoints() -> Iterator[None]:
    """Around a backward pass, turns torch's errors from activation checkpointing into one with the remedy."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, CheckpointError) and "torch.utils.checkpoint" not in str(error):
            raise
        raise ValueError(
            "The model's activation checkpointing gives no gradient in the input. Pass use_reentrant=False to "
            "torch.utils.checkpoint, or turn checkpointing off."
        ) from error
