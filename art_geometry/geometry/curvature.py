"""ATRM's metrics: the curvature of each sample's cross-entropy in the input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from art_geometry.geometry import vectors
from art_geometry.geometry.jacobians import Linearization, Model
from art_geometry.geometry.simplex import error_log_odds
from art_geometry.runtime.modes import without_autocast


class LossCurvature:
    """The unit gradient and the Hessian of each row's cross-entropy, in the flat coordinates ``x / scale``.

    With r the error's log-odds and w = sigmoid(r), the gradient is ``w grad r`` and the Hessian is
    ``w (hess r + (1 - w) grad r grad r^T)``. The factor w, which underflows on confident rows, is kept apart.
    """

    def __init__(self, at: Linearization, labels: Tensor, scale: Tensor | float = 1.0) -> None:
        self._at, self._scale = at, scale
        with torch.enable_grad():
            log_odds = error_log_odds(self._at.logits, labels)
            self._gradient = self._at.gradient(log_odds, torch.ones_like(log_odds), graph=True)
        self.logits = self._at.logits.detach()
        self.weight, self._complement = log_odds.detach().sigmoid(), (-log_odds.detach()).sigmoid()
        self.gradient = (self._gradient.detach() * scale).flatten(1)
        self.normal = vectors.unit(self.gradient)

    def times(self, v: Tensor) -> Tensor:
        """``H v / w``."""
        second = self._at.gradient(self._gradient, v.view(self._gradient.shape) * self._scale) * self._scale
        return second.flatten(1) + (self._complement * vectors.dot(self.gradient, v))[:, None] * self.gradient


def hessian_vector_product(f: Model, x: Tensor, labels: Tensor, v: Tensor) -> Tensor:
    """``H v`` for each row, where H is the input Hessian of that row's own cross-entropy. `v` is shaped like `x`."""
    at = Linearization(f, x.detach())
    with without_autocast(x.device.type):
        curvature = LossCurvature(at, labels)
        return (curvature.weight[:, None] * curvature.times(v.reshape(len(x), -1))).view(x.shape)


@dataclass(frozen=True)
class Metric:
    """A matrix per row with `values` (n, k) on the orthonormal `basis` (n, k, d), and `rest` (n,) off it."""

    basis: Tensor
    values: Tensor
    rest: Tensor

    def power(self, exponent: float, v: Tensor) -> Tensor:
        """``M^exponent v``."""
        along = self.basis @ v[..., None]
        off = v - (along * self.basis).sum(1)
        return (self.values[..., None] ** exponent * along * self.basis).sum(1) + self.rest[:, None] ** exponent * off


def bfgs_direction(curvature: LossCurvature) -> Tensor:
    """``M^-1 n`` for `bfgs_metric`, up to length: Algorithm 2 in the limit of a small finite difference."""
    h, b = _secant(curvature)
    return (1 + vectors.dot(h, h) / b)[:, None] * curvature.normal - h


def bfgs_metric(curvature: LossCurvature) -> Metric:
    """``M = I - n n^T + h h^T / b``, one BFGS update of the identity along the gradient."""
    n = curvature.normal
    h, b = _secant(curvature)
    across = _orthonormal(h, n[:, None])
    off_diagonal = vectors.dot(h, across)
    corner = 1 + off_diagonal**2 / b
    # The 2 x 2 block has determinant b, which gives its small eigenvalue without cancellation.
    large = (b + corner) / 2 + torch.hypot((b - corner) / 2, off_diagonal)
    angle = torch.atan2(2 * off_diagonal, b - corner)[:, None] / 2
    basis = torch.stack([angle.cos() * n + angle.sin() * across, angle.cos() * across - angle.sin() * n], 1)
    return Metric(basis, torch.stack([large, b / large], 1), torch.ones_like(b))


def hessian_metric(curvature: LossCurvature, steps: int, damping: float) -> Metric:
    """``M = |H| + damping * top eigenvalue``, with H seen through `steps` Lanczos steps from the gradient."""
    basis = curvature.normal[:, None]
    images = curvature.times(curvature.normal)[:, None]
    for _ in range(min(steps, basis.shape[2]) - 1):
        v = _orthonormal(images[:, -1], basis)
        basis, images = torch.cat([basis, v[:, None]], 1), torch.cat([images, curvature.times(v)[:, None]], 1)
    values, vectors = torch.linalg.eigh((basis @ images.mT).nan_to_num(0, 0, 0))
    top = values.abs().amax(1, keepdim=True)
    relative = values.abs() / top.clamp_min(torch.finfo(top.dtype).tiny)
    size = (curvature.weight[:, None] * top).clamp_min(torch.finfo(top.dtype).tiny ** 0.5)
    return Metric(vectors.mT @ basis, size * (relative + damping), size[:, 0] * damping)


def _secant(curvature: LossCurvature) -> tuple[Tensor, Tensor]:
    """``h = |H| n`` and ``b = n . h``; where the curvature vanishes, those of the identity."""
    n = curvature.normal
    h = curvature.weight[:, None] * curvature.times(n)
    b = vectors.dot(n, h)
    limits = torch.finfo(b.dtype)
    curved = b.abs() > (limits.eps * vectors.length(h)).clamp_min(limits.tiny**0.5)
    return torch.where(curved[:, None], h * b.sign()[:, None], n), torch.where(curved, b.abs(), 1.0)


def _orthonormal(v: Tensor, basis: Tensor) -> Tensor:
    """The unit part of `v` outside `basis`, or zero where only rounding error is left."""
    v = vectors.unit(v)
    for _ in range(2):  # the second pass removes the rounding error of the first
        v = v - ((basis @ v[..., None]) * basis).sum(1)
    return vectors.unit(v) * (vectors.length(v) > 100 * torch.finfo(v.dtype).eps)[:, None]
