"""Runs a model on a tensor that has a shape and no values, and writes down what is done to it.

Rows of data would hide a branch that they do not take. With no values there is nothing to branch on, and code that the
trace cannot see into, such as a C++ extension, fails as soon as it computes with the tensor.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from art_geometry.certificates.affine import Affine
from art_geometry.certificates.operations import (
    EITHER_ORDER,
    IN_PLACE,
    MAY_ALIAS,
    QUESTIONS,
    RESHAPES,
    RULES,
    Chain,
    Unmodelled,
)
from art_geometry.runtime.interception import tensors_in

_UNSEEN = "code that it cannot see into, such as a C++ extension"


def refusal(what: str) -> ValueError:
    return ValueError(
        f"An exact proof cannot model {what}. It takes chains of dense layers, ReLU and BatchNorm. For any other "
        "model, certify(..., sigma=) certifies its smoothed classifier in L2."
    )


def trace(forward: Callable[[Tensor], Tensor], like: Tensor, rows: int) -> Chain:
    """What `forward` computes on a batch of `rows` inputs with the shape, type and device of those in `like`."""
    tracer, shape = _Tracer(rows, like.device), tuple(like.shape[1:])
    x = tracer.blank(Chain((Affine.identity(like[0].numel()),), shape), like.dtype)
    try:
        with torch.no_grad(), np.errstate(all="ignore"), tracer:
            output = forward(x)
    except (RuntimeError, TypeError) as error:
        raise tracer.refused or refusal(_UNSEEN) from error
    if tracer.refused:  # the model has caught it, and gone another way
        raise tracer.refused
    chain = tracer.read(output)
    if not isinstance(chain, Chain):
        raise refusal("an output that does not depend on the input")
    return chain


class _Unreadable(Tensor):
    """The tracer answers each call that it sees, so a call that gets as far as torch's kernels has gone unseen."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"it calls {func}")


class _Blank(NamedTuple):
    """Tensors that may share their memory have the same `memory`. `chain` is None once another has written to it."""

    tensor: Tensor
    chain: Chain | None
    memory: object


class _Tracer(TorchFunctionMode):
    def __init__(self, rows: int, device: torch.device) -> None:
        super().__init__()
        self._rows, self._device = rows, device
        self._blanks: dict[int, _Blank] = {}
        self.refused: ValueError | None = None

    def blank(self, chain: Chain, dtype: torch.dtype, memory: object = None) -> Tensor:
        tensor = torch.empty(self._rows, *chain.shape, dtype=dtype, device="cpu").as_subclass(_Unreadable)
        self._blanks[id(tensor)] = _Blank(tensor, chain, memory or object())
        return tensor

    def read(self, value: Any) -> Any:
        """The chain behind `value`, or `value` itself if it does not depend on the input."""
        if blank := self._blanks.get(id(value)):
            if blank.chain is None:
                raise refusal("a write in place to a tensor that is then read under another name")
            return blank.chain
        if isinstance(value, _Unreadable):
            raise refusal(_UNSEEN)
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, resolve_name(func) or getattr(func, "__name__", repr(func))
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if kwargs.get("generator") is not None:
            self.refused = refusal(f"{name}, which is random")
        if func in QUESTIONS or not any(isinstance(tensor, _Unreadable) for tensor in tensors):
            return func(*args, **kwargs)
        if func == Tensor.device.__get__:  # type: ignore[attr-defined]
            return self._device
        try:
            return self._modelled(func, args, kwargs)
        except (Unmodelled, TypeError) as error:
            detail = "with these arguments" if isinstance(error, TypeError) else error
            self.refused = refusal(f"{name.removesuffix('.__get__')} {detail}".strip())
        except ValueError as error:
            self.refused = error
        raise self.refused from None

    def _modelled(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if func not in RULES and func not in RESHAPES:
            raise Unmodelled
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise Unmodelled("under autocast")
        values, named = list(map(self.read, args)), {key: self.read(value) for key, value in kwargs.items()}
        first = 1 if func in EITHER_ORDER - IN_PLACE and not isinstance(values[0], Chain) else 0
        if len(args) <= first or not isinstance(values[first], Chain):
            raise Unmodelled("unless its first argument is the one that depends on the input")
        source = self._blanks[id(args[first])]

        if func in RESHAPES:
            result = func(
                torch.empty(source.tensor.shape, dtype=source.tensor.dtype, device="cpu"), *args[1:], **kwargs
            )
            if result.shape[:1] != (self._rows,) or result.dtype != source.tensor.dtype:
                raise Unmodelled("across rows or types")
            memory = None if func in (torch.clone, Tensor.clone) else source.memory
            return self.blank(replace(values[0], shape=tuple(result.shape[1:])), result.dtype, memory)

        chain = RULES[func](*values, **named)
        if func in IN_PLACE or kwargs.get("inplace"):
            return self._overwritten(source, chain)
        return self.blank(chain, source.tensor.dtype, source.memory if func in MAY_ALIAS else None)

    def _overwritten(self, target: _Blank, chain: Chain) -> Tensor:
        """Whether the others see the write depends on views and copies, so none of them may be read again."""
        for key, blank in self._blanks.items():
            if blank.memory is target.memory:
                self._blanks[key] = blank._replace(chain=chain if blank is target else None)
        return target.tensor
