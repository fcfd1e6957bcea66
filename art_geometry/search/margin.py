"""A budgeted search over (point, target class) pairs that spends its passes where a flip is nearest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from art_geometry.geometry import vectors
from art_geometry.geometry.simplex import logit_of, margin, one_hot, without_class
from art_geometry.runtime.chunks import in_chunks
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points

MOST_TARGETS = 9
_MOMENTUM = 0.4
# Broken points leave the batch this often. Each look is a synchronization.
_STEPS_PER_CHECK = 4
_MOST_REPEATS, _LEAST_DOUBT = 3, 0.08


class Round(NamedTuple):
    """Attack each point's best `targets` pairs for `steps`, if at most the share `within` of their margin is left.

    It starts from the "clean" input, a "random" point or the "best" so far, with a step that falls from `stride` radii.
    With `any_pair`, the margin that counts is that of the point's best pair. The ball starts at `reach` radii and
    shrinks to one, and only points inside that count.
    """

    targets: int
    steps: int
    within: float = math.inf
    stride: float = 2.0
    start: str = "clean"
    any_pair: bool = False
    reach: float = 1.0
    precise: bool = False


# One step on every pair is the linearization's guess, and ranks the targets far better than their logits do.
_RANKING = (Round(targets=9, steps=1, stride=1), Round(targets=1, steps=8))
GLANCE = (*_RANKING, Round(targets=1, steps=24, within=0.3, any_pair=True, reach=3))
# Closing in from outside finds the pockets in which one-step training hides its errors from searches inside the ball.
SHORT = (
    *_RANKING,
    Round(targets=3, steps=4, within=0.4),
    Round(targets=1, steps=40, within=0.75, any_pair=True, reach=3),
    Round(targets=2, steps=24, within=0.3, stride=1.5, any_pair=True, reach=2),
)
_POLISH = (
    Round(targets=1, steps=40, within=0.03, start="random"),
    Round(targets=1, steps=16, within=0.02, stride=0.3, start="best", precise=True),
)
LONG = (Round(targets=4, steps=24, within=0.5, start="random", any_pair=True), *_POLISH)
SECOND_LOOK = (_RANKING[0], Round(targets=4, steps=24, start="random"), *_POLISH)


class MarginSearch:
    """The search on one batch. It reads only signs and ratios of logits, so their scale does not matter.

    With `stop_at_flip` off it goes on past the boundary, for examples that transfer or that outlast a postprocessor.
    """

    def __init__(self, model: SearchModel, points: Points, *, stop_at_flip: bool = True) -> None:
        x, labels = points.x, points.labels
        self.model, self.x, self.labels, self.threat = model, x, labels, points.threat
        with torch.no_grad():
            logits = model.precise(x)
        rivals, self.targets = without_class(logits, labels).topk(min(MOST_TARGETS, logits.shape[1] - 1))
        # Margins count from each point's clean one. A flip must clear rounding, or predict might not confirm it.
        self.clean = (logit_of(logits, labels) - rivals[:, 0]).abs().clamp_min(torch.finfo(logits.dtype).tiny)
        rounding = model.uncertainty(logits) / self.clean
        self.floor = -rounding if stop_at_flip else torch.full_like(rounding, -torch.inf)
        self.pair_margin = (logit_of(logits, labels)[:, None] - rivals) / self.clean[:, None]
        self.margin, self.x_adv = self.pair_margin[:, 0].clone(), x.clone()
        self.failed, self.flat = self.margin.isnan(), torch.ones_like(labels, dtype=torch.bool)

    def run(self, rounds: Sequence[Round]) -> Found:
        for plan in rounds:
            # One rank at a time, so that a point broken by its best target pays for no other.
            for slots in self.pair_margin.argsort(dim=1, stable=True)[:, : plan.targets].T:
                left = self.margin if plan.any_pair else logit_of(self.pair_margin, slots)
                wanted = (self.margin > self.floor) & (left <= plan.within)
                self._attack(wanted.nonzero()[:, 0], slots, plan)
        return Found(self.x_adv, self.margin, self.failed, self.flat & (self.margin > 0))

    def restart_until_settled(self, earlier: Tensor) -> Found:
        """Restarts, and more of them while they break points. `earlier` holds the margins that a first search left.

        A point that falls shows that the first search ranked its targets badly, or that the model is rough. Survivors
        that are about as near then try every target.
        """
        found = self.run(SECOND_LOOK)
        for repeat in range(_MOST_REPEATS):
            fallen = (self.margin <= 0) & (earlier > 0)
            if not fallen.any():
                break
            within, earlier = max(_LEAST_DOUBT, 1.5 * float(earlier[fallen].max())), earlier.fmin(self.margin)
            every_target = [] if repeat else [Round(targets=MOST_TARGETS, steps=10, within=within, any_pair=True)]
            found = self.run(
                [*every_target, Round(targets=3, steps=24, within=within, start="random", any_pair=True), *_POLISH]
            )
        return found

    def _attack(self, points: Tensor, slots: Tensor, plan: Round) -> None:
        def climb(part: slice) -> None:
            active = points[part]
            x, threat = self.x[active], self.threat[active]
            start = {"clean": x, "best": self.x_adv[active]}.get(plan.start)
            x_adv, velocity = threat.project(x, x + threat.sample(x)) if start is None else start, torch.zeros_like(x)
            for first in range(0, plan.steps, _STEPS_PER_CHECK):
                steps = range(first, min(first + _STEPS_PER_CHECK, plan.steps))
                x_adv, velocity = self._climb(active, slots[active], x_adv, velocity, plan, steps)
                standing = (self.margin[active] > self.floor[active]).nonzero()[:, 0]
                if not len(standing):
                    return
                active, x_adv, velocity = active[standing], x_adv[standing], velocity[standing]

        list(in_chunks(climb, len(points), self.model.chunk_size))

    def _climb(
        self, points: Tensor, slots: Tensor, x_adv: Tensor, velocity: Tensor, plan: Round, steps: range
    ) -> tuple[Tensor, Tensor]:
        x, threat = self.x[points], self.threat[points]
        labels, targets = self.labels[points], self.targets[points, slots]

        classes, project = self.model.nb_classes, threat.projector(x)
        slope = one_hot(targets, classes, x.dtype) - one_hot(labels, classes, x.dtype)
        model, visited, outputs, sizes = self.model.precise if plan.precise else self.model, [], [], []
        for step in steps:
            logits, gradient = model.gradient(x_adv, lambda _: slope)
            size = vectors.length(gradient, torch.inf)
            if _reach(plan, step - 1) == 1:
                visited.append(x_adv)
                outputs.append(logits)
                sizes.append(size)
            direction = (gradient / vectors.per_row(size, x)).nan_to_num(0)
            velocity = direction.add_(velocity, alpha=_MOMENTUM)
            stride = plan.stride * (1 + math.cos(math.pi * step / plan.steps)) / 2
            x_adv = x_adv + threat.step(x, x_adv, velocity * threat.radius, stride)
            x_adv = project(x_adv) if (reach := _reach(plan, step)) == 1 else threat.scaled(reach).project(x, x_adv)
        if steps.stop == plan.steps:
            with torch.no_grad():
                visited.append(x_adv)
                outputs.append(model(x_adv))
        if visited:
            self._record(points, slots, torch.stack(visited), torch.stack(outputs), torch.stack(sizes))
        return x_adv, velocity

    def _record(self, points: Tensor, slots: Tensor, visited: Tensor, logits: Tensor, sizes: Tensor) -> None:
        """The last three arguments have a leading axis of steps."""
        logits, clean = logits.flatten(0, 1), self.clean[points]
        labels, targets = (part.repeat(len(visited)) for part in (self.labels[points], self.targets[points, slots]))
        margins = margin(logits, labels).view(len(visited), -1) / clean
        gaps = (logit_of(logits, labels) - logit_of(logits, targets)).view(len(visited), -1) / clean
        self.failed[points] |= margins.isnan().any(0) | ~sizes.isfinite().all(0)
        self.flat[points] &= (sizes == 0).all(0)
        self.pair_margin[points, slots] = self.pair_margin[points, slots].fmin(gaps.amin(0))
        least, step = margins.nan_to_num(torch.inf).min(0)
        best = visited[step, torch.arange(len(points), device=points.device)]
        self.x_adv[points] = torch.where(vectors.per_row(least < self.margin[points], best), best, self.x_adv[points])
        self.margin[points] = self.margin[points].fmin(least)


def _reach(plan: Round, step: int) -> float:
    """The ball's size after `step`, which falls from `plan.reach` to 1 over the first three quarters of a round."""
    return 1 + (plan.reach - 1) * max(0.0, 1 - (step + 1) / (0.75 * plan.steps))
