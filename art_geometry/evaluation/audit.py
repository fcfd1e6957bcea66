"""The fast protocol's check on itself: independent attacks on a few survivors, and on more while they succeed.

The black-box search starts where the gradients stopped. On a sound model it gains nothing there. Whatever margin it
does gain shows how wrong the gradients can be, and so which other survivors are in doubt, even when nothing flips.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from art_geometry.attacks import autoattack
from art_geometry.attacks.base import Found
from art_geometry.attacks.ensemble import Stage, full_ensemble
from art_geometry.attacks.square_search import square_search
from art_geometry.evaluation.ledger import Ledger
from art_geometry.geometry import ThreatModel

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


def audit(ledger: Ledger, surprises: int) -> Audit:
    """`surprises` counts the points that the gradient search first left far from a flip, and then broke."""
    if surprises > max(3, _MOST_BROKEN * len(ledger.standing)):
        result = Audit(0, 0, f"restarts broke {surprises} points that seemed safe")
    else:
        result = _audit_survivors(ledger)
    if result.escalated:
        ledger.run(_square(ledger, _ESCALATED_QUERIES))
        for stage in full_ensemble(ledger.setting.network, ledger.threat, ledger.setting.seed):
            ledger.run(stage)
    return result


def _audit_survivors(ledger: Ledger) -> Audit:
    n, ranked, by_gradients = len(ledger.standing), ledger.nearest_first(), ledger.margin.copy()
    if flat := np.count_nonzero(ledger.flat[ranked]):
        return Audit(0, 0, f"{flat} survivors have no gradient")
    nearest, rest = np.split(ranked, [max(_LEAST_NEAREST, math.ceil(_NEAREST_SHARE * len(ranked)))])
    drawn = np.random.default_rng(ledger.setting.seed).permutation(rest)
    audited = np.concatenate([nearest, drawn[: max(_LEAST_RANDOM, math.ceil(_RANDOM_SHARE * len(ranked)))]])
    # Along a curve, APGD audits only the largest radius that has survivors.
    for_apgd = nearest[: 0 if ledger.settled.any() else math.ceil(_NEAREST_SHARE * len(ranked))]
    fallen = _attack(ledger, audited, _FIRST_QUERIES, for_apgd)
    while True:
        broken = audited[~ledger.standing[audited]]
        # A flip proves at least the margin that was left. The search's luck beyond the boundary proves nothing.
        gain = np.max(by_gradients[audited] - ledger.margin[audited].clip(0) * ledger.standing[audited], initial=0)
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
            ledger, np.union1d(in_doubt, wider), _WIDER_QUERIES if gain > 0.01 else _FIRST_QUERIES, wider[:0]
        )


def _square(ledger: Ledger, queries: int) -> Stage:
    network = ledger.setting.network

    def search(x: Tensor, labels: Tensor, threat: ThreatModel) -> Found:
        return square_search(network, x, labels, threat, queries, network.tensor(ledger.x_adv[ledger.attacking]))

    return Stage("audit: Square", search)


def _attack(ledger: Ledger, points: np.ndarray, queries: int, for_apgd: np.ndarray) -> np.ndarray:
    network, seed = ledger.setting.network, ledger.setting.seed

    fallen = ledger.run(_square(ledger, queries), points)
    if not autoattack.covers(ledger.threat):
        return fallen
    apgd = Stage("audit: APGD-CE", partial(autoattack.run_member, "APGD-CE", network, seed=seed))
    return np.concatenate([fallen, ledger.run(apgd, for_apgd)])
