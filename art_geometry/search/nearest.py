"""Each point's nearest example. Descent on a margin, in a ball whose radius follows the boundary by Newton's rule."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from art_geometry.geometry import ThreatModel, vectors
from art_geometry.geometry.simplex import logit_of, margin, one_hot, without_class
from art_geometry.runtime.chunks import in_chunks
from art_geometry.search.descent import Descent, Start
from art_geometry.search.margin import FALL_HEADROOM, USUAL_RIVALS
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points

_FIRST_LOOK = Descent(steps=2, stride=1.3, sharpness=(4, 12))
_SOFT = Descent(steps=14, stride=1.5, sharpness=(3, 60))
_TRUE = Descent(steps=6, stride=1.5)
_SHARP = Descent(steps=12, start=Start.BEST, stride=0.4, momentum=0.6, sharpness=(15, 300))
_POLISH = Descent(steps=14, start=Start.BEST, stride=0.1, momentum=0.8, precise=True)
# On a plateau Newton's rule has nothing to go by. These grow the ball at the fastest rate until something flips.
_RESCUES = tuple(Descent(steps=20, start=Start.RANDOM, sharpness=sharpness) for sharpness in ((1, 8), None, (0.3, 30)))
_LEAST_RESCUE = 1e-3  # of the input's range
_CLOSE_RIVALS, _CLOSE = 3, 1.15  # how many rivals get a longer search, if their radius is within this of the best
_NEWTON_SHARE, _MOST_GROWTH = 0.7, 1.6
_OVERSHOOT = 1e-4  # of the radius, so that the steps settle just past the boundary
# An example lies so near the boundary that predict, which rounds or has a postprocessor, may need it a little further.
_STRETCHES = (1.0, 1.0005, 1.003, 1.02, 1.1, 1.5)
_LAST_UNCERTAINTY = 1 / 32  # of the usual allowance for rounding, which those stretches make up for
_PROBE = 1e-3  # of the radius


class NearestSearch:
    """The search on one batch. Distances are in radii of the points' threat model, whose size sets no limit.

    With `targeted`, the points' labels are the classes to reach.

    Attributes:
        distances: To each point's nearest example so far, or infinity.
        estimates: For each point and rival class, the least radius at which its search expects a flip.
    """

    def __init__(self, model: SearchModel, points: Points, *, targeted: bool = False) -> None:
        self.model, self.points, self._sign = model.averaged, points, -1 if targeted else 1
        with torch.no_grad():
            self._logits = self.model.precise(points.x)
        done = self._sign * margin(self._logits, points.labels) < 0
        self.x_adv, self.distances = points.x.clone(), torch.where(done, 0, torch.inf).to(points.x.dtype)
        self.estimates = torch.full_like(self._logits, torch.inf)
        self._failed, self._sloped = self._logits.isnan().any(1), done.clone()
        self._open = ~done & points.threat.movable

    def run(self, predict: Callable[[np.ndarray], np.ndarray]) -> Found:
        """A point with no example that `predict` confirms comes back unchanged."""
        if self._sign > 0:
            self._look_at_rivals()
        else:
            self._search(_FIRST_LOOK, self._open, self.points.labels)
        ranked = self.estimates.argsort(dim=1, stable=True).T if self._sign > 0 else self.points.labels[None]
        for rivals in ranked[:_CLOSE_RIVALS]:
            close = logit_of(self.estimates, rivals) <= _CLOSE * self.estimates.amin(1)
            if self._sign > 0:
                close &= rivals != self.points.labels
            for descent in (_SOFT, _TRUE):
                self._search(descent, self._open & close, rivals)
        for descent in _RESCUES:
            self._search(descent, self._open & self._sloped & self.distances.isinf(), ranked[0])
        with torch.no_grad():
            reached = without_class(self.model(self.x_adv), self.points.labels).argmax(1)
        for descent in (_SHARP, _POLISH):
            self._search(descent, self._open, torch.where(self.distances.isfinite(), reached, ranked[0]))
        failed, flat = self._failed & self.distances.isinf(), ~self._sloped & self._open
        return Found(self._confirmed(predict), failed=failed, flat=flat)

    def _confirmed(self, predict: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        x, labels, x_adv = self.points.x, self.points.labels, self.points.x.clone()
        waiting = (self._open & self.distances.isfinite()).nonzero()[:, 0]
        for stretch in _STRETCHES:
            tried = torch.where(self.x_adv == x, x, self.points.threat.clip(x.lerp(self.x_adv, stretch)))[waiting]
            predicted = torch.from_numpy(predict(tried.cpu().numpy())).to(x.device)
            accepted = (predicted >= 0) & ((predicted == labels[waiting]) == (self._sign < 0))
            x_adv[waiting[accepted]], waiting = tried[accepted], waiting[~accepted]
        return x_adv

    def _look_at_rivals(self) -> None:
        gaps = logit_of(self._logits, self.points.labels)[:, None] - without_class(self._logits, self.points.labels)
        for rank, rivals in enumerate(gaps.argsort(dim=1)[:, :-1].T):
            wanted = self._open
            if rank >= USUAL_RIVALS:
                steepest = (gaps / self.estimates).nan_to_num(0).amax(1)
                wanted = wanted & (logit_of(gaps, rivals) <= FALL_HEADROOM * steepest * self.estimates.amin(1))
                if not wanted.any():
                    return
            self._search(_FIRST_LOOK, wanted, rivals)

    def _search(self, descent: Descent, wanted: Tensor, rivals: Tensor) -> None:
        model, rows = self.model.precise if descent.precise else self.model, wanted.nonzero()[:, 0]
        list(in_chunks(lambda part: self._descend(model, descent, rows[part], rivals), len(rows), model.chunk_size))

    def _descend(self, model: SearchModel, descent: Descent, rows: Tensor, rivals: Tensor) -> None:
        x, labels, unit = self.points.x[rows], self.points.labels[rows], self.points.threat[rows]
        rivals, best, distances = rivals[rows], self.x_adv[rows], self.distances[rows]
        x_adv = best if descent.start is Start.BEST else x
        radius, velocity, estimate = unit.size(x, x_adv), torch.zeros_like(x), torch.full_like(distances, torch.inf)
        own = one_hot(labels, model.nb_classes, x.dtype)

        def slope(logits: Tensor) -> Tensor:
            others = rivals if self._sign > 0 else without_class(logits, labels).argmax(1)
            return self._sign * (one_hot(others, model.nb_classes, x.dtype) - own)

        for step in range(descent.steps + 1):
            logits, gradient = model.gradient(x_adv, slope, sharpness=descent.sharpness_at(step))
            steepest, size = vectors.length(gradient, torch.inf), unit.size(x, x_adv)
            self._failed[rows] |= ~steepest.isfinite()
            self._sloped[rows] |= steepest > 0
            uncertainty = model.uncertainty(logits) * (_LAST_UNCERTAINTY if descent.precise else 1)
            nearer = (self._sign * margin(logits, labels) + uncertainty < 0) & (size < distances)
            best, distances = torch.where(vectors.per_row(nearer, x), x_adv, best), torch.where(nearer, size, distances)

            gradient, gap = gradient.nan_to_num_(0, 0, 0), uncertainty - vectors.dot(logits, slope(logits))
            needed = gap / _fall_per_radius(unit, x_adv, gradient, radius)
            estimate = estimate.fmin(torch.where(size > 0, (size + needed).clamp_min(size / 2), torch.inf))
            if step == descent.steps:
                break
            if descent.start is Start.RANDOM:
                least = _LEAST_RESCUE * model.unit.max() / vectors.length(unit.radius, torch.inf)
                needed = torch.where(distances.isinf(), needed.nan_to_num(0, 0, 0).maximum(radius + least), needed)
            radius = _next_radius(radius, needed)
            velocity = vectors.rescaled(gradient).add_(velocity, alpha=descent.momentum)
            ball = unit.scaled(vectors.per_row(radius, x))
            # However short the stride, a step must be able to follow the ball as it grows.
            stride = descent.stride_at(step) + vectors.per_row((1 - size / radius).clamp_min(0).nan_to_num(0), x)
            if descent.start is Start.RANDOM:  # where the gradient is zero, only chance moves a point
                velocity += _LEAST_RESCUE * torch.randn_like(x)
            x_adv = ball.project(x, x_adv + ball.step(x, x_adv, velocity * unit.radius, stride))
        self.x_adv[rows], self.distances[rows] = best, distances
        self.estimates[rows, rivals] = self.estimates[rows, rivals].fmin(estimate)


def _fall_per_radius(unit: ThreatModel, x_adv: Tensor, gradient: Tensor, radius: Tensor) -> Tensor:
    """How fast the margin falls as the ball grows. Features that the box stops add nothing."""
    probe = vectors.per_row(_PROBE * torch.where(radius > 0, radius, 1), x_adv)
    step = unit.scaled(probe).ascent(x_adv, gradient * unit.radius)
    if unit.box is not None:
        step = step.clamp(unit.box[0] - x_adv, unit.box[1] - x_adv)
    return vectors.dot(gradient, step / probe)


def _next_radius(radius: Tensor, needed: Tensor) -> Tensor:
    """The first is the linear estimate. After that, a gradient that nearly vanishes must not throw it far."""
    moved = (radius * (1 + _OVERSHOOT) + _NEWTON_SHARE * needed).clamp(radius / _MOST_GROWTH, radius * _MOST_GROWTH)
    return torch.where(radius > 0, moved.nan_to_num(0), needed.nan_to_num(nan=0, posinf=0, neginf=0).clamp_min(0))
