"""Graded effort: each method gets more passes on the pairs that are nearest to falling, for as long as it gains.

A method is first tried on a few pairs, and what it takes off their margins are its gains. Its reach is a multiple of
its largest gain. It works outwards, nearest first, through the pairs whose margin is within that reach, and measures
its gains as it goes. Rounds repeat until no method has a pair within reach.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from art_geometry.evaluation.methods import Method
from art_geometry.evaluation.standings import Standings
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points, Stage, StageKind

BATCHES_PER_SEARCH = 4  # our searches cost less per point in larger batches, and their draws are theirs to choose
_MOST_ROUNDS = 40
_FEW_GAINS = 8  # so few say little about the largest, and double the reach
_BUSY_MULTIPLICATIONS, _MOST_BUSY_ROWS = 5e6, 32  # a smaller pass costs mostly Python's time


class Effort(NamedTuple):
    """The settings of the rule.

    Attributes:
        scouts: The share of the survivors on which a method is first tried.
        slack: A method's reach over its largest gain.
        worth: The passes that one more broken point is worth. Rarer gains are left out, which keeps the cost flat.
        near: The least reach of a gradient method, whether or not it gains, in the first `patience` rounds.
        local_patience: The same number of rounds for the methods that go on from a point's best example.
        costly: The reach that a method must have for a costlier one of its kind to start.
    """

    scouts: float = 0.04
    slack: float = 2.0
    worth: int = 100_000
    near: float = 0.03
    patience: int = 2
    local_patience: int = 0
    costly: float = 0.15


@dataclass
class Grading:
    """The rule at work on one radius.

    Attributes:
        gains: Each method's gains in the latest round that it ran.
        successful: The methods whose reach has let a costlier one start.
    """

    standings: Standings
    methods: Sequence[Method]
    gains: dict[str, np.ndarray] = field(default_factory=dict)
    successful: set[str] = field(default_factory=set)

    def run(self, effort: Effort, most_passes: float = math.inf) -> None:
        """`most_passes` counts all that the standings have spent."""
        for number in range(_MOST_ROUNDS):
            # The methods that have only one turn wait for the others to stall, when margins are the best guide.
            if not any(self._round(effort, number, most_passes, repeating) for repeating in (True, False)):
                return

    def _round(self, effort: Effort, number: int, most_passes: float, repeating: bool) -> bool:
        """Whether any method took a turn."""
        before = self.standings.passes()
        for method in self.methods:
            unlocked = method.after is None or method.after.name in self.successful
            if method.repeats == repeating and unlocked and (repeating or method.name not in self.gains):
                patience = max(effort.patience, effort.local_patience if method.local else 0)
                patient = number < patience and _restarts_at_random(method)
                least_reach = max(effort.near if patient else 0, method.first_reach if number == 0 else 0)
                self._take_turn(method, effort, least_reach, most_passes)
                if self._reach(method, effort) > effort.costly:
                    self.successful.add(method.name)
        return self.standings.passes() > before

    def _reach(self, method: Method, effort: Effort) -> float:
        if (gains := self.gains.get(method.name)) is None:
            return 0.0
        largest = float(np.quantile(gains, 1 - method.passes / effort.worth))
        return effort.slack * (1 + _FEW_GAINS / len(gains)) * largest

    def _take_turn(self, method: Method, effort: Effort, least_reach: float, most_passes: float) -> None:
        """Tranches that double in size, with the reach measured again after each."""
        standings = self.standings
        rows, rivals = self._nearest_pairs(method)
        margins, waiting, seen = standings.margins[rows, rivals], np.ones(len(rows), bool), np.empty(0, np.float32)
        # Settled points count too. Along a curve few are open, and the very nearest have too little margin to give.
        size = max(2, math.ceil(effort.scouts * standings.standing.sum()))
        while True:
            scouted, reach = method.name in self.gains, max(least_reach, self._reach(method, effort))
            waiting &= standings.standing[rows]
            candidates = np.flatnonzero(waiting & (margins <= reach) if scouted else waiting)
            affordable = (most_passes - standings.passes()) / (method.passes * standings.run.model.averaged.draws)
            if (count := int(min(size, affordable, len(candidates)))) < 1:
                return
            # A later round starts with a sample of all that is in reach, since the nearest pairs have least to give.
            last = len(candidates) - 1 if scouted and not len(seen) else count - 1
            tranche = candidates[np.linspace(0, last, count).round().astype(int)]
            waiting[tranche], size = False, 2 * size
            seen = np.concatenate([seen, self._attack(method, rows[tranche], rivals[tranche], affordable)])
            self.gains[method.name] = seen

    def _nearest_pairs(self, method: Method) -> tuple[np.ndarray, np.ndarray]:
        """Rows and rivals, by the margin that is left."""
        rows = self.standings.open_rows()
        margins = self.standings.margins[rows]
        rivals = np.argsort(margins, axis=1, kind="stable")[:, : min(method.rivals, margins.shape[1] - 1)]
        order = np.argsort(np.take_along_axis(margins, rivals, 1), axis=None, kind="stable")
        return rows.repeat(rivals.shape[1])[order], rivals.ravel()[order]

    def _attack(self, method: Method, rows: np.ndarray, rivals: np.ndarray, affordable: float) -> np.ndarray:
        """The gain on each pair. A search stops at a flip, so a fall counts as twice the margin that it took."""
        standings, run = self.standings, self.standings.run
        before = standings.margins[rows, rivals].clip(0)
        busy = min(_MOST_BUSY_ROWS, _BUSY_MULTIPLICATIONS / max(1, run.model.trial.multiplications), affordable)
        copies = max(1, int(busy / len(rows))) if _restarts_at_random(method) else 1
        stage = Stage(
            method.name, method.kind, partial(self._search, method, rows.repeat(copies), rivals.repeat(copies))
        )
        standings.attack(stage, np.unique(rows), batch_size=BATCHES_PER_SEARCH * run.options.batch_size)
        after = standings.margins[rows, rivals]
        fell = ~standings.standing[rows] & (after <= standings.margins[rows].min(1))
        return np.where(fell, 2 * before, before - after.clip(0, before))

    def _search(
        self, method: Method, rows: np.ndarray, rivals: np.ndarray, model: SearchModel, points: Points
    ) -> Found:
        """`points` holds some of `rows`, in ascending order."""
        network, here = self.standings.run.network, np.isin(rows, points.rows)
        positions = np.searchsorted(points.rows, rows[here])
        best = network.tensor(self.standings.x_adv[points.rows])
        return method.search(model, points, network.labels(positions), network.labels(rivals[here]), best)


def _restarts_at_random(method: Method) -> bool:
    return method.repeats and method.kind is StageKind.GRADIENT
