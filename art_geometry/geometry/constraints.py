"""What makes an input valid, beyond the ball and the box."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from art_geometry.runtime.arguments import require_number

type Column = str | int


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """Rules that every example obeys, on top of `eps` and `mask`. Columns go by name or by position.

    A whole-number column needs an eps of at least 1 to move. A switch of category changes two columns by 1, so they
    need an eps of 1 in L-infinity, 1.42 in L2 and 2 in L1.

    Args:
        increasing: Columns that can only rise.
        decreasing: Columns that can only fall.
        integer: Columns that hold whole numbers.
        one_hot: Categories. Each is a list of columns of which exactly one is 1, or the prefix that
            `pandas.get_dummies` gave them: "job" stands for "job_clerk", "job_nurse" and so on.
        grid: The step between the valid values of all other features. 1/255 keeps examples valid as 8-bit images.
    """

    increasing: Sequence[Column] = ()
    decreasing: Sequence[Column] = ()
    integer: Sequence[Column] = ()
    one_hot: Sequence[str | Sequence[Column]] = ()
    grid: float | None = None

    def __post_init__(self) -> None:
        for name in ("increasing", "decreasing", "integer", "one_hot"):
            given = _as_tuples(getattr(self, name))
            object.__setattr__(self, name, given if isinstance(given, tuple) else (given,))
        if self.grid is not None:
            require_number("grid", self.grid, positive=True)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value
