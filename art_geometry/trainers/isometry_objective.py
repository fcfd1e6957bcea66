"""One batch's loss and isometry penalty, from the same forward pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from art_geometry.adapter.capabilities import require_trainable_jacobian
from art_geometry.geometry.jacobians import Linearization, rows_per_chunk
from art_geometry.geometry.penalties import IsometryPenalty
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.modes import module_mode
from art_geometry.trainers.noise import Noise
from art_geometry.trainers.objective import Batch, Objective, Terms
from art_geometry.trainers.trainee import Trainee


class IsometryTerm(NamedTuple):
    """`radii` and `movable` have one row, or one for each training sample.

    `as_printed` leaves out the gates and the logarithm.
    """

    penalty: IsometryPenalty
    radii: Tensor
    movable: Tensor | None
    weight: float
    as_printed: bool


class IsometryObjective(Objective):
    examples: Callable[[Batch], Batch] | None = None
    noise: Noise | None = None

    def __init__(self, trainee: Trainee, term: IsometryTerm) -> None:
        super().__init__(trainee)
        self._term = term
        if term.weight:
            freeze = trainee.options.freeze_batchnorm
            require_trainable_jacobian(self.network, freeze, "use ATRMTrainer(metric='euclidean')")
            with module_mode(self.network.model, training=True, freeze_batchnorm=freeze):
                self._chunk = self._rows_per_chunk()

    @property
    def skews_statistics(self) -> bool:
        return self.noise is not None

    def perturb(self, batch: Batch) -> Batch:
        batch = self.as_deployed(batch)
        return batch if self.noise is None else self.noise(batch)

    def as_deployed(self, batch: Batch) -> Batch:
        return batch if self.examples is None else self.examples(batch)

    def terms(self, batch: Batch) -> Terms:
        term, n = self._term, len(batch.x)
        if not term.weight:
            yield from super().terms(batch)
            return
        radii, movable = batch.own(term.radii), None if term.movable is None else batch.own(term.movable)
        if {len(radii), 1 if movable is None else len(movable)} - {1, n}:
            raise ValueError("A radius or mask per sample cannot follow a defence that changes the number of rows.")
        f = self.trainee.twice_differentiable if term.as_printed else self.trainee.with_gates
        mass, logits = self.loss_function.mass(batch.labels), []

        def penalty(at: Linearization, rows: slice) -> Tensor:
            mask = 1.0 if movable is None else movable.expand(n, *movable.shape[1:])[rows]
            values = term.weight * term.penalty(at, radii.expand(n, *radii.shape[1:])[rows], mask)
            return (values if term.as_printed else values.log1p()).sum() / n

        def part(rows: slice) -> dict[str, Tensor]:
            at = Linearization(f, batch.x[rows], update_running=True)
            labels = batch.labels[rows]
            loss = self.loss_function(at.logits, labels) * (self.loss_function.mass(labels) / mass)
            terms = {"loss": loss, "penalty": penalty(at, rows)}
            logits.append(at.logits.detach())
            return terms

        yield from [part(slice(None))] if self._chunk is None else in_chunks(part, n, self._chunk)
        self.logits = torch.cat(logits)

    def _rows_per_chunk(self) -> int | None:
        """None where the batch cannot be split."""
        trial = Linearization(self.network.training_logits, self.network.sample)
        if trial.batchnorm.used_batch_statistics or not self.loss_function.is_sum_over_rows:
            return None
        return rows_per_chunk(trial) if self._term.penalty.probes is None else 2 * self.network.trial.chunk_size
