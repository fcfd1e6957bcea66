"""What an evaluation found."""

from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

import numpy as np
lazy import pandas as pd

from art_geometry.reporting import display, exports, storage
from art_geometry.reporting.caveats import Caveat
from art_geometry.reporting.gates import GateResult
from art_geometry.reporting.tables import (
    interval,
)
from art_geometry.runtime.files import PathLike
lazy from art_geometry.reporting.page import page

POINT_FIELDS = ("ids", "labels", "predicted", "outcome", "broken_by", "x_adv", "proved")
GALLERY_FIELDS = ("gallery", "gallery_inputs", "gallery_examples", "gallery_predictions", "gallery_confidences")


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
        eps: The radius, or the largest one if it varies. On a curve over an allowance, the multiple of that allowance.
        eps_share: eps over the input's range.
        ids: Each point's file name, its label in a DataFrame's index, or its position.
        labels: Each point's true class, or with `own_labels`, the model's decision.
        predicted: Its clean prediction, or -1 if the output was not finite.
        outcome: "robust", "broken", "misclassified" or "inconclusive", for each point.
        broken_by: The attack that broke each point, or "".
        x_adv: The checked example of each broken point, and the input itself for the others. None if not kept.
        proved: With `certify=True`, whether each point is proved to be robust. Otherwise None.
        attacks: For each attack in order: `attacked`, `broken`, `forward_passes`, `gradient_passes` and `seconds`.
        progress: How the figure fell: pairs of the passes spent per point and the accuracy left by then.
        audit: None, except in a version 1 file of the fast protocol, where it holds that protocol's audit.
        warnings: Reasons to doubt the figure, each with the next step.
        threat: The whole threat model: `radius`, `box`, `grid`, `flip_from`, and a table's `columns` and constraints.
        provenance: The `date`, the `data`, the `preprocessing`, and hashes of the weights and the inputs.
    """

    name: str
    protocol: str
    norm: float
    eps: float
    eps_share: float | None
    class_names: list[str]
    ids: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    outcome: np.ndarray
    broken_by: np.ndarray
    x_adv: np.ndarray | None
    changed_cells: list[list[Any]]
    gallery: np.ndarray
    gallery_inputs: np.ndarray
    gallery_examples: np.ndarray
    gallery_predictions: np.ndarray
    gallery_confidences: np.ndarray
    attacks: dict[str, dict[str, Any]]
    audit: dict[str, Any] | None
    warnings: list[Caveat]
    seconds: float
    settings: dict[str, Any]
    versions: dict[str, str]
    threat: dict[str, Any]
    provenance: dict[str, str]
    progress: list[list[float]]
    proved: np.ndarray | None = None

    @property
    def own_labels(self) -> bool:
        """Whether the data had no labels, so that "robust" means that the model's own decision held."""
        return bool(self.threat.get("own_labels"))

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
    def certified_accuracy(self) -> float | None:
        """With `certify=True`, the share of all points that are proved. It is a lower bound."""
        return None if self.proved is None else float(self.proved.mean())

    @property
    def balanced_clean_accuracy(self) -> float:
        """The mean of the classes' clean accuracies, over the classes in the data."""
        return float(np.mean([counts["correct"] / counts["points"] for counts in self.per_class.values()]))

    @property
    def balanced_robust_accuracy(self) -> float:
        """The mean of the classes' robust accuracies."""
        return float(np.mean([counts["robust"] / counts["points"] for counts in self.per_class.values()]))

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

    @property
    def changes(self) -> pd.DataFrame:
        """For a table, each broken row's smallest change found: `id`, `column`, `before`, `after` and `change`."""
        return exports.changes(self)

    def to_frame(self) -> pd.DataFrame:
        """One row for each point, with its outcome. For the summary figures, use `compare([report]).to_frame()`."""
        return exports.points(self)

    def save_csv(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `to_frame`. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
        exports.save_csv(self.to_frame(), path, overwrite)

    def to_latex(self) -> str:
        """The summary figures as a `tabular`, which needs no package."""
        return exports.latex([self])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the whole report as versioned JSON."""
        storage.write_text(path, storage.dumps("report", self._content()), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Report:
        """Read what `save` wrote."""
        return storage.load(path, "report", cls._from_content)

    def save_html(self, path: PathLike, *, gate: GateResult | None = None, overwrite: bool = False) -> None:
        """Write one self-contained page with the verdict, the result of a `gate`, the warnings and examples."""

        storage.write_text(path, page([self], self.warnings, gate), overwrite)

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
        values |= {key: np.array(values[key], str) for key in ("ids", "outcome", "broken_by")}
        if values["proved"] is not None:
            values["proved"] = np.array(values["proved"], bool)
        if unknown := set(content["outcome"]) - {outcome.value for outcome in Outcome}:
            raise ValueError(f"{unknown.pop()!r} is not an outcome")
        per_point = {len(values[key]) for key in POINT_FIELDS if values[key] is not None}
        shown = {len(values[key]) for key in GALLERY_FIELDS}
        if len(per_point) > 1 or len(shown) > 1:
            raise ValueError("its arrays differ in length")
        values["warnings"] = [Caveat.from_file(text) for text in values["warnings"]]
        return cls(**values)

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)
