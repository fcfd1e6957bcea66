"""ReLU and max-pooling with a gradient that is cheap to differentiate again.

Both only select values. torch's own double backward sends a tensor of zeros back through each for every direction.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from art_geometry.runtime.interception import Rules


def _relu(proceed: Callable[..., Tensor], input: Tensor, inplace: bool = False) -> Tensor:
    return _ReLU.apply(input, inplace)


def _max_pool2d(proceed: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.ndim != 4:
        return proceed(input, *args, **kwargs)
    return _MaxPool.apply(input, *F.max_pool2d(input.detach(), *args, **kwargs | {"return_indices": True}))


class _ReLU(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool) -> Tensor:
        if inplace:
            ctx.mark_dirty(x)
        output = F.relu(x, inplace)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return torch.ops.aten.threshold_backward(grad, ctx.saved_tensors[0].detach(), 0), None


class _MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pooled: Tensor, indices: Tensor) -> Tensor:
        ctx.mark_dirty(pooled)
        ctx.sides, ctx.places = x.shape[2:], indices.permute(0, 2, 3, 1).flatten(1, 2)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        values = grad.permute(0, 2, 3, 1).flatten(1, 2)  # in the order in which channels-last values lie
        spread = grad.new_zeros(len(grad), ctx.sides.numel(), grad.shape[1])
        return spread.scatter_add_(1, ctx.places, values.contiguous()).unflatten(1, ctx.sides).movedim(3, 1), None, None


SELECTIONS: Rules = {F.max_pool2d: _max_pool2d, **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _relu)}
