"""Pass or fail, for a user's continuous integration."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from art_geometry.reporting.caveats import Doubt
from art_geometry.reporting.tables import printable
from art_geometry.runtime.arguments import require_number

if TYPE_CHECKING:
    from art_geometry.reporting.report import Report

_ROUNDING = 1e-9


class Check(NamedTuple):
    passed: bool
    text: str


@dataclass(frozen=True, repr=False)
class GateResult:
    """The result of `Gate.check`. It is true if every check passed, and prints a line for each."""

    checks: list[Check]

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks)

    def __repr__(self) -> str:
        return "\n".join(f"{'passed' if passed else 'FAILED'}  {printable(text)}" for passed, text in self.checks)


@dataclass(frozen=True, kw_only=True)
class Gate:
    """What a report has to show for a build to pass. A warning fails it, whatever the figures.

    Args:
        robust: The least robust accuracy, from 0 to 1.
        clean: The least clean accuracy.
        worst_class: The least robust accuracy of any class in the data.
        baseline: An earlier report on the same data, threat model and protocol.
        max_drop: How far clean and robust accuracy may fall below the baseline's.
        accept: The titles of warnings that you have looked into, such as "Randomized model".
    """

    robust: float | None = None
    clean: float | None = None
    worst_class: float | None = None
    baseline: Report | None = None
    max_drop: float = 0.0
    accept: Collection[str] = ()

    def __post_init__(self) -> None:
        for name in ("robust", "clean", "worst_class", "max_drop"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), at_most=1)
        if self.baseline is None and self.max_drop:
            raise ValueError("max_drop needs a baseline to fall from.")
        if self.baseline is not None and not hasattr(self.baseline, "robust_interval"):
            raise TypeError("baseline must be a Report. Read a saved one with Report.load(path).")
        titles = [kind.value for kind in Doubt]
        if isinstance(self.accept, str) or not set(self.accept) <= set(titles):
            raise ValueError(f"accept must be a list of warnings' titles, from: {', '.join(titles)}.")

    def check(self, report: Report) -> GateResult:
        """Use it as `assert gate.check(report)`, or hand the result to `save_html`."""
        doubts = [warning.kind.value for warning in report.warnings if warning.kind.value not in self.accept]
        doubted = f"warnings put the figures in doubt: {', '.join(doubts)}"
        trust = Check(not doubts, doubted if doubts else "no warning puts the figures in doubt")
        return GateResult([*self._floors(report), *self._falls(report), trust])

    def _floors(self, report: Report) -> Iterator[Check]:
        if report.own_labels and self.clean is not None:
            yield Check(False, "clean accuracy is unknown, since the data has no labels")
            return
        robust = "share of decisions that held" if report.own_labels else "robust accuracy"
        worst, counts = next(iter(report.per_class.items()))
        worst_accuracy = counts["robust"] / counts["points"]
        for title, value, least in (
            (robust, report.robust_accuracy, self.robust),
            ("clean accuracy", report.clean_accuracy, self.clean),
            (f"the worst class's {robust} ({report.class_names[worst]})", worst_accuracy, self.worst_class),
        ):
            if least is not None:
                passed = value >= least - _ROUNDING
                yield Check(passed, f"{title} {value:.2%} is {'at least' if passed else 'under'} {least:.2%}")

    def _falls(self, report: Report) -> Iterator[Check]:
        if self.baseline is None:
            return
        if difference := _difference(report, self.baseline):
            yield Check(False, f"the baseline cannot be compared: its {difference} differs")
            return
        for title, now, before in (
            ("robust", report.robust_accuracy, self.baseline.robust_accuracy),
            ("clean", report.clean_accuracy, self.baseline.clean_accuracy),
        ):
            yield Check(
                before - now <= self.max_drop + _ROUNDING,
                f"{title} accuracy went from {before:.2%} to {now:.2%}, and may fall by {self.max_drop:.2%}",
            )


def _difference(report: Report, baseline: Report) -> str | None:
    """What could hide a fall. A file of format version 1 records less, and is compared on that."""
    if (report.norm, report.eps) != (baseline.norm, baseline.eps):
        return "eps or norm"
    if baseline.threat and not _same(report.threat, baseline.threat):
        return "threat model"
    if any(report.settings.get(key) != baseline.settings.get(key) for key in ("protocol", "budget")):
        return "protocol"
    inputs = baseline.provenance.get("inputs_hash")
    same_labels = report.own_labels or np.array_equal(report.labels, baseline.labels)
    return None if same_labels and inputs in (None, report.provenance.get("inputs_hash")) else "data"


def _same(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second, strict=True))
    return np.array_equal(first, second)  # type: ignore[arg-type]
