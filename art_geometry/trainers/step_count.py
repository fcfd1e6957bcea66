"""How many steps the training attack takes: as few as still find what a long search finds."""

from typing import Any

from art_geometry.runtime import ranks

COUNTS = (1, 2, 3, 5, 10)
_BATCHES_PER_CHECK = 40
# The share of points that only the long search breaks is up to 0.08 in a healthy run, and 0.3 or more in a collapse.
_LARGEST_GAP = 0.11
_ROWS_REMEMBERED = 300


class StepCount:
    """Now and then a batch also gets the longest search. Where it breaks many more points, the count rises.

    It never falls again, since a model that has once learned to evade a short attack soon learns it again.
    """

    def __init__(self) -> None:
        self.value, self._gap, self._batches = COUNTS[0], 0.0, 0
        self._missed = self._rows = 0

    @property
    def check_due(self) -> bool:
        return self.value < COUNTS[-1] and (self._batches + 1) % _BATCHES_PER_CHECK == 0

    def note(self, missed: int, rows: int) -> None:
        """The long search broke `missed` more of this rank's `rows`."""
        self._missed, self._rows = missed, rows

    def after_step(self) -> None:
        if self.check_due:
            missed, rows = map(sum, zip(*ranks.gather((self._missed, self._rows)), strict=True))
            self._gap += (missed - self._gap * rows) / max(rows, _ROWS_REMEMBERED)
            self._missed = self._rows = 0
            if self._gap > _LARGEST_GAP:
                self.value, self._gap = COUNTS[COUNTS.index(self.value) + 1], 0.0
        self._batches += 1

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.value, "gap": self._gap, "batches": self._batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._gap, self._batches = state["steps"], state["gap"], state["batches"]
