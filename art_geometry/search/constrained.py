"""The search under constraints. Rounding would swallow short steps, so it jumps between valid points."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from art_geometry.geometry import ThreatModel, vectors
from art_geometry.geometry.constrained import ConstrainedThreat
from art_geometry.geometry.knapsack import best_response
from art_geometry.geometry.simplex import margin, one_hot, without_class
from art_geometry.search.margin import GLANCE, MarginSearch
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points, Stage, StageKind

_JUMPS = 6
_MOST_TABLE_TARGETS, _MOST_IMAGE_TARGETS = 100, 9


def constrained_search(model: SearchModel, points: Points) -> Found:
    """For each rival class, the best valid point under the mean gradient so far. The first is exact if linear."""
    model, x, labels = model.precise, points.x, points.labels
    with torch.no_grad():
        logits = model(x)
    clean = margin(logits, labels)
    best = _Best(model, points, clean)
    most = _MOST_TABLE_TARGETS if x.ndim == 2 else _MOST_IMAGE_TARGETS
    for targets in without_class(logits, labels).topk(min(most, model.nb_classes - 1)).indices.T:
        best.jump_towards(targets)

    # Jumps end at corners, and a curved boundary can be nearest between them.
    if len(rows := best.standing()):
        search = relaxing(lambda model, points: MarginSearch(model, points, stop_at_flip=False).run(GLANCE))
        best.offer(rows, search(model, points[rows.cpu().numpy()]).x_adv)
    left = best.margin / clean.abs().clamp_min(torch.finfo(x.dtype).tiny)
    return Found(best.x_adv, left, best.failed, best.flat & (left > 0))


def stages_for_constraints(threat: ThreatModel) -> list[Stage]:
    """What to run ahead of a protocol's own stages."""
    stage = Stage("constrained search", StageKind.GRADIENT, constrained_search)
    return [stage] if isinstance(threat, ConstrainedThreat) else []


def relaxing(search: Callable[[SearchModel, Points], Found]) -> Callable[[SearchModel, Points], Found]:
    """`search` with no rounding on its way, and one projection at its end."""

    def relaxed(model: SearchModel, points: Points) -> Found:
        if not isinstance(points.threat, ConstrainedThreat):
            return search(model, points)
        found = search(model, replace(points, threat=points.threat.relaxed()))
        return found._replace(x_adv=points.threat.project(points.x, found.x_adv), margin=None)

    return relaxed


class _Best:
    """Each row's valid point of least margin."""

    def __init__(self, model: SearchModel, points: Points, clean: Tensor) -> None:
        assert isinstance(points.threat, ConstrainedThreat)
        self._model, self._x, self._labels, self._threat = model, points.x, points.labels, points.threat
        self.x_adv, self.margin, self.failed = points.x.clone(), clean.clone(), clean.isnan()
        self.flat = torch.ones_like(self.failed)

    def standing(self) -> Tensor:
        return (self.margin >= 0).nonzero()[:, 0]

    @torch.no_grad()
    def offer(self, rows: Tensor, x_adv: Tensor) -> None:
        found = margin(self._model(x_adv), self._labels[rows])
        self.x_adv[rows] = torch.where(vectors.per_row(found < self.margin[rows], x_adv), x_adv, self.x_adv[rows])
        self.margin[rows] = self.margin[rows].fmin(found)
        self.failed[rows] |= found.isnan()

    def jump_towards(self, targets: Tensor) -> None:
        classes, dtype = self._model.nb_classes, self._x.dtype
        slopes = one_hot(targets, classes, dtype) - one_hot(self._labels, classes, dtype)
        rows = self.standing()
        x_adv, total = self._x[rows], torch.zeros_like(self._x)
        for _ in range(_JUMPS):
            if not len(rows):
                return
            gradient = self._model.gradient(x_adv, lambda _, slope=slopes[rows]: slope)[1]  # type: ignore[misc]
            self.flat[rows] &= ~gradient.flatten(1).any(1)
            total[rows] += gradient.nan_to_num(nan=0, posinf=0, neginf=0)
            before, x_adv = x_adv, best_response(self._threat[rows], self._x[rows], total[rows])
            self.offer(rows, x_adv)
            going_on = (self.margin[rows] >= 0) & (x_adv != before).flatten(1).any(1)
            rows, x_adv = rows[going_on], x_adv[going_on]
