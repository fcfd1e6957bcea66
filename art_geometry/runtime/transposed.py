"""A convolution's gradient in its input."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.nn.grad import conv2d_weight

Pair = tuple[int, int]
Layout = tuple[Pair, Pair, Pair, int]  # stride, padding, dilation, groups
THIN_CHANNELS = 4
_LEAST_BLOCK_SIDE = 4


def transposed_convolution(grad: Tensor, weight: Tensor, size: Pair, layout: Layout) -> Tensor:
    """The gradient in an input of height and width `size`, itself differentiable."""
    stride, padding, dilation, groups = layout
    if is_thin(weight, groups):
        if torch.is_grad_enabled():
            return _OntoFewChannels.apply(grad, weight, size, layout)
        return _in_blocks(grad, weight, size, layout)
    kernel = weight.shape[2:]
    unreached = [(size[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) % stride[i] for i in (0, 1)]
    return F.conv_transpose2d(grad, weight, None, stride, padding, unreached, groups, dilation)


def is_thin(weight: Tensor, groups: int) -> bool:
    """Whether the input has so few channels that oneDNN would leave most of each vector register empty."""
    return weight.shape[1] <= THIN_CHANNELS and groups == 1 and weight.is_cpu


def _in_blocks(grad: Tensor, weight: Tensor, size: Pair, layout: Layout) -> Tensor:
    """An ordinary convolution whose output channels are the pixels of a block, which fills those registers."""
    channels, kernel = weight.shape[1], tuple(weight.shape[2:])
    taps, steps, margins = _block_kernel(kernel, tuple(grad.shape[2:]), size, layout)
    gathered = F.pad(weight.permute(1, 2, 3, 0).flatten(1, 2), (0, 0, 0, 1))[:, torch.from_numpy(taps)]
    blocks = torch.conv2d(grad, gathered.flatten(0, 2).permute(0, 3, 1, 2), None, steps, margins)
    (n, _, rows, columns), (high, wide) = blocks.shape, taps.shape[:2]
    pixels = blocks.view(n, channels, high, wide, rows, columns).permute(0, 1, 4, 2, 5, 3)
    return pixels.reshape(n, channels, rows * high, columns * wide)[..., : size[0], : size[1]].contiguous()


@lru_cache(64)
def _block_kernel(kernel: Pair, given: Pair, size: Pair, layout: Layout) -> tuple[np.ndarray, Pair, Pair]:
    """For each pixel of a block and each position that it reads, the original tap, or one past the last for none.

    Also the stride and the padding of the convolution.
    """
    taps, steps, margins = [], [], []
    for length, count, side, stride, padding, dilation in zip(kernel, given, size, *layout[:3], strict=True):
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


class _OntoFewChannels(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, size: Pair, layout: Layout) -> Tensor:
        return _in_blocks(x, weight, size, layout)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.layout = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_weight = conv2d_weight(grad, weight.shape, x, *ctx.layout) if ctx.needs_input_grad[1] else None
        return torch.conv2d(grad, weight, None, *ctx.layout), for_weight, None, None
