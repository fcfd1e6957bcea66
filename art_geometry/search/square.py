"""Random search over square windows, after Andriushchenko et al. (2020). It needs no gradient.

Unlike pyautoattack's, it takes any threat model, can start from a given point, and draws each row's window apart.
"""

from __future__ import annotations

import torch
from torch import Tensor

from art_geometry.geometry import ThreatModel, vectors
from art_geometry.geometry.images import ImageAxes
from art_geometry.geometry.simplex import margin
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points

_FIRST_AREA, _LAST_AREA = 0.3, 0.005
_STEPS_PER_CHECK = 25
_BUSY_ROWS, _MOST_TRIES = 32, 4


@torch.no_grad()
def square_search(model: SearchModel, points: Points, steps: int, start: Tensor | None = None) -> Found:
    """`steps` queries for each row that has not flipped."""
    model, x, labels, threat = model.as_asked, points.x, points.labels, points.threat
    axes = ImageAxes(x.shape[1:])
    clean = margin(model(x), labels).abs().clamp_min(torch.finfo(x.dtype).tiny)
    warm = start is not None
    if start is None:
        stripes = _signs((len(x), axes.channels, 1, axes.sides[1]), x).expand(-1, -1, axes.sides[0], -1)
        start = x + threat.radius * vectors.unit(axes.from_image(stripes) * (threat.radius > 0), threat.norm)
    x_adv = threat.project(x, start)
    best = margin(model(x_adv), labels)
    failed = best.isnan()
    # Few rows leave the model idle, and from a good start few tries succeed, so several can be made side by side.
    tries = min(_MOST_TRIES, max(1, _BUSY_ROWS // len(x))) if warm else 1
    steps = -(-steps // tries)
    for first in range(0, steps, _STEPS_PER_CHECK):
        standing = (~(best < 0)).nonzero()[:, 0]
        if not len(standing):
            break
        copies, point, score = standing.repeat(tries), x_adv[standing], best[standing]
        origin, own_labels, own = x[copies], labels[copies], threat[copies]
        total, project = torch.zeros_like(score), own.projector(origin)
        positions = torch.arange(len(standing), device=x.device)
        for step in range(first, min(first + _STEPS_PER_CHECK, steps)):
            area = _FIRST_AREA * (_LAST_AREA / _FIRST_AREA) ** ((step / steps) ** 0.5)
            push = _push(own, axes.from_image(_windows(origin, axes, area)))
            candidates = project(torch.cat([point] * tries) + push)
            value, winner = margin(model(candidates), own_labels).view(tries, -1).min(0)
            total += value
            # Taking ties lets the search drift across a plateau.
            point = torch.where(
                vectors.per_row(value <= score, point), candidates[winner * len(point) + positions], point
            )
            score = score.fmin(value)
        x_adv[standing], best[standing] = point, score
        failed[standing] |= total.isnan()
    return Found(x_adv, best / clean, failed)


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
    if threat.norm == torch.inf:
        return 2 * threat.radius * window
    # Of random strength; the projection makes room for it by shrinking the rest.
    strength = vectors.per_row(torch.rand(len(window), dtype=window.dtype, device=window.device), window)
    return strength * threat.radius * vectors.unit(window * (threat.radius > 0), threat.norm)


def _signs(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return 2 * torch.randint(2, shape, dtype=like.dtype, device=like.device) - 1
