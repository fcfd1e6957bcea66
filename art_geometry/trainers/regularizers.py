"""The regularizers with which the two papers compare their methods."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_geometry.adapter.capabilities import require_trainable_jacobian
from art_geometry.adapter.threats import non_negative, radii, threat_model
from art_geometry.geometry import ThreatModel, vectors
from art_geometry.geometry.fisher import fisher_metric_times
from art_geometry.geometry.jacobians import Linearization
from art_geometry.runtime.arguments import require_integer, require_number
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective, Terms
from art_geometry.trainers.trainee import Trainee

_LARGEST_EXPONENT = 20.0


class JacobianTrainer(Trainer):
    """Jacobian regularization (Hoffman et al. 2019): adds ``weight / 2 * |J|^2``, estimated from one projection.

    J is taken with inputs in units of their range, so `weight` means the same for 0-255 pixels as for 0-1. `mask`
    is zero on the features to leave out. The other arguments are as in `Trainer`.
    """

    def __init__(
        self, classifier: PyTorchClassifier, *, weight: float = 0.01, mask: np.ndarray | None = None, **options: Any
    ) -> None:
        super().__init__(classifier, **options)
        require_number("weight", weight)
        self.weight, self.mask = weight, mask

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        network = trainee.network
        require_trainable_jacobian(network, trainee.options.freeze_batchnorm, "use ATRMTrainer(metric='euclidean')")
        movable = radii(network, 1.0, "eps", self.mask, source.shape, source.schema)
        return _Jacobian(trainee, self.weight, movable * network.unit)


class _Jacobian(Objective):
    def __init__(self, trainee: Trainee, weight: float, scale: Tensor) -> None:
        super().__init__(trainee)
        self._weight, self._scale = weight, scale

    def terms(self, batch: Batch) -> Terms:
        at = Linearization(self.trainee.twice_differentiable, batch.x, update_running=True)
        pulled = batch.own(self._scale) * at.pull(vectors.unit(torch.randn_like(at.logits)), graph=True)
        squared_norm = at.logits.shape[1] * vectors.dot(pulled, pulled)
        yield {"loss": self.loss(at.logits, batch), "penalty": self._weight / 2 * squared_norm.mean()}


class FisherInformationTrainer(Trainer):
    """Fisher information regularization (Shen et al. 2019): adds ``weight * sum(1 / p_i)``.

    The default weight is ``0.001 / classes``. The other arguments are as in `Trainer`.
    """

    def __init__(self, classifier: PyTorchClassifier, *, weight: float | None = None, **options: Any) -> None:
        super().__init__(classifier, **options)
        self.weight = 0.001 / classifier.nb_classes if weight is None else weight
        require_number("weight", self.weight)

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        return _FisherInformation(trainee, self.weight)


class _FisherInformation(Objective):
    def __init__(self, trainee: Trainee, weight: float) -> None:
        super().__init__(trainee)
        self._weight = weight

    def terms(self, batch: Batch) -> Terms:
        logits = self.trainee.forward(batch.x)
        surprise = -logits.log_softmax(1)
        # 1 / p overflows on a confident model, so past a limit it follows its tangent.
        capped = surprise.clamp_max(_LARGEST_EXPONENT)
        trace = (capped.exp() * (1 + surprise - capped)).sum(1)
        yield {"loss": self.loss(logits, batch), "penalty": self._weight * trace.mean()}


class VATTrainer(Trainer):
    """Virtual adversarial training (Miyato et al. 2018): adds ``weight * KL(p(x), p(x + r))``, with p(x) constant.

    r has L2 length `eps`, and comes from `power_steps` exact power steps on the pullback Fisher metric. With
    ``power_steps=0`` it is random, which is RPT. `eps` and `mask` are as in `ATRMTrainer`, and the other arguments
    as in `Trainer`.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        eps: float | np.ndarray,
        weight: float = 1.0,
        power_steps: int = 1,
        mask: np.ndarray | None = None,
        **options: Any,
    ) -> None:
        super().__init__(classifier, **options)
        non_negative(eps, "eps")
        require_number("weight", weight)
        require_integer("power_steps", power_steps, 0)
        self.eps, self.weight, self.power_steps, self.mask = eps, weight, power_steps, mask

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        network = trainee.network
        if self.power_steps:
            require_trainable_jacobian(network, trainee.options.freeze_batchnorm, "pass power_steps=0")
        return _Virtual(
            trainee,
            threat_model(network, source.shape, 2, self.eps, self.mask, source.schema),
            self.weight,
            self.power_steps,
        )


class _Virtual(Objective):
    threat: ThreatModel

    def __init__(self, trainee: Trainee, threat: ThreatModel, weight: float, power_steps: int) -> None:
        super().__init__(trainee)
        self.threat, self._weight, self._power_steps = threat, weight, power_steps

    def terms(self, batch: Batch) -> Terms:
        f, radius = self.trainee.twice_differentiable, batch.own(self.threat.radius)
        at = Linearization(f, batch.x, update_running=True)
        direction = vectors.unit(torch.randn_like(batch.x) * (radius > 0))
        for _ in range(self._power_steps):
            image = vectors.unit(vectors.rescaled(radius) * fisher_metric_times(at, radius * direction))
            direction = torch.where(vectors.per_row(vectors.length(image) > 0, image), image, direction)
        moved = Linearization(f, self.threat.clip(batch.x + radius * direction)).logits
        divergence = F.kl_div(
            moved.log_softmax(1), at.logits.detach().log_softmax(1), reduction="batchmean", log_target=True
        )
        yield {"loss": self.loss(at.logits, batch), "penalty": self._weight * divergence}
