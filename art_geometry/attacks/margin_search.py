"""A budgeted search over (point, target class) pairs that spends its passes where a flip is nearest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from art_geometry.adapter.network import Network
from art_geometry.attacks.base import Found, input_gradient
from art_geometry.geometry import ThreatModel, rows
from art_geometry.geometry.simplex import logit_of, margin, without_class
from art_geometry.runtime.chunks import in_chunks

MOST_TARGETS = 9


class Round(NamedTuple):
    """Attack each point's best `targets` pairs for `steps`, if at most the share `within` of their margin is left.

    A round starts from each pair's best point so far, or from a random one. Its step starts at `stride` radii.
    """

    targets: int
    steps: int
    within: float = math.inf
    stride: float = 2.0
    random_start: bool = False


GLANCE = (Round(3, 5), Round(1, 15, 0.5))
SHORT = (Round(9, 4), Round(1, 16), Round(3, 20, 0.5, random_start=True))
LONG = (Round(2, 100, 0.25, random_start=True),)


class MarginSearch:
    """The search on one batch. It reads only signs and ratios of logits, so their scale does not matter.

    With `stop_at_flip` off it goes on past the boundary, for examples that transfer or that outlast a postprocessor.
    """

    def __init__(
        self, network: Network, x: Tensor, labels: Tensor, threat: ThreatModel, *, stop_at_flip: bool = True
    ) -> None:
        self.network, self.x, self.labels, self.threat, self.stop_at_flip = network, x, labels, threat, stop_at_flip
        with torch.no_grad():
            logits = network(x)
        rivals, self.targets = without_class(logits, labels).topk(min(MOST_TARGETS, logits.shape[1] - 1))
        # Margins count from each point's clean one. A flip must clear rounding, or predict might not confirm it.
        self.clean = (logit_of(logits, labels) - rivals[:, 0]).abs().clamp_min(torch.finfo(logits.dtype).tiny)
        self.slack = 64 * torch.finfo(logits.dtype).eps * logits.nan_to_num(0, 0, 0).abs().amax(1) / self.clean
        self.pair_margin = (logit_of(logits, labels)[:, None] - rivals) / self.clean[:, None]
        self.margin, self.x_adv = self.pair_margin[:, 0].clone(), x.clone()
        self.failed, self.flat = self.margin.isnan(), torch.ones_like(labels, dtype=torch.bool)

    def run(self, rounds: Sequence[Round]) -> Found:
        for plan in rounds:
            order = self.pair_margin.argsort(dim=1, stable=True)[:, : plan.targets]
            # One rank at a time, so that a point broken by its best target pays for no other.
            for slots in order.T:
                wanted = self._standing(slice(None)) & (logit_of(self.pair_margin, slots) <= plan.within)
                points = wanted.nonzero()[:, 0]
                for _ in in_chunks(
                    lambda part, points=points, slots=slots, plan=plan: self._climb(points[part], slots, plan),  # type: ignore[misc]
                    len(points),
                    self.network.rows_per_pass(),
                ):
                    pass
        return Found(self.x_adv, self.margin, self.failed, self.flat & (self.margin > 0))

    def _standing(self, points: Tensor | slice) -> Tensor:
        return (self.margin[points] > -self.slack[points]) | (not self.stop_at_flip)

    def _climb(self, points: Tensor, slots: Tensor, plan: Round) -> None:
        slots = slots[points]
        x, threat = self.x[points], self.threat[points]
        labels, targets = self.labels[points], self.targets[points, slots]
        x_adv = threat.project(x, x + threat.sample(x)) if plan.random_start else x
        previous = x_adv
        for step in range(plan.steps + 1):

            def gap(logits: Tensor, labels: Tensor = labels, targets: Tensor = targets) -> Tensor:
                return logit_of(logits, targets) - logit_of(logits, labels)

            if step == plan.steps:
                with torch.no_grad():
                    logits = self.network(x_adv)
            else:
                logits, gradient = input_gradient(self.network, x_adv, gap)
            self._record(points, slots, x_adv, margin(logits, labels), -gap(logits))
            if step == plan.steps:
                return
            size = rows.length(gradient, torch.inf)
            self.failed[points] |= ~size.isfinite()
            self.flat[points] &= size == 0
            stride = plan.stride * (1 + math.cos(math.pi * step / plan.steps)) / 2
            ahead = threat.project(
                x, x_adv + stride * threat.ascent(x_adv, rows.rescaled(gradient.nan_to_num(0)) * threat.radius)
            )
            if step:
                ahead = threat.project(x, x_adv + 0.75 * (ahead - x_adv) + 0.25 * (x_adv - previous))
            previous, x_adv = x_adv, ahead
            standing = self._standing(points)
            if not standing.all():
                if not standing.any():
                    return
                points, slots, x, labels, targets, x_adv, previous = (
                    value[standing] for value in (points, slots, x, labels, targets, x_adv, previous)
                )
                threat = threat[standing]

    def _record(self, points: Tensor, slots: Tensor, x_adv: Tensor, margins: Tensor, pair_margins: Tensor) -> None:
        clean = self.clean[points]
        margins, best = margins / clean, self.margin[points]
        self.failed[points] |= margins.isnan()
        self.pair_margin[points, slots] = self.pair_margin[points, slots].fmin(pair_margins / clean)
        self.x_adv[points] = torch.where(rows.per_row(margins < best, x_adv), x_adv, self.x_adv[points])
        self.margin[points] = best.fmin(margins)
