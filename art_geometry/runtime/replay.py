"""CUDA graphs. A GPU runs most kernels faster than Python can launch them, so the launches are recorded once."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from art_geometry.runtime.randomness import random_state

Result = TypeVar("Result")
_MOST_GRAPHS = 16  # a loader may give every batch another shape


@contextmanager
def recordable_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be recorded, and autograd ties a weight to the stream on which it first met it."""
    caller, own = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    own.wait_stream(caller)
    try:
        with torch.cuda.device(device), torch.cuda.stream(own):
            yield
    finally:
        caller.wait_stream(own)


class Replay(Generic[Result]):
    """`function` of tensors, replayed from its third call of the same form. Use it inside `recordable_stream`.

    The first call does any lazy set-up, and the second shows whether a recording would be faithful. The graphs share
    their memory, so a replay overwrites the tensors that any earlier one returned.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function, self._memory = function, torch.cuda.graph_pool_handle()
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor | None], Result]] = {}

    def __call__(self, form: Hashable, *inputs: Tensor | None) -> Result:
        """`form` stands for whatever, besides the inputs' shapes, decides which kernels run."""
        key = form, tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._graphs:
            self._calls[key] += 1
            if self._calls[key] == 1 or len(self._graphs) == _MOST_GRAPHS:
                return self._function(*inputs)
            if self._calls[key] == 2:
                return self._rehearse(*inputs)
            self._graphs[key] = self._record([None if tensor is None else tensor.clone() for tensor in inputs])
        graph, slots, result = self._graphs[key]
        for slot, tensor in zip(slots, inputs, strict=True):
            if slot is not None and tensor is not None:
                slot.copy_(tensor)
        graph.replay()
        return result

    def _rehearse(self, *inputs: Tensor | None) -> Result:
        before, mode = _host_draws(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
        try:
            result = self._function(*inputs)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise _refusal("moves values between the GPU and the CPU") from error
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        if _host_draws() != before:
            raise _refusal("draws random numbers on the CPU")
        return result

    def _record(self, slots: list[Tensor | None]) -> tuple[torch.cuda.CUDAGraph, list[Tensor | None], Result]:
        graph = torch.cuda.CUDAGraph()
        # "relaxed" lets a DataLoader's thread pin memory meanwhile.
        with torch.cuda.graph(graph, self._memory, torch.cuda.current_stream(), "relaxed"):
            return graph, slots, self._function(*slots)


def _host_draws() -> list[Any]:
    state = random_state()
    return [state["python"], state["numpy"], state["torch"].tolist()]


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"cuda_graphs cannot record this step: the model, a defence or the method {reason}. Leave cuda_graphs off."
    )
