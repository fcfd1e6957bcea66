"""Lets a penalty on the Jacobian move a network's gates.

A ReLU's slope is a step, whose own derivative is zero, so the true gradient of such a penalty never opens or closes a
gate. Here the step keeps its value and takes the derivative of a sigmoid. Logits, Jacobians and the loss's gradient
stay as they are.
"""

from typing import Any

import torch
from torch import Tensor

from art_geometry.geometry.jacobians import Model
from art_geometry.runtime.gates import Gate, gate_rules
from art_geometry.runtime.interception import Interception

# The sigmoid's steepness, per root mean square of the layer's pre-activations. 8 to 20 train alike, and 4 does not.
SHARPNESS = 10.0
_LARGEST_GUARD = 1e-3


def with_movable_gates(f: Model) -> Model:
    def gated(x: Tensor) -> Tensor:
        with Interception(_RULES, keep_activations=True):
            return f(x)

    return gated


def _soften(a: Tensor, gate: Gate, inplace: bool) -> Tensor:
    # A clamp just above zero guards a logarithm or a division, whose slope there is enormous.
    if gate.low is not None and 0 < gate.low < _LARGEST_GUARD:
        return gate(a, inplace=inplace)
    length = torch.linalg.vector_norm(a.detach(), dtype=torch.promote_types(a.dtype, torch.float32))
    steepness = torch.where(length > 0, SHARPNESS * a.numel() ** 0.5 / length, 0)
    depths = [] if gate.low is None else [(a - gate.low if gate.low else a) * steepness]
    if gate.high is not None:
        depths.append((gate.high - a) * steepness)
    return _Gated.apply(a, gate, inplace, *depths)


class _Gated(torch.autograd.Function):
    """A gate, whose slope is a step in each of `depths`: how far the input lies inside a bound, times the steepness."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, gate: Gate, inplace: bool, *depths: Tensor) -> Tensor:
        ctx.leak = gate.leak
        ctx.save_for_backward(*depths)
        if inplace:
            ctx.mark_dirty(a)
        return gate(a, inplace=inplace)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        passed, depths = grad, ctx.saved_tensors
        for depth in depths:
            passed = _Step.apply(passed, depth) if torch.is_grad_enabled() else _where_open(passed, depth)
        return passed.lerp(grad, ctx.leak) if ctx.leak else passed, None, None, *[None] * len(depths)


class _Step(torch.autograd.Function):
    """``grad * step(depth)``, with the derivative in `depth` of ``grad * sigmoid(depth)``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, depth: Tensor) -> Tensor:
        return _where_open(grad, depth)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        grad, depth = ctx.saved_tensors
        return _where_open(outer, depth), torch.ops.aten.sigmoid_backward(outer * grad, depth.sigmoid())


def _where_open(values: Tensor, depth: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(values, depth, 0)


_RULES = gate_rules(_soften)
