"""One optimizer step, taken only if its loss and gradient are finite."""

from dataclasses import replace

import torch
from torch import Tensor

from art_geometry.adapter.arrays import class_indices
from art_geometry.adapter.losses import Loss
from art_geometry.runtime import ranks
from art_geometry.runtime.trial import naming_checkpoints
from art_geometry.trainers.augmentation import Augmentation
from art_geometry.trainers.objective import Batch, Objective


class OptimizerStep:
    """Takes steps, and adds up what an epoch reports."""

    def __init__(self, objective: Objective, optimizer: torch.optim.Optimizer) -> None:
        self._objective, self._optimizer, self._network = objective, optimizer, objective.network
        options = objective.trainee.options
        self._augment = None if options.augment is None else Augmentation(options.augment, self._network.nb_classes)
        self._loss, self._clip_norm = Loss(self._network), options.clip_norm
        self._weights = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self._buffers = list(self._network.model.buffers())
        self._saved_buffers = [buffer.clone() for buffer in self._buffers]
        self.reset()

    def reset(self) -> None:
        self._sums = torch.zeros(4, device=self._network.device)  # loss, penalty, correct rows, rows

    def __call__(self, batch: Batch) -> None:
        self._optimizer.zero_grad()
        _copy(self._buffers, into=self._saved_buffers)
        try:
            values = self._differentiate(batch)
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
            # The one synchronization of a step: the update must wait for this verdict.
            if not (values.sum() + norm).isfinite():
                raise FloatingPointError(
                    f"The {'gradient' if values.isfinite().all() else 'loss'} is not finite after "
                    f"{batch.epochs:.2f} epochs. The model keeps its last good weights. Lower the learning rate, "
                    "or the method's weight or eps."
                )
        except BaseException:
            _copy(self._saved_buffers, into=self._buffers)
            self._optimizer.zero_grad()
            raise
        if self._clip_norm is not None:
            torch.nn.utils.clip_grads_with_norm_(self._weights, self._clip_norm, norm)
        self._optimizer.step()
        self._objective.after_step()

    def means(self) -> dict[str, float]:
        ranks.add_up([self._sums])
        loss, penalty, correct, count = self._sums.tolist()
        return {"loss": loss / count, "penalty": penalty / count, "accuracy": correct / count}

    def _differentiate(self, batch: Batch) -> Tensor:
        """Leaves the whole batch's gradient on the weights, and returns its loss and penalty."""
        if len(batch.x):
            batch = self._objective.perturb(batch if self._augment is None else self._augment(batch))
            x, labels = self._network.preprocessing.augment(batch.x, batch.labels)
            batch = replace(batch, x=x, labels=labels)
        shares, values = self._shares(batch.labels), torch.zeros(2, device=batch.x.device)
        if len(batch.x):
            for terms in self._objective.all_terms(batch):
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


@torch.no_grad()
def _copy(tensors: list[Tensor], *, into: list[Tensor]) -> None:
    for source, target in zip(tensors, into, strict=True):
        (target if target.shape == source.shape else target.resize_as_(source)).copy_(source)
