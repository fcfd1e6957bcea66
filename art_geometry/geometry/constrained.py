"""A threat model with one-way, whole-step and one-hot features."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from art_geometry.geometry import vectors
from art_geometry.geometry.threat import ThreatModel

STEP_TOLERANCE = 1e-3  # the share of a step by which rounding may leave a value off its grid
_ROUNDING_HALVINGS = 5


@dataclass(frozen=True)
class Rules:
    """`Constraints` as tensors, each shaped like one input.

    Attributes:
        rises: Whether each feature may rise.
        falls: Whether it may fall.
        step: Its changes are multiples of this, or of any size where it is zero.
        groups: The columns of each category.
    """

    rises: Tensor
    falls: Tensor
    step: Tensor
    groups: tuple[Tensor, ...]

    @cached_property
    def grouped(self) -> Tensor:
        flags = torch.zeros_like(self.rises)
        for group in self.groups:
            flags[group] = True
        return flags


@dataclass(frozen=True)
class ConstrainedThreat(ThreatModel):
    """The points of a `ThreatModel` that also obey `rules`. `project` always returns such a point.

    Rounding swallows short steps. A search that takes them runs on `relaxed()`, and projects once at its end.
    """

    rules: Rules = field(kw_only=True)
    rounds: bool = field(default=True, kw_only=True)

    def relaxed(self) -> ConstrainedThreat:
        return replace(self, rounds=False)

    def room(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """How far each feature can fall and rise, if no other one moves."""
        rules, rounding = self.rules, 1 + 4 * torch.finfo(x.dtype).eps
        low, high = (-torch.inf, torch.inf) if self.box is None else self.box
        rooms = []
        for allowed, to_box, to_category in ((rules.falls, x - low, x), (rules.rises, high - x, 1 - x)):
            to_bound = torch.where(rules.grouped, to_box.minimum(to_category), to_box).clamp_min(0)
            steps = (to_bound / rules.step + STEP_TOLERANCE).minimum(rounding * self.radius / rules.step).floor()
            rooms.append(allowed * torch.where(rules.step > 0, steps * rules.step, to_bound.minimum(self.radius)))
        down, up = rooms
        for group in rules.groups:  # a switch needs one column to fall and another to rise
            can_switch = down[:, group].any(1, keepdim=True) & up[:, group].any(1, keepdim=True)
            down[:, group], up[:, group] = down[:, group] * can_switch, up[:, group] * can_switch
        return down, up

    def contains(self, x: Tensor, x_adv: Tensor) -> Tensor:
        rules, delta = self.rules, x_adv - x
        steps = delta / rules.step
        on_grid = (rules.step == 0) | ((steps - steps.round()).abs() <= STEP_TOLERANCE)
        valid = (on_grid & (rules.rises | (delta <= 0)) & (rules.falls | (delta >= 0))).flatten(1).all(1)
        for group in rules.groups:
            valid &= (x_adv[:, group].sum(1) == 1) & (x_adv[:, group].amin(1) >= 0)
        return valid & super().contains(x, x_adv)

    def ascent(self, x_adv: Tensor, direction: Tensor) -> Tensor:
        return self._around(x_adv).ascent(x_adv, self._towards_best_category(x_adv, direction))

    def step(self, x: Tensor, x_adv: Tensor, direction: Tensor, length: Tensor | float) -> Tensor:
        return self._around(x).step(x, x_adv, self._towards_best_category(x, direction), length)

    def project(self, x: Tensor, x_adv: Tensor) -> Tensor:
        return self.projector(x)(x_adv)

    def projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        around = self._around(x)
        return partial(self._nearest_valid, around, x) if self.rounds else around.projector(x)

    def _around(self, x: Tensor) -> ThreatModel:
        """A plain threat model whose box, one per row, holds all that the rules allow from `x`."""
        down, up = self.room(x)
        low, high = (torch.where(room > 0, self.clip(x + sign * room), x) for sign, room in ((-1, down), (1, up)))
        return ThreatModel(self.norm, self.radius, (low, high))

    def _towards_best_category(self, x: Tensor, direction: Tensor) -> Tensor:
        """Only the differences within a category count: its best column should rise, and the others fall."""
        if not self.rules.groups:
            return direction
        direction, radius, reachable = direction.clone(), self.radius.expand_as(x), x + self.room(x)[1] > 0
        for group in self.rules.groups:
            gain = (direction[:, group] / radius[:, group]).nan_to_num(0).masked_fill(~reachable[:, group], -torch.inf)
            midway = gain.topk(2).values.mean(1, keepdim=True)
            direction[:, group] = (gain - midway).nan_to_num(nan=0, posinf=0, neginf=0) * radius[:, group]
        return direction

    def _nearest_valid(self, around: ThreatModel, x: Tensor, x_adv: Tensor) -> Tensor:
        start = self._switched(x, around.clip(x_adv))
        rest = around.scaled(~self.rules.grouped) if self.rules.groups else around
        if self.rules.groups and self.norm != torch.inf:
            left = (1 - self.size(x, start) ** self.norm).clamp_min(0) ** (1 / self.norm)
            rest = rest.scaled(vectors.per_row(left, x))
        delta = rest.project(x, x_adv) - x

        def rounded(offset: Tensor | float) -> Tensor:
            steps = (delta.abs() / self.rules.step + offset).floor()
            whole = delta.sign() * steps * self.rules.step
            return around.clip(start + torch.where(self.rules.step > 0, whole, delta))

        nearest = rounded(0.5)
        if self.norm == torch.inf:
            return nearest
        # Rounding to the nearest step can leave a round ball, and rounding towards x cannot.
        offset = torch.zeros_like(vectors.per_row(x.flatten(1)[:, 0], x))
        for halving in range(_ROUNDING_HALVINGS):
            tried = offset + 0.25 / 2**halving
            offset = torch.where(vectors.per_row(self.size(x, rounded(tried)) <= 1, x), tried, offset)
        return torch.where(vectors.per_row(super().contains(x, nearest), x), nearest, rounded(offset))

    def _switched(self, x: Tensor, wanted: Tensor) -> Tensor:
        """`x` with the categories that `wanted` leans to, for as long as they fit in the ball."""
        result = x
        for group in self.rules.groups:
            reachable = (wanted[:, group] > 0) | (x[:, group] > 0)
            choice = (wanted[:, group] + reachable).argmax(1, keepdim=True)
            tried = result.clone()
            tried[:, group] = torch.zeros_like(x[:, group]).scatter(1, choice, 1)
            result = torch.where(super().contains(x, tried)[:, None], tried, result)
        return result


def constrained(threat: ThreatModel, x: Tensor) -> ConstrainedThreat:
    """`threat` itself, or the same one with rules that allow everything."""
    if isinstance(threat, ConstrainedThreat):
        return threat
    always = torch.ones_like(x[0], dtype=torch.bool)
    rules = Rules(rises=always, falls=always, step=torch.zeros_like(x[0]), groups=())
    return ConstrainedThreat(threat.norm, threat.radius, threat.box, rules=rules)
