"""Layers whose input gradient is written so that differentiating it again is cheap.

torch's own double backward computes a convolution's weight gradient whether or not it is wanted, with a slow kernel,
and sends tensors of zeros back through each ReLU and max-pool.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.nn.grad import conv2d_weight

Pair = tuple[int, int]
Layout = tuple[Pair, Pair, Pair, int]  # stride, padding, dilation, groups
aten = torch.ops.aten


class ConvolutionInput(Function):
    """Give `output`, a convolution of `x.detach()`, its gradient in `x`. torch's node keeps the weight gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, layout: Layout) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(weight)
        ctx.size, ctx.layout = x.shape[2:], layout
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        (weight,) = ctx.saved_tensors
        stride, padding, dilation, groups = ctx.layout
        kernel = weight.shape[2:]
        if weight.shape[1] == groups == 1 and grad.device.type == "cpu":
            return grad, _ToOneChannel.apply(grad, weight, tuple(ctx.size), ctx.layout), None, None
        unreached = [(ctx.size[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) % stride[i] for i in (0, 1)]
        return grad, F.conv_transpose2d(grad, weight, None, stride, padding, unreached, groups, dilation), None, None


class _ToOneChannel(Function):
    """A transposed convolution onto one channel, which oneDNN would pad to a whole vector register."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, size: Pair, layout: Layout) -> Tensor:
        stride, padding, dilation, _ = layout
        patches = torch.bmm(weight.flatten(1).T.expand(len(x), -1, -1), x.flatten(2))
        return F.fold(patches, size, weight.shape[2:], dilation, padding, stride)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.layout = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_weight = conv2d_weight(grad, weight.shape, x, *ctx.layout) if ctx.needs_input_grad[1] else None
        return torch.conv2d(grad, weight, None, *ctx.layout), for_weight, None, None


class ReLU(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool) -> Tensor:
        if inplace:
            ctx.mark_dirty(x)
        output = x.relu_() if inplace else x.relu()
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return aten.threshold_backward(grad, ctx.saved_tensors[0].detach(), 0), None


class MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[Pair, Pair, Pair, Pair, bool]) -> Tensor:
        output, indices = aten.max_pool2d_with_indices(x, *window)
        ctx.save_for_backward(x, indices)
        ctx.window = window
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        x, indices = ctx.saved_tensors
        if x.ndim != 4 or x.is_contiguous() or x.device.type != "cpu":
            return aten.max_pool2d_with_indices_backward(grad, x.detach(), *ctx.window, indices), None
        # torch's kernel takes three times as long, and leaves channels-last under vmap.
        n, channels, height, width = x.shape
        indices, grad = (part.permute(0, 2, 3, 1).reshape(n, -1, channels) for part in (indices, grad))
        spread = grad.new_zeros(n, height * width, channels).scatter_add_(1, indices, grad.contiguous())
        return spread.view(n, height, width, channels).permute(0, 3, 1, 2), None
