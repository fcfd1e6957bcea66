"""Figures. They are made without pyplot, so they need no display and leave no global state."""

from __future__ import annotations

import io
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from art_geometry.reporting import wording
from art_geometry.reporting.tables import norm_name, printable, radius_text

if TYPE_CHECKING:
    from art_geometry.reporting.report import Report

_NAME_WIDTH = 32
_MOST_TICKS = 8
_LINEAR_SPAN = 10  # the ratio of the largest radius to the smallest, beyond which the axis is logarithmic


class NotebookFigure(Figure):
    """Shows itself in a notebook without `%matplotlib inline`."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=150)
        return buffer.getvalue()


def curves(series: list[list[Report]], axes: Axes | None = None) -> Any:
    norms = {report.norm for reports in series for report in reports}
    if len(norms) > 1:
        raise ValueError("Curves in different norms cannot share an axis; plot each norm apart.")
    axes = axes or NotebookFigure(6.4, 3.8).subplots()
    lines = []
    for reports in series:
        points = [(r.eps, r.robust_accuracy, *r.robust_interval) for r in reports]
        if points[0][0] > 0:
            points.insert(0, (0.0, reports[0].clean_accuracy, *reports[0].clean_interval))
        eps, accuracy, low, high = np.array(points).T
        lines += axes.plot(
            eps, accuracy, marker="o" if len(eps) <= 2 * _MOST_TICKS else "", markersize=4, clip_on=False
        )
        axes.fill_between(eps, low, high, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    unit = "times the allowance" if "multiple" in series[0][0].threat else "eps"
    _mark_radii(axes, sorted({report.eps for reports in series for report in reports} - {0}))
    axes.set(xlabel=f"Allowed change ({norm_name(norms.pop())}, {unit})", ylabel="Robust accuracy", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(lines, [literal(reports[0].name) for reports in series], frameon=False)
    return tidy(axes)


def _mark_radii(axes: Axes, radii: list[float]) -> None:
    """Ticks at the radii as they were typed, on an axis that leaves the small ones room."""
    if radii and radii[-1] > _LINEAR_SPAN * radii[0]:
        axes.set_xscale("symlog", linthresh=radii[0], linscale=0.4)
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(0, None)
    position, ticks = axes.xaxis.get_transform().transform, [0.0]
    for radius in radii:
        last, here, end = position(np.array([ticks[-1], radius, radii[-1]]))
        if here - last >= end / _MOST_TICKS:
            ticks.append(radius)
    axes.set_xticks(ticks, [radius_text(tick) for tick in ticks])


def bars(reports: list[Report], axes: Axes | None = None) -> Any:
    axes = axes or NotebookFigure(6.4, 1.2 + 0.7 * len(reports)).subplots()
    positions = np.arange(len(reports))
    for offset, kind in ((-0.2, "clean"), (0.2, "robust")):
        values = np.array([getattr(report, f"{kind}_accuracy") for report in reports])
        errors = np.abs(np.array([getattr(report, f"{kind}_interval") for report in reports]).T - values)
        axes.barh(positions + offset, values, 0.38, xerr=errors, label=kind.capitalize())
    axes.set_yticks(positions, [f"{literal(report.name)}\n{wording.threat_label(report)}" for report in reports])
    axes.set(xlim=(0, 1), ylim=(len(reports) - 0.5, -0.5), xlabel="Accuracy, with 95% intervals")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return tidy(axes)


def literal(text: str) -> str:
    """matplotlib reads text between dollar signs as a formula."""
    return textwrap.fill(printable(text), _NAME_WIDTH, max_lines=4, placeholder="...").replace("$", r"\$")


def tidy(axes: Axes) -> Any:
    axes.spines[["top", "right"]].set_visible(False)
    return axes.figure
