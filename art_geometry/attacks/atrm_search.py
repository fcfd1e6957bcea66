"""ATRM on tensors: steepest ascent of the loss under a metric made from its curvature."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_geometry.adapter.capabilities import require_gradient, require_second_derivative
from art_geometry.adapter.network import Network
from art_geometry.adapter.options import require_choice, require_integer, require_number
from art_geometry.adapter.threats import non_negative, per_feature
from art_geometry.attacks.base import Found
from art_geometry.attacks.best_iterate import BestIterate
from art_geometry.geometry import ThreatModel, rows
from art_geometry.geometry.curvature import LossCurvature, Metric, bfgs_direction, bfgs_metric, hessian_metric
from art_geometry.geometry.simplex import one_hot

_STEPS_PER_CURVED_STEP = 5

Observer = Callable[[int, Tensor, Tensor], None]


@dataclass(frozen=True)
class ATRMOptions:
    """The options that `ATRMAttack` and `ATRMTrainer` share; the attack's docstring describes them."""

    eps_step: Any = None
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
        if self.eps_step is not None and not non_negative(self.eps_step, "eps_step").any():
            raise ValueError("eps_step must be positive, or None to derive it from eps.")
        require_integer("max_iter", self.max_iter)
        require_integer("num_random_init", self.num_random_init, 0)
        require_integer("lanczos_steps", self.lanczos_steps)
        require_choice("metric", self.metric, ("bfgs", "hessian", "euclidean"))
        require_number("damping", self.damping, positive=True)
        if self.sigma is not None:
            require_number("sigma", self.sigma, positive=True)
        if self.decay is not None:
            require_number("decay", self.decay)

    def check_network(self, network: Network) -> None:
        if self.metric == "euclidean":
            require_gradient(network)
        else:
            require_second_derivative(network, training=False, remedy="pass metric='euclidean'")

    def step_in_radii(self, network: Network, shape: tuple[int, ...], eps: Any) -> Tensor:
        """The step as a share of eps, shaped like a threat model's radius."""
        if self.eps_step is None:
            return network.tensor(np.full((1,) * len(shape), 1 if self.max_iter == 1 else 2.5 / self.max_iter))
        step, radius = per_feature(self.eps_step, "eps_step", shape), per_feature(eps, "eps", shape)
        share = step / np.where(radius > 0, radius, np.inf)
        if ((share * self.max_iter < 1 - 1e-6) & (radius > 0)).any():
            warnings.warn(
                f"{self.max_iter} steps of eps_step cannot reach eps, so the attack is weaker than eps suggests. "
                "Raise eps_step or max_iter, or leave eps_step=None.",
                stacklevel=4,
            )
        return network.tensor(share)


