"""How much work goes through the model at once."""

import math
from collections.abc import Callable, Iterator

import psutil
import torch

from art_geometry.runtime.switch import Speedup, allowed_speedups

# The allocator maps a much larger tensor afresh for each pass, and it leaves the CPU's cache.
_CPU_TENSOR_BYTES = 16 * 2**20
_CPU_HELD_BYTES = 2**30
_SIZE_BITS = 4  # eight batch sizes for each doubling


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        statistics = torch.cuda.memory_stats_as_nested_dict(device)  # memory_allocated flattens these at each call
        cached = statistics["reserved_bytes"]["all"]["current"] - statistics["allocated_bytes"]["all"]["current"]
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available)


def chunk_size(device: torch.device, item_bytes: float, largest_bytes: float) -> int:
    """How many items to process together, if each holds `item_bytes` in all and `largest_bytes` in one tensor."""
    size = items_in_memory(device, item_bytes)
    if device.type == "cuda" or Speedup.CHUNKS not in allowed_speedups():
        return size
    return max(1, min(size, int(_CPU_TENSOR_BYTES / max(largest_bytes, 1))))


def items_in_memory(device: torch.device, item_bytes: float) -> int:
    """How many items to hold at once. On the CPU it ignores the free memory, so that results repeat exactly."""
    budget = free_bytes(device) // 4 if device.type == "cuda" else _CPU_HELD_BYTES
    return max(1, int(budget / max(item_bytes, 1)))


def in_chunks[Result](work: Callable[[slice], Result], total: int, size: int) -> Iterator[Result]:
    """`work` on consecutive, evenly sized slices of `range(total)`. Running out of memory halves the slices."""
    start = 0
    while start < total:
        remaining = total - start
        length = math.ceil(remaining / math.ceil(remaining / size))
        try:
            result = work(slice(start, start + length))
        except torch.OutOfMemoryError:
            if length == 1:
                raise
            size = length // 2
            continue
        start += length
        yield result


def at_round_size(forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """`forward(x)`, with a few rows repeated to make up one of a small set of batch sizes.

    oneDNN builds and keeps kernels for each size, and a search that drops its broken rows would meet every one.
    """
    rows = len(x)
    spare = -rows % 2 ** max(0, rows.bit_length() - _SIZE_BITS)
    return forward(torch.cat([x, x[:spare].detach()]))[:rows] if spare else forward(x)


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuse work that would take more than half of the free memory."""
    if needed > _CPU_TENSOR_BYTES and needed > (limit := free_bytes(device) / 2):
        raise MemoryError(
            f"{what} needs about {needed / 2**30:.1f} GiB, over the limit of {limit / 2**30:.1f} GiB "
            f"(half of the free memory). {remedy}"
        )
