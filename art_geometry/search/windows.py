"""Random search over square windows, after Andriushchenko et al. (2020). It needs no gradient.

Unlike pyautoattack's, it takes any threat model, aims at a given rival, can start from a given point, draws each row's
window apart, and reaches the last row and column.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from art_geometry.geometry import ThreatModel, vectors
from art_geometry.geometry.images import ImageAxes
from art_geometry.geometry.simplex import one_hot
from art_geometry.runtime.chunks import in_chunks
from art_geometry.search.descent import Start
from art_geometry.search.model import SearchModel
from art_geometry.search.pairs import Pairs

_FIRST_AREA, _FIRST_AREA_FROM_BEST, _LAST_AREA = 0.3, 0.04, 0.002  # shares of the image
STEPS_PER_LOOK = 25


class Windows(NamedTuple):
    """`steps` queries for each pair, from random stripes or from the point's best example."""

    steps: int
    start: Start = Start.RANDOM

    @torch.no_grad()
    def __call__(
        self, model: SearchModel, pairs: Pairs, rows: Tensor, rivals: Tensor, best: Tensor | None = None
    ) -> None:
        """The arguments are those of a `Descent`."""
        model, best = model.as_asked.with_common_draws(), pairs.x_adv if best is None else best

        def run(part: slice) -> None:
            active, targets = rows[part], rivals[part]
            x, threat = pairs.points.x[active], pairs.points.threat[active]
            x_adv = best[active] if self.start is Start.BEST else threat.project(x, x + _stripes(x, threat))
            for first in range(0, self.steps, STEPS_PER_LOOK):
                x_adv = self._advance(model, pairs, active, targets, x_adv, first)
                standing = pairs.standing(active).nonzero()[:, 0]
                if not len(standing):
                    return
                active, targets, x_adv = active[standing], targets[standing], x_adv[standing]

        list(in_chunks(run, len(rows), model.chunk_size))

    def _advance(
        self, model: SearchModel, pairs: Pairs, rows: Tensor, rivals: Tensor, x_adv: Tensor, first: int
    ) -> Tensor:
        """The steps from `first` to the next look."""
        x, threat, classes = pairs.points.x[rows], pairs.points.threat[rows], model.nb_classes
        slope = one_hot(rivals, classes, x.dtype) - one_hot(pairs.points.labels[rows], classes, x.dtype)
        project, axes, logits = threat.projector(x), ImageAxes(x.shape[1:]), model(x_adv)
        score, total = vectors.dot(logits, slope), x.new_zeros(len(x))
        widest = _FIRST_AREA_FROM_BEST if self.start is Start.BEST else _FIRST_AREA
        for step in range(first, min(first + STEPS_PER_LOOK, self.steps)):
            area = widest * (_LAST_AREA / widest) ** ((step / self.steps) ** 0.5)
            window = axes.from_image(_windows(x, axes, area))
            if threat.norm == torch.inf:  # a push towards where the window already is would waste the query
                push = 2 * threat.radius * window
                forwards = vectors.dot(x_adv - x, window) <= 0
                candidates = project(x_adv + torch.where(vectors.per_row(forwards, x), push, -push))
            else:
                candidates = project(x_adv + _push(threat, window))
            outputs = model(candidates)
            value = vectors.dot(outputs, slope)
            taken = value >= score  # taking ties lets the search drift across a plateau
            x_adv = torch.where(vectors.per_row(taken, x), candidates, x_adv)
            logits, score, total = torch.where(taken[:, None], outputs, logits), score.fmax(value), total + value
        pairs.note(pairs.failed, rows, total.isnan())
        pairs.record(model, rows, x_adv[None], logits[None])
        return x_adv


def _stripes(x: Tensor, threat: ThreatModel) -> Tensor:
    axes = ImageAxes(x.shape[1:])
    stripes = _signs((len(x), axes.channels, 1, axes.sides[1]), x).expand(-1, -1, axes.sides[0], -1)
    return threat.radius * vectors.unit(axes.from_image(stripes) * (threat.radius > 0), threat.norm)


def _windows(x: Tensor, axes: ImageAxes, area: float) -> Tensor:
    """For each row, a random sign per channel inside one random window, and zero outside."""
    n, (height, width) = len(x), axes.sides
    if x.ndim == 2:  # a table's neighbouring columns have nothing in common
        share = max(area, 1.5 / width)
        return _signs(x.shape, x) * (torch.rand_like(x) < share)
    inside = []
    for size in (height, width):
        side = min(size, max(1, round((area * height * width) ** 0.5)))
        offsets = torch.arange(size, device=x.device) - torch.randint(size - side + 1, (n, 1), device=x.device)
        inside.append((offsets >= 0) & (offsets < side))
    return _signs((n, axes.channels, 1, 1), x) * (inside[0][:, None, :, None] & inside[1][:, None, None, :])


def _push(threat: ThreatModel, window: Tensor) -> Tensor:
    # Of random strength; the projection makes room for it by shrinking the rest.
    strength = vectors.per_row(torch.rand(len(window), dtype=window.dtype, device=window.device), window)
    return strength * threat.radius * vectors.unit(window * (threat.radius > 0), threat.norm)


def _signs(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return 2 * torch.randint(2, shape, dtype=like.dtype, device=like.device) - 1
