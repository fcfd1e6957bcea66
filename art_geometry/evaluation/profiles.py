"""Each point's local geometry."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from tqdm.auto import tqdm

from art_geometry.adapter.arrays import check_inputs
from art_geometry.adapter.capabilities import require_gradient, require_independent_rows
from art_geometry.adapter.network import Network, check_classifier
from art_geometry.adapter.options import refuse_unknown, require_integer, require_number
from art_geometry.adapter.threats import radii
from art_geometry.evaluation.tables import Table
from art_geometry.geometry.fisher import eigenvalues, fisher_gram
from art_geometry.geometry.jacobians import Linearization, rows_per_chunk
from art_geometry.geometry.simplex import boundary_distance, distance_to_uniform
from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.modes import frozen

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
        from art_geometry.evaluation.plots import NotebookFigure, tidy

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


def profile(
    classifier: PyTorchClassifier,
    x: Any,
    *,
    radius: float | None = None,
    mask: np.ndarray | None = None,
    batch_size: int = 128,
    outputs: str = "auto",
    threshold: float | None = None,
    verbose: bool = True,
    **unknown: Any,
) -> Profile:
    """Each point's Fisher spectrum, distance to the boundary, isometry defect and first-order radius.

    `radius` is the partial-isometry radius to measure the defect against. The other arguments are as in `evaluate`.
    """
    refuse_unknown(unknown, profile, "profile")
    check_classifier(classifier)
    require_integer("batch_size", batch_size)
    if radius is not None:
        require_number("radius", radius, positive=True)
    x = check_inputs(classifier, x)
    network = Network(classifier, x, outputs=outputs, threshold=threshold)
    require_gradient(network)
    require_independent_rows(network)
    logits, spectrum = (
        torch.empty(len(x), network.nb_classes).double(),
        torch.empty(len(x), network.nb_classes - 1).double(),
    )
    with (
        frozen(network.model),
        tqdm(total=len(x), desc="Profile", disable=not (verbose and ranks.is_first()), leave=False) as progress,
    ):
        movable = radii(network, 1.0, "eps", mask, x.shape)

        def measure(rows: slice) -> int:
            at = Linearization(network.logits, network.tensor(x[rows]))
            gram = fisher_gram(at, movable if len(movable) == 1 else movable[rows])
            logits[rows], spectrum[rows] = (
                at.logits.detach().cpu(),
                eigenvalues(gram.double()).flip(1).clamp_min(0).cpu(),
            )
            return len(gram)

        for done in in_chunks(
            measure, len(x), min(batch_size, rows_per_chunk(Linearization(network.logits, network.sample)))
        ):
            progress.update(done)
    if undefined := int(spectrum.isnan().any(1).sum()):
        raise FloatingPointError(f"The classifier's outputs or gradients are not finite on {undefined} inputs.")
    if radius is None:
        defect = ((spectrum - spectrum.mean(1, keepdim=True)).norm(dim=1) / spectrum.norm(dim=1)).nan_to_num(0)
    else:
        defect = (spectrum - (distance_to_uniform(logits)[:, None] / radius) ** 2).norm(dim=1) / spectrum.shape[1] ** 2
    distance = boundary_distance(logits)
    reach = torch.where(distance > 0, distance / spectrum[:, 0].sqrt(), 0)
    return Profile(*(values.numpy() for values in (logits.argmax(1), spectrum, distance, defect, reach)))
