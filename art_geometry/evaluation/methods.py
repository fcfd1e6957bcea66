"""The methods among which graded effort shares out its passes, in the order of a round."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from art_geometry.geometry import ThreatModel
from art_geometry.search import autoattack
from art_geometry.search.descent import Descent, Start
from art_geometry.search.margin import FROM_OUTSIDE, POLISH, SOFT, USUAL_RIVALS
from art_geometry.search.model import SearchModel
from art_geometry.search.pairs import Pairs
from art_geometry.search.probes import Probes
from art_geometry.search.stages import Found, Points, StageKind
from art_geometry.search.windows import Windows

_TRUE = Descent(steps=8, start=Start.CORNER, momentum=0.7)
_SOFT_AND_SHORT = Descent(steps=8, start=Start.CORNER, sharpness=(4, 100))
_HOP = Descent(steps=24, start=Start.NEAR_BEST, stride=0.5, momentum=0.5, sharpness=(10, 300))


class Method(NamedTuple):
    """`search` takes the model, points, the rows and rivals of its pairs, and each point's best example.

    Attributes:
        passes: About how many one pair takes.
        rivals: How many of a point's nearest pairs it may take.
        repeats: Whether it has a turn in every round, or only one.
        local: Whether it starts near a point's best example, so that its gains add up.
        first_reach: Its least reach in the first round.
        after: A cheaper method of its kind, which has to gain before this one starts.
    """

    name: str
    kind: StageKind
    search: Callable[[SearchModel, Points, Tensor, Tensor, Tensor], Found]
    passes: int
    rivals: int = 1
    repeats: bool = True
    local: bool = False
    first_reach: float = 0.0
    after: Method | None = None


def methods(model: SearchModel, threat: ThreatModel, seed: int) -> list[Method]:
    windows = _own("black box", Windows(steps=100, start=Start.BEST))
    probes = _own("black box (probes)", Probes.for_shape(model.trial.sample.shape[1:]), after=windows)
    own = [
        # Soft gates mislead on some pairs, so any that the first look has halved also gets true gradients.
        _own("true gradients", _TRUE, rivals=USUAL_RIVALS, first_reach=0.5),
        _own("soft gates (short)", _SOFT_AND_SHORT, rivals=USUAL_RIVALS),
        _own("soft gates", SOFT, rivals=USUAL_RIVALS),
        _own("from outside the ball", FROM_OUTSIDE, rivals=USUAL_RIVALS),
        _own("restarts near the best", _HOP, local=True),
        _own("polish", POLISH, local=True),
        windows,
        probes,
        _own("black box (restarts)", Windows(steps=500), rivals=2, after=probes),
    ]
    if not autoattack.covers(threat) or model.is_random:
        return own
    first, *gradients, square = autoattack.members(model.nb_classes, randomized=False)
    apgd = _member(first, seed)
    return [*own, apgd, *(_member(member, seed, after=apgd) for member in gradients), _member(square, seed, probes)]


def _own(name: str, search: Descent | Windows | Probes, **options: Any) -> Method:
    def run(model: SearchModel, points: Points, rows: Tensor, rivals: Tensor, best: Tensor) -> Found:
        pairs = Pairs(model.averaged, points)
        search(model.averaged, pairs, rows, rivals, best)
        return pairs.found()

    kind = StageKind.GRADIENT if isinstance(search, Descent) else StageKind.BLACK_BOX
    return Method(name, kind, run, search.steps, **options)


def _member(member: autoattack.Member, seed: int, after: Method | None = None) -> Method:
    """It tells no margins, so only the points that it breaks count as gains."""

    def run(model: SearchModel, points: Points, *_: Tensor) -> Found:
        return member.stage(seed).search(model, points)

    return Method(f"{member.name} (nearest)", member.kind, run, member.passes, repeats=False, after=after)
