"""The Fisher geometry of class probabilities, and losses on logits that survive saturation.

With p = softmax(logits), s = sqrt(p) lies on the unit sphere, where the Fisher metric is four times the Euclidean one.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def root_probabilities(logits: Tensor) -> Tensor:
    # sqrt(softmax) has an infinite derivative where a probability underflows.
    return (logits.log_softmax(-1) / 2).exp()


def fisher_rao_distance(p: Tensor, q: Tensor) -> Tensor:
    """Geodesic distance between categorical distributions along the last axis, ``2 arccos(sum(sqrt(p q)))``."""
    return _arc(p.sqrt() - q.sqrt())


def distance_to_uniform(logits: Tensor) -> Tensor:
    """The isometry paper's delta (Eq. 33): the Fisher-Rao distance to the centre of the simplex."""
    return _arc(root_probabilities(logits) - logits.shape[-1] ** -0.5)


def boundary_distance(logits: Tensor) -> Tensor:
    """The exact Fisher-Rao distance from ``softmax(logits)`` to the nearest distribution with another top class."""
    first, second = root_probabilities(logits).topk(2).values.unbind(-1)
    return 2 * torch.asin((first - second) / math.sqrt(2))


def tangent_frame(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Cotangents of the logits that give an orthonormal frame of the Fisher metric, most probable rival first.

    Returns log-lengths (n, c - 1) and directions (n, c - 1, c); a cotangent is ``exp(log_length) * direction``.
    The frame is the Householder reflection of s onto the top class, where nothing cancels as p saturates.
    """
    log_p = logits.log_softmax(-1)
    order = log_p.argsort(dim=-1, descending=True, stable=True)
    axes = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)[order]
    top = (log_p.gather(1, order[:, :1]) / 2).exp()
    mirror = (log_p.exp() + top * axes[:, 0]) / (1 + top)
    return log_p.gather(1, order[:, 1:]) / 2, axes[:, 1:] - mirror[:, None]


def without_class(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -torch.inf)


def logit_of(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The label's logit less the best other one: negative where the prediction is wrong."""
    return logit_of(logits, labels) - without_class(logits, labels).amax(1)


def error_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """``log((1 - p_y) / p_y)``. Cross-entropy is its softplus: the same direction, without the underflow."""
    return without_class(logits, labels).logsumexp(1) - logit_of(logits, labels)


def _arc(chord: Tensor) -> Tensor:
    # The chord form keeps its precision as the points approach each other, where arccos loses it.
    return 4 * torch.asin(torch.linalg.vector_norm(chord, dim=-1) / 2)
