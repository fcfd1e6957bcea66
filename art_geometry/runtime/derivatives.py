"""Layers whose input gradient is written so that differentiating it again is cheap.

torch's own double backward computes a convolution's weight gradient whether or not it is wanted, with a slow kernel,
and sends tensors of zeros back through each ReLU and max-pool.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from art_geometry.runtime.transposed import Layout, transposed_convolution

Window = tuple[Any, Any, Any, Any, bool]  # size, stride, padding, dilation, ceil_mode
aten = torch.ops.aten


class ConvolutionInput(Function):
    """Give `output`, a convolution of `x.detach()`, its gradient in `x`. torch's node keeps the weight gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, layout: Layout) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(weight)
        ctx.size, ctx.layout = tuple(x.shape[2:]), layout
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        (weight,) = ctx.saved_tensors
        return grad, transposed_convolution(grad, weight, ctx.size, ctx.layout), None, None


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
    def forward(ctx: Any, x: Tensor, window: Window) -> Tensor:
        output, ctx.pull = max_pool_with_pullback(x, window)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.pull(grad), None


def max_pool_with_pullback(x: Tensor, window: Window) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    output, indices = aten.max_pool2d_with_indices.default(x, *window)
    if x.ndim != 4 or x.is_contiguous() or not x.is_cpu:
        like = x.detach()
        return output, lambda grad: aten.max_pool2d_with_indices_backward.default(grad, like, *window, indices)
    n, channels, height, width = x.shape

    def scatter(grad: Tensor) -> Tensor:
        """torch's kernel takes three times as long, and leaves channels-last under vmap."""
        places, values = (part.permute(0, 2, 3, 1).reshape(n, -1, channels) for part in (indices, grad))
        spread = grad.new_zeros(n, height * width, channels).scatter_add_(1, places, values.contiguous())
        return spread.view(n, height, width, channels).permute(0, 3, 1, 2)

    return output, scatter
