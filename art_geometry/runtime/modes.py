"""Temporary changes to a model or to the random generators, each undone on exit."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from art_geometry.runtime.constants import constant_weights
from art_geometry.runtime.heap import retained_heap


@contextmanager
def module_mode(model: nn.Module, *, training: bool, freeze_batchnorm: bool = False) -> Iterator[None]:
    """Put `model` in train or eval mode, then give each submodule its own flag back."""
    flags = [(module, module.training) for module in model.modules()]
    model.train(training)
    if freeze_batchnorm:
        for module, _ in flags:
            if isinstance(module, _BatchNorm):
                module.eval()
    try:
        yield
    finally:
        for module, flag in flags:
            if module.training != flag:
                module.training = flag


@contextmanager
def differentiating() -> Iterator[None]:
    """The setting for many passes with gradients, even under the caller's `no_grad` or `inference_mode`."""
    # A compiled model has no second derivative, and would compile again for each new batch size.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager, torch.inference_mode(False), torch.enable_grad(), retained_heap():
        yield


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Eval mode with no weight gradients."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with differentiating(), module_mode(model, training=False), constant_weights():
        try:
            for parameter in trainable:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_(True)


def random_state() -> dict[str, Any]:
    """Every global generator's state, in types that `torch.load(weights_only=True)` accepts."""
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed`, and leave the global generators as they were."""
    state = random_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        yield
    finally:
        set_random_state(state)


def draw_seed() -> int:
    """A seed from torch's generator, so that `torch.manual_seed` makes a run repeatable."""
    return int(torch.randint(2**31, (), device="cpu"))
