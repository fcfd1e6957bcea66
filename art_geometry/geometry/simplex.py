"""The Fisher geometry of class probabilities, and losses on logits that survive saturation.

With p = softmax(logits), s = sqrt(p) lies on the unit sphere, where the Fisher metric is four times the Euclidean one.
"""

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


def tangent_frame(logits: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
    """Cotangents of the logits that give an orthonormal frame of the Fisher metric, for the likeliest `rivals`.

    Returns log-lengths (n, rivals) and directions (n, rivals, c); a cotangent is ``exp(log_length) * direction``.
    The frame is the Householder reflection of s onto the top class, where nothing cancels as p saturates.
    """
    log_p = logits.log_softmax(-1)
    order = log_p.topk(min(rivals + 1, logits.shape[1])).indices
    axes = one_hot(order.flatten(), logits.shape[1], logits.dtype).view(*order.shape, -1)
    top = (log_p.gather(1, order[:, :1]) / 2).exp()
    mirror = (log_p.exp() + top * axes[:, 0]) / (1 + top)
    return log_p.gather(1, order[:, 1:]) / 2, axes[:, 1:] - mirror[:, None]


def without_class(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -torch.inf)


def one_hot(labels: Tensor, nb_classes: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(len(labels), nb_classes, dtype=dtype, device=labels.device).scatter_(1, labels[:, None], 1.0)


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
