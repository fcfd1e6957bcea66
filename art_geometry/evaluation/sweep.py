"""Several radii for little more than the price of one.

Proving that a point survives is the costly part, and breaking it is cheap. So the sweep goes from the largest radius
down, and each point pays for survival once, at the largest radius that it withstands.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from torch import Tensor

from art_geometry.attacks.base import Found
from art_geometry.attacks.ensemble import Stage
from art_geometry.evaluation.diagnosis import diagnose
from art_geometry.evaluation.ledger import Ledger, Setting
from art_geometry.evaluation.protocols import Plan
from art_geometry.evaluation.report import Report
from art_geometry.evaluation.summary import summarize
from art_geometry.geometry import ThreatModel


def sweep(
    setting: Setting, plan: Plan, threats: list[ThreatModel], name: str | None, class_names: Sequence[str] | None
) -> list[Report]:
    """One report for each of `threats`, which ascend."""
    reports: list[Report] = []
    larger: Ledger | None = None
    for threat in reversed(threats):
        start = time.perf_counter()
        ledger = Ledger(setting, threat, None if larger is None else larger.standing & ~larger.failed)
        if larger is not None:
            ledger.flat |= larger.flat & ledger.settled
            ledger.run(_shrunk_examples(ledger, larger))
        audit = plan.run(ledger, glance_first=True)
        doubts = diagnose(ledger, plan.protocol, try_unbounded=not ledger.settled.any())
        reports.append(summarize(ledger, plan, audit, doubts, time.perf_counter() - start, name, class_names))
        larger = ledger
    return reports[::-1]


def _shrunk_examples(ledger: Ledger, larger: Ledger) -> Stage:
    """The ledger projects whatever a stage proposes, so the larger radius's examples can be handed in as they are."""

    def search(x: Tensor, labels: Tensor, threat: ThreatModel) -> Found:
        return Found(ledger.setting.network.tensor(larger.x_adv[ledger.attacking]))

    return Stage("shrunk example", search)
