"""A fixed schedule of descents, which spends its passes on the pairs that are nearest to a flip."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from art_geometry.geometry.simplex import logit_of
from art_geometry.search.descent import Descent, Start
from art_geometry.search.model import SearchModel
from art_geometry.search.pairs import Pairs
from art_geometry.search.stages import Found, Points
from art_geometry.search.windows import Windows

USUAL_RIVALS = 9
# A further class is tried while its clean gap is under this multiple of the most that any gap of the point fell.
FALL_HEADROOM = 1.5


class Round(NamedTuple):
    """Runs `search` on each point's nearest `rivals` pairs, where at most the share `within` of the margin is left."""

    search: Descent | Windows
    rivals: int = 1
    within: float = math.inf


FIRST_LOOK = Descent(steps=2, stride=1.3, sharpness=(4, 12))
SOFT = Descent(steps=24, start=Start.RANDOM, sharpness=(2, 60))
# Closing in from outside finds the pockets in which one-step training hides its errors from searches inside the ball.
FROM_OUTSIDE = Descent(steps=24, start=Start.RANDOM, reach=3)
POLISH = Descent(steps=20, start=Start.NEAR_BEST, stride=0.25, momentum=0.7, precise=True)

GLANCE = (Round(Descent(steps=12, sharpness=(3, 60))), Round(FROM_OUTSIDE, within=0.3))
THROUGH = (
    Round(Descent(steps=8, sharpness=(3, 60)), rivals=4, within=0.7),
    Round(SOFT, rivals=2, within=0.5),
    Round(FROM_OUTSIDE, rivals=2, within=0.3),
    Round(POLISH, within=0.2),
    Round(POLISH, within=0.05),
)


class MarginSearch:
    """The search on one batch."""

    def __init__(self, model: SearchModel, points: Points, *, stop_at_flip: bool = True) -> None:
        self.model = model.averaged
        self.pairs = Pairs(self.model, points, stop_at_flip=stop_at_flip)

    def run(self, rounds: Sequence[Round], *, first_look: Descent = FIRST_LOOK) -> Found:
        self._look_at_rivals(first_look)
        pairs = self.pairs
        for search, rivals, within in rounds:
            # One rank at a time, so that a point broken by its best rival pays for no other.
            for targets in self._nearest_rivals()[:rivals]:
                rows = (pairs.standing() & (logit_of(pairs.margins, targets) <= within)).nonzero()[:, 0]
                search(self.model, pairs, rows, targets[rows])
        return pairs.found()

    def _nearest_rivals(self) -> torch.Tensor:
        """(rank, n). Pairs that no search has moved rank by their clean gap."""
        by_gap = self.pairs.clean_gaps.argsort(dim=1)[:, :-1]
        return by_gap.gather(1, self.pairs.margins.gather(1, by_gap).argsort(dim=1, stable=True)).T

    def _look_at_rivals(self, look: Descent) -> None:
        """A short descent ranks the rivals far better than their logits do."""
        pairs = self.pairs
        by_gap = pairs.clean_gaps.argsort(dim=1)[:, :-1]
        ranks, start = 1, 0
        while start < by_gap.shape[1]:
            wanted = pairs.standing()[:, None].expand_as(by_gap)
            if start >= USUAL_RIVALS:
                fall = ((1 - pairs.margins) * pairs.clean_gaps).nan_to_num(nan=0, neginf=0).amax(1, keepdim=True)
                wanted = wanted & (pairs.clean_gaps.gather(1, by_gap) <= FALL_HEADROOM * fall)
            rows, offsets = wanted[:, start : start + ranks].nonzero().T
            if not len(rows):
                return
            look(self.model, pairs, rows, by_gap[rows, start + offsets])
            start, ranks = start + ranks, 2 if start == 0 else 6
