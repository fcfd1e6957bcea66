"""Adversarial training with ATRM's step."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_geometry.adapter.arrays import class_indices
from art_geometry.adapter.schema import check_constraints
from art_geometry.adapter.threats import check_eps_step, non_negative, parse_norm
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime.arguments import require_number
from art_geometry.runtime.modes import module_mode
from art_geometry.search.atrm import ATRMOptions
from art_geometry.trainers.adversarial import ATRMExamples, examples_of
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective
from art_geometry.trainers.options import is_auto
from art_geometry.trainers.step_count import COUNTS, StepCount
from art_geometry.trainers.trainee import Trainee


class ATRMTrainer(Trainer):
    """Trains on ATRM's adversarial examples. With ``metric="euclidean"`` it is FGSM or PGD adversarial training.

    The options not listed here are those of `ATRMAttack`.

    Args:
        classifier: The classifier to train in place.
        eps: The training radius in raw input units: a number, or an array per feature or per training sample.
        max_iter: "auto" starts with one step, and takes more whenever a longer search on an occasional batch finds
            clearly more errors; `history` shows the number as `attack_steps`. An integer is that many steps of
            `ATRMAttack`, and the paper takes one.
        ratio: The share of each batch that is replaced by adversarial examples.
        ramp: The epochs over which the radius grows from zero. Without it, a large eps can collapse the model.
        noisy_start: Start from random noise of size eps. With ``max_iter=1`` the step is then not projected, so
            points may lie up to twice eps away. False, with ``max_iter=1, ramp=0``, is the paper's Algorithm 1.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        eps: float | np.ndarray,
        norm: float | str = np.inf,
        eps_step: float | np.ndarray | None = None,
        max_iter: int | str = "auto",
        metric: str = "bfgs",
        ratio: float = 1.0,
        ramp: float = 1.0,
        noisy_start: bool = True,
        num_random_init: int = 0,
        sigma: float | None = None,
        mask: np.ndarray | None = None,
        constraints: Constraints | None = None,
        decay: float | None = None,
        damping: float = ATRMOptions.damping,
        lanczos_steps: int = ATRMOptions.lanczos_steps,
        outputs: str = "auto",
        threshold: float | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(classifier, outputs=outputs, threshold=threshold, **unknown)
        self.eps, self.norm, self.mask, self.eps_step, self.max_iter = eps, parse_norm(norm), mask, eps_step, max_iter
        self.metric, self.sigma, self.damping, self.lanczos_steps = metric, sigma, damping, lanczos_steps
        self.ratio, self.ramp, self.noisy_start = ratio, ramp, noisy_start
        self.num_random_init, self.decay, self.constraints = num_random_init, decay, constraints
        check_constraints(constraints)
        non_negative(eps, "eps")
        require_number("ratio", ratio, positive=True, at_most=1)
        require_number("ramp", ramp)
        check_eps_step(eps_step)
        if isinstance(max_iter, str) and not is_auto(max_iter):
            raise ValueError(f"max_iter must be 'auto' or a positive integer, got {max_iter!r}.")
        ATRMOptions.of(self._first_search())

    def _first_search(self) -> SimpleNamespace:
        """The settings, with a number of steps in place of "auto"."""
        return SimpleNamespace(**vars(self) | {"max_iter": COUNTS[0] if is_auto(self.max_iter) else self.max_iter})

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        examples = examples_of(self._first_search(), trainee, source, ratio=self.ratio, ramp=self.ramp)
        examples = replace(examples, noisy_start=self.noisy_start)
        if not is_auto(self.max_iter):
            return _Adversarial(examples)
        # These options describe the steps of ATRMAttack, so with any of them only the number is automatic.
        as_attack = self.num_random_init or any(
            option is not None for option in (self.eps_step, self.sigma, self.decay)
        )
        return _SelfChecking(replace(examples, through_gates=not as_attack))


class _Adversarial(Objective):
    def __init__(self, examples: ATRMExamples) -> None:
        super().__init__(examples.trainee)
        self._examples, self.threat = examples, examples.threat

    def perturb(self, batch: Batch) -> Batch:
        return self.as_deployed(batch)

    def as_deployed(self, batch: Batch) -> Batch:
        return self._examples(batch)


class _SelfChecking(_Adversarial):
    def __init__(self, examples: ATRMExamples) -> None:
        super().__init__(examples)
        self._count = StepCount()

    def perturb(self, batch: Batch) -> Batch:
        if not self._count.check_due:
            return self.as_deployed(batch)
        chosen = batch.share(self._examples.ratio)
        labels = class_indices(batch.labels)[chosen]
        short, long = (
            examples.of_rows(batch, chosen) for examples in (self._examples, self._examples.with_steps(COUNTS[-1]))
        )
        self._count.note(self._survivors(short, labels) - self._survivors(long, labels), len(labels))
        return batch.with_inputs(chosen, long)

    def after_step(self) -> None:
        self._count.after_step()
        self._examples = self._examples.with_steps(self._count.value)

    def record(self) -> dict[str, float]:
        return {"attack_steps": self._count.value}

    def state_dict(self) -> dict[str, Any]:
        return self._count.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count.load_state_dict(state)
        self._examples = self._examples.with_steps(self._count.value)

    def _survivors(self, x_adv: Tensor, labels: Tensor) -> int:
        with torch.no_grad(), module_mode(self.network.model, training=False):
            return int(torch.count_nonzero(self.trainee.for_search(x_adv).argmax(1) == labels))
