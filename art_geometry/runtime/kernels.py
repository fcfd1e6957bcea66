"""Faster forms of common layers, swapped in while a model runs. The model itself is never edited."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from art_geometry.runtime import derivatives, products
from art_geometry.runtime.batchnorm import RowwiseBatchNorm
from art_geometry.runtime.constants import once
from art_geometry.runtime.transposed import THIN_CHANNELS, Pair, is_thin

# Below this many values a layer is quicker than the Python that would replace it.
_WORTH_REPLACING, _WORTH_CHANNELS_LAST = 2**15, 2**17
# Layers this narrow read the input or write the logits, where bfloat16 would round small perturbations away.
_THIN_FEATURES = 32

_native_layout: ContextVar[bool] = ContextVar("native_layout", default=False)


@contextmanager
def native_layout() -> Iterator[None]:
    """Keep channels-last tensors away from a model that cannot take them."""
    token = _native_layout.set(True)
    try:
        yield
    finally:
        _native_layout.reset(token)


class _Rectified(NamedTuple):
    """The latest call of a ReLU."""

    input: Tensor
    output: Tensor
    versions: tuple[int, int]

    def is_untouched(self, x: Tensor) -> bool:
        return x is self.output and (self.input._version, x._version) == self.versions and not x._backward_hooks


class Kernels(TorchFunctionMode):
    """Runs a forward pass that is quick to differentiate once."""

    def __init__(self) -> None:
        super().__init__()
        self._rectified: _Rectified | None = None
        self.replacements: dict[Any, Callable[..., Any]] = {
            torch.conv2d: self._conv2d,
            F.linear: _linear,
            F.max_pool2d: self._max_pool2d,
            Tensor.view: _view,
            **dict.fromkeys((F.relu, torch.relu, Tensor.relu), self._relu),
            **_RECURRENT,
        }

    def __exit__(self, *details: Any) -> None:
        self._rectified = None
        super().__exit__(*details)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replaced = func in self.replacements and not _will_be_recomputed()
        return (self.replacements[func] if replaced else func)(*args, **(kwargs or {}))

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if input.ndim != 4:
            return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
        device = input.device.type
        if _autocasting(input):
            dtype = weight.dtype if input.shape[1] <= THIN_CHANNELS else torch.get_autocast_dtype(device)
            with torch.autocast(device, enabled=False):
                bias = None if bias is None else bias.to(dtype)
                return self._conv2d(input.to(dtype), _convert(weight, dtype), bias, stride, padding, dilation, groups)
        weight = _convert(weight, weight.dtype)
        differentiated = input.requires_grad and torch.is_grad_enabled()
        if not differentiated or isinstance(padding, str) or not self._rewrites_gradient(weight, groups):
            return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
        output = torch.conv2d(input.detach(), weight, bias, stride, padding, dilation, groups)
        layout = (_pair(stride), _pair(padding), _pair(dilation), groups)
        return derivatives.ConvolutionInput.apply(output, input, weight, layout)

    def _relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        if input.numel() < _WORTH_REPLACING:
            return F.relu(input, inplace)
        output = self._large_relu(input, inplace)
        if input.requires_grad and not inplace:
            self._rectified = _Rectified(input, output, (input._version, output._version))
        return output

    def _large_relu(self, x: Tensor, inplace: bool) -> Tensor:
        return F.relu(x, inplace)

    def _max_pool2d(
        self,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor:
        window = (_pair(kernel_size), _pair(stride or kernel_size), _pair(padding), _pair(dilation), ceil_mode)
        if input.numel() < _WORTH_REPLACING or not input.requires_grad:
            return F.max_pool2d(input, *window)
        last, self._rectified = self._rectified, None
        if last is not None and last.is_untouched(input):
            # The two layers commute, and in this order every later pass masks only the pooled values.
            return self._large_relu(derivatives.MaxPool.apply(last.input, window), True)
        return derivatives.MaxPool.apply(input, window)

    def _rewrites_gradient(self, weight: Tensor, groups: int) -> bool:
        return is_thin(weight, groups)


class MeasuredKernels(Kernels):
    """Also takes the measure of the pass.

    Attributes:
        activation_bytes: The size of all results so far.
        weight_bytes: The size of the convolutions' weights, which oneDNN rearranges on every call.
        least_rows: The batch size from which the replacements gain more than their Python costs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.activation_bytes, self.weight_bytes, self.least_rows = 0, 0, math.inf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        output = result[0] if type(result) is tuple and result else result
        if type(output) is Tensor and output.layout is torch.strided:
            self.activation_bytes += output.nbytes
            rows_per_value = (len(output) if output.ndim else 1) / max(1, output.numel())
            if func in _RECURRENT:
                self.least_rows = 0
            elif func is torch.conv2d and output.is_cpu:
                self.weight_bytes += args[1].nbytes if len(args) > 1 else 0
                self.least_rows = min(self.least_rows, _WORTH_CHANNELS_LAST * rows_per_value)
            elif func is F.linear and len(args) > 1 and output.is_cpu and products.AVAILABLE:
                per_value = args[1].shape[-1]
                self.least_rows = min(self.least_rows, products.LEAST_MULTIPLICATIONS * rows_per_value / per_value)
        return result


