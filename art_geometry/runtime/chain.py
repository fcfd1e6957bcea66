"""A `Sequential` of torch's own layers, run for constant weights without modules or autograd in between.

Such a model has no code of its own to run, so its layers can be reordered and merged with no change in meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable
from torch.nn.utils.fusion import fuse_conv_bn_weights, fuse_linear_bn_weights

from art_geometry.runtime.derivatives import max_pool_with_pullback
from art_geometry.runtime.products import packed
from art_geometry.runtime.transposed import Layout, transposed_convolution

Pullback = Callable[[Tensor], Tensor]
Tape = list[Pullback] | None
Link = Callable[[Tensor, Tape], Tensor]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_IDLE = (nn.Identity, nn.Dropout, nn.Dropout2d)
_SIZE_BITS = 4


class Chain:
    """Maps inputs to outputs, and is differentiable once in the inputs."""

    def __init__(self, links: list[Link]) -> None:
        self._links = links

    @classmethod
    def of(cls, model: nn.Module, ndim: int) -> Chain | None:
        """None unless every layer is one of those known here, with no hook on it."""
        if type(model) is not nn.Sequential or not all(map(_is_unaltered, model.modules())):
            return None
        if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
            return None
        with torch.no_grad():
            links = _links([layer for layer in _layers(model) if type(layer) not in _IDLE], ndim)
        return cls(links) if links else None

    def __call__(self, x: Tensor) -> Tensor:
        return _Whole.apply(x, self) if x.requires_grad and torch.is_grad_enabled() else self._run(x, None)

    def with_pullback(self, x: Tensor) -> tuple[Tensor, Pullback]:
        """The outputs at `x`, which must need no gradient, and the map from their gradient to that of `x`."""
        tape: list[Pullback] = []

        def pull(grad: Tensor) -> Tensor:
            for step in reversed(tape):
                grad = step(grad)
            return grad

        return self._run(x, tape), pull

    def _run(self, x: Tensor, tape: Tape) -> Tensor:
        # oneDNN builds and keeps kernels for each batch size, and a search that drops rows would meet every size.
        rows = len(x)
        spare = -rows % 2 ** max(0, rows.bit_length() - _SIZE_BITS) if x.is_cpu else 0
        x = _resized(x, rows + spare, tape)
        for link in self._links:
            x = link(x, tape)
        return _resized(x, rows, tape)


class _Whole(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, chain: Chain) -> Tensor:
        output, ctx.pull = chain.with_pullback(x)
        return output.clone()  # the pullback may hold the output, and a node must not hold its own result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.pull(grad), None


def _resized(x: Tensor, rows: int, tape: Tape) -> Tensor:
    """`x` cut, or padded with zeros, to `rows`."""
    given = len(x)
    if rows == given:
        return x
    if tape is not None:
        tape.append(lambda grad: _resized(grad, given, None))
    return x[:rows] if rows < given else torch.cat([x, x.new_zeros(rows - given, *x.shape[1:])])


def _is_unaltered(module: nn.Module) -> bool:
    altered = module.training or "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS)
    return not altered and all(
        type(p) is nn.Parameter and not p.is_sparse for p in module._parameters.values() if p is not None
    )


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    if type(model) is nn.Sequential:
        for child in model:
            yield from _layers(child)
    else:
        yield model


def _links(layers: list[Any], ndim: int) -> list[Link] | None:
    links: list[Link] = []
    channels, fresh = 0, False  # of the latest convolution, and whether the values are ours to overwrite

    def following(kind: type) -> Any:
        return layers.pop(0) if layers and type(layers[0]) is kind else None

    while layers:
        layer = layers.pop(0)
        kind = type(layer)
        if kind is nn.ReLU and layers and type(layers[0]) is nn.MaxPool2d:
            layers.insert(1, layer)  # they commute, and pooling first leaves less to rectify
        elif kind is nn.ReLU:
            links.append(_relu(inplace=fresh))
        elif kind is nn.MaxPool2d and ndim == 4 and not layer.return_indices:
            links.append(_max_pool(layer))
        elif kind is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            reorders = ndim == 4 and bool(channels and layers) and type(layers[0]) is nn.Linear
            links.append(_flatten_channels_last if reorders else _flatten)
            ndim, channels = 2, channels * reorders
        elif kind is nn.Conv2d and ndim == 4 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            if not (folded := _folded(layer, following(nn.BatchNorm2d), fuse_conv_bn_weights)):
                return None
            links.append(_convolution(*folded, (layer.stride, layer.padding, layer.dilation, layer.groups)))
            channels, fresh = layer.out_channels * layer.weight.is_cpu, True
        elif kind is nn.Linear and ndim == 2:
            if not (folded := _folded(layer, following(nn.BatchNorm1d), fuse_linear_bn_weights)):
                return None
            weight, bias = folded
            links.append(_linear(weight.unflatten(1, (channels, -1)).mT.flatten(1) if channels else weight, bias))
            channels, fresh = 0, True
        else:
            return None
    return links


def _folded(layer: Any, norm: Any, fold: Callable[..., Any]) -> tuple[Tensor, Tensor | None] | None:
    """The layer's weight and bias, with those of the BatchNorm that follows it folded in."""
    weight, bias = layer.weight, layer.bias
    if norm is not None:
        if norm.running_mean is None or norm.weight is None or norm.bias is None:
            return None
        weight, bias = fold(weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    return weight.detach(), None if bias is None else bias.detach()


def _linear(weight: Tensor, bias: Tensor | None) -> Link:
    forward, backward = packed(weight, bias), packed(weight.T, None)

    def link(x: Tensor, tape: Tape) -> Tensor:
        if tape is not None:
            tape.append(backward)
        return forward(x)

    return link


def _convolution(weight: Tensor, bias: Tensor | None, layout: Layout) -> Link:
    weight = weight.to(memory_format=torch.channels_last) if weight.is_cpu else weight

    def link(x: Tensor, tape: Tape) -> Tensor:
        if tape is not None:
            size = x.shape[2], x.shape[3]
            tape.append(lambda grad: transposed_convolution(grad, weight, size, layout))
        return torch.conv2d(x, weight, bias, *layout)

    return link


def _relu(*, inplace: bool) -> Link:
    def link(x: Tensor, tape: Tape) -> Tensor:
        output = x.relu_() if inplace else x.relu()
        if tape is not None:
            tape.append(lambda grad: torch.ops.aten.threshold_backward.default(grad, output, 0))
        return output

    return link


def _max_pool(layer: nn.MaxPool2d) -> Link:
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode

    def link(x: Tensor, tape: Tape) -> Tensor:
        output, pull = max_pool_with_pullback(x, window)
        if tape is not None:
            tape.append(pull)
        return output

    return link


def _flatten(x: Tensor, tape: Tape) -> Tensor:
    if tape is not None:
        shape = x.shape
        tape.append(lambda grad: grad.reshape(shape))
    return x.flatten(1)


def _flatten_channels_last(x: Tensor, tape: Tape) -> Tensor:
    """In the order in which the values lie. The next layer's weights are reordered to match."""
    if tape is not None:
        tape.append(lambda grad: grad.permute(0, 3, 1, 2))
    return _flatten(x.permute(0, 2, 3, 1), tape)
