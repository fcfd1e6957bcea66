"""Attacks as named stages, and which of them make up a full evaluation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from art_geometry.adapter.network import Network
from art_geometry.attacks import autoattack
from art_geometry.attacks.base import Found
from art_geometry.attacks.margin_search import LONG, SHORT, MarginSearch, Round
from art_geometry.attacks.square_search import square_search
from art_geometry.attacks.unit_cube import has_scalar_range
from art_geometry.geometry import ThreatModel

BLACK_BOX = ("Square", "window search", "audit: Square")
_EVERY_PAIR = (Round(9, 100, start="random"), Round(9, 100, stride=1, reach=2))


class Stage(NamedTuple):
    """`search` takes inputs, labels and their threat model."""

    name: str
    search: Callable[[Tensor, Tensor, ThreatModel], Found]


def margin_stage(network: Network, name: str, rounds: Sequence[Round], *, stop_at_flip: bool = True) -> Stage:
    return Stage(name, lambda x, y, threat: MarginSearch(network, x, y, threat, stop_at_flip=stop_at_flip).run(rounds))


def full_ensemble(network: Network, threat: ThreatModel, seed: int, *, randomized: bool = False) -> list[Stage]:
    """AutoAttack where it can express the threat model, and our own searches at a like budget where it cannot."""
    if not autoattack.covers(threat):
        return [
            margin_stage(network, "margin", SHORT + LONG, stop_at_flip=not randomized),
            margin_stage(network, "margin (long)", _EVERY_PAIR, stop_at_flip=not randomized),
            Stage("window search", partial(square_search, network, steps=5000)),
        ]
    stages = [
        Stage(name, partial(autoattack.run_member, name, network, seed=seed, randomized=randomized))
        for name in autoattack.members(network.nb_classes, randomized=randomized)
    ]
    # Without APGD-T, or blind to the box, the ensemble is weaker than the one its authors tested.
    if not randomized and (network.nb_classes < 4 or not has_scalar_range(threat)):
        stages.insert(-1, margin_stage(network, "margin", SHORT + LONG))
    return stages
