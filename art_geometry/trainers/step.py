"""One optimizer step, taken only if its loss and gradient are finite."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from art_geometry.adapter.arrays import class_indices
from art_geometry.adapter.losses import Loss
from art_geometry.runtime import ranks
from art_geometry.runtime.trial import naming_checkpoints
from art_geometry.trainers.objective import Batch, Objective


class OptimizerStep:
    """Takes steps, and adds up what an epoch reports."""

    def __init__(self, objective: Objective, optimizer: torch.optim.Optimizer) -> None:
        self._objective, self._optimizer, self._network = objective, optimizer, objective.network
        self._loss = Loss(self._network)
        self._weights = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self._buffers = list(self._network.model.buffers())
        self._saved_buffers = [buffer.clone() for buffer in self._buffers]
        self.reset()

    def reset(self) -> None:
        device, classes = self._network.device, self._network.nb_classes
        self._sums = torch.zeros(4, device=device)  # loss, penalty, correct rows, rows
        self._predicted, self._labelled = torch.zeros(classes, device=device), torch.zeros(classes, device=device)

    def __call__(self, batch: Batch) -> None:
        self._optimizer.zero_grad()
        _copy(self._buffers, into=self._saved_buffers)
        try:
            values = self._differentiate(batch)
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            # The one synchronization of a step: the update must wait for this verdict.
            if not (values.sum() + torch.nn.utils.get_total_norm(gradients)).isfinite():
                raise FloatingPointError(
                    f"The {'gradient' if values.isfinite().all() else 'loss'} is not finite after "
                    f"{batch.epochs:.2f} epochs. The model keeps its last good weights. Lower the learning rate, "
                    "or the method's weight or eps."
                )
        except BaseException:
            _copy(self._saved_buffers, into=self._buffers)
            self._optimizer.zero_grad()
            raise
        self._optimizer.step()

    def summary(self) -> tuple[dict[str, float], int | None]:
        """The epoch's means, and the one class that the model predicted throughout, if it has collapsed."""
        ranks.add_up([self._sums, self._predicted, self._labelled])
        loss, penalty, correct, count = self._sums.tolist()
        collapsed = self._predicted.count_nonzero() == 1 and self._labelled.count_nonzero() > 1
        means = {"loss": loss / count, "penalty": penalty / count, "accuracy": correct / count}
        return means, int(self._predicted.argmax()) if collapsed else None

    def minority_share(self) -> float:
        """The share of the epoch's labels outside the commonest class."""
        return float((self._labelled.sum() - self._labelled.max()) / self._labelled.sum().clamp_min(1))

    def _differentiate(self, batch: Batch) -> Tensor:
        """Leaves the whole batch's gradient on the weights, and returns its loss and penalty."""
        if len(batch.x):
            batch = self._objective.perturb(batch)
            x, labels = self._network.preprocessing.augment(batch.x, batch.labels)
            batch = replace(batch, x=x, labels=labels)
        shares, values = self._shares(batch.labels), torch.zeros(2, device=batch.x.device)
        if len(batch.x):
            for terms in self._objective.terms(batch):
                total = sum(term * shares[name] for name, term in terms.items())
                with naming_checkpoints():
                    torch.autograd.backward(total, inputs=self._weights)  # type: ignore[arg-type]
                for name, term in terms.items():
                    values[int(name == "penalty")] += term.detach()
                del total, term
                terms.clear()  # frees the graph before the next one is built
            self._tally(values, batch.labels)
        if ranks.count() > 1:
            self._combine(values)
        return values

    def _shares(self, labels: Tensor) -> dict[str, Tensor | float]:
        """The factors that turn this rank's means into its part of the user's reduction over the whole batch."""
        count = float(len(labels))
        if self._loss.sums or ranks.count() == 1:
            return dict.fromkeys(("loss", "penalty"), count if self._loss.sums else 1.0)
        own = torch.stack([self._loss.mass(labels).double(), torch.tensor(count, device=labels.device).double()])
        total = own.clone()
        ranks.add_up([total])
        return dict(zip(("loss", "penalty"), own / total, strict=True))

    def _combine(self, values: Tensor) -> None:
        used = torch.tensor([float(weight.grad is not None) for weight in self._weights], device=values.device)
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._weights]
        ranks.add_up([values, used, *gradients])
        for weight, gradient, users in zip(self._weights, gradients, used.tolist(), strict=True):
            weight.grad = gradient if users else None

    def _tally(self, values: Tensor, labels: Tensor) -> None:
        predicted, labels = self._objective.logits.argmax(1), class_indices(labels)
        self._sums[:2] += values * len(labels)
        self._sums[2] += (predicted == labels).sum()
        self._sums[3] += len(labels)
        self._predicted.index_fill_(0, predicted, 1)
        self._labelled.index_add_(0, labels, torch.ones_like(labels, dtype=self._labelled.dtype))


@torch.no_grad()
def _copy(tensors: list[Tensor], *, into: list[Tensor]) -> None:
    for source, target in zip(tensors, into, strict=True):
        (target if target.shape == source.shape else target.resize_as_(source)).copy_(source)
