"""What an attacker may do to an input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from art_geometry.geometry import vectors

_REFILLS = 2
_HIGHEST_SAFE_POWER = 4


@dataclass(frozen=True)
class ThreatModel:
    """The points x' with ``|(x' - x) / radius|_norm <= 1`` and ``low <= x' <= high``.

    Attributes:
        norm: Any p >= 1, or infinity.
        radius: eps times the mask. It has as many axes as the inputs, the first of length 1 or n. A feature of
            radius zero never moves.
        box: The bounds (low, high), each broadcasting against one input, or None.
    """

    norm: float
    radius: Tensor
    box: tuple[Tensor, Tensor] | None = None

    def __getitem__(self, index: slice | Tensor) -> Self:
        """The threat model of some rows."""
        return self if len(self.radius) == 1 else replace(self, radius=self.radius[index])

    @property
    def movable(self) -> Tensor:
        """Whether each row may change at all."""
        return self.radius.flatten(1).any(1)

    def relaxed(self) -> ThreatModel:
        """The set in which short steps can move. It is this one, unless features have to be rounded."""
        return self

    def scaled(self, factor: float | Tensor) -> ThreatModel:
        return replace(self, radius=self.radius * factor)

    def clip(self, x: Tensor) -> Tensor:
        return x if self.box is None else x.clamp(*self.box)

    def size(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Each perturbation's length, in radii."""
        return vectors.length(torch.where(x_adv == x, 0, (x_adv - x) / self.radius), self.norm)

    def contains(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Whether each row is allowed, to within the rounding of its own values."""
        slack = torch.finfo(x.dtype).eps * (x.abs() + self.radius) * (self.radius > 0)
        beyond_rounding = ((x_adv - x).abs() - slack).clamp_min(0)
        in_ball = self.size(torch.zeros_like(x), beyond_rounding) <= 1 + 8 * torch.finfo(x.dtype).eps
        return in_ball & ((self.clip(x_adv) == x_adv) | (x_adv == x)).flatten(1).all(1)

    def ascent(self, x_adv: Tensor, direction: Tensor) -> Tensor:
        """The step of one radius from `x_adv` that gains most along `direction`, a gradient in ``x / radius``."""
        if self.box is None or self.norm == torch.inf:
            return self.radius * vectors.steepest(direction, self.norm)
        low, high = self.box
        if self.norm == 1:
            room = torch.where(direction > 0, high - x_adv, x_adv - low).clamp_min(0)
            return self.radius * _fill_greedily(direction, self._in_radii(room))
        return self.radius * vectors.steepest(self._free_part(x_adv, direction), self.norm)

    def step(self, x: Tensor, x_adv: Tensor, direction: Tensor, length: Tensor | float) -> Tensor:
        """One of several steps from `x_adv`, of `length` radii."""
        if self.norm == torch.inf:
            return direction.sign().mul_(length * self.radius)
        if self.norm == 2 and self.box is not None:
            # Features at a bound take none of the step's length, but keep pushing: else projection would pull them off.
            free = self._free_part(x_adv, direction := vectors.rescaled(direction))
            size = vectors.per_row(vectors.length(free), x)
            pushing = torch.where(x_adv == x, free, direction)
            return length * self.radius * torch.where(size > 0, pushing / size, 0).clamp(-1, 1)
        if self.norm != 1:
            return length * self.ascent(x_adv, direction)
        # L1 ascent would move a single feature and then lose it to the projection, so head for the best corner.
        corner = x + self.ascent(x, direction)
        distance = vectors.per_row(self.size(x_adv, corner), x).clamp_min(torch.finfo(x.dtype).tiny)
        return (corner - x_adv) * (length / distance).clamp_max(1)

    def project(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """An allowed point near `x_adv`, which is returned as it is, to rounding, if it is allowed."""
        if self.norm == torch.inf:
            return self.projector(x)(x_adv)
        # An input that rounding has left just outside the box must not move where its radius is zero.
        return torch.where(self.radius > 0, self._into_round_ball(x, x_adv), x)

    def _into_round_ball(self, x: Tensor, x_adv: Tensor) -> Tensor:
        wanted = self._in_radii(x_adv - x)
        boxed = wanted if self.box is None else self._in_radii(self.clip(x_adv) - x)
        if self.norm == 1:
            return self.clip(x + self.radius * _shrink_to_l1_ball(boxed))
        if self.box is None or self.norm > _HIGHEST_SAFE_POWER:
            inside = vectors.per_row(vectors.length(boxed, self.norm) <= 1, x)
            return self.clip(x + self.radius * torch.where(inside, boxed, vectors.unit(boxed, self.norm)))
        return self.clip(x + self.radius * wanted * self._shrinkage(wanted.abs(), boxed.abs()))

    def projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """`project` for many points around the same `x`."""
        if self.norm != torch.inf:
            return partial(self.project, x)
        low, high = (torch.where(self.radius > 0, self.clip(x + sign * self.radius), x) for sign in (-1, 1))
        return lambda x_adv: x_adv.clamp(low, high)

    def sample(self, x: Tensor) -> Tensor:
        """A random perturbation: uniform in the L-infinity ball, of length one radius in any other."""
        if self.norm == torch.inf:
            return self.radius * torch.empty_like(x).uniform_(-1, 1)
        return self.radius * vectors.unit(torch.randn_like(x) * (self.radius > 0), self.norm)

    def _free_part(self, x_adv: Tensor, direction: Tensor) -> Tensor:
        """Pushing against an active bound would waste a part of a step's length."""
        assert self.box is not None
        return direction * torch.where(direction > 0, x_adv < self.box[1], x_adv > self.box[0])

    def _in_radii(self, delta: Tensor) -> Tensor:
        return delta * torch.where(self.radius > 0, 1 / self.radius, 0)

    def _shrinkage(self, wanted: Tensor, room: Tensor) -> Tensor:
        """The factor t <= 1 at which ``min(t wanted, room)`` has length 1, approached from below.

        Shrinking to the ball and then clipping would leave unused whatever the box cuts off.
        """
        tiny = torch.finfo(wanted.dtype).tiny
        wanted_power, room_power = (wanted**self.norm).flatten(1), (room**self.norm).flatten(1)
        factor = 1 / wanted_power.sum(1, keepdim=True).clamp_min(1)
        for _ in range(_REFILLS):
            reached = factor * wanted_power
            unused = 1 - torch.minimum(reached, room_power).sum(1, keepdim=True)
            slope = (wanted_power * (reached < room_power)).sum(1, keepdim=True)
            factor = (factor + unused.clamp_min(0) / slope.clamp_min(tiny)).clamp_max(1)
        return vectors.per_row(factor ** (1 / self.norm), wanted)


def _fill_greedily(direction: Tensor, room: Tensor) -> Tensor:
    """Spends an L1 length of 1 on the steepest features, each up to its `room`."""
    order = direction.flatten(1).abs().argsort(dim=1, descending=True)
    spent = room.flatten(1).gather(1, order).clamp_max(1).cumsum(1).clamp_max(1)
    shares = spent.diff(dim=1, prepend=torch.zeros_like(spent[:, :1]))
    return direction.sign() * torch.zeros_like(shares).scatter(1, order, shares).view(direction.shape)


def _shrink_to_l1_ball(v: Tensor) -> Tensor:
    """The Euclidean projection onto the unit L1 ball, by soft thresholding."""
    excess = v.flatten(1).abs().sort(descending=True).values.cumsum(1) - 1
    threshold = (excess / torch.arange(1, excess.shape[1] + 1, device=v.device)).amax(1).clamp_min(0)
    v = v.sign() * (v.abs() - vectors.per_row(threshold, v)).clamp_min(0)
    return v / vectors.per_row(vectors.length(v, 1).clamp_min(1), v)
