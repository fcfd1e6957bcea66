"""Temporary changes to a model and to torch's settings, each undone on exit."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

_borrowers: dict[nn.Module, int] = {}
_returned = threading.Condition()


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """The setting for a public call, whatever the caller's `no_grad`, `inference_mode` or autocast."""
    with (
        _in_turn(model),
        # A compiled model has no second derivative, and would compile again for each new batch size.
        torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),
        without_autocast("cpu"),
        without_autocast("cuda"),
        without_replicas(model),
    ):
        yield


@contextmanager
def _in_turn(model: nn.Module) -> Iterator[None]:
    """Threads whose models share a layer take turns, since each call changes its flags."""
    thread, modules = threading.get_ident(), set(model.modules())
    with _returned:
        _returned.wait_for(lambda: all(_borrowers.get(module, thread) == thread for module in modules))
        taken = modules - _borrowers.keys()
        _borrowers.update(dict.fromkeys(taken, thread))
    try:
        yield
    finally:
        with _returned:
            for module in taken:
                del _borrowers[module]
            _returned.notify_all()


def without_autocast(device_type: str) -> AbstractContextManager[Any]:
    enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if enabled else nullcontext()


@contextmanager
def without_replicas(model: Any) -> Iterator[None]:
    """`DataParallel` runs its replicas in threads, which no function mode reaches. With no devices it runs none."""
    devices: dict[nn.DataParallel, Any] = {}
    thread = threading.get_ident()

    def unwrap(module: nn.Module, _: Any = None) -> None:
        if isinstance(module, nn.DataParallel) and module not in devices and threading.get_ident() == thread:
            devices[module], module.device_ids = module.device_ids, []

    owner = getattr(model, "__self__", model)
    # A plain function shows its modules only as it calls them.
    with register_module_forward_pre_hook(unwrap) if isinstance(model, FunctionType | partial) else nullcontext():
        try:
            for module in owner.modules() if isinstance(owner, nn.Module) else ():
                unwrap(module)
            yield
        finally:
            for wrapper, device_ids in devices.items():
                wrapper.device_ids = device_ids


@contextmanager
def module_mode(model: nn.Module, *, training: bool, freeze_batchnorm: bool = False) -> Iterator[None]:
    """Put `model` in train or eval mode, then give each submodule its own flag back."""
    flags = [(module, module.training) for module in model.modules()]
    try:
        with suppress(NotImplementedError):  # an exported graph keeps the mode in which it was exported
            model.train(training)
        if freeze_batchnorm:
            for module, _ in flags:
                if hasattr(module, "num_batches_tracked"):  # every kind of BatchNorm, timm's included
                    module.eval()
        yield
    finally:
        for module, flag in flags:
            if module.training != flag:
                module.training = flag


class SavedBuffers:
    """A model's buffers as they are now. A pass may write to one, resize it or replace it."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (module, name, buffer, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not is_lazy(buffer) and buffer.layout is torch.strided and not buffer.is_inference()
        ]

    @torch.no_grad()
    def restore(self) -> bool:
        """Puts them back, and says whether any had changed."""
        changed = False
        for module, name, buffer, values in self._saved:
            if getattr(module, name) is not buffer or not torch.equal(buffer, values):
                setattr(module, name, buffer)
                (buffer if buffer.shape == values.shape else buffer.resize_as_(values)).copy_(values)
                changed = True
        return changed


@contextmanager
def kept_buffers(model: nn.Module) -> Iterator[SavedBuffers]:
    saved = SavedBuffers(model)
    try:
        yield saved
    finally:
        saved.restore()


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Eval mode with no weight gradients."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad and not weight.is_inference()]
    with module_mode(model, training=False):
        try:
            for weight in trainable:
                weight.requires_grad_(False)
            yield
        finally:
            for weight in trainable:
                weight.requires_grad_(True)
