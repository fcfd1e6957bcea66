"""Results as DataFrames, CSV files and LaTeX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from art_geometry.reporting import storage, wording
from art_geometry.reporting.tables import Table, encodable, norm_name
from art_geometry.reporting.wording import changes_by_point
from art_geometry.runtime.files import PathLike

if TYPE_CHECKING:
    from art_geometry.reporting.report import Report

_FORMULA_STARTS = ("=", "+", "-", "@")


def points(report: Report) -> pd.DataFrame:
    names = pd.Series(report.class_names)
    columns = {
        "id": report.ids,
        "label": names.reindex(report.labels).to_numpy(),
        "predicted": names.reindex(report.predicted).to_numpy(),
        "outcome": report.outcome,
        "broken_by": report.broken_by,
    }
    frame = pd.DataFrame(columns)
    if report.proved is not None:
        frame["proved"] = report.proved
    if "columns" in report.threat:
        changes = changes_by_point(report)
        frame["change"] = ["; ".join(changes.get(point, [])) for point in range(len(frame))]
    return frame


def changes(report: Report) -> pd.DataFrame:
    names = report.threat.get("columns", [])
    rows = [(report.ids[row], names[at], before, after) for row, at, before, after in report.changed_cells]
    frame = pd.DataFrame(rows, columns=["id", "column", "before", "after"])
    return frame.assign(change=frame["after"] - frame["before"])


def summaries(reports: Sequence[Report]) -> pd.DataFrame:
    return pd.DataFrame([_summary(report) for report in reports])


def summary_table(reports: Sequence[Report]) -> Table:
    rows = [[r.name, wording.threat_label(r), str(len(r.labels)), *_accuracies(r), r.protocol] for r in reports]
    return Table(["Model", "Threat", "Points", "Clean (95%)", "Robust (95%)", "Protocol"], rows)


def latex(reports: Sequence[Report]) -> str:
    """A figure that is in doubt must not travel without its warning."""
    table = summary_table(reports)
    if not any(report.warnings for report in reports):
        return table.latex()
    rows = [[*row, _doubts(report)] for row, report in zip(table.rows, reports, strict=True)]
    return Table([*table.header, "Warnings"], rows).latex()


def save_csv(frame: pd.DataFrame, path: PathLike, overwrite: bool) -> None:
    storage.write_text(path, frame.map(_as_text).to_csv(index=False, lineterminator="\r\n"), overwrite)


def _summary(report: Report) -> dict[str, Any]:
    (clean_low, clean_high), (robust_low, robust_high) = report.clean_interval, report.robust_interval
    return {
        "model": report.name,
        "norm": norm_name(report.norm),
        "eps": report.eps,
        "points": len(report.labels),
        "clean_accuracy": report.clean_accuracy,
        "clean_low": clean_low,
        "clean_high": clean_high,
        "robust_accuracy": report.robust_accuracy,
        "robust_low": robust_low,
        "robust_high": robust_high,
        "balanced_clean_accuracy": report.balanced_clean_accuracy,
        "balanced_robust_accuracy": report.balanced_robust_accuracy,
        "own_labels": report.own_labels,
        "protocol": report.protocol,
        "warnings": _doubts(report),
    }


def _accuracies(report: Report) -> list[str]:
    clean, robust = wording.accuracies(report)
    return ["no labels" if report.own_labels else clean, robust]


def _doubts(report: Report) -> str:
    return ", ".join(warning.kind.value for warning in report.warnings)


def _as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    return encodable(f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell)
