"""What a command hands back."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

lazy from art_geometry.reporting.report import Report

_SUMMARY = (
    *("name", "protocol", "eps", "clean_accuracy", "clean_interval", "robust_accuracy", "robust_interval"),
    *("balanced_clean_accuracy", "balanced_robust_accuracy", "own_labels", "per_class", "attacks", "audit"),
    *("certified_accuracy", "warnings", "seconds", "settings", "provenance", "versions"),
)


class Result(NamedTuple):
    """`save` writes the output files, once the result has been printed."""

    text: str
    content: Any
    failure: str = ""
    save: Callable[[], None] = lambda: None


def summary(report: Report) -> dict[str, Any]:
    """What --json prints of a report."""
    extra = {"norm": "inf" if report.norm == math.inf else report.norm, "points": len(report.labels)}
    return {name: getattr(report, name) for name in _SUMMARY} | extra
