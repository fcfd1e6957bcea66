"""Quicker forms of a convolution's gradient in its input."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.nn.grad import conv2d_weight

type Pair = tuple[int, int]
_THIN_CHANNELS = 4
_LEAST_BLOCK_SIDE = 4


class Sliding(NamedTuple):
    """How a kernel moves over its input: the last arguments of `conv2d`."""

    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int


def with_input_gradient(
    proceed: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    thin: bool,
    every: bool,
) -> Tensor:
    """A rule for `conv2d`. With `thin`, a layer with few input channels gets its input gradient in blocks.

    With `every`, the others get theirs from a transposed convolution. Differentiating that again is cheap, where
    torch's own double backward computes a weight gradient whether or not it is wanted, and with a slow kernel.
    """
    in_blocks = thin and is_thin(weight) and groups == 1
    differentiated = input.requires_grad and torch.is_grad_enabled()
    if not (differentiated and (in_blocks or every)) or input.ndim != 4 or isinstance(padding, str):
        return proceed(input, weight, bias, stride, padding, dilation, groups)
    output = proceed(input.detach(), weight, bias, stride, padding, dilation, groups)
    sliding = Sliding(_pair(stride), _pair(padding), _pair(dilation), groups)
    return _WithInputGradient.apply(output, input, weight, sliding, in_blocks)


def is_thin(weight: Tensor) -> bool:
    """Whether the input has so few channels that oneDNN would leave most of each vector register empty."""
    return weight.ndim == 4 and weight.shape[1] <= _THIN_CHANNELS


class _WithInputGradient(Function):
    """Gives `output`, a convolution of `x.detach()`, its gradient in `x`. torch's node keeps the weight gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, sliding: Sliding, in_blocks: bool) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(weight)
        ctx.size, ctx.sliding, ctx.in_blocks = tuple(x.shape[2:]), sliding, in_blocks
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:  # type: ignore[override]
        transposed = _InBlocks.apply if ctx.in_blocks else _transposed
        return grad, transposed(grad, ctx.saved_tensors[0].to(grad.dtype), ctx.size, ctx.sliding), None, None, None


def _transposed(grad: Tensor, weight: Tensor, size: Pair, sliding: Sliding) -> Tensor:
    (stride, padding, dilation, groups), kernel = sliding, weight.shape[2:]
    unreached = [(size[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) % stride[i] for i in (0, 1)]
    return F.conv_transpose2d(grad, weight, None, stride, padding, unreached, groups, dilation)


def _in_blocks(grad: Tensor, weight: Tensor, size: Pair, sliding: Sliding) -> Tensor:
    """An ordinary convolution whose output channels are the pixels of a block, which fills those registers."""
    channels, kernel = weight.shape[1], tuple(weight.shape[2:])
    taps, steps, margins = _block_kernel(kernel, tuple(grad.shape[2:]), size, sliding)
    gathered = F.pad(weight.permute(1, 2, 3, 0).flatten(1, 2), (0, 0, 0, 1))[:, torch.from_numpy(taps)]
    blocks = torch.conv2d(grad, gathered.flatten(0, 2).permute(0, 3, 1, 2), None, steps, margins)
    (n, _, down, across), (high, wide) = blocks.shape, taps.shape[:2]
    pixels = blocks.view(n, channels, high, wide, down, across).permute(0, 1, 4, 2, 5, 3)
    return pixels.reshape(n, channels, down * high, across * wide)[..., : size[0], : size[1]].contiguous()


@lru_cache(64)
def _block_kernel(kernel: Pair, given: Pair, size: Pair, sliding: Sliding) -> tuple[np.ndarray, Pair, Pair]:
    """For each pixel of a block and each position that it reads, the original tap, or one past the last for none.

    Also the stride and the padding of the convolution.
    """
    taps, steps, margins = [], [], []
    for length, count, side, stride, padding, dilation in zip(kernel, given, size, *sliding[:3], strict=True):
        step = -(-_LEAST_BLOCK_SIDE // stride)
        block = step * stride
        ahead = (block - 1 + padding) // stride
        last_read = step * ((side - 1) // block) + ahead
        behind = max(0, (dilation * (length - 1) - padding) // stride, last_read + 1 - count)
        tap, between = np.divmod(np.arange(block)[:, None] + padding - stride * np.arange(-behind, ahead + 1), dilation)
        taps.append(np.where((between == 0) & (tap >= 0) & (tap < length), tap, kernel[0] * kernel[1]))
        steps.append(step)
        margins.append(behind)
    flat = taps[0][:, None, :, None] * kernel[1] + taps[1][None, :, None, :]
    return flat.clip(max=kernel[0] * kernel[1]), (steps[0], steps[1]), (margins[0], margins[1])


class _InBlocks(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, size: Pair, sliding: Sliding) -> Tensor:
        return _in_blocks(x, weight, size, sliding)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.sliding = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_weight = conv2d_weight(grad, weight.shape, x, *ctx.sliding) if ctx.needs_input_grad[1] else None
        return torch.conv2d(grad, weight, None, *ctx.sliding), for_weight, None, None


def _pair(value: Any) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
