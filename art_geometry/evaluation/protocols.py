"""Which attacks run on which points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from art.attacks import EvasionAttack
from torch import Tensor

from art_geometry.adapter.network import Network
from art_geometry.attacks import autoattack, foreign
from art_geometry.attacks.atrm_search import ATRMOptions, ATRMSearch
from art_geometry.attacks.base import Found
from art_geometry.attacks.ensemble import Stage, full_ensemble, margin_stage
from art_geometry.attacks.margin_search import GLANCE, SHORT, MarginSearch
from art_geometry.attacks.unit_cube import has_scalar_range
from art_geometry.evaluation.audit import Audit, audit
from art_geometry.evaluation.ledger import Ledger
from art_geometry.geometry import ThreatModel
from art_geometry.runtime.modes import frozen

PROTOCOLS = ("standard", "fast", "transfer")
_TRANSFER_STEPS = 40
_SHARE_OF_SURVIVORS, _SHARE_OF_POINTS = 0.4, 0.05  # the larger number gets restarts
_SURPRISING_MARGIN = 0.1


@dataclass(frozen=True)
class Plan:
    protocol: str
    attacks: Sequence[EvasionAttack] = field(default_factory=tuple)
    surrogate: Network | None = None

    def run(self, ledger: Ledger, *, glance_first: bool = False) -> Audit | None:
        """`glance_first` lets a short search take the easy points before the standard ensemble starts."""
        setting, findings = ledger.setting, None
        network, judge = setting.network, setting.judge
        if judge.randomized:
            ledger.run(Stage("own noise", lambda x, labels, threat: Found(x)))
        if not ledger.threat.radius.any():
            return None
        if self.surrogate is not None:
            ledger.run(Stage("transfer", partial(_transfer, self.surrogate)))
        if self.protocol == "fast" and not judge.randomized:
            findings = audit(ledger, surprises=_search_by_gradients(ledger))
        elif self.protocol != "transfer":
            if glance_first and not judge.randomized:
                ledger.run(margin_stage(network, "margin", GLANCE))
            for stage in full_ensemble(network, ledger.threat, setting.seed, randomized=judge.random_model):
                ledger.run(stage)
        if judge.postprocessed and self.protocol != "transfer":
            # The other attacks stop where the logits flip, which need not be where predict does.
            ledger.run(margin_stage(network, "margin (past the boundary)", SHORT, stop_at_flip=False))
        for number, attack in enumerate(self.attacks, 1):
            ledger.run(Stage(f"{type(attack).__name__} (attack {number})", partial(_foreign, attack, network)))
        return findings

    def describe(self, ledger: Ledger) -> str:
        """The protocol's name in a report. Only the authors' ensemble is called AutoAttack."""
        network, judge = ledger.setting.network, ledger.setting.judge
        if self.protocol == "transfer":
            return "transfer from a surrogate only"
        if self.protocol == "fast" and not judge.randomized:
            return "fast (margin search with an audit)"
        if not autoattack.covers(ledger.threat):
            return "margin and window searches"
        if judge.random_model:
            return "AutoAttack, randomized version"
        adapted = network.nb_classes < 4 or not has_scalar_range(ledger.threat)
        return "standard AutoAttack" + " with a margin search" * (adapted or "margin" in ledger.stages)


def _search_by_gradients(ledger: Ledger) -> int:
    """Returns how many points fell to a restart although they seemed far from it."""
    network, size = ledger.setting.network, 4 * ledger.setting.batch_size
    ledger.run(margin_stage(network, "margin", SHORT), batch_size=size)
    ranked, before = ledger.nearest_first(), ledger.margin.copy()

    def restart(x: Tensor, labels: Tensor, threat: ThreatModel) -> Found:
        return MarginSearch(network, x, labels, threat).restart_until_settled(network.tensor(before[ledger.attacking]))

    restarts = Stage("margin (long)", restart)
    count = math.ceil(max(_SHARE_OF_SURVIVORS * len(ranked), _SHARE_OF_POINTS * (~ledger.settled).sum()))
    fallen = ledger.run(restarts, ranked[:count], batch_size=size)
    if np.count_nonzero(before[fallen] > _SURPRISING_MARGIN) > 1:  # nearness is a poor guide on this model
        fallen = np.concatenate([fallen, ledger.run(restarts, batch_size=size)])
    return int(np.count_nonzero(before[fallen] > _SURPRISING_MARGIN))


def _transfer(surrogate: Network, x: Tensor, labels: Tensor, threat: ThreatModel) -> Found:
    """PGD on the surrogate, which goes on past its boundary."""
    options = ATRMOptions(max_iter=_TRANSFER_STEPS, metric="euclidean")
    step = x.new_full((1,) * x.ndim, 2.5 / _TRANSFER_STEPS)
    with frozen(surrogate.model):
        return Found(ATRMSearch(surrogate, options, x, labels, threat, step).run().x_adv)


def _foreign(attack: EvasionAttack, network: Network, x: Tensor, labels: Tensor, threat: ThreatModel) -> Found:
    mask = None if threat.radius.all() else threat.radius > 0
    return Found(foreign.generate(attack, network, x, labels, mask))
