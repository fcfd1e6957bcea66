"""One report from those of consecutive parts of the data."""

from dataclasses import replace
from typing import Any

import numpy as np

from art_geometry.evaluation.to_report import GALLERY_SIZE
from art_geometry.reporting.report import GALLERY_FIELDS, POINT_FIELDS, Report

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def merged(first: Report, second: Report) -> Report:
    offset = len(first.labels)
    second = replace(second, gallery=second.gallery + offset)
    arrays = [name for name in (*POINT_FIELDS, *GALLERY_FIELDS) if getattr(first, name) is not None]
    joined: dict[str, Any] = {name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in arrays}
    # An order that favours no part, and stays the same as more parts come.
    shown = np.sort(np.argsort(joined["gallery"] * _GOLDEN_RATIO % 1)[:GALLERY_SIZE])
    joined |= {name: joined[name][shown] for name in GALLERY_FIELDS}
    kinds = {warning.kind for warning in first.warnings}
    return replace(
        first,
        **joined,
        protocol=first.protocol if second.protocol in first.protocol else f"{first.protocol}; {second.protocol}",
        changed_cells=first.changed_cells + [[row + offset, *cell] for row, *cell in second.changed_cells],
        attacks=_added(first.attacks, second.attacks),
        audit=_added(first.audit, second.audit),
        progress=_progress(first, second),
        warnings=first.warnings + [warning for warning in second.warnings if warning.kind not in kinds],
        seconds=first.seconds + second.seconds,
    )


def _added(first: Any, second: Any) -> Any:
    """Counts add up. Of anything else, the first that is set stays."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: _added(first.get(key), second.get(key)) for key in first | second}
    if {type(first), type(second)} <= {int, float}:
        return first + second
    return first if second is None else first or second


def _progress(first: Report, second: Report) -> list[list[float]]:
    """At each number of passes per point, the mean of what both parts had reached."""
    passes = sorted({spent for report in (first, second) for spent, _ in report.progress})
    reached = [
        [min([report.clean_accuracy, *(left for spent, left in report.progress if spent <= most)]) for most in passes]
        for report in (first, second)
    ]
    mean = np.average(reached, axis=0, weights=[len(first.labels), len(second.labels)])
    return [list(pair) for pair in zip(passes, mean.tolist(), strict=True)]
