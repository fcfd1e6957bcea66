"""One report for each radius, and several for little more than the price of one.

Showing that a point survives is the costly part, and breaking it is cheap. So the radii go from the largest down, and
each point pays for survival once, at the largest radius that it withstands.
"""

import time

import numpy as np

from art_geometry.evaluation.caveats import caveats
from art_geometry.evaluation.proofs import prove
from art_geometry.evaluation.protocols import PROTOCOLS
from art_geometry.evaluation.run import Run
from art_geometry.evaluation.standings import Standings
from art_geometry.evaluation.to_report import to_report
from art_geometry.geometry import ThreatModel
from art_geometry.reporting.report import Report


def reports_by_radius(
    run: Run, threats: list[ThreatModel], start: float, *, along_curve: bool, nearest: np.ndarray | None = None
) -> list[Report]:
    """`threats` ascend. `start` is the call's first `time.perf_counter`. `nearest` holds examples to try first."""
    protocol, reports = PROTOCOLS[run.options.protocol], []
    larger: Standings | None = None
    for threat in reversed(threats):
        standings = Standings(run, threat, None if larger is None else larger.standing & ~larger.failed)
        if nearest is not None:
            standings.attack(standings.given("nearest example", nearest))
        if larger is not None:
            standings.attack(standings.given("shrunk example", larger.x_adv))
        if run.options.certify:
            prove(standings)
        title = "exact solver, then " * run.options.certify + protocol.run(standings, along_curve=along_curve)
        warnings = caveats(standings, white_box=protocol.white_box)
        reports.append(to_report(standings, title, warnings, seconds=time.perf_counter() - start))
        larger, start = standings, time.perf_counter()
    return reports[::-1]
