"""Keeps freed memory in the process while a loop runs.

glibc hands it back to the kernel after each pass, and mapping it again takes up to a fifth of a CPU training step.
"""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_BLOCK = 32 * 2**20
_TUNED_BY_USER = any(
    (name.startswith("MALLOC_") and "THRESHOLD" in name) or name == "GLIBC_TUNABLES" for name in os.environ
)
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not _TUNED_BY_USER else None
_depth = 0


@contextmanager
def retained_heap() -> Iterator[None]:
    global _depth
    if _libc is not None and _depth == 0:
        _libc.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
        _libc.mallopt(_TRIM_THRESHOLD, 2**30)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if _libc is not None and _depth == 0:
            # The limits cannot be read back. These are the ones that glibc's own tuning reaches on large tensors.
            _libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
