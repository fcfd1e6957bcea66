"""What a command hands back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Result(NamedTuple):
    """`save` writes the output files, once the result has been printed."""

    text: str
    content: Any
    failure: str = ""
    save: Callable[[], None] = lambda: None
