"""Each point's smallest change: the nearest-example search, checked by a protocol at radii that span its results."""

import math
from dataclasses import replace

import numpy as np

from art_geometry.adapter.threats import points_of
from art_geometry.evaluation.radii import reports_by_radius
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
# The check repeats at new radii while over a tenth of the points come much nearer.
_MOST_CHECKS, _MUCH_NEARER, _MOST_MUCH_NEARER = 4, 0.85, 0.1


def whole_curve(run: Run, unit: ThreatModel, start: float) -> tuple[list[Report], np.ndarray]:
    """Reports at a few radii, and each point's distance. `unit` is the threat model of radius 1."""
    examples, withstood = _nearest_examples(run, unit), np.zeros(len(run.x))
    for _ in range(_MOST_CHECKS):
        before = _distances(run, unit, examples)
        threats = [unit.scaled(radius) for radius in _spanning_radii(run, unit, _midway(withstood, before))]
        reports = reports_by_radius(run, threats, start, along_curve=True, nearest=examples)
        _take_nearer_examples(run, unit, examples, reports)
        distances = _distances(run, unit, examples)
        for report in reports:
            withstood[report.robust] = withstood[report.robust].clip(min=report.eps)
        # If the gradients misled, the radii were in the wrong place too.
        if np.mean(distances < _MUCH_NEARER * before) <= _MOST_MUCH_NEARER:
            break
    for report in reports:  # an inconclusive point does not count as robust
        distances[~report.robust] = distances[~report.robust].clip(max=report.eps)
    return reports, distances


def _nearest_examples(run: Run, unit: ThreatModel) -> np.ndarray:
    """Each point's nearest confirmed example, or the point itself."""
    # So wide a ball holds every example, and lets them be verified and saved like those of any other stage.
    standings = Standings(run, unit.scaled(1000 * _diameter(run, unit)))

    def search(model: SearchModel, points: Points) -> Found:
        return NearestSearch(model, replace(points, threat=unit[run.network.labels(points.rows)])).run(
            run.decisions.predictions
        )

    standings.attack(Stage("nearest example", StageKind.GRADIENT, search))
    return standings.x_adv


def _distances(run: Run, unit: ThreatModel, examples: np.ndarray) -> np.ndarray:
    """0 for a misclassified point, and infinite for one with no example."""
    lengths = _lengths(run, unit, examples)
    return np.where(run.predicted != run.labels, 0, np.where(lengths > 0, lengths, np.inf))


def _midway(withstood: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Where to try each point next. A protocol's examples lie near its radius, so trying there again gains little."""
    lower = np.where(withstood > 0, np.minimum(withstood, distances), distances)
    return np.sqrt(lower * distances)


def _spanning_radii(run: Run, unit: ThreatModel, distances: np.ndarray) -> list[float]:
    correct = distances[distances > 0]
    found = correct[correct < np.inf]
    radii = list(np.quantile(found, _QUANTILES)) if len(found) else []
    if len(found) < max(1, _QUANTILES[-1] * len(correct)):
        radii += [share * _diameter(run, unit) for share in _RADII_WITHOUT_GRADIENTS]
    return sorted({float(f"{radius:.{_SIGNIFICANT_DIGITS}g}") for radius in radii})


def _take_nearer_examples(run: Run, unit: ThreatModel, examples: np.ndarray, reports: list[Report]) -> None:
    """Puts the protocol's examples into `examples` where they are nearer, less what bisection can take off them."""
    for report in reports:  # ascending, so that a point's first fall is its nearest
        assert report.x_adv is not None
        rows = np.flatnonzero((report.outcome == Outcome.BROKEN.value) & (_distances(run, unit, examples) > report.eps))
        if not len(rows):
            continue
        fails, holds = report.x_adv[rows], np.array(run.x[rows], examples.dtype)
        for _ in range(_HALVINGS):
            midway = (fails + holds) / 2
            wrong = run.decisions.verdicts(midway, run.labels[rows])[0]
            fails[wrong], holds[~wrong] = midway[wrong], midway[~wrong]
        examples[rows] = fails


def _lengths(run: Run, unit: ThreatModel, examples: np.ndarray) -> np.ndarray:
    parts = []
    for rows in np.array_split(np.arange(len(run.x)), math.ceil(len(run.x) / run.options.batch_size)):
        points = points_of(run.network, run.x, run.labels, unit, rows)
        parts.append(points.threat.size(points.x, run.network.tensor(examples[rows])).cpu().numpy())
    return np.concatenate(parts).astype(np.float64)


def _diameter(run: Run, unit: ThreatModel) -> float:
    return (float(run.x.max()) - float(run.x.min()) or 1.0) * run.x[0].size ** (1 / unit.norm)
