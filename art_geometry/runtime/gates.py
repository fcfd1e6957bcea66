"""Gates: ReLU and its kin, whose derivative is a step in the pre-activation.

A step shows nothing of a gate that is about to open or close. Softening it changes derivatives, and never a value.
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from art_geometry.runtime.interception import Rules

aten = torch.ops.aten


class Gate(NamedTuple):
    """A function of slope 1 between `low` and `high`, and of slope `leak` outside. None is no bound."""

    low: float | None = 0.0
    high: float | None = None
    leak: float = 0.0

    def __call__(self, a: Tensor, *, inplace: bool = False) -> Tensor:
        if self.leak:
            return F.leaky_relu(a, self.leak, inplace)
        return a.clamp_(self.low, self.high) if inplace else a.clamp(self.low, self.high)

    def soft_slope(self, a: Tensor, steepness: Tensor | float) -> Tensor:
        """The slope at `a`, with ``sigmoid(steepness * distance)`` in place of each step."""
        opening = 1.0 if self.low is None else ((a - self.low if self.low else a) * steepness).sigmoid()
        if self.high is not None:
            opening = opening * ((self.high - a) * steepness).sigmoid()
        assert isinstance(opening, Tensor)
        return self.leak + (1 - self.leak) * opening if self.leak else opening


# Takes the pre-activation, the gate and whether it works in place. Returns the gate's value, with other derivatives.
type Soften = Callable[[Tensor, Gate, bool], Tensor]


def gate_rules(soften: Soften) -> Rules:
    """Sends every gate whose input needs a gradient to `soften`."""

    def rule(parse: Callable[..., Gate | None], inplace: bool, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        differentiated = args and args[0].requires_grad and torch.is_grad_enabled() and "out" not in kwargs
        gate = parse(*args[1:], **kwargs) if differentiated else None
        return proceed(*args, **kwargs) if gate is None else soften(args[0], gate, kwargs.get("inplace", inplace))

    return {
        function: partial(rule, parse, function.__name__.split(".")[0].endswith("_"))
        for parse, functions in _FORMS.items()
        for function in functions
    }


def _relu(inplace: bool = False) -> Gate:
    return Gate()


def _relu6(inplace: bool = False) -> Gate:
    return Gate(high=6.0)


def _leaky_relu(negative_slope: float = 0.01, inplace: bool = False) -> Gate:
    return Gate(leak=negative_slope)


def _hardtanh(min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Gate:
    return Gate(min_val, max_val)


def _clamp(min: Any = None, max: Any = None) -> Gate | None:
    return Gate(min, max) if isinstance(min, Real | None) and isinstance(max, Real | None) else None  # type: ignore[arg-type]


def _threshold(threshold: float, value: float, inplace: bool = False) -> Gate | None:
    return Gate(low=value) if threshold == value else None


_CLAMPS = ("clamp", "clamp_", "clip", "clip_", "clamp_min", "clamp_min_")
_FORMS: dict[Callable[..., Gate | None], tuple[Any, ...]] = {
    _relu: (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_, aten.relu.default, aten.relu_.default),
    _relu6: (F.relu6,),
    _leaky_relu: (F.leaky_relu, F.leaky_relu_, aten.leaky_relu.default, aten.leaky_relu_.default),
    _hardtanh: (F.hardtanh, F.hardtanh_, aten.hardtanh.default, aten.hardtanh_.default),
    _clamp: tuple(getattr(owner, name) for owner in (torch, Tensor) for name in _CLAMPS),
    _threshold: (F.threshold, torch.threshold, torch.threshold_),
}
