"""The exact method as the first step of an evaluation. A point that it proves needs no attack."""

import time
from functools import partial

import numpy as np

from art_geometry.certificates.exact import decide
from art_geometry.certificates.region import regions
from art_geometry.evaluation.batchwise import batchwise
from art_geometry.evaluation.saved_batches import Entry
from art_geometry.evaluation.standings import Standings, Tally
from art_geometry.runtime import ranks
from art_geometry.search.ensemble import margin_stage
from art_geometry.search.margin import GLANCE

_SOLVER = "exact solver"
_POINTS_PER_SAVE = 20


def prove(standings: Standings) -> None:
    """Sets `standings.proved`. The solver's examples are projected and checked like those of any attack."""
    run = standings.run
    standings.attack(margin_stage("margin (before the solver)", GLANCE))  # far quicker at finding the easy examples
    rows = standings.open_rows()
    entries = batchwise(partial(_solve, standings), rows, _POINTS_PER_SAVE, run.saved, _SOLVER, run.options.verbose)

    proved, suspect = np.zeros((2, len(run.x)), bool)
    candidates = np.array(run.x, run.network.numpy_dtype)
    for entry in entries:
        proved[entry["points"]], suspect[entry["points"]] = entry["proved"], entry["suspect"]
        candidates[entry["points"][entry["suspect"]]] = entry["candidates"]
    standings.attack(standings.given(_SOLVER, candidates), np.flatnonzero(suspect))
    tally = standings.tallies.setdefault(_SOLVER, Tally())
    tally.attacked = len(rows)
    tally.seconds += sum(float(entry["seconds"]) for entry in entries)

    standings.proved = proved
    standings.settled = standings.settled | proved
    standings.failed &= ~proved  # a gradient may have been NaN, which a proof does not need


def _solve(standings: Standings, rows: np.ndarray) -> Entry:
    run, points, start = standings.run, standings.points(rows), time.perf_counter()
    assert run.dense is not None
    answers = [
        decide(run.dense, region, label, run.options.time_limit)
        for region, label in zip(regions(points.threat, points.x), run.labels[rows], strict=True)
    ]
    candidates = [answer.candidate for answer in answers if answer.candidate is not None]
    return {
        "proved": np.array([answer.proved for answer in answers]),
        "suspect": np.array([answer.candidate is not None for answer in answers]),
        "candidates": np.reshape(candidates, (-1, *run.x.shape[1:])),
        "seconds": np.array((time.perf_counter() - start) / ranks.count()),
    }
