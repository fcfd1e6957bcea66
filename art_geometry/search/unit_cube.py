"""The classifier as pyautoattack expects it: float32, channels first, in [0, 1], with one scalar eps."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from art_geometry.geometry import ThreatModel, vectors
from art_geometry.geometry.images import ImageAxes
from art_geometry.search.model import SearchModel

_LEAST_SIDE = 5  # L2 Square divides by height // 5


def has_scalar_range(threat: ThreatModel) -> bool:
    """Whether the box maps onto [0, 1] exactly."""
    return threat.box is not None and all(bound.isfinite().all() and bound.min() == bound.max() for bound in threat.box)


class UnitCube:
    """One batch's view. Any box other than a scalar range lies inside a wider one, and is enforced in the model.

    With `padded`, inputs become images large enough for Square, whose windows never reach the last row or column.
    """

    def __init__(self, model: SearchModel, x: Tensor, threat: ThreatModel, *, padded: bool) -> None:
        self._model, self._x, self._threat = model, x, threat
        self._axes = ImageAxes(x.shape[1:])
        eps, self._exact = float(threat.radius.max()), has_scalar_range(threat)
        if threat.box is not None and self._exact:
            self._low, self._width = threat.box[0].min(), float(threat.box[1].max() - threat.box[0].min())
        else:
            self._low = x.amin(0) - 2 * eps
            self._width = float((x.amax(0) - self._low).max()) + 2 * eps
        self._identity = self._exact and self._width == 1 and float(self._low) == 0
        self.eps = eps / self._width
        self._padded = padded and (x.ndim == 2 or min(self._axes.sides) < _LEAST_SIDE)
        same_shape = x.ndim == 4 and not (self._padded or self._axes.channels_last)
        self._as_given = self._identity and same_shape and x.dtype == torch.float32
        self.failed = torch.zeros(len(x), dtype=torch.bool, device=x.device)

    def encode(self, x: Tensor) -> Tensor:
        image = self._axes.to_image((x - self._low) / self._width).float().clamp(0, 1)
        if self._padded:
            if x.ndim == 2:
                side = math.isqrt(x.shape[1] - 1) + 1
                image = F.pad(image.flatten(1), (0, side**2 - x.shape[1]), value=0.5).view(-1, 1, side, side)
            self._unpadded = height, width = image.shape[2:]
            image = F.pad(image, (0, max(1, _LEAST_SIDE - width), 0, max(1, _LEAST_SIDE - height)), value=0.5)
        return image.contiguous()

    def decode(self, image: Tensor) -> Tensor:
        if self._padded:
            image = image[:, :, : self._unpadded[0], : self._unpadded[1]].flatten(1)[:, : self._x[0].numel()]
        x = self._axes.from_image(image).to(self._x.dtype)
        if self._identity:
            return x
        x = x * self._width + self._low
        # The clip passes gradients through, so that a feature which has left the box can come back.
        return x if self._exact else self._threat.clip(x.detach()) + (x - x.detach())

    def __call__(self, image: Tensor) -> Tensor:
        x = image if self._as_given else self.decode(image)
        if x.requires_grad:
            x = x.view_as(x)
            x.register_hook(partial(self._finite, x.detach()))
        logits = self._model(x)
        if x.requires_grad and not self._model.trial.differentiable:
            logits = logits + 0 * x.flatten(1).sum(1, keepdim=True)
        return self._finite(x, logits).float()

    def _finite(self, x: Tensor, values: Tensor) -> Tensor:
        """pyautoattack would count a NaN as a class, and its attacks drop rows as they go: find whose it is."""
        if math.isfinite(values.detach().sum()):
            return values
        for point in x.detach()[~vectors.length(values, torch.inf).isfinite()]:
            self.failed |= self._threat.size(self._x, point.expand_as(self._x)) <= 1.001
        return values.nan_to_num(0, 1e30, -1e30)
