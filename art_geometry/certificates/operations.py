"""The torch functions that a proof can model, as changes to a chain of affine layers with ReLUs between them.

Each rule names every argument that it understands, so that a call with any other fails.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from art_geometry.certificates.affine import LARGEST_SAFE, Affine


class Unmodelled(Exception):
    """Says what about a call cannot be modelled."""


class Ending(Enum):
    """A last function, which keeps the order of the classes."""

    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    SIGMOID = auto()


@dataclass(frozen=True)
class Chain:
    """How each row of a tensor follows from the same row of the input. `shape` is that of one row."""

    layers: tuple[Affine, ...]
    shape: tuple[int, ...]
    ending: Ending | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def then(self, step: Affine) -> Chain:
        *earlier, last = self.open_layers()
        last = last.then(step)
        if last.can_overflow():
            raise Unmodelled(f"with values that are not finite, or over {LARGEST_SAFE:g}")
        return replace(self, layers=(*earlier, last))

    def open_layers(self) -> tuple[Affine, ...]:
        if self.ending is not None:
            raise Unmodelled(f"after a {self.ending.name.lower()}")
        return self.layers

    def per_feature(self, constant: Any) -> np.ndarray:
        values = _values(constant)
        try:
            return np.broadcast_to(values, (1, *self.shape)).ravel()
        except ValueError:
            raise Unmodelled(f"with a constant of shape {values.shape}") from None


def _values(constant: Any) -> np.ndarray:
    if isinstance(constant, Real):
        return np.array(float(constant))
    if not isinstance(constant, Tensor):
        raise Unmodelled("between two values that depend on the input, as in a skip connection")
    if type(constant).__torch_function__ is not torch.nn.Parameter.__torch_function__ and type(constant) is not Tensor:
        raise Unmodelled(f"with a {type(constant).__name__}")
    if constant.is_complex() or constant.is_quantized:
        raise Unmodelled(f"with a constant of type {constant.dtype}")
    return constant.detach().cpu().double().numpy().copy()


def _linear(input: Chain, weight: Tensor, bias: Tensor | None = None) -> Chain:
    matrix = _values(weight)
    if len(input.shape) != 1 or matrix.ndim != 2:
        raise Unmodelled("on rows with several axes")
    offsets = np.broadcast_to(_values(0 if bias is None else bias), len(matrix))
    return replace(input.then(Affine.rounded(matrix, offsets, terms=input.width)), shape=(len(matrix),))


def _matmul(input: Chain, other: Tensor) -> Chain:
    return _linear(input, torch.from_numpy(_values(other).T))


def _relu(input: Chain, inplace: bool = False) -> Chain:
    return replace(input, layers=(*input.open_layers(), Affine.identity(input.width)))


def _add(input: Any, other: Any) -> Chain:
    chain, constant = (input, other) if isinstance(input, Chain) else (other, input)
    return chain.then(Affine.shift(chain.per_feature(constant)))


def _multiply(input: Any, other: Any) -> Chain:
    chain, constant = (input, other) if isinstance(input, Chain) else (other, input)
    return chain.then(Affine.scaling(chain.per_feature(constant)))


def _subtract(input: Chain, other: Any) -> Chain:
    return input.then(Affine.shift(-input.per_feature(other)))


def _divide(input: Chain, other: Any) -> Chain:
    return input.then(Affine.scaling(1 / input.per_feature(other)))


def _batch_norm(
    input: Chain,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Chain:
    if training or len(input.shape) != 1:
        raise Unmodelled("with the batch's own statistics" if training else "on rows with several axes")
    factors = input.per_feature(1 if weight is None else weight) / np.sqrt(input.per_feature(running_var) + eps)
    return _add(_subtract(input, running_mean).then(Affine.scaling(factors)), 0 if bias is None else bias)


def _dropout(input: Chain, p: float = 0.5, training: bool = True, inplace: bool = False) -> Chain:
    if training and p:
        raise Unmodelled("that stays on in eval mode")
    return input


def _cast(input: Chain, *targets: Any, **named: Any) -> Chain:
    for target in (*targets, *named.values()):
        if not (isinstance(target, torch.device | str | bool) or target is torch.float32 or target is torch.float64):
            raise Unmodelled("to anything but a device, float32 or float64")
    return input if input.ending else _add(input, 0)  # it may round


def _softmax(ending: Ending, input: Chain, dim: int | None = None, dtype: Any = None, *, _stacklevel: int = 0) -> Chain:
    if len(input.shape) != 1 or input.width == 1 or dim not in (1, -1, None) or dtype is not None:
        raise Unmodelled("over anything but the classes")
    return Chain(input.open_layers(), input.shape, ending)


def _sigmoid(input: Chain) -> Chain:
    if input.width != 1:
        raise Unmodelled("of several values")  # they tie where they saturate
    return Chain(input.open_layers(), input.shape, Ending.SIGMOID)


_RULES: dict[Callable[..., Chain], tuple[Any, ...]] = {
    _linear: (F.linear,),
    _matmul: (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm),
    _relu: (F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_),
    _add: (torch.add, Tensor.add, Tensor.add_),
    _multiply: (torch.mul, Tensor.mul, Tensor.mul_),
    _subtract: (torch.sub, Tensor.sub, Tensor.sub_),
    _divide: (torch.div, Tensor.div, Tensor.div_),
    _batch_norm: (F.batch_norm,),
    _dropout: (F.dropout,),
    _cast: (Tensor.to, Tensor.float, Tensor.double),
    partial(_softmax, Ending.SOFTMAX): (F.softmax, torch.softmax, Tensor.softmax),
    partial(_softmax, Ending.LOG_SOFTMAX): (F.log_softmax, torch.log_softmax, Tensor.log_softmax),
    _sigmoid: (torch.sigmoid, Tensor.sigmoid),
}
RULES = {function: rule for rule, functions in _RULES.items() for function in functions}
EITHER_ORDER = {*_RULES[_add], *_RULES[_multiply]}
IN_PLACE = {torch.relu_, Tensor.relu_, Tensor.add_, Tensor.mul_, Tensor.sub_, Tensor.div_}
MAY_ALIAS = {*_RULES[_cast], *_RULES[_dropout]}  # they can return their argument itself
# These keep every value, in the same order.
RESHAPES = {
    *(torch.flatten, torch.reshape, torch.squeeze, torch.unsqueeze, torch.clone),
    *(Tensor.flatten, Tensor.reshape, Tensor.squeeze, Tensor.unsqueeze, Tensor.clone),
    *(Tensor.view, Tensor.contiguous, Tensor.detach),
}
QUESTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
QUESTIONS |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")}
