"""Each point's smallest change: the nearest-example search, checked by a protocol at radii that span its results."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from art_geometry.adapter.threats import points_of
from art_geometry.evaluation.run import Run
from art_geometry.evaluation.standings import Standings
from art_geometry.geometry import ThreatModel
from art_geometry.reporting.report import Outcome, Report
from art_geometry.search.model import SearchModel
from art_geometry.search.nearest import NearestSearch
from art_geometry.search.stages import Found, Points, Stage, StageKind

_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_RADII_WITHOUT_GRADIENTS = (0.003, 0.01, 0.03, 0.1, 0.3)  # shares of the longest change that the data's range allows
_SIGNIFICANT_DIGITS = 2
_HALVINGS = 10


def nearest_examples(run: Run, unit: ThreatModel) -> np.ndarray:
    """Each point's nearest confirmed example, or the point itself. `unit` is the threat model of radius 1."""
    # So wide a ball holds every example, and lets them be verified and saved like those of any other stage.
    standings = Standings(run, unit.scaled(1000 * _diameter(run, unit)))

    def search(model: SearchModel, points: Points) -> Found:
        return NearestSearch(model, replace(points, threat=unit[run.network.labels(points.rows)])).run(
            run.decisions.predictions
        )

    standings.attack(Stage("nearest example", StageKind.GRADIENT, search))
    return standings.x_adv


def spanning_radii(run: Run, unit: ThreatModel, examples: np.ndarray) -> list[float]:
    lengths = _lengths(run, unit, examples)[run.predicted == run.labels]
    found = lengths[lengths > 0]
    radii = list(np.quantile(found, _QUANTILES)) if len(found) else []
    if len(found) < max(1, _QUANTILES[-1] * len(lengths)):
        radii += [share * _diameter(run, unit) for share in _RADII_WITHOUT_GRADIENTS]
    return sorted({float(f"{radius:.{_SIGNIFICANT_DIGITS}g}") for radius in radii})


def distances(run: Run, unit: ThreatModel, examples: np.ndarray, reports: list[Report]) -> np.ndarray:
    """0 for a misclassified point, and infinite for one with no example. An inconclusive one ends at its radius."""
    lengths = _lengths(run, unit, examples)
    least = np.where(run.predicted != run.labels, 0, np.where(lengths > 0, lengths, np.inf))
    for report in reports:  # ascending, so that a point's first fall is its nearest
        assert report.x_adv is not None
        rows = np.flatnonzero((report.outcome == Outcome.BROKEN.value) & (least > report.eps))
        least[rows] = np.minimum(report.eps, _shrunk_lengths(run, unit, rows, report.x_adv[rows]))
        least[~report.robust] = least[~report.robust].clip(max=report.eps)
    return least


def _shrunk_lengths(run: Run, unit: ThreatModel, rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """The length of each change, once bisection has taken off what it does not need."""
    if not len(rows):
        return np.empty(0)
    x, shape = run.x[rows], (-1, *(1,) * (run.x.ndim - 1))
    fails, holds = np.ones(len(rows)), np.zeros(len(rows))
    for _ in range(_HALVINGS):
        share = (fails + holds) / 2
        wrong = run.decisions.verdicts(x + share.reshape(shape) * (examples - x), run.labels[rows])[0]
        fails, holds = np.where(wrong, share, fails), np.where(wrong, holds, share)
    return fails * _lengths(run, unit, examples, rows)


def _lengths(run: Run, unit: ThreatModel, examples: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    rows = np.arange(len(run.x)) if rows is None else rows
    parts = []
    for start in range(0, len(rows), run.options.batch_size):
        part = slice(start, start + run.options.batch_size)
        points = points_of(run.network, run.x, run.labels, unit, rows[part])
        parts.append(points.threat.size(points.x, run.network.tensor(examples[part])).cpu().numpy())
    return np.concatenate(parts).astype(np.float64)


def _diameter(run: Run, unit: ThreatModel) -> float:
    return (float(run.x.max()) - float(run.x.min()) or 1.0) * run.x[0].size ** (1 / unit.norm)
