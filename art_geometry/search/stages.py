"""What a search is given and what it returns, and the one place where its claim is projected and verified."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from art_geometry.geometry import ThreatModel, vectors
from art_geometry.search.model import SearchModel


@dataclass(frozen=True)
class Points:
    """A batch under attack. `rows` are its positions in the user's data."""

    x: Tensor
    labels: Tensor
    threat: ThreatModel
    rows: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> Points:
        index = torch.as_tensor(chosen, device=self.x.device)
        return Points(self.x[index], self.labels[index], self.threat[index], self.rows[chosen])


class Found(NamedTuple):
    """A search's result for each row.

    Attributes:
        x_adv: Its best point.
        margin: The share of its margin that is left there, which is negative once flipped.
        failed: Whether the search met a non-finite value.
        flat: Whether every gradient was zero.
        pair_margins: That share for each rival class, at its least.
    """

    x_adv: Tensor
    margin: Tensor | None = None
    failed: Tensor | None = None
    flat: Tensor | None = None
    pair_margins: Tensor | None = None


class StageKind(Enum):
    GRADIENT = auto()
    LAST_GRADIENT = auto()  # if it still breaks points, the gradient attacks have not converged
    BLACK_BOX = auto()
    GIVEN = auto()  # examples from elsewhere


class Stage(NamedTuple):
    name: str
    kind: StageKind
    search: Callable[[SearchModel, Points], Found]


class Attempt(NamedTuple):
    """A verified `Found`, on the host. `pair_margins` has no columns if the search does not tell them."""

    examples: np.ndarray
    broken: np.ndarray
    failed: np.ndarray
    pair_margins: np.ndarray


# From examples and labels to which are misclassified, and which gave no prediction.
type Verdicts = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def attempt(stage: Stage, model: SearchModel, points: Points, verdicts: Verdicts) -> Attempt:
    """Attack, project, verify. A point is broken only by an allowed example that `verdicts` finds misclassified."""
    found = stage.search(model, points)
    result = _verified(found, points, verdicts)
    if model.precise is not model:
        # A search stops at a flip that bfloat16 shows. Where the verdict denies it, the point was barely attacked.
        with torch.no_grad():
            flipped = (model(found.x_adv).argmax(1) != points.labels).cpu().numpy()
        doubtful = np.flatnonzero(~result.broken & (result.failed | flipped))
        if len(doubtful):
            for field, repeated in zip(result, attempt(stage, model.precise, points[doubtful], verdicts), strict=True):
                field[doubtful] = repeated
    return result


def _verified(found: Found, points: Points, verdicts: Verdicts) -> Attempt:
    x, threat = points.x, points.threat
    finite = found.x_adv.isfinite().flatten(1).all(1)
    examples = torch.where(vectors.per_row(finite, x), found.x_adv.detach(), x)
    examples = torch.where(vectors.per_row(threat.contains(x, examples), x), examples, threat.project(x, examples))
    valid = (finite & threat.contains(x, examples)).cpu().numpy()
    on_host = examples.cpu().numpy()
    wrong, undefined = verdicts(on_host, points.labels.cpu().numpy())
    failed = np.zeros(len(x), bool) if found.failed is None else found.failed.cpu().numpy()
    margins = np.empty((len(x), 0), np.float32) if found.pair_margins is None else found.pair_margins.cpu().numpy()
    return Attempt(on_host, wrong & valid, failed | undefined | ~valid, margins.astype(np.float32))
