"""Figures. They are made without pyplot, so they need no display and leave no global state."""

from __future__ import annotations

import io
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from art_geometry.geometry.images import ImageAxes
from art_geometry.reporting.tables import norm_name, printable

if TYPE_CHECKING:
    from art_geometry.reporting.report import Report


class NotebookFigure(Figure):
    """Shows itself in a notebook without `%matplotlib inline`."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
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
        lines += axes.plot(eps, accuracy, marker="o", markersize=4, clip_on=False)
        axes.fill_between(eps, low, high, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel=f"{norm_name(norms.pop())} eps", ylabel="Robust accuracy", ylim=(0, 1), xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(lines, [literal(reports[0].name) for reports in series], frameon=False)
    return tidy(axes)


def bars(reports: list[Report], axes: Axes | None = None) -> Any:
    axes = axes or NotebookFigure(6.4, 1.2 + 0.6 * len(reports)).subplots()
    positions = np.arange(len(reports))
    for offset, kind in ((-0.2, "clean"), (0.2, "robust")):
        values = np.array([getattr(report, f"{kind}_accuracy") for report in reports])
        errors = np.abs(np.array([getattr(report, f"{kind}_interval") for report in reports]).T - values)
        axes.barh(positions + offset, values, 0.38, xerr=errors, label=kind.capitalize())
    axes.set_yticks(positions, [f"{literal(report.name)}\n{report._threat()}" for report in reports])
    axes.set(xlim=(0, 1), ylim=(len(reports) - 0.5, -0.5), xlabel="Accuracy, with 95% intervals")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return tidy(axes)


def example(clean: np.ndarray, adversarial: np.ndarray) -> NotebookFigure:
    """An image beside its example and their magnified difference; for other inputs, the change of each feature."""
    figure, change = NotebookFigure(2.7, 1.0), adversarial - clean
    if clean.ndim == 1:
        axes = figure.subplots()
        axes.stairs(change, np.arange(len(change) + 1) - 0.5, fill=True)
        axes.tick_params(labelsize=6)
        tidy(axes)
        return figure
    low, high = min(clean.min(), adversarial.min()), max(clean.max(), adversarial.max())
    panels = [(values - low) / (high - low or 1) for values in (clean, adversarial)]
    for axes, panel in zip(
        figure.subplots(1, 3), [*panels, 0.5 + change / (2 * np.abs(change).max() or 1)], strict=True
    ):
        shape = ImageAxes(panel.shape)
        image = panel if shape.channels_last else panel.reshape(shape.channels, *shape.sides).transpose(1, 2, 0)
        axes.imshow(image.clip(0, 1) if shape.channels == 3 else image.mean(2), "gray", vmin=0, vmax=1)
        axes.set_axis_off()
    return figure


def literal(text: str) -> str:
    """matplotlib reads text between dollar signs as a formula."""
    return textwrap.shorten(printable(text), 60, placeholder="...").replace("$", r"\$")


def tidy(axes: Axes) -> Any:
    axes.spines[["top", "right"]].set_visible(False)
    return axes.figure