class ATRMSearch:
    """The search on one batch. `step` is in radii.

    The metric lives in the coordinates ``x / scale``, in which the threat model's ball is round and the input's
    range is about 1. Otherwise the identity inside the metric would make the attack depend on the input's units.
    """

    def __init__(
        self, network: Network, options: ATRMOptions, x: Tensor, labels: Tensor, threat: ThreatModel, step: Tensor
    ) -> None:
        self.network, self.options, self.x, self.labels, self.threat, self.step = (
            network,
            options,
            x,
            labels,
            threat,
            step,
        )
        self.sign = -1 if options.targeted else 1
        shape, unit = torch.broadcast_tensors(rows.rescaled(threat.radius), network.unit)
        stretch = rows.length(unit * (shape > 0)) / rows.length(shape).clamp_min(torch.finfo(x.dtype).tiny)
        self.scale = shape * rows.per_row(stretch, x)
        self.label_axes = one_hot(labels, network.nb_classes, x.dtype)
        self.rivals_only = self.label_axes.masked_fill(self.label_axes > 0, -torch.inf)
        self.direction_sum = torch.zeros_like(x)  # shows at the end whether any was non-finite, or all were zero
        self.into_ball = threat.projector(x)
        self.ball_metric = None
        if options.sigma is not None and options.metric != "euclidean":
            self.ball_metric = self._metric(LossCurvature(network.logits, x, labels, self.scale))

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
                best.offer(x, self.network(x))
        for _ in range(max(1, options.num_random_init)):
            start = self._start()
            # On the ball's surface the loss is highest where the plain gradient points outwards. Steps under another
            # metric settle elsewhere, so on their own they would be weaker than PGD.
            self._walk(start, options.max_iter, options.max_iter == 1, best, observer)
            if options.max_iter > 1 and options.metric != "euclidean" and options.sigma is None:
                self._walk(start, math.ceil(options.max_iter / _STEPS_PER_CURVED_STEP), True, best, None)
        return self._found(best.best())

    def _walk(self, x_adv: Tensor, steps: int, curved: bool, best: BestIterate, observer: Observer | None) -> None:
        """Covers the distance of `max_iter` steps in `steps`."""
        velocity, decay = torch.zeros_like(x_adv), self.options.decay
        length = self.step * (self.options.max_iter / steps)
        for iteration in range(steps):
            logits, direction = self._direction(x_adv, curved=curved)
            best.offer(x_adv, logits)
            if observer is not None:
                observer(iteration, x_adv, direction)
            if decay:
                direction = velocity = decay * velocity + rows.unit(direction, 1)
            x_adv = self._advance(x_adv, direction, length)
        with torch.no_grad():
            best.offer(x_adv, self.network(x_adv))

    def step_from(self, start: Tensor) -> Tensor:
        """One step from a noisy `start`, not projected back onto the eps-ball."""
        return start + self.step * self.threat.ascent(start, self._direction(start)[1])

    def _start(self) -> Tensor:
        return self._project(self.x + self.threat.sample(self.x)) if self.options.num_random_init else self.x

    def _advance(self, x_adv: Tensor, direction: Tensor, length: Tensor) -> Tensor:
        return self._project(x_adv + self._step(x_adv, direction, length))

    def _direction(self, x_adv: Tensor, *, curved: bool = True) -> tuple[Tensor, Tensor]:
        """The logits, and ``M^-1 n``; under `sigma` just n, since the ball's metric is fixed at the clean point."""
        if not curved or self.options.metric == "euclidean" or self.options.sigma is not None:
            logits, gradient = self.network.gradient(x_adv, self._slope)
            direction = gradient * self.scale
        else:
            curvature = LossCurvature(self.network.logits, x_adv, self.labels, self.scale)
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
        size = rows.length(self.direction_sum, torch.inf)
        return Found(x_adv, None, ~size.isfinite(), (size == 0) & (rows.length(self.threat.radius, torch.inf) > 0))

    def _metric(self, curvature: LossCurvature) -> Metric:
        if self.options.metric == "bfgs":
            return bfgs_metric(curvature)
        return hessian_metric(curvature, self.options.lanczos_steps, self.options.damping)

    def _step(self, x_adv: Tensor, direction: Tensor, length: Tensor) -> Tensor:
        if self.options.sigma is None:
            return self.threat.step(self.x, x_adv, direction, length)
        # Eq. 17: sigma S^-1 psi(S^-1 n).
        step = self._root_power(-1, rows.steepest(self._root_power(-1, rows.unit(direction)), self.threat.norm))
        step = self.options.sigma * self.scale * step
        # Where eps is the tighter limit, a step sized by sigma would jump across the whole ball.
        overshoot = self.threat.size(torch.zeros_like(step), step).clamp_min(1)
        return length * step / rows.per_row(overshoot, step)

    def _project(self, x_adv: Tensor) -> Tensor:
        x_adv = self.into_ball(x_adv)
        if self.options.sigma is None:
            return x_adv
        delta = x_adv - self.x
        size = rows.length(self._root_power(1, torch.where(self.scale > 0, delta / self.scale, 0)), self.threat.norm)
        return self.threat.project(
            self.x, self.x + delta / rows.per_row((size / self.options.sigma).clamp_min(1), delta)
        )

    def _root_power(self, exponent: float, v: Tensor) -> Tensor:
        """``S^exponent v``, with S the square root of the metric at the clean point."""
        if self.ball_metric is None:
            return v
        return self.ball_metric.power(exponent / 2, v.flatten(1)).view(v.shape).nan_to_num(0)
