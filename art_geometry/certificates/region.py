"""All inputs that a threat model in L-infinity allows around one point, in the form that a solver takes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constrained import STEP_TOLERANCE, constrained

_ROUNDINGS_OF_RADIUS, _ROUNDINGS_OF_INPUT = 16, 2  # more than `ThreatModel.contains` forgives


class Region(NamedTuple):
    """Every allowed input is within `blur` of ``origin + stride * t``, for some t from 0 to `length`.

    Attributes:
        whole: Where t is a whole number.
        groups: The columns of each category, in which the inputs add up to 1.
    """

    origin: np.ndarray
    stride: np.ndarray
    length: np.ndarray
    blur: np.ndarray
    whole: np.ndarray
    groups: list[np.ndarray]

    def point(self, t: np.ndarray) -> np.ndarray:
        return np.asarray(self.origin + self.stride * np.where(self.whole, t.round(), t).clip(0, self.length))

    def magnitudes(self) -> np.ndarray:
        return np.asarray(np.maximum(np.abs(self.origin), np.abs(self.point(self.length))) + self.blur)


def regions(threat: ThreatModel, x: Tensor) -> Iterator[Region]:
    """One for each row. It holds all that `threat.contains` accepts, with that method's allowance for rounding."""

    def flat(values: Tensor) -> np.ndarray:
        return values.expand_as(x).flatten(1).cpu().double().numpy()

    rules, epsilon = constrained(threat, x).rules, torch.finfo(x.dtype).eps
    centre, radius, step, grouped = flat(x), flat(threat.radius), flat(rules.step), flat(rules.grouped) > 0
    slack = (radius > 0) * epsilon * (_ROUNDINGS_OF_RADIUS * radius + _ROUNDINGS_OF_INPUT * np.abs(centre))
    low, high = (-np.inf, np.inf) if threat.box is None else map(flat, threat.box)
    low, high = np.where(grouped, np.maximum(low, 0), low), np.where(grouped, np.minimum(high, 1), high)
    down = flat(rules.falls) * (centre - low).clip(0, radius + slack)
    up = flat(rules.rises) * (high - centre).clip(0, radius + slack)

    whole = step > 0
    blur = (whole & (radius > 0)) * (STEP_TOLERANCE * step + slack)
    stride = np.where(whole, step, down + up)
    steps_down, steps_up = (np.floor((room + blur) / np.where(whole, step, 1)) for room in (down, up))
    origin = centre - np.where(whole, steps_down * step, down)
    length = np.where(whole, steps_down + steps_up, stride > 0)
    groups = [group.cpu().numpy() for group in rules.groups]
    for row in zip(origin, stride, length, blur, whole, strict=True):
        yield Region(*row, groups)  # type: ignore[call-arg]
