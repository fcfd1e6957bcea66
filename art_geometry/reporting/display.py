"""How a report prints, in a terminal and in a notebook."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from art_geometry.reporting import wording
from art_geometry.reporting.tables import Table, number_text, printable, tag, with_interval

if TYPE_CHECKING:
    from art_geometry.reporting.report import Report

_CLASSES_SHOWN = _CHANGES_SHOWN = 10
_PROGRESS_STEPS = 7


def as_text(report: Report) -> str:
    heading = "\n".join(map(printable, [report.name, *_facts(report)]))
    return "\n\n".join([heading, *(table.text() for table in _tables(report)), *warning_paragraphs(report.warnings)])


def as_html(report: Report) -> str:
    facts = "<p>" + "<br>".join(tag("span", fact) for fact in _facts(report)) + "</p>"
    return tag("h3", report.name) + facts + warning_boxes(report.warnings) + "".join(t.html() for t in _tables(report))


def warning_paragraphs(warnings: Sequence[str]) -> list[str]:
    return [textwrap.fill(f"WARNING  {printable(warning)}", 100, subsequent_indent=" " * 9) for warning in warnings]


def warning_boxes(warnings: Sequence[str]) -> str:
    return "".join(tag("p", f"\N{WARNING SIGN} {warning}", "warning") for warning in warnings)


def _facts(report: Report) -> list[str]:
    share = (
        ""
        if report.eps_share is None or "columns" in report.threat
        else f" ({number_text(100 * report.eps_share, digits=2)}% of the input range)"
    )
    facts = [
        f"{len(report.labels)} points, {wording.threat_label(report)}{share}, {report.seconds:.1f} s",
        f"Protocol: {report.protocol}",
        *wording.proof(report),
        *wording.scope(report),
    ]
    if report.settings.get("speedups"):
        facts.append(f"Speed-ups: {', '.join(report.settings['speedups'])}")
    if report.audit and report.audit["audited"]:
        facts.append(f"Audit: broke {report.audit['broken']} of {report.audit['audited']} survivors.")
    if report.audit and report.audit["escalated"]:
        facts.append(f"Widened to the full ensemble, because {report.audit['escalated']}.")
    return facts


def _tables(report: Report) -> list[Table]:
    tables = [
        _accuracy_table(report),
        attack_table(report),
        progress_table(report),
        class_table(report),
        _change_table(report),
    ]
    return [table for table in tables if table.rows]


def _accuracy_table(report: Report) -> Table:
    clean, robust = wording.accuracies(report)
    rows = [
        ["Clean", clean, f"{report.balanced_clean_accuracy:.1%}"],
        ["Not flipped" if report.own_labels else "Robust", robust, f"{report.balanced_robust_accuracy:.1%}"],
    ]
    header = ["", "Share (95% interval)" if report.own_labels else "Accuracy (95% interval)", "Balanced"]
    width = 3 if wording.is_skewed(report) else 2
    return Table(header[:width], [row[:width] for row in rows[report.own_labels :]])


def _change_table(report: Report) -> Table:
    changes = wording.changes_by_point(report)
    rows = [[report.ids[point], "; ".join(texts)] for point, texts in list(changes.items())[:_CHANGES_SHOWN]]
    return Table(["Row", f"Smallest change found ({len(rows)} of {len(changes)} rows)"], rows, of_words=True)


def attack_table(report: Report) -> Table:
    left, attacks = int(report.correct.sum()), []
    for name, counts in report.attacks.items():
        left -= counts["broken"]
        passes = [f"{counts[key]:,}" for key in ("attacked", "broken", "gradient_passes", "forward_passes")]
        attacks.append([name, *passes[:2], f"{left / len(report.labels):.1%}", *passes[2:], f"{counts['seconds']:.1f}"])
    return Table(["Attack", "Attacked", "Broken", "Left", "Gradients", "Forward passes", "Seconds"], attacks)


def progress_table(report: Report) -> Table:
    """At a few steps, each a third of the next."""
    total = report.progress[-1][0] if report.progress else 0
    steps = [total / 3**power for power in reversed(range(_PROGRESS_STEPS))] if total else []
    reached = {max(pair for pair in map(tuple, report.progress) if pair[0] <= step) for step in steps}
    rows = [[f"{passes:,.0f}", f"{left:.1%}"] for passes, left in sorted(reached)]
    return Table(["Passes per point", "Left"], rows)


def class_table(report: Report) -> Table:
    per_class = report.per_class
    columns = {"robust": "Not flipped"} if report.own_labels else {"correct": "Clean", "robust": "Robust"}
    rows = [
        [report.class_names[label], str(n["points"]), *(with_interval(n[key], n["points"]) for key in columns)]
        for label, n in list(per_class.items())[:_CLASSES_SHOWN]
    ]
    title = "Class, worst first" if len(rows) == len(per_class) else f"Worst {len(rows)} of {len(per_class)} classes"
    return Table([title, "Points", *columns.values()], rows)
