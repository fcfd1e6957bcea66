"""TRADES (Zhang et al. 2019), and FIRE (Picot et al. 2022), which measures its change by the Fisher-Rao distance."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_geometry.adapter.capabilities import require_gradient
from art_geometry.adapter.schema import check_constraints
from art_geometry.adapter.threats import non_negative, parse_norm, threat_model
from art_geometry.geometry import ThreatModel, fisher_rao_distance
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime.arguments import require_choice, require_integer, require_number
from art_geometry.runtime.modes import module_mode
from art_geometry.search.atrm import RADII_TRAVELLED
from art_geometry.search.constrained import relaxing
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective, Terms
from art_geometry.trainers.trainee import Trainee

_START = 0.01  # in radii: the divergence has no gradient at the clean point itself


def _kullback_leibler(clean: Tensor, moved: Tensor) -> Tensor:
    return F.kl_div(_log_probabilities(moved), _log_probabilities(clean), reduction="none", log_target=True).sum(1)


def _squared_fisher_rao(clean: Tensor, moved: Tensor) -> Tensor:
    # The distance takes square roots, whose derivative is infinite where a probability underflows.
    floor = math.log(torch.finfo(clean.dtype).tiny) / 2
    p, q = (_log_probabilities(logits).clamp_min(floor).exp() for logits in (clean, moved))
    return fisher_rao_distance(p, q) ** 2


def _log_probabilities(logits: Tensor) -> Tensor:
    """Finite even for a class that the model masks with a logit of minus infinity."""
    return logits.log_softmax(1).clamp_min(torch.finfo(logits.dtype).min)


_DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "kl": _kullback_leibler,
    "fisher-rao": _squared_fisher_rao,
}


class TRADESTrainer(Trainer):
    """Adds ``weight * divergence(p(x), p(x'))`` to the clean loss, at the x' within eps that PGD finds to maximize it.

    Args:
        classifier: The classifier to train in place.
        eps: As in `ATRMTrainer`.
        norm: Its norm.
        weight: The paper's 1 / lambda, also known as beta. Its authors use 6 on CIFAR-10 and 1 on MNIST.
        divergence: "kl", or "fisher-rao" for the squared Fisher-Rao distance, which is FIRE.
        max_iter: The search's steps.
        ramp: The epochs over which the radius grows from zero.
        mask: Zero on the features that an attacker cannot change.
        constraints: As in `ATRMAttack`.
        **options: Those of `Trainer`.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        eps: float | np.ndarray,
        norm: float | str = np.inf,
        weight: float = 6.0,
        divergence: str = "kl",
        max_iter: int = 10,
        ramp: float = 1.0,
        mask: np.ndarray | None = None,
        constraints: Constraints | None = None,
        **options: Any,
    ) -> None:
        super().__init__(classifier, **options)
        non_negative(eps, "eps")
        require_number("weight", weight)
        require_choice("divergence", divergence, _DIVERGENCES)
        require_integer("max_iter", max_iter)
        require_number("ramp", ramp)
        check_constraints(constraints)
        self.eps, self.norm, self.weight, self.divergence = eps, parse_norm(norm), weight, divergence
        self.max_iter, self.ramp, self.mask, self.constraints = max_iter, ramp, mask, constraints

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        require_gradient(trainee.network)
        threat = threat_model(trainee.network, source.shape, self.norm, self.eps, self.mask, source.schema)
        return _Trades(trainee, threat, self)


class _Trades(Objective):
    threat: ThreatModel

    def __init__(self, trainee: Trainee, threat: ThreatModel, method: TRADESTrainer) -> None:
        super().__init__(trainee)
        self.threat, self._method, self._divergence = threat, method, _DIVERGENCES[method.divergence]

    def as_deployed(self, batch: Batch) -> Batch:
        return Batch(self._with_examples(batch), torch.cat([batch.labels] * 2), None, batch.epochs)

    def terms(self, batch: Batch) -> Terms:
        # One pass for both, so that BatchNorm treats them alike, as it will in prediction.
        clean, moved = self.trainee.forward(self._with_examples(batch)).chunk(2)
        yield {"loss": self.loss(clean, batch), "penalty": self._method.weight * self._divergence(clean, moved).mean()}

    def _with_examples(self, batch: Batch) -> Tensor:
        """The batch's inputs, followed by their examples."""
        with module_mode(self.network.model, training=False):
            found = relaxing(self._search)(self.trainee.for_search, batch.points(self.threat, self._method.ramp))
        return torch.cat([batch.x, found.x_adv])

    def _search(self, model: SearchModel, points: Points) -> Found:
        x, threat, steps = points.x, points.threat, self._method.max_iter
        with torch.no_grad():
            clean = model(x)

        def slope(logits: Tensor) -> Tensor:
            logits = logits.clone().requires_grad_()
            with torch.enable_grad():
                return torch.autograd.grad(self._divergence(clean, logits).sum(), logits)[0]

        x_adv = threat.project(x, x + _START * threat.sample(x))
        for _ in range(steps):
            direction = model.gradient(x_adv, slope)[1].nan_to_num(0) * threat.radius
            x_adv = threat.project(x, x_adv + threat.step(x, x_adv, direction, RADII_TRAVELLED / steps))
        return Found(x_adv)
