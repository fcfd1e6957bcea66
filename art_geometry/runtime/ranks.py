"""Work across the processes of torch.distributed. Without a process group, each function is the identity."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm


def start_device(name: str) -> torch.device:
    """Makes "auto", "cpu", "cuda" or "cuda:N" current. Under torchrun, the ranks take one card each from N on."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    card = int(name.partition(":")[2] or 0) + int(os.environ.get("LOCAL_RANK", "0"))
    if card >= torch.cuda.device_count():
        raise ValueError(f"--device {name} needs GPU {card}, but torch finds {torch.cuda.device_count() or 'no GPU'}.")
    torch.cuda.init()  # until then a seed for CUDA is only queued
    torch.cuda.set_device(card)
    return torch.device("cuda", card)


@contextmanager
def torchrun_group(device: torch.device) -> Iterator[None]:
    """Joins the process group if torchrun started this process."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def is_first() -> bool:
    return index() == 0


def progress_bar(total: int, description: str, verbose: bool) -> tqdm:
    """Over points, shown by the first rank only."""
    return tqdm(
        total=total, desc=description, unit="point", disable=not (verbose and total and is_first()), leave=False
    )


@contextmanager
def first_goes_first() -> Iterator[None]:
    """For a download, which the other ranks then find in place."""
    if not is_first():
        gather(None)
    try:
        yield
    finally:
        if is_first():
            gather(None)


def shard() -> slice:
    """This rank's share of any sequence that all ranks hold."""
    return slice(index(), None, count())


def gather[Value](value: Value) -> list[Value]:
    """Every rank's `value`, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def from_first[Value](value: Value) -> Value:
    if count() == 1:
        return value
    values = [value]
    dist.broadcast_object_list(values, 0)
    return values[0]


@torch.no_grad()
def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.copy_(dense)


@torch.no_grad()
def add_up(tensors: list[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, in one message."""
    if count() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))
