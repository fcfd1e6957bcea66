"""Chooses one hyperparameter on a grid that grows for as long as its edge wins."""

from collections.abc import Callable, Sequence
from typing import Any

MOST_ADDED = 4


def tune(grid: Sequence[float], score: Callable[[float], list[float]]) -> dict[str, Any]:
    """The value with the best sum of scores, and all that was tried. `grid` is ascending, with three values or more."""
    scores = {value: score(value) for value in grid}
    while True:
        lowest, *inner, highest = values = sorted(scores)
        best = max([*inner, lowest, highest], key=lambda value: sum(scores[value]))  # an edge must win outright
        if best in inner or len(scores) == len(grid) + MOST_ADDED:
            return {"chosen": best, "grid": values, "scores": [scores[value] for value in values]}
        beyond = best**2 / (inner[0] if best == lowest else inner[-1])
        scores[beyond] = score(beyond)


def won_at_edge(tuning: dict[str, Any]) -> bool:
    return tuning["chosen"] in (tuning["grid"][0], tuning["grid"][-1])
