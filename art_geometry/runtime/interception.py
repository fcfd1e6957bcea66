"""Changes how torch computes some of its functions while a model's own `forward` runs. The model is never edited."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

Forward = Callable[[Tensor], Tensor]
# A rule takes `proceed`, the call that it stands in for, and then that call's own arguments.
Rules = Mapping[Any, Callable[..., Any]]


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


def inside_checkpoint() -> bool:
    """Checkpointing works by hooks on saved tensors, and torch refuses to disable hooks that are in use."""
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
