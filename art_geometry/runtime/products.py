"""Large dense layers on the CPU through oneDNN. torch sends them to MKL, which runs at half speed on AMD processors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

LEAST_MULTIPLICATIONS = 2**22
_LEAST_PACKED_WEIGHTS, _TYPICAL_ROWS = 2**15, 64
AVAILABLE = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, differentiable any number of times."""
    if not _gains(x, weight):
        return F.linear(x, weight, bias)
    flat = x.reshape(-1, x.shape[-1])
    # Two nodes, so that autograd can skip the weight's gradient when only the input's is wanted.
    output = _InWeight.apply(weight, [flat])
    if flat.requires_grad and torch.is_grad_enabled():
        output = _InInput.apply(output, flat, weight)
    output = output if bias is None else output.add_(bias)
    return output if x.ndim == 2 else output.view(*x.shape[:-1], -1)


def packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`F.linear` for many calls with a constant weight, which the first call puts into oneDNN's own layout."""
    if not (AVAILABLE and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_PACKED_WEIGHTS):
        return lambda x: F.linear(x, weight, bias)
    blocked = cache(lambda: torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS))
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, blocked(), bias, "none", [], "")


def _gains(x: Tensor, weight: Tensor) -> bool:
    return (
        AVAILABLE
        and weight.ndim == 2
        and x.numel() * len(weight) >= LEAST_MULTIPLICATIONS
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.shape[-1] == weight.shape[1]
        and x.layout is weight.layout is torch.strided
        and not torch._C._are_functorch_transforms_active()
    )


class _InWeight(Function):
    """The product, with its gradient in the weight. `x` comes in a list, which hides it from autograd's graph."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: list[Tensor]) -> Tensor:
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(*x)
        dense = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x[0], dense, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return linear(grad.T, ctx.saved_tensors[0].T), None


class _InInput(Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        product = _OverDirections.apply if torch._C._functorch.is_batchedtensor(grad) else linear
        return grad, product(grad, ctx.saved_tensors[0].T), None


class _OverDirections(Function):
    """`linear` under `vmap`, whose axis just adds rows. Autograd records what the rule does, not this function."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight)

    @staticmethod
    def vmap(info: Any, axes: tuple[int, None], x: Tensor, weight: Tensor) -> tuple[Tensor, int]:
        return linear(x.movedim(axes[0], 0), weight), 0
