"""Robust accuracy over a range of radii."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from art_geometry.reporting import storage, wording
from art_geometry.reporting.caveats import Caveat, Doubt
from art_geometry.reporting.gates import GateResult
from art_geometry.reporting.report import Report, warning_boxes, warning_paragraphs
from art_geometry.reporting.tables import Table, norm_name, printable, tag
from art_geometry.runtime.files import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class RobustnessCurve:
    """The result of `robustness_curve`.

    Attributes:
        reports: One `Report` for each radius, in ascending order.
    """

    reports: list[Report]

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
                detail = f"{warning.detail} (First seen at eps {report._radius()}.)"
                first.setdefault(warning.kind, Caveat(warning.kind, detail))
        return list(first.values())

    def plot(self, axes: Axes | None = None) -> Figure:
        """Draw the curve with its 95% band, on `axes` or on a new figure."""
        from art_geometry.reporting.plots import curves

        return curves([self.reports], axes)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write all the reports as versioned JSON."""
        storage.write_text(path, storage.dumps("curve", {"reports": [r._content() for r in self.reports]}), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> RobustnessCurve:
        """Read what `save` wrote."""
        return storage.load(path, "curve", lambda content: cls([Report._from_content(r) for r in content["reports"]]))

    def save_html(self, path: PathLike, *, gate: GateResult | None = None, overwrite: bool = False) -> None:
        """Write one self-contained page with the curve, the warnings and a grid of examples."""
        from art_geometry.reporting.page import page

        storage.write_text(path, page(self.reports, self.warnings, gate), overwrite)

    def _heading(self) -> str:
        report = self.reports[-1]
        clean = "" if report.own_labels else f", clean accuracy {report._accuracies()[0]}"
        return f"{len(report.labels)} points{clean}. Protocol: {report.protocol}"

    def _table(self) -> Table:
        rows = [[r._radius(), r._accuracies()[1], f"{r.seconds:.1f}"] for r in self.reports]
        return Table([f"{norm_name(self.reports[0].norm)} eps", "Robust accuracy (95% interval)", "Seconds"], rows)

    def __repr__(self) -> str:
        heading = f"{printable(self.reports[0].name)}\n{self._heading()}"
        return "\n\n".join(
            [heading, *wording.scope(self.reports[0]), self._table().text(), *warning_paragraphs(self.warnings)]
        )

    def _repr_html_(self) -> str:
        heading = tag("h3", self.reports[0].name) + tag("p", self._heading())
        return heading + warning_boxes(self.warnings) + self._table().html()
