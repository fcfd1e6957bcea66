"""Checks on the values of arguments. Each error names the argument."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def require_integer(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def require_number(name: str, value: Any, *, positive: bool = False, at_most: float = math.inf) -> None:
    valid = isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= at_most
    if not valid or (positive and value == 0):
        limit = "" if at_most == math.inf else f" up to {at_most:g}"
        raise ValueError(f"{name} must be a {'positive' if positive else 'non-negative'} number{limit}, got {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
