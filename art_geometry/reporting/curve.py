"""Robust accuracy over a range of radii."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from art_geometry.reporting import storage, wording
from art_geometry.reporting.caveats import Caveat, Doubt
from art_geometry.reporting.display import warning_boxes, warning_paragraphs
from art_geometry.reporting.gates import GateResult
from art_geometry.reporting.report import Report
from art_geometry.reporting.tables import Table, norm_name, printable, tag
from art_geometry.runtime.files import PathLike
lazy from art_geometry.reporting.page import page
lazy from art_geometry.reporting.plots import curves


@dataclass(frozen=True, eq=False, repr=False)
class RobustnessCurve:
    """The result of `robustness_curve`.

    Attributes:
        reports: One `Report` for each radius, in ascending order.
        distances: If no `eps` was given, the length of each point's smallest change found. It is 0 for a misclassified
            point, and infinite for one that nothing flipped.
    """

    reports: list[Report]
    distances: np.ndarray | None = None

    @property
    def median_distance(self) -> float:
        """The median of `distances` over the correctly classified points."""
        correct = self._distances()[self.reports[0].correct]
        return float(np.median(correct)) if len(correct) else 0.0

    def accuracy_at(self, eps: float | np.ndarray) -> Any:
        """The robust accuracy at any radius or radii, from `distances`."""
        distances = np.sort(self._distances())
        return 1 - np.searchsorted(distances, eps, side="right") / len(distances)

    @property
    def eps(self) -> np.ndarray:
        """The radii, ascending."""
        return np.array([report.eps for report in self.reports])

    @property
    def robust_accuracy(self) -> np.ndarray:
        """The robust accuracy at each radius."""
        return np.array([report.robust_accuracy for report in self.reports])

    @property
    def clean_accuracy(self) -> float:
        """The share of all points that are correct."""
        return self.reports[0].clean_accuracy

    @property
    def warnings(self) -> list[Caveat]:
        """Each kind of warning once, from the smallest radius that raised it."""
        first: dict[Doubt, Caveat] = {}
        for report in self.reports:
            for warning in report.warnings:
                detail = f"{warning.detail} (First seen at eps {wording.radius_label(report)}.)"
                first.setdefault(warning.kind, Caveat(warning.kind, detail))
        return list(first.values())

    def plot(self, axes: Axes | None = None) -> Figure:
        """Draw the curve with its 95% band, on `axes` or on a new figure."""

        figure = curves([self.reports], axes)
        if self.distances is not None:
            line, radii = (axes or figure.axes[0]).lines[-1], np.unique([0, *self.distances[self.distances < np.inf]])
            line.set(data=(radii, self.accuracy_at(radii)), drawstyle="steps-post", marker="", clip_on=True)
        return figure

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write all the reports as versioned JSON."""
        content = {"reports": [report._content() for report in self.reports], "distances": self.distances}
        storage.write_text(path, storage.dumps("curve", content), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> RobustnessCurve:
        """Read what `save` wrote."""

        def build(content: dict[str, Any]) -> RobustnessCurve:
            return cls([Report._from_content(report) for report in content["reports"]], content.get("distances"))

        return storage.load(path, "curve", build)

    def save_html(self, path: PathLike, *, gate: GateResult | None = None, overwrite: bool = False) -> None:
        """Write one self-contained page with the curve, the warnings and a grid of examples."""

        median = None if self.distances is None else self.median_distance
        html = page(self.reports, self.warnings, gate, plot=self.plot, median_distance=median)
        storage.write_text(path, html, overwrite)

    def _distances(self) -> np.ndarray:
        if self.distances is None:
            raise ValueError("This curve has no distances. Call robustness_curve with no eps.")
        return self.distances

    def _heading(self) -> str:
        report = self.reports[-1]
        clean = "" if report.own_labels else f", clean accuracy {wording.accuracies(report)[0]}"
        median = "" if self.distances is None else f", median smallest change {self.median_distance:.4g}"
        return f"{len(report.labels)} points{clean}{median}. Protocol: {report.protocol}"

    def _table(self) -> Table:
        rows = [[wording.radius_label(r), wording.accuracies(r)[1], f"{r.seconds:.1f}"] for r in self.reports]
        return Table([f"{norm_name(self.reports[0].norm)} eps", "Robust accuracy (95% interval)", "Seconds"], rows)

    def __repr__(self) -> str:
        heading = f"{printable(self.reports[0].name)}\n{self._heading()}"
        return "\n\n".join(
            [heading, *wording.scope(self.reports[0]), self._table().text(), *warning_paragraphs(self.warnings)]
        )

    def _repr_html_(self) -> str:
        heading = tag("h3", self.reports[0].name) + tag("p", self._heading())
        return heading + warning_boxes(self.warnings) + self._table().html()
