"""A report or a curve as one HTML page, which loads nothing and runs no script."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import jinja2
import numpy as np
lazy from matplotlib.axes import Axes

from art_geometry.reporting import display, pictures, plots, wording
from art_geometry.reporting.caveats import Caveat
from art_geometry.reporting.gates import GateResult
from art_geometry.reporting.tables import Table, encodable, number_text

if TYPE_CHECKING:
    from art_geometry.reporting.report import Report

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("art_geometry", "reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FEATURES_SHOWN = 5
_PROVENANCE = {
    "date": "Date",
    "model": "Model",
    "data": "Data",
    "preprocessing": "Preprocessing",
    "weights_hash": "Hash of the weights",
    "inputs_hash": "Hash of the inputs",
}


class Example(NamedTuple):
    """Images have `pictures`, and rows have `changes`."""

    name: str
    before: str
    after: str
    pictures: list[str]
    changes: list[str]


def page(
    reports: list[Report],
    warnings: Sequence[Caveat],
    gate: GateResult | None,
    *,
    plot: Callable[[Axes], object] | None = None,
    median_distance: float | None = None,
) -> str:
    """`plot` draws a curve."""
    report = _headline(reports) if gate is None else reports[-1]  # a gate judges a curve's largest radius
    changes = wording.changes_by_point(report)
    html = _TEMPLATES.get_template("page.html").render(
        report=report,
        verdict=wording.verdict(report),
        scope=[*wording.proof(report), *wording.scope(report)],
        noun=wording.noun(report),
        radius=wording.radius_label(report),
        skewed=wording.is_skewed(report),
        gate=gate,
        warnings=warnings,
        curve=plot and _curve(plot),
        median=median_distance and np.isfinite(median_distance) and wording.typical_change(report, median_distance),
        by_radius=_by_radius(reports),
        examples=[_example(report, position, changes) for position in range(len(report.gallery))],
        weak_columns=_weak_columns(report),
        classes=display.class_table(report),
        threat=wording.threat_facts(report),
        columns=wording.column_table(report),
        record=[
            (title, report.provenance[key] or "none") for key, title in _PROVENANCE.items() if key in report.provenance
        ],
        settings=_settings(report),
        attacks=display.attack_table(report),
        progress=display.progress_table(report),
    )
    return encodable(html)


def _headline(reports: list[Report]) -> Report:
    """Of a curve, the allowance as it was given, or else the first radius to halve the accuracy."""
    as_given = (report for report in reports if report.threat.get("multiple") == 1)
    halved = (report for report in reports if report.robust_accuracy <= report.clean_accuracy / 2)
    return next(chain(as_given, halved), reports[-1])


def _curve(plot: Callable[[Axes], object]) -> str:
    """Small enough for its labels to be read on a phone."""
    figure = plots.NotebookFigure(4.6, 3)
    plot(axes := figure.subplots())
    axes.legend([]).remove()  # the heading names the model
    return pictures.data_url(figure._repr_png_())


def _by_radius(reports: list[Report]) -> Table:
    rows = [[wording.radius_label(report), wording.accuracies(report)[1]] for report in reports]
    return Table(["Allowed change", "Robust (95% interval)"], [["none", wording.accuracies(reports[0])[0]], *rows])


def _example(report: Report, position: int, changes: dict[int, list[str]]) -> Example:
    point = report.gallery[position]
    clean, adversarial = report.gallery_inputs[position], report.gallery_examples[position]
    classes = report.predicted[point], report.gallery_predictions[position]
    before, after = (
        report.class_names[label] + ("" if np.isnan(confidence) else f" ({confidence:.0%})")
        for label, confidence in zip(classes, report.gallery_confidences[position], strict=True)
    )
    if clean.ndim > 1:
        return Example(report.ids[point], before, after, pictures.panels(clean, adversarial), [])
    return Example(report.ids[point], before, after, [], changes.get(point) or _largest_changes(clean, adversarial))


def _largest_changes(clean: np.ndarray, adversarial: np.ndarray) -> list[str]:
    changed = int(np.count_nonzero(adversarial != clean))
    largest = np.argsort(-np.abs(adversarial - clean), kind="stable")[: min(changed, _FEATURES_SHOWN)]
    texts = [f"feature {at}: {number_text(clean[at])} {wording.ARROW} {number_text(adversarial[at])}" for at in largest]
    return texts + [f"and {changed - len(texts)} more"] * (changed > len(texts))


def _weak_columns(report: Report) -> Table:
    counts = Counter(column for _, column, _, _ in report.changed_cells)
    rows = [[report.threat["columns"][column], f"{count:,}"] for column, count in counts.most_common(_FEATURES_SHOWN)]
    return Table(["Columns changed most often", "Rows"], rows)


def _settings(report: Report) -> list[tuple[str, str]]:
    shown_above = ("threshold", "uniform_eps")
    settings = {key.replace("_", " "): value for key, value in report.settings.items() if key not in shown_above}
    return [
        (name, ", ".join(map(str, value)) if isinstance(value, list) else str(value))
        for name, value in (settings | report.versions).items()
        if value not in (None, [])
    ]
