"""What `certify` proved."""

import textwrap
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import PercentFormatter

from art_geometry.reporting import storage
from art_geometry.reporting.tables import Table, interval, norm_name, printable, radius_text, tag, with_interval
from art_geometry.runtime.files import PathLike
lazy from art_geometry.reporting.plots import NotebookFigure, literal, tidy

_LINE_WIDTH = 100


class Verdict(Enum):
    PROVED = "proved"
    BROKEN = "broken"
    REFUTED = "refuted"
    UNDECIDED = "undecided"


@dataclass(frozen=True, eq=False, repr=False)
class Certificates:
    """The result of `certify`. It prints as a table and renders in a notebook.

    Attributes:
        eps: The radius, or the largest one if it varies. For a list of radii, an array in the order given.
        ids: As in a `Report`.
        labels: The class that each certificate is about.
        outcome: For each point, "proved", "undecided", or else "broken" by the exact method and "refuted" by
            smoothing. A refuted point wins too few votes for a certificate, and may still be robust. For a list of
            radii there is a column for each.
        x_adv: From the exact method, a misclassified input for each broken point, and the input itself for the others.
        sigma: The noise of the smoothed classifier that the result is about, or None if it is about the model itself.
        alpha: With `sigma`, the chance that a point gets a false certificate at any radius.
        draws: With `sigma`, the noisy copies that each point took.
    """

    name: str
    norm: float
    eps: float | np.ndarray
    ids: np.ndarray
    labels: np.ndarray
    outcome: np.ndarray
    own_labels: bool
    seconds: float
    uniform_eps: bool = True
    x_adv: np.ndarray | None = None
    sigma: float | None = None
    alpha: float | None = None
    draws: np.ndarray | None = None

    @property
    def certified(self) -> np.ndarray:
        """Whether each point is proved, shaped like `outcome`."""
        return np.asarray(self.outcome == Verdict.PROVED.value)

    @property
    def certified_accuracy(self) -> Any:
        """The share of all points that are proved: a number, or for a list of radii, an array."""
        return self.certified.mean(0) if self.outcome.ndim == 2 else float(self.certified.mean())

    @property
    def statement(self) -> str:
        """What a certificate says, and how sure it is."""
        claim = "keeps the model's own decision" if self.own_labels else "is right"
        if self.sigma is None or self.alpha is None:
            return f"On a proved point, the model {claim} under every allowed change, rounding included."
        return (
            "This is about the smoothed classifier, not the model alone. That classifier gives the model's commonest "
            f"answer under Gaussian noise of sigma {self.sigma:g}. On a proved point it {claim} under every change "
            f"within the radius, at a confidence of {100 * (1 - self.alpha):.12g}% for each point."
        )

    def plot(self, axes: Axes | None = None) -> Figure:
        """Draw certified accuracy by radius, with 95% intervals. Between two radii, only the larger one's is proved."""

        axes = axes or NotebookFigure(6.4, 3.8).subplots()
        radii, counts = np.array(sorted((radius, count) for radius, (count, *_) in self._counts())).T
        low, high = np.array([interval(int(count), len(self.labels)) for count in counts]).T
        label = literal(self.name) + ("" if self.sigma is None else f", smoothed at sigma {self.sigma:g}")
        (line,) = axes.step(radii, counts / len(self.labels), marker="o", markersize=4, label=label, clip_on=False)
        axes.fill_between(radii, low, high, step="pre", color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xlabel=f"Radius ({norm_name(self.norm)})", ylabel="Certified accuracy", ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False)
        return tidy(axes)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the whole result as versioned JSON."""
        content = {field.name: getattr(self, field.name) for field in fields(self)} | {"norm": str(self.norm)}
        storage.write_text(path, storage.dumps("certificates", content), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Certificates:
        """Read what `save` wrote."""
        return storage.load(path, "certificates", cls._from_content)

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> Certificates:
        values: dict[str, Any] = {field.name: content[field.name] for field in fields(cls)}
        values["norm"] = float(values["norm"])
        values |= {key: np.array(value) for key, value in values.items() if isinstance(value, list)}
        result = cls(**values)
        if result.outcome.shape != (len(result.labels), *np.shape(result.eps)):
            raise ValueError("its arrays differ in length")
        return result

    def _verdicts(self) -> list[Verdict]:
        return [Verdict.PROVED, Verdict.BROKEN if self.sigma is None else Verdict.REFUTED, Verdict.UNDECIDED]

    def _counts(self) -> list[tuple[float, list[int]]]:
        """Each radius, with the number of points of each verdict."""
        by_radius = zip(np.ravel(self.eps).tolist(), self.outcome.reshape(len(self.labels), -1).T, strict=True)
        return [(eps, [int((column == kind.value).sum()) for kind in self._verdicts()]) for eps, column in by_radius]

    def _facts(self) -> list[str]:
        draws = "" if self.draws is None else f", {self.draws.mean():,.0f} draws per point"
        return [f"{len(self.labels)} points{draws}, {self.seconds:.1f} s", self.statement]

    def _table(self) -> Table:
        limit = "" if self.uniform_eps else "up to "
        rows = [
            [limit + radius_text(eps), with_interval(counts[0], len(self.labels)), *map(str, counts)]
            for eps, counts in self._counts()
        ]
        verdicts = [kind.value.capitalize() for kind in self._verdicts()]
        return Table([f"{norm_name(self.norm)} radius", "Certified (95% interval)", *verdicts], rows)

    def __repr__(self) -> str:
        heading = [printable(self.name), *(textwrap.fill(fact, _LINE_WIDTH) for fact in self._facts())]
        return "\n".join([*heading, "", self._table().text()])

    def _repr_html_(self) -> str:
        return tag("h3", self.name) + "".join(tag("p", fact) for fact in self._facts()) + self._table().html()
