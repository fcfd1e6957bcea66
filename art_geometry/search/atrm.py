"""ATRM on tensors: steepest ascent of the loss under a metric made from its curvature."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from art_geometry.geometry import vectors
from art_geometry.geometry.curvature import LossCurvature, Metric, bfgs_direction, bfgs_metric, hessian_metric
from art_geometry.geometry.simplex import margin, one_hot
from art_geometry.runtime.arguments import require_choice, require_integer, require_number
from art_geometry.search.best_iterate import BestIterate
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points

_STEPS_PER_CURVED_STEP = 5
RADII_TRAVELLED = 2.5  # Madry et al.'s rule, by which any start can reach any part of the ball
_FINISHING_STEPS = 3
_FIRST_TRAINING_STEP = 1.25  # in radii: from a random start, it takes most features to the ball's surface
_FIRST_SHARPNESS, _SHARPENING = 4.0, 1.25

type Observer = Callable[[int, Tensor, Tensor], None]


@dataclass(frozen=True)
class ATRMOptions:
    """The options that `ATRMAttack` and `ATRMTrainer` share; the attack's docstring describes them."""

    max_iter: int = 1
    targeted: bool = False
    num_random_init: int = 0
    metric: str = "bfgs"
    sigma: float | None = None
    decay: float | None = None
    damping: float = 0.1
    lanczos_steps: int = 10

    @classmethod
    def of(cls, owner: Any) -> ATRMOptions:
        return cls(**{field.name: getattr(owner, field.name) for field in fields(cls) if hasattr(owner, field.name)})

    def __post_init__(self) -> None:
        require_integer("max_iter", self.max_iter)
        require_integer("num_random_init", self.num_random_init, 0)
        require_integer("lanczos_steps", self.lanczos_steps)
        require_choice("metric", self.metric, ("bfgs", "hessian", "euclidean"))
        require_number("damping", self.damping, positive=True)
        if self.sigma is not None:
            require_number("sigma", self.sigma, positive=True)
        if self.decay is not None:
            require_number("decay", self.decay)

    @property
    def passes(self) -> int:
        """About how many each point takes."""
        return self.max_iter * max(1, self.num_random_init)


