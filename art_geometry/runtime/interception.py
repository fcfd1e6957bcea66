"""Changes how torch computes some of its functions while a model's own `forward` runs. The model is never edited."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

type Forward = Callable[[Tensor], Tensor]
# A rule takes `proceed`, the call that it stands in for, and then that call's own arguments.
type Rules = Mapping[Any, Callable[..., Any]]
_VIEW_OR_COPY = {torch.flatten, torch.ravel, torch.reshape} | {
    getattr(Tensor, name)
    for name in ("flatten", "ravel", "reshape", "reshape_as", "contiguous", "to", "float", "type", "type_as")
}


class Interception(TorchFunctionMode):
    """Sends each torch function through its rules, first to last.

    Activation checkpointing runs its layers again in the backward pass, where no rule applies. `keep_activations`
    saves them in the usual way instead, so that nothing runs twice.
    """

    def __init__(self, *rule_sets: Rules, keep_activations: bool = False) -> None:
        super().__init__()
        self._keep_activations = keep_activations
        self._calls: dict[Any, Callable[..., Any]] = {}
        for rules in reversed(rule_sets):
            for function, rule in rules.items():
                self._calls[function] = partial(rule, self._calls.get(function, function))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = self._calls.get(func, func)
        if self._keep_activations and inside_checkpoint():
            with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                return call(*args, **(kwargs or {}))
        return call(*args, **(kwargs or {}))


class GuardedInterception(Interception):
    """For rules that change a tensor's memory format or type, and so whether `reshape` and its kin make a copy.

    That matters once a model writes to the original or the result and then reads the other, which raises here.
    A check of values cannot be relied on to show it: the write may change nothing on the rows of the check.
    """

    def __enter__(self) -> GuardedInterception:
        # Storages that might have been one share a list. After a write, it holds the tensors that are sure to see it.
        self._current: WeakKeyDictionary[torch.UntypedStorage, list[Tensor]] = WeakKeyDictionary()
        self._written = False
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._current.clear()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        first = args[0] if args else None
        target: Any = first if func is Tensor.__setitem__ else result
        if self._written and next(tensors_in([target]), None) is not None:
            for tensor in tensors_in([*args, *(kwargs or {}).values()]):
                if (current := self._sharing(tensor)) and not any(tensor is known for known in current):
                    raise RuntimeError("The model writes to a tensor that may be a view or a copy of another.")
        if func in _VIEW_OR_COPY and _is_dense(first) and _is_dense(result):
            result = result.view_as(result) if result is first and func is Tensor.contiguous else result
            self._current[result.untyped_storage()] = self._current.setdefault(first.untyped_storage(), [])
        elif (target is first or (kwargs and "out" in kwargs)) and (current := self._sharing(target)) is not None:
            current[:], self._written = [target], True
        for tensor in tensors_in([result]) if self._written else ():
            if current := self._sharing(tensor):
                current.append(tensor)
        return result

    def _sharing(self, tensor: Any) -> list[Tensor] | None:
        return self._current.get(tensor.untyped_storage()) if self._current and _is_dense(tensor) else None


def tensors_in(values: list[Any]) -> Iterator[Tensor]:
    for value in values:
        yield from (item for item in (value if type(value) in (list, tuple) else [value]) if torch.is_tensor(item))


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout is torch.strided


def inside_checkpoint() -> bool:
    """Checkpointing works by hooks on saved tensors, and torch refuses to disable hooks that are in use."""
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
