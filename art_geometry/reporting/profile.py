"""Each point's local geometry, as a table and a plot."""

from dataclasses import dataclass

import numpy as np
lazy from matplotlib.figure import Figure

from art_geometry.reporting.tables import Table
lazy from art_geometry.reporting.plots import NotebookFigure, tidy


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """The result of `profile`, with one row per point.

    Attributes:
        predicted: The top class of the logits.
        spectrum: The pullback Fisher metric's c - 1 eigenvalues, descending.
        boundary_distance: The exact Fisher-Rao distance from the output to the decision boundary.
        isometry_defect: With a `radius`, the penalty of Eq. 24. Without, the spectrum's relative distance from a
            flat one: 0 for a partial isometry of any radius, and under 1 always.
        first_order_radius: `boundary_distance` over the root of the top eigenvalue, an L2 length. It is an estimate,
            never a certificate, and is far too large where the model is very confident.
    """

    predicted: np.ndarray
    spectrum: np.ndarray
    boundary_distance: np.ndarray
    isometry_defect: np.ndarray
    first_order_radius: np.ndarray

    def plot(self) -> Figure:
        """Draw the spectrum's quartiles, and a histogram of each other quantity."""

        figure = NotebookFigure(8, 5.2)
        first, *others = figure.subplots(2, 2).flat
        low, median, high = np.quantile(self.spectrum, [0.25, 0.5, 0.75], axis=0)
        rank = np.arange(1, len(median) + 1)
        first.plot(rank, median, marker="o", markersize=3)
        first.fill_between(rank, low, high, alpha=0.2, linewidth=0)
        first.set(xlabel="Rank", ylabel="Fisher eigenvalue (quartiles)", yscale="log" if median.any() else "linear")
        for axes, (title, values) in zip(others, list(self._quantities().items())[1:], strict=True):
            values = values[np.isfinite(values)]
            wide = bool(len(values)) and values.min() > 0 and values.max() > 100 * values.min()
            axes.hist(values, np.geomspace(values.min(), values.max(), 31) if wide else 30)
            axes.set(xlabel=title, ylabel="Points", xscale="log" if wide else "linear")
        for axes in figure.axes:
            tidy(axes)
        return figure

    def _quantities(self) -> dict[str, np.ndarray]:
        return {
            "Top Fisher eigenvalue": self.spectrum[:, 0],
            "Fisher-Rao distance to the boundary": self.boundary_distance,
            "Isometry defect": self.isometry_defect,
            "First-order L2 radius (an estimate)": self.first_order_radius,
        }

    def _table(self) -> Table:
        rows = [
            [name, *(f"{value:.3g}" for value in np.quantile(values, [0.1, 0.5, 0.9], method="nearest"))]
            for name, values in self._quantities().items()
        ]
        return Table([f"{len(self.predicted)} points", "10%", "Median", "90%"], rows)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
