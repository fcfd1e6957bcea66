"""What an evaluation found."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

import numpy as np

from art_geometry.reporting import storage
from art_geometry.reporting.caveats import Caveat
from art_geometry.reporting.tables import Table, interval, norm_name, printable, tag, with_interval
from art_geometry.runtime.files import PathLike

_CLASSES_SHOWN = 10


class Outcome(Enum):
    ROBUST = "robust"
    BROKEN = "broken"
    MISCLASSIFIED = "misclassified"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `evaluate`. It prints as tables and renders in a notebook.

    Attributes:
        protocol: The attacks that stand behind the figure.
        eps: The radius, or the largest one if it varies.
        eps_share: eps over the input's range.
        labels: Each point's true class.
        predicted: Its clean prediction, or -1 if the output was not finite.
        outcome: "robust", "broken", "misclassified" or "inconclusive", for each point.
        broken_by: The attack that broke each point, or "".
        x_adv: The checked example of each broken point, and the input itself for the others.
        attacks: For each attack in order: `attacked`, `broken`, `forward_passes`, `gradient_passes` and `seconds`.
        audit: For the fast protocol: points `audited` and `broken`, and why it `escalated`, if it did.
        warnings: Reasons to doubt the figure, each with the next step.
    """

    name: str
    protocol: str
    norm: float
    eps: float
    eps_share: float | None
    class_names: list[str]
    labels: np.ndarray
    predicted: np.ndarray
    outcome: np.ndarray
    broken_by: np.ndarray
    x_adv: np.ndarray
    gallery: np.ndarray
    gallery_inputs: np.ndarray
    gallery_predictions: np.ndarray
    attacks: dict[str, dict[str, Any]]
    audit: dict[str, Any] | None
    warnings: list[Caveat]
    seconds: float
    settings: dict[str, Any]
    versions: dict[str, str]

    @property
    def correct(self) -> np.ndarray:
        """Whether each clean point is classified correctly."""
        return self.predicted == self.labels

    @property
    def robust(self) -> np.ndarray:
        """Whether each point is correct and withstood every attack."""
        return self.outcome == Outcome.ROBUST.value

    @property
    def clean_accuracy(self) -> float:
        """The share of all points that are correct."""
        return float(self.correct.mean())

    @property
    def robust_accuracy(self) -> float:
        """The share of all points that are robust."""
        return float(self.robust.mean())

    @property
    def clean_interval(self) -> tuple[float, float]:
        """The 95% interval of `clean_accuracy`."""
        return interval(int(self.correct.sum()), len(self.labels))

    @property
    def robust_interval(self) -> tuple[float, float]:
        """The 95% interval of `robust_accuracy`. It covers the choice of test points, not a stronger attack."""
        return interval(int(self.robust.sum()), len(self.labels))

    @property
    def per_class(self) -> dict[int, dict[str, int]]:
        """The `points`, `correct` and `robust` counts of each class in the data, least robust first."""
        total, correct, robust = (np.bincount(self.labels, w).astype(int) for w in (None, self.correct, self.robust))
        order = sorted(np.flatnonzero(total).tolist(), key=lambda label: robust[label] / total[label])
        return {c: {"points": int(total[c]), "correct": int(correct[c]), "robust": int(robust[c])} for c in order}

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the whole report as versioned JSON."""
        storage.write_text(path, storage.dumps("report", self._content()), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Report:
        """Read what `save` wrote."""
        return storage.load(path, "report", cls._from_content)

    def save_html(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one self-contained page with the tables, the warnings, a chart and a grid of examples."""
        from art_geometry.reporting.page import page

        storage.write_text(path, page([self], self._repr_html_()), overwrite)

    def _content(self) -> dict[str, Any]:
        summary = {"clean_accuracy": self.clean_accuracy, "robust_accuracy": self.robust_accuracy}
        content = summary | {field.name: getattr(self, field.name) for field in fields(self)}
        return content | {"norm": "inf" if self.norm == np.inf else self.norm}

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> Report:
        values: dict[str, Any] = {field.name: content[field.name] for field in fields(cls)} | {
            "norm": float(content["norm"])
        }
        values |= {
            key: np.array(values[key], np.int64) for key in ("labels", "predicted", "gallery", "gallery_predictions")
        }
        values |= {key: np.array(values[key], str) for key in ("outcome", "broken_by")}
        if unknown := set(content["outcome"]) - {outcome.value for outcome in Outcome}:
            raise ValueError(f"{unknown.pop()!r} is not an outcome")
        per_point = {len(values[key]) for key in ("labels", "predicted", "outcome", "broken_by", "x_adv")}
        shown = {len(values[key]) for key in ("gallery", "gallery_inputs", "gallery_predictions")}
        if len(per_point) > 1 or len(shown) > 1:
            raise ValueError("its arrays differ in length")
        values["warnings"] = [Caveat.from_file(text) for text in values["warnings"]]
        return cls(**values)

    def _threat(self) -> str:
        return f"{norm_name(self.norm)} {'' if self.settings['uniform_eps'] else 'up to '}{self.eps:.4g}"

    def _accuracies(self) -> list[str]:
        return [with_interval(int(flags.sum()), len(flags)) for flags in (self.correct, self.robust)]

    def _facts(self) -> list[str]:
        share = "" if self.eps_share is None else f" ({self.eps_share:.1%} of the input range)"
        facts = [
            f"{len(self.labels)} points, {self._threat()}{share}, {self.seconds:.1f} s",
            f"Protocol: {self.protocol}",
        ]
        if self.settings.get("speedups"):
            facts.append(f"Speed-ups: {', '.join(self.settings['speedups'])}")
        if self.audit and self.audit["audited"]:
            facts.append(f"Audit: broke {self.audit['broken']} of {self.audit['audited']} survivors.")
        if self.audit and self.audit["escalated"]:
            facts.append(f"Widened to the full ensemble, because {self.audit['escalated']}.")
        return facts

    def _tables(self) -> list[Table]:
        left, attacks = int(self.correct.sum()), []
        for name, counts in self.attacks.items():
            left -= counts["broken"]
            passes = [f"{counts[key]:,}" for key in ("attacked", "broken", "gradient_passes", "forward_passes")]
            attacks.append(
                [name, *passes[:2], f"{left / len(self.labels):.1%}", *passes[2:], f"{counts['seconds']:.1f}"]
            )
        per_class = self.per_class
        classes = [
            [
                self.class_names[label],
                str(n["points"]),
                *(with_interval(n[k], n["points"]) for k in ("correct", "robust")),
            ]
            for label, n in list(per_class.items())[:_CLASSES_SHOWN]
        ]
        title = (
            "Class, worst first"
            if len(classes) == len(per_class)
            else f"Worst {len(classes)} of {len(per_class)} classes"
        )
        tables = [
            Table(["", "Accuracy (95% interval)"], list(zip(("Clean", "Robust"), self._accuracies(), strict=True))),
            Table(["Attack", "Attacked", "Broken", "Left", "Gradients", "Forward passes", "Seconds"], attacks),
            Table([title, "Points", "Clean", "Robust"], classes),
        ]
        return [table for table in tables if table.rows]

    def __repr__(self) -> str:
        heading = "\n".join([printable(self.name), *self._facts()])
        return "\n\n".join([heading, *(table.text() for table in self._tables()), *warning_paragraphs(self.warnings)])

    def _repr_html_(self) -> str:
        facts = "<p>" + "<br>".join(tag("span", fact) for fact in self._facts()) + "</p>"
        return tag("h3", self.name) + facts + warning_boxes(self.warnings) + "".join(t.html() for t in self._tables())


def warning_paragraphs(warnings: Sequence[str]) -> list[str]:
    return [textwrap.fill(f"WARNING  {printable(warning)}", 100, subsequent_indent=" " * 9) for warning in warnings]


def warning_boxes(warnings: Sequence[str]) -> str:
    return "".join(tag("p", f"\N{WARNING SIGN} {warning}", "warning") for warning in warnings)
