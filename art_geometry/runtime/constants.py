"""Whatever is derived from a model's weights, kept for as long as they are promised not to change."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")
_derived: ContextVar[dict[Hashable, Any] | None] = ContextVar("derived", default=None)


@contextmanager
def constant_weights() -> Iterator[None]:
    token = _derived.set({})
    try:
        yield
    finally:
        _derived.reset(token)


def once(key: Hashable, derive: Callable[[], Value]) -> Value | None:
    """The value of `derive`, which runs once inside `constant_weights`. Outside it, None."""
    derived = _derived.get()
    if derived is None:
        return None
    if key not in derived:
        derived[key] = derive()
    return derived[key]
