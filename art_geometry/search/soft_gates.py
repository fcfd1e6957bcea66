"""Input gradients through softened gates, which see the gates that are about to open. The values stay exact."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from art_geometry.geometry import vectors
from art_geometry.runtime.gates import Gate, gate_rules
from art_geometry.runtime.interception import Interception

_STAIRCASES = [getattr(owner, name) for owner in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc")]


class SoftGates(Interception):
    """Each gate's slope becomes ``sigmoid(sharpness * a / rho)``, with rho the row's root mean square of a.

    Rounding, which is a row of steps, gets a slope of 1.
    """

    sharpness = 1.0

    def __init__(self) -> None:
        self.rules = {**gate_rules(partial(_soften, self)), **dict.fromkeys(_STAIRCASES, _straight_through)}
        super().__init__(self.rules, keep_activations=True)


def _soften(mode: SoftGates, a: Tensor, gate: Gate, inplace: bool) -> Tensor:
    return _SoftGate.apply(a, gate, inplace, mode.sharpness) if a.ndim > 1 else gate(a, inplace=inplace)


def _straight_through(proceed: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    output = proceed(input, *args, **kwargs)
    return output.detach() + (input - input.detach()) if input.requires_grad else output


class _SoftGate(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, gate: Gate, inplace: bool, sharpness: float) -> Tensor:
        length = torch.linalg.vector_norm(a, dim=tuple(range(1, a.ndim))).clamp_min(1e-12)
        ctx.save_for_backward(gate.soft_slope(a, vectors.per_row(sharpness * a[0].numel() ** 0.5 / length, a)))
        if inplace:
            ctx.mark_dirty(a)
        return gate(a, inplace=inplace)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad * ctx.saved_tensors[0], None, None, None
