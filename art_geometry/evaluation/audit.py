"""The fast protocol's check on itself: independent attacks on a few survivors, and on more while they succeed.

The black-box search starts where the gradients stopped. On a sound model it gains nothing there. Whatever margin it
does gain shows how wrong the gradients can be, and so which other survivors are in doubt, even when nothing flips.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from art_geometry.evaluation.standings import Standings
from art_geometry.search import autoattack
from art_geometry.search.ensemble import full_ensemble
from art_geometry.search.model import SearchModel
from art_geometry.search.square import square_search
from art_geometry.search.stages import Found, Points, Stage, StageKind

_NEAREST_SHARE, _LEAST_NEAREST = 0.025, 4
_RANDOM_SHARE, _LEAST_RANDOM = 0.01, 2
_FIRST_QUERIES, _WIDER_QUERIES, _ESCALATED_QUERIES = 250, 600, 1000
# Shares of all points: past either one, only the full ensemble will do.
_MOST_IN_DOUBT, _MOST_BROKEN = 0.06, 0.01


@dataclass(frozen=True)
class Audit:
    """Points audited and broken. `escalated` holds the reason if the full ensemble then ran."""

    audited: int
    broken: int
    escalated: str = ""


def audit(standings: Standings, surprises: int) -> Audit:
    """`surprises` counts the points that the gradient search first left far from a flip, and then broke."""
    if surprises > max(3, _MOST_BROKEN * len(standings.standing)):
        result = Audit(0, 0, f"restarts broke {surprises} points that seemed safe")
    else:
        result = _audit_survivors(standings)
    if result.escalated:
        standings.attack(_square(standings, _ESCALATED_QUERIES))
        for stage in full_ensemble(standings.run.model.nb_classes, standings.threat, standings.run.options.seed).stages:
            standings.attack(stage)
    return result


def _audit_survivors(standings: Standings) -> Audit:
    n, ranked, by_gradients = len(standings.standing), standings.nearest_first(), standings.margin.copy()
    if flat := np.count_nonzero(standings.flat[ranked]):
        return Audit(0, 0, f"{flat} survivors have no gradient")
    nearest, rest = np.split(ranked, [max(_LEAST_NEAREST, math.ceil(_NEAREST_SHARE * len(ranked)))])
    drawn = np.random.default_rng(standings.run.options.seed).permutation(rest)
    audited = np.concatenate([nearest, drawn[: max(_LEAST_RANDOM, math.ceil(_RANDOM_SHARE * len(ranked)))]])
    # Along a curve, APGD audits only the largest radius that has survivors.
    for_apgd = nearest[: 0 if standings.settled.any() else math.ceil(_NEAREST_SHARE * len(ranked))]
    fallen = _attack(standings, audited, _FIRST_QUERIES, for_apgd)
    while True:
        broken = audited[~standings.standing[audited]]
        # A flip proves at least the margin that was left. The search's luck beyond the boundary proves nothing.
        gain = np.max(
            by_gradients[audited] - standings.margin[audited].clip(0) * standings.standing[audited], initial=0
        )
        in_doubt = ranked[by_gradients[ranked] <= 1.5 * gain]
        if len(broken) > max(4, _MOST_BROKEN * n):
            return Audit(len(audited), len(broken), "the audit kept breaking points")
        if len(in_doubt) > max(2, _MOST_IN_DOUBT * n) or gain > 0.15:
            return Audit(len(audited), len(broken), f"the audit gained {gain:.0%} of a margin over the gradients")
        unaudited = ranked[~np.isin(ranked, audited)]
        wider = np.union1d(np.setdiff1d(in_doubt, audited), unaudited[: len(nearest) * bool(len(fallen))])
        if not len(wider):
            return Audit(len(audited), len(broken))
        audited = np.concatenate([audited, wider])
        fallen = _attack(
            standings, np.union1d(in_doubt, wider), _WIDER_QUERIES if gain > 0.01 else _FIRST_QUERIES, wider[:0]
        )


def _square(standings: Standings, queries: int) -> Stage:
    network = standings.run.network

    def search(model: SearchModel, points: Points) -> Found:
        return square_search(model, points, queries, network.tensor(standings.x_adv[points.rows]))

    return Stage("audit: Square", StageKind.BLACK_BOX, search)


def _attack(standings: Standings, points: np.ndarray, queries: int, for_apgd: np.ndarray) -> np.ndarray:
    fallen = standings.attack(_square(standings, queries), points)
    if not autoattack.covers(standings.threat):
        return fallen
    apgd = autoattack.APGD_CE.stage(standings.run.options.seed)._replace(
        name="audit: APGD-CE", kind=StageKind.LAST_GRADIENT
    )
    return np.concatenate([fallen, standings.attack(apgd, for_apgd)])