class SecondOrderKernels(MeasuredKernels):
    """Runs a forward pass whose input gradient is per row, and quick to differentiate again."""

    def __init__(self, batchnorm: RowwiseBatchNorm) -> None:
        super().__init__()
        self.replacements |= batchnorm.replacements() | {F.hardsigmoid: _hardsigmoid, **_ATTENTION}

    def _large_relu(self, x: Tensor, inplace: bool) -> Tensor:
        return derivatives.ReLU.apply(x, inplace)

    def _rewrites_gradient(self, weight: Tensor, groups: int) -> bool:
        return True


def _will_be_recomputed() -> bool:
    """Activation checkpointing runs its layers again in the backward pass, where they must save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _autocasting(x: Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64


def _convert(weight: Tensor, dtype: torch.dtype) -> Tensor:
    channels_last = weight.ndim == 4 and weight.device.type == "cpu" and not _native_layout.get()
    layout = torch.channels_last if channels_last else torch.preserve_format
    convert = partial(weight.to, dtype, memory_format=layout)
    # Only a parameter is sure to outlive the cache; a computed weight's id may be reused.
    kept = once((id(weight), dtype), convert) if isinstance(weight, nn.Parameter) and not weight.requires_grad else None
    return convert() if kept is None else kept


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _autocasting(input):
        return products.linear(input, weight, bias)
    if min(weight.shape) > _THIN_FEATURES:
        return F.linear(input, _convert(weight, torch.get_autocast_dtype(input.device.type)), bias)
    with torch.autocast(input.device.type, enabled=False):
        return F.linear(input.to(weight.dtype), weight, bias)


def _view(x: Tensor, *shape: Any, **named: Any) -> Tensor:
    """`view` that also takes the channels-last tensors which our convolutions return."""
    if named or x.is_contiguous() or isinstance(shape[0], torch.dtype):
        return x.view(*shape, **named)
    return x.reshape(*shape)


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """torch's own has no second derivative."""
    output = F.hardtanh(input / 6 + 0.5, 0.0, 1.0)
    return input.copy_(output) if inplace else output


def _with_plain_attention(attention: Callable[..., Any]) -> Callable[..., Any]:
    """The fused attention kernels have no second derivative."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return attention(*args, **kwargs)

    return run


def _without_cudnn(rnn: Callable[..., Any]) -> Callable[..., Any]:
    """cuDNN's recurrent layers have no derivative in eval mode, and never a second one."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.backends.cudnn.flags(enabled=False):
            return rnn(*args, **kwargs)

    return run


def _pair(value: Any) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


_RECURRENT = {rnn: _without_cudnn(rnn) for rnn in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)}
_ATTENTION: dict[Any, Callable[..., Any]] = {
    f: _with_plain_attention(f) for f in (F.scaled_dot_product_attention, F.multi_head_attention_forward)
}
