"""A report's threat model, verdict and changes in words, for a reader who knows none of the attacks."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from art_geometry.reporting.tables import Table, norm_name, number_text, radius_text, with_interval

if TYPE_CHECKING:
    from art_geometry.reporting.report import Report

ARROW = "\N{RIGHTWARDS ARROW}"
_RULES = {"increasing": "can only rise", "decreasing": "can only fall", "integer": "whole numbers"}
_SKEWED_RATIO = 2  # of the largest class to the smallest


def radius_label(report: Report) -> str:
    if "multiple" in report.threat:
        return f"{report.eps:g} \N{MULTIPLICATION SIGN} allowance"
    if report.settings["uniform_eps"]:
        return radius_text(report.eps)
    return "by column" if "columns" in report.threat else f"up to {radius_text(report.eps)}"


def threat_label(report: Report) -> str:
    return f"{norm_name(report.norm)} {radius_label(report)}"


def is_skewed(report: Report) -> bool:
    sizes = [counts["points"] for counts in report.per_class.values()]
    return max(sizes) >= _SKEWED_RATIO * min(sizes)


def accuracies(report: Report) -> list[str]:
    return [with_interval(int(flags.sum()), len(flags)) for flags in (report.correct, report.robust)]


def noun(report: Report) -> str:
    """What one point is."""
    if "columns" in report.threat:
        return "row"
    return "image" if report.gallery_inputs.ndim == 4 else "input"


def verdict(report: Report) -> str:
    robust, total, point = int(report.robust.sum()), len(report.labels), noun(report)
    share = f"{robust:,} of {total:,} {point}{'s' * (total != 1)} ({report.robust_accuracy:.1%})"
    if report.own_labels:
        opening = f"The model's own decision is robust on {share}, where robust means that no attack we ran flipped it"
    else:
        opening = f"The model is robust on {share}, where robust means that it is right and no attack we ran fooled it"
    return f"{opening} by changing {allowed_change(report)}."


def allowed_change(report: Report) -> str:
    part = {"row": "column", "image": "pixel"}.get(noun(report), "feature")
    if not report.settings["uniform_eps"] or "multiple" in report.threat:
        times = "" if report.threat.get("multiple", 1) == 1 else f"{number_text(report.eps)} times "
        shared = "" if report.norm == np.inf else f", all together within an {norm_name(report.norm)} length of 1"
        return f"each {part} by up to {times}its own allowance{shared}"
    if report.norm == np.inf:
        share = report.eps_share if part == "pixel" else None
        scale = f" ({number_text(100 * share, digits=2)}% of its range)" if share else ""
        return f"each {part} by up to {radius_text(report.eps)}{scale}"
    return f"the {part}s by a total ({norm_name(report.norm)}) length of up to {radius_text(report.eps)}"


def typical_change(report: Report, median: float) -> str:
    held = "" if report.own_labels else " that it gets right"
    length = f"{radius_text(median)} or less ({norm_name(report.norm)})"
    return f"Half of the {noun(report)}s{held} can be flipped by a change of {length}."


def proof(report: Report) -> list[str]:
    """Both bounds, if a proof was asked for. Each is rounded outwards, so that the sentence stays true."""
    if report.proved is None:
        return []
    total, proved = len(report.labels), int(report.proved.sum())
    unbroken = int(np.isin(report.outcome, ["robust", "inconclusive"]).sum())
    low, high = 1000 * proved // total / 10, -(-1000 * unbroken // total) / 10
    figure = f"exactly {proved / total:.2%}" if proved == unbroken else f"between {low:.1f}% and {high:.1f}%"
    counts = f"{proved:,} proved, {unbroken - proved:,} undecided"
    return [f"Against every possible attack, the figure on these {noun(report)}s is {figure} ({counts})."]


def scope(report: Report) -> list[str]:
    """What the figures leave out."""
    notes = []
    if report.own_labels:
        notes.append("The data has no labels: this shows whether decisions can be flipped, not whether they are right.")
    if classes := report.threat.get("flip_from"):
        names = " or ".join(report.class_names[label] for label in classes)
        notes.append(f"Only {noun(report)}s of the class {names} were tested, for a flip to any other.")
    return notes


def threat_facts(report: Report) -> list[tuple[str, str]]:
    threat, facts = report.threat, [("Norm and radius", threat_label(report))]
    if "columns" not in threat:
        if "box" in threat:
            facts.append(
                ("Input range", "no bounds" if threat["box"] is None else _span(np.concatenate(threat["box"], None)))
            )
        if "radius" in threat and not report.settings["uniform_eps"]:
            fixed = float(np.mean(threat["radius"] == 0))
            facts.append(("Allowances", f"{_span(threat['radius'])}; {fixed:.1%} of the features cannot change"))
    if threat.get("grid"):
        facts.append(("Grid", f"values move in steps of {radius_text(threat['grid'])}"))
    if report.settings.get("threshold") is not None:
        facts.append(("Decision threshold", f"{report.settings['threshold']:.6g} for {report.class_names[1]}"))
    return facts


def column_table(report: Report) -> Table | None:
    threat = report.threat
    if "columns" not in threat:
        return None
    width, categories = len(threat["columns"]), {at for group in threat.get("one_hot", []) for at in group}
    low, high = (np.broadcast_to(bound, width) for bound in threat["box"] or (-np.inf, np.inf))
    radii, rows = threat["radius"] * np.ones(width, np.float32), []
    for at, name in enumerate(threat["columns"]):
        radius, bounds = radii[:, at], {"at least": low[at], "at most": high[at]}
        rules = [text for rule, text in _RULES.items() if at in threat.get(rule, [])]
        rules += ["one of a category"] * (at in categories)
        rules += [f"{words} {number_text(bound)}" for words, bound in bounds.items() if np.isfinite(bound)]
        least = 2 ** (1 / report.norm) if at in categories else float(at in threat.get("integer", []))
        fixed = radius.max() == 0 or radius.max() < least
        rows.append([name, "cannot change" if fixed else _span(radius), ", ".join(rules)])
    return Table(["Column", "Allowed change", "Rules"], rows, of_words=True)


def changes_by_point(report: Report) -> dict[int, list[str]]:
    """Each changed cell as "income 52,000 → 53,150 (+1,150)", and each switch of category as one entry."""
    names = report.threat.get("columns", [])
    group_of = {at: group[0] for group in report.threat.get("one_hot", []) for at in group}
    texts: dict[int, list[str]] = defaultdict(list)
    left = {(row, group_of[at]): at for row, at, before, _ in report.changed_cells if at in group_of and before}
    for row, at, before, after in report.changed_cells:
        if at not in group_of:
            change = f"{'+' * (after > before)}{number_text(after - before, digits=4)}"
            texts[row].append(f"{names[at]} {number_text(before)} {ARROW} {number_text(after)} ({change})")
        elif after:
            texts[row].append(f"{names[left[row, group_of[at]]]} {ARROW} {names[at]}")
    return dict(texts)


def _span(values: np.ndarray) -> str:
    low, high = number_text(values.min()), number_text(values.max())
    return low if low == high else f"{low} to {high}"
