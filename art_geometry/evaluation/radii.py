"""One report for each radius, and several for little more than the price of one.

Showing that a point survives is the costly part, and breaking it is cheap. So the radii go from the largest down, and
each point pays for survival once, at the largest radius that it withstands.
"""

from __future__ import annotations

import time

from art_geometry.evaluation.caveats import caveats
from art_geometry.evaluation.protocols import PROTOCOLS
from art_geometry.evaluation.run import Run
from art_geometry.evaluation.standings import Standings
from art_geometry.evaluation.to_report import to_report
from art_geometry.geometry import ThreatModel
from art_geometry.reporting.report import Report
from art_geometry.search.stages import Found, Stage, StageKind


def reports_by_radius(run: Run, threats: list[ThreatModel], start: float, *, along_curve: bool) -> list[Report]:
    """`threats` ascend. `start` is when the call began, by `time.perf_counter`."""
    protocol, reports = PROTOCOLS[run.options.protocol], []
    larger: Standings | None = None
    for threat in reversed(threats):
        standings = Standings(run, threat, None if larger is None else larger.standing & ~larger.failed)
        if larger is not None:
            standings.flat |= larger.flat & standings.settled
            standings.attack(_shrunk_examples(larger))
        findings = protocol.run(standings, along_curve=along_curve)
        warnings = caveats(standings, white_box=protocol.white_box)
        reports.append(to_report(standings, findings, warnings, seconds=time.perf_counter() - start))
        larger, start = standings, time.perf_counter()
    return reports[::-1]


def _shrunk_examples(larger: Standings) -> Stage:
    """Whatever a stage proposes is projected, so the larger radius's examples can be handed in as they are."""
    tensor = larger.run.network.tensor
    return Stage("shrunk example", StageKind.GIVEN, lambda model, points: Found(tensor(larger.x_adv[points.rows])))
