"""The fast protocol's check on itself: independent attacks on a few survivors, and on more while they succeed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from art_geometry.attacks import autoattack
from art_geometry.attacks.ensemble import Stage, full_ensemble
from art_geometry.attacks.square_search import square_search
from art_geometry.evaluation.ledger import Ledger

_NEAREST_SHARE, _RANDOM_SHARE = 0.025, 0.01
_QUERIES = 500


@dataclass(frozen=True)
class Audit:
    """Points audited and broken; `escalated` holds the reason if the full ensemble then ran."""

    audited: int
    broken: int
    escalated: str = ""


def audit(ledger: Ledger) -> Audit:
    setting = ledger.setting
    network, survivors = setting.network, ledger.open_points()
    stages = [Stage("audit: Square", partial(square_search, network, steps=_QUERIES))]
    if autoattack.covers(ledger.threat):
        stages.append(Stage("audit: APGD-CE", partial(autoattack.run_member, "APGD-CE", network, seed=setting.seed)))
    ranked = survivors[np.argsort(ledger.margin[survivors], kind="stable")]
    nearest, rest = np.split(ranked, [int(np.ceil(_NEAREST_SHARE * len(ranked)))])
    drawn = np.random.default_rng(setting.seed).permutation(rest)[: int(np.ceil(_RANDOM_SHARE * len(ranked)))]
    chosen = np.concatenate([nearest, drawn])
    broken = sum(len(ledger.run(stage, chosen)) for stage in stages)
    reason = "x" if broken else ""
    if reason:
        for stage in full_ensemble(network, ledger.threat, setting.seed):
            ledger.run(stage)
    return Audit(len(chosen), broken, reason)
