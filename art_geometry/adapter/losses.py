"""The classifier's own loss, given what it expects: logits, log-probabilities or the model's outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from art_geometry.adapter.arrays import class_indices
from art_geometry.adapter.network import Network


class Loss:
    """The mean loss of a batch, whatever the loss's reduction. `sums` says whether the user's own is a sum."""

    def __init__(self, network: Network) -> None:
        self._loss, self._outputs, self._classes = network.classifier.loss, network.outputs, network.nb_classes
        self.is_sum_over_rows = type(self._loss).__module__ == nn.CrossEntropyLoss.__module__
        self.sums = getattr(self._loss, "reduction", "mean") == "sum"

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        value = self._reduced(logits, labels)
        return value / len(logits) if self.sums else value.mean()

    def mass(self, labels: Tensor) -> Tensor:
        """What the mean divides by, so that means over parts of a batch can be combined."""
        weight = getattr(self._loss, "weight", None)
        by_class = isinstance(self._loss, nn.CrossEntropyLoss | nn.NLLLoss) and self._loss.reduction == "mean"
        if by_class and weight is not None and labels.ndim == 1:
            return weight[labels].sum()
        return torch.full((), float(len(labels)), device=labels.device)

    def _reduced(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss, z = self._loss, self._outputs.unshifted(logits)
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            z = F.pad(z, (1, 0)) if z.shape[1] == 1 else z
            if isinstance(loss, nn.CrossEntropyLoss):
                return loss(z, labels)
            if labels.ndim == 1:
                return loss(z.log_softmax(1), labels)
            return F.cross_entropy(z, labels, loss.weight, reduction=loss.reduction)  # NLLLoss takes no soft labels
        if isinstance(loss, nn.MultiMarginLoss):
            return loss(self._outputs.restore(logits), class_indices(labels))
        targets = labels if labels.ndim == 2 else F.one_hot(labels, self._classes).to(z.dtype)
        targets = targets[:, -z.shape[1] :]
        if isinstance(loss, nn.BCEWithLogitsLoss):
            return loss(z, targets)
        if isinstance(loss, nn.BCELoss) and self._outputs.kind == "sigmoids":
            return F.binary_cross_entropy_with_logits(z, targets, loss.weight, reduction=loss.reduction)
        return loss(self._outputs.restore(logits), targets)  # one-hot, as ART gives a loss that it does not know
