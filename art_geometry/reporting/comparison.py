"""Several reports in one table and one plot."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from art_geometry.reporting import exports
from art_geometry.reporting.curve import RobustnessCurve
from art_geometry.reporting.display import warning_boxes, warning_paragraphs
from art_geometry.reporting.report import Report
from art_geometry.reporting.tables import Table
from art_geometry.runtime.files import PathLike
lazy from art_geometry.reporting import plots

type Result = Report | RobustnessCurve


def compare(results: Iterable[Result] | Mapping[str, Result]) -> Comparison:
    """Put reports or curves side by side. A dict's keys replace the models' names."""
    series = []
    for name, result in results.items() if isinstance(results, Mapping) else ((None, r) for r in results):
        if not isinstance(result, Report | RobustnessCurve):
            raise TypeError(f"results must hold reports or curves, not a {type(result).__name__}.")
        reports = [result] if isinstance(result, Report) else result.reports
        series.append(reports if name is None else [replace(report, name=str(name)) for report in reports])
    if not series:
        raise ValueError("results is empty.")
    return Comparison(series)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`. It prints as one table and renders in a notebook."""

    series: list[list[Report]]

    def plot(self, axes: Axes | None = None) -> Figure:
        """Draw bars for reports, or lines if there is a curve among them."""

        if any(len(reports) > 1 for reports in self.series):
            return plots.curves(self.series, axes)
        return plots.bars([reports[0] for reports in self.series], axes)

    def to_frame(self) -> pd.DataFrame:
        """One row of figures for each model and radius."""
        return exports.summaries(self._reports())

    def save_csv(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `to_frame`. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
        exports.save_csv(self.to_frame(), path, overwrite)

    def to_latex(self) -> str:
        """The printed table as a `tabular`, which needs no package."""
        return exports.latex(self._reports())

    def _reports(self) -> list[Report]:
        return [report for reports in self.series for report in reports]

    def _table(self) -> Table:
        return exports.summary_table(self._reports())

    def _warnings(self) -> list[str]:
        lists = [s[0].warnings if len(s) == 1 else RobustnessCurve(s).warnings for s in self.series]
        return [
            f"{s[0].name}. {warning}" for s, warnings in zip(self.series, lists, strict=True) for warning in warnings
        ]

    def __repr__(self) -> str:
        return "\n\n".join([self._table().text(), *warning_paragraphs(self._warnings())])

    def _repr_html_(self) -> str:
        return self._table().html() + warning_boxes(self._warnings())
