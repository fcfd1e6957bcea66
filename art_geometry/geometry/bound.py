"""The isometry paper's bound in the form that trains best: at noisy points, through gates and under a logarithm."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from art_geometry.geometry.jacobians import Linearization, Model
from art_geometry.geometry.movable_gates import with_movable_gates
from art_geometry.geometry.penalties import IsometryPenalty, mean_radius, movable_features, semi_axes
from art_geometry.runtime.arguments import require_number
from art_geometry.runtime.modes import without_autocast, without_replicas

NOISE_PER_RADIUS = 1.5
_STRENGTH = 0.25
_FEATURES_FOR_FULL_STRENGTH = 200


def noise_deviation(features: int) -> float:
    """Each feature's standard deviation, for noise whose length is 1 at full strength."""
    return _share_of_full_strength(features) / math.sqrt(features)


def weight_per_squared_radius(nb_classes: int, features: int) -> float:
    """The paper's lambda over the squared radius."""
    return _STRENGTH * _share_of_full_strength(features) * (nb_classes - 1) ** 2


def _share_of_full_strength(features: int) -> float:
    """With few features, most directions lead to another class, and what suits images would cost much accuracy."""
    return min(1.0, features / _FEATURES_FOR_FULL_STRENGTH)


def isometry_loss(
    f: Model,
    x: Tensor,
    labels: Tensor,
    radius: float | Tensor,
    *,
    noise: float | Tensor | None = None,
    weight: float | None = None,
    probes: int | None = 0,
    mask: Tensor | None = None,
) -> Tensor:
    """The loss of `PartialIsometryTrainer` for each row: the cross-entropy plus ``log(1 + weight * excess)``.

    Both are taken at `x` plus noise, in one forward pass, which updates BatchNorm's running statistics. The excess is
    `isometry_penalty` with ``condition="bound"``. Its gradient also moves ReLUs and their kin, as the true one cannot.

    Args:
        f: Maps a batch to logits. It must accept inputs outside their usual range, since the noise is not clipped.
        x: The batch.
        labels: Class indices or probabilities.
        radius: As in `isometry_penalty`. Take 3 to 6 times the L2 radius that you defend.
        noise: The noise's standard deviation, as a number or per feature. None follows from the radius.
        weight: The paper's lambda. None follows from the radius.
        probes: 0 takes one pull-back, towards the runner-up class. More are power steps, and None is exact.
        mask: Zero on the features that an attacker cannot change. They get neither noise nor penalty.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
        >>> isometry_loss(model, torch.rand(4, 8), torch.tensor([0, 2, 1, 0]), radius=1.0).mean().backward()
    """
    penalty, features = IsometryPenalty(probes, "bound"), x.shape[1:].numel()
    for name, value in (("weight", weight), ("noise", noise)):
        if value is not None and not isinstance(value, Tensor):
            require_number(name, value)
    radii, movable = semi_axes(radius, x), movable_features(mask, x)
    deviation = radii * NOISE_PER_RADIUS * noise_deviation(features) if noise is None else noise
    noisy = x + deviation * movable * torch.randn_like(x)

    graph = torch.is_grad_enabled()
    with without_replicas(f):
        at = Linearization(with_movable_gates(f), noisy, update_running=True)
    with torch.enable_grad(), without_autocast(x.device.type):
        excess = penalty(at, radii, movable)
        automatic = weight_per_squared_radius(at.logits.shape[1], features) * mean_radius(radii) ** 2
        values = F.cross_entropy(at.logits, labels, reduction="none")
        values = values + torch.log1p((automatic if weight is None else weight) * excess)
    return values if graph else values.detach()
