"""Projected gradient descent on the margins of chosen pairs."""

import math
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from art_geometry.geometry import vectors
from art_geometry.geometry.simplex import one_hot
from art_geometry.runtime.chunks import in_chunks
from art_geometry.search.model import SearchModel
from art_geometry.search.pairs import Pairs

# Broken points leave the batch this often. Each look is a read from the device.
STEPS_PER_LOOK = 4
_SHRINKING_SHARE = 0.75  # of the steps
_MOST_REDRAWN = 0.3
_CORNER_PUSH = 10


class Start(Enum):
    CLEAN = auto()
    RANDOM = auto()
    CORNER = auto()  # a random point, pushed out to the edge of the ball
    BEST = auto()
    NEAR_BEST = auto()  # the best point so far, with a random few of its features drawn again


class Descent(NamedTuple):
    """One run, with a step that falls from `stride` radii to nothing.

    Attributes:
        reach: The ball starts at this many radii and shrinks to one. Only points inside that count.
        sharpness: The soft gates' sharpness at the first step and the last, or None for true gradients.
        precise: Whether bfloat16 is ruled out.
    """

    steps: int
    start: Start = Start.CLEAN
    stride: float = 2.0
    momentum: float = 0.3
    reach: float = 1.0
    sharpness: tuple[float, float] | None = None
    precise: bool = False

    def stride_at(self, step: int) -> float:
        return self.stride * (1 + math.cos(math.pi * step / self.steps)) / 2

    def reach_after(self, step: int) -> float:
        return 1 + (self.reach - 1) * max(0.0, 1 - (step + 1) / (_SHRINKING_SHARE * self.steps))

    def sharpness_at(self, step: int) -> float | None:
        if self.sharpness is None:
            return None
        first, last = self.sharpness
        return first * (last / first) ** (step / max(1, self.steps - 1))

    def __call__(
        self, model: SearchModel, pairs: Pairs, rows: Tensor, rivals: Tensor, best: Tensor | None = None
    ) -> None:
        """Descends on each pair (row, rival). `best` holds each point's best example, if `pairs` has not seen it."""
        model = model.precise if self.precise else model

        def run(part: slice) -> None:
            active, targets = rows[part], rivals[part]
            x_adv = self._start(pairs, active, pairs.x_adv if best is None else best)
            velocity = torch.zeros_like(x_adv)
            for first in range(0, self.steps, STEPS_PER_LOOK):
                if first:
                    standing = pairs.standing(active).nonzero()[:, 0]
                    if not len(standing):
                        return
                    active, targets, x_adv, velocity = (each[standing] for each in (active, targets, x_adv, velocity))
                x_adv, velocity = self._advance(model, pairs, active, targets, x_adv, velocity, first)

        list(in_chunks(run, len(rows), model.chunk_size))

    def _start(self, pairs: Pairs, rows: Tensor, best: Tensor) -> Tensor:
        x, threat = pairs.points.x[rows], pairs.points.threat[rows]
        if self.start in (Start.CLEAN, Start.BEST):
            return x if self.start is Start.CLEAN else best[rows]
        drawn = x + threat.sample(x) * (_CORNER_PUSH if self.start is Start.CORNER else 1)
        if self.start is Start.NEAR_BEST:
            share = vectors.per_row(_MOST_REDRAWN * torch.rand_like(x.flatten(1)[:, 0]), x)
            drawn = torch.where(torch.rand_like(x) < share, drawn, best[rows])
        return threat.project(x, drawn)

    def _advance(
        self,
        model: SearchModel,
        pairs: Pairs,
        rows: Tensor,
        rivals: Tensor,
        x_adv: Tensor,
        velocity: Tensor,
        first: int,
    ) -> tuple[Tensor, Tensor]:
        """The steps from `first` to the next look."""
        x, strict, classes = pairs.points.x[rows], pairs.points.threat[rows], model.nb_classes
        # Rounding would swallow short steps, so the steps add up unrounded and only the model sees rounded points.
        threat = strict.relaxed()
        rounded = (lambda point: point) if threat is strict else strict.projector(x)
        slope = one_hot(rivals, classes, x.dtype) - one_hot(pairs.points.labels[rows], classes, x.dtype)
        project, last = threat.projector(x), min(first + STEPS_PER_LOOK, self.steps)
        visited, outputs, steepest = [], [], x.new_zeros(len(x))
        for step in range(first, last):
            point = rounded(x_adv)
            logits, gradient = model.gradient(point, lambda _: slope, sharpness=self.sharpness_at(step))
            if step == 0 or self.reach_after(step - 1) == 1:
                visited.append(point)
                outputs.append(logits)
            size = vectors.length(gradient, torch.inf)
            steepest += size
            velocity = (gradient / vectors.per_row(size, x)).nan_to_num_(0).add_(velocity, alpha=self.momentum)
            x_adv = x_adv + threat.step(x, x_adv, velocity * threat.radius, self.stride_at(step))
            reach = self.reach_after(step)
            x_adv = project(x_adv) if reach == 1 else threat.scaled(reach).project(x, x_adv)
        if last == self.steps:
            with torch.no_grad():
                visited.append(rounded(x_adv))
                outputs.append(model(visited[-1]))
        pairs.note(pairs.failed, rows, ~steepest.isfinite())
        pairs.note(pairs.sloped, rows, steepest != 0)
        if visited:
            pairs.record(model, rows, torch.stack(visited), torch.stack(outputs))
        return x_adv, velocity
