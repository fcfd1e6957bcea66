"""Which attacks make up a full evaluation, and what it may be called."""

from collections.abc import Sequence
from typing import NamedTuple

from art_geometry.geometry import ThreatModel
from art_geometry.search import autoattack
from art_geometry.search.descent import Descent, Start
from art_geometry.search.margin import THROUGH, USUAL_RIVALS, MarginSearch, Round
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points, Stage, StageKind
from art_geometry.search.unit_cube import has_scalar_range
from art_geometry.search.windows import Windows

_EVERY_PAIR = tuple(Round(Descent(steps=100, start=Start.RANDOM, reach=reach), USUAL_RIVALS) for reach in (1, 2))
_WINDOWS = (
    Round(Windows(steps=200), USUAL_RIVALS),
    Round(Windows(steps=800), rivals=2),
    Round(Windows(steps=1600, start=Start.BEST)),
)


class Ensemble(NamedTuple):
    """Only the authors' attacks have AutoAttack in their title."""

    title: str
    stages: list[Stage]


def margin_stage(
    name: str, rounds: Sequence[Round], kind: StageKind = StageKind.GRADIENT, *, stop_at_flip: bool = True
) -> Stage:
    def search(model: SearchModel, points: Points) -> Found:
        return MarginSearch(model, points, stop_at_flip=stop_at_flip).run(rounds)

    return Stage(name, kind, search)


def full_ensemble(nb_classes: int, threat: ThreatModel, seed: int, *, randomized: bool = False) -> Ensemble:
    """AutoAttack where it can express the threat model, and our own searches at a like budget where it cannot."""
    margin, windows = margin_stage("margin", THROUGH), margin_stage("window search", _WINDOWS, StageKind.BLACK_BOX)
    if not autoattack.covers(threat):
        long = margin_stage("margin (long)", _EVERY_PAIR, StageKind.LAST_GRADIENT)
        return Ensemble("margin and window searches", [margin, long, windows])
    stages = [member.stage(seed, randomized=randomized) for member in autoattack.members(nb_classes, randomized)]
    if randomized:  # the authors' version has no attack that survives a saturated loss or a hidden gradient
        return Ensemble("AutoAttack's randomized version with margin and window searches", [margin, *stages, windows])
    # Without APGD-T, or blind to the box, the ensemble is weaker than the one its authors tested.
    if nb_classes < autoattack.LEAST_CLASSES_FOR_TARGETS or not has_scalar_range(threat):
        return Ensemble("standard AutoAttack with a margin search", [*stages[:-1], margin, stages[-1]])
    return Ensemble("standard AutoAttack", stages)