class ATRMSearch:
    """The search on one batch. `step` is in radii, and by default follows from the number of steps.

    The metric lives in the coordinates ``x / scale``, in which the threat model's ball is round and the input's
    range is about 1. Otherwise the identity inside the metric would make the attack depend on the input's units.
    """

    def __init__(self, model: SearchModel, options: ATRMOptions, points: Points, step: Tensor | None = None) -> None:
        x, labels, threat = points.x, points.labels, points.threat
        if step is None:
            step = x.new_full((1,) * x.ndim, 1 if options.max_iter == 1 else RADII_TRAVELLED / options.max_iter)
        # A single step is also the last one, which may end near the boundary.
        self.model = model.as_asked if options.max_iter == 1 else model
        self.options, self.points, self.step = options, points, step
        self.x, self.labels, self.threat = x, labels, threat
        self.sign = -1 if options.targeted else 1
        shape, unit = torch.broadcast_tensors(vectors.rescaled(threat.radius), model.unit)
        stretch = vectors.length(unit * (shape > 0)) / vectors.length(shape).clamp_min(torch.finfo(x.dtype).tiny)
        self.scale = shape * vectors.per_row(stretch, x)
        self.label_axes = one_hot(labels, model.nb_classes, x.dtype)
        self.rivals_only = self.label_axes.masked_fill(self.label_axes > 0, -torch.inf)
        self.direction_sum = torch.zeros_like(x)  # shows at the end whether any was non-finite, or all were zero
        self.into_ball = threat.projector(x)
        self.ball_metric = None
        if options.sigma is not None and options.metric != "euclidean":
            self.ball_metric = self._metric(LossCurvature(model.precise.linearize(x), labels, self.scale))

    def run(self, observer: Observer | None = None) -> Found:
        options, x = self.options, self.x
        best = BestIterate(self.labels, self.sign)
        if options.max_iter == 1 and options.num_random_init <= 1:
            start = self._start()
            direction = self._direction(start)[1]
            if observer is not None:
                observer(0, start, direction)
            return self._found(self._advance(start, direction, self.step))
        if options.num_random_init:
            with torch.no_grad():
                best.offer(x, self.model(x))
        for _ in range(max(1, options.num_random_init)):
            start = self._start()
            # On the ball's surface the loss is highest where the plain gradient points outwards. Steps under another
            # metric settle elsewhere, so on their own they would be weaker than PGD.
            self._walk(start, options.max_iter, best, observer, curved=options.max_iter == 1)
            if options.max_iter > 1 and options.metric != "euclidean" and options.sigma is None:
                self._walk(start, math.ceil(options.max_iter / _STEPS_PER_CURVED_STEP), best, curved=True)
        x_adv, logits = best.best()
        return self._found(x_adv if self.model.precise is self.model else self._finish(x_adv, logits))

    def _finish(self, x_adv: Tensor, logits: Tensor) -> Tensor:
        """A few short steps in full precision, for the rows that bfloat16 leaves too near the boundary to call."""
        near = (margin(logits, self.labels).abs() <= self.model.uncertainty(logits)).nonzero()[:, 0]
        if not len(near):
            return x_adv
        points, step = self.points[near.cpu().numpy()], self.step if len(self.step) == 1 else self.step[near]
        search = ATRMSearch(self.model.precise, replace(self.options, max_iter=_FINISHING_STEPS), points, step / 2)
        best = BestIterate(points.labels, self.sign)
        search._walk(x_adv[near], _FINISHING_STEPS, best, curved=False)
        return x_adv.index_copy(0, near, best.best()[0])

    def _walk(
        self, x_adv: Tensor, steps: int, best: BestIterate, observer: Observer | None = None, *, curved: bool
    ) -> None:
        """Covers the distance of `max_iter` steps in `steps`."""
        velocity, decay = torch.zeros_like(x_adv), self.options.decay
        length = self.step * (self.options.max_iter / steps)
        for iteration in range(steps):
            logits, direction = self._direction(x_adv, curved=curved)
            best.offer(x_adv, logits)
            if observer is not None:
                observer(iteration, x_adv, direction)
            if decay:
                direction = velocity = decay * velocity + vectors.unit(direction, 1)
            x_adv = self._advance(x_adv, direction, length)
        with torch.no_grad():
            best.offer(x_adv, self.model(x_adv))

    def through_gates(self) -> Found:
        """A short walk for training, in steps that shorten. All but the last see through ever sharper soft gates.

        A model can learn to hide its errors from the true gradient, but hardly from that of soft gates. The last step
        is ATRM's, on the model as it is.
        """
        x_adv = self._start()
        for number in range(1, self.options.max_iter + 1):
            if number < self.options.max_iter:
                sharpness = _FIRST_SHARPNESS * _SHARPENING ** (number - 1)
                gradient = self.model.gradient(x_adv, self._slope, sharpness=sharpness)[1]
                direction = (gradient * self.scale).nan_to_num(0)
            else:
                direction = self._direction(x_adv)[1]
            x_adv = self._advance(x_adv, direction, _FIRST_TRAINING_STEP / number)
        return Found(x_adv)

    def step_from(self, start: Tensor) -> Tensor:
        """One step from a noisy `start`, not projected back onto the eps-ball."""
        return start + self.step * self.threat.ascent(start, self._direction(start)[1])

    def _start(self) -> Tensor:
        return self._project(self.x + self.threat.sample(self.x)) if self.options.num_random_init else self.x

    def _advance(self, x_adv: Tensor, direction: Tensor, length: Tensor | float) -> Tensor:
        return self._project(x_adv + self._step(x_adv, direction, length))

    def _direction(self, x_adv: Tensor, *, curved: bool = True) -> tuple[Tensor, Tensor]:
        """The logits, and ``M^-1 n``; under `sigma` just n, since the ball's metric is fixed at the clean point."""
        if not curved or self.options.metric == "euclidean" or self.options.sigma is not None:
            logits, gradient = self.model.gradient(x_adv, self._slope)
            direction = gradient * self.scale
        else:
            curvature = LossCurvature(self.model.linearize(x_adv), self.labels, self.scale)
            logits = curvature.logits
            if self.options.metric == "bfgs":
                direction = bfgs_direction(curvature)
            else:
                direction = self._metric(curvature).power(-1, curvature.normal)
            direction = direction.view(x_adv.shape)
        self.direction_sum += direction.abs()
        direction = direction.nan_to_num(0)
        return logits, direction.neg_() if self.options.targeted else direction

    def _slope(self, logits: Tensor) -> Tensor:
        """The cross-entropy's gradient in the logits, less the factor that underflows on a confident row."""
        return (logits + self.rivals_only).softmax(1).sub_(self.label_axes)

    def _found(self, x_adv: Tensor) -> Found:
        size = vectors.length(self.direction_sum, torch.inf)
        return Found(x_adv, failed=~size.isfinite(), flat=(size == 0) & self.threat.movable)

    def _metric(self, curvature: LossCurvature) -> Metric:
        if self.options.metric == "bfgs":
            return bfgs_metric(curvature)
        return hessian_metric(curvature, self.options.lanczos_steps, self.options.damping)

    def _step(self, x_adv: Tensor, direction: Tensor, length: Tensor | float) -> Tensor:
        if self.options.sigma is None:
            return self.threat.step(self.x, x_adv, direction, length)
        # Eq. 17: sigma S^-1 psi(S^-1 n).
        step = self._root_power(-1, vectors.steepest(self._root_power(-1, vectors.unit(direction)), self.threat.norm))
        step = self.options.sigma * self.scale * step
        # Where eps is the tighter limit, a step sized by sigma would jump across the whole ball.
        overshoot = self.threat.size(torch.zeros_like(step), step).clamp_min(1)
        return length * step / vectors.per_row(overshoot, step)

    def _project(self, x_adv: Tensor) -> Tensor:
        x_adv = self.into_ball(x_adv)
        if self.options.sigma is None:
            return x_adv
        delta = x_adv - self.x
        size = vectors.length(self._root_power(1, torch.where(self.scale > 0, delta / self.scale, 0)), self.threat.norm)
        return self.threat.project(
            self.x, self.x + delta / vectors.per_row((size / self.options.sigma).clamp_min(1), delta)
        )

    def _root_power(self, exponent: float, v: Tensor) -> Tensor:
        """``S^exponent v``, with S the square root of the metric at the clean point."""
        if self.ball_metric is None:
            return v
        return self.ball_metric.power(exponent / 2, v.flatten(1)).view(v.shape).nan_to_num(0)
