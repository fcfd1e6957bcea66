"""CUDA graphs: a GPU runs a small model faster than Python can launch its kernels, so the launches are recorded."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from art_geometry.runtime.modes import random_state

Result = TypeVar("Result")
_MOST_GRAPHS = 4  # each holds its activations for good


class Replay(Generic[Result]):
    """`function` of tensors on `device`, replayed from its third call with the same shapes.

    The first call does any lazy set-up, and the second shows whether a recording would be faithful. A replay
    overwrites the tensors that the one before returned.
    """

    def __init__(self, function: Callable[..., Result], device: torch.device) -> None:
        self._function, self._device, self._stream = function, device, torch.cuda.Stream(device)
        self._calls: Counter[Any] = Counter()
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor | None], Result]] = {}

    def __call__(self, *inputs: Tensor | None) -> Result:
        key = tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in inputs)
        self._calls[key] += 1
        if key not in self._graphs:
            if self._calls[key] < 3 or len(self._graphs) == _MOST_GRAPHS:
                return self._on_own_stream(self._rehearse if self._calls[key] == 2 else self._function, inputs)
            self._graphs[key] = self._record([None if tensor is None else tensor.clone() for tensor in inputs])
        graph, slots, result = self._graphs[key]
        for slot, tensor in zip(slots, inputs, strict=True):
            if slot is not None and tensor is not None:
                slot.copy_(tensor)
        graph.replay()
        return result

    def _on_own_stream(self, function: Callable[..., Result], inputs: tuple[Tensor | None, ...]) -> Result:
        """Autograd and cuBLAS tie their state to a stream, and the default one cannot be recorded."""
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                return function(*inputs)
        finally:
            caller.wait_stream(self._stream)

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
        with torch.cuda.device(self._device), torch.cuda.graph(graph, None, self._stream, "relaxed"):
            return graph, slots, self._function(*slots)


def _host_draws() -> list[Any]:
    state = random_state()
    return [state["python"], state["numpy"], state["torch"].tolist()]


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"cuda_graphs cannot record this step: the model, a defence or the method {reason}. Leave cuda_graphs off."
    )
