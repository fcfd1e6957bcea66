"""Adversarial training with ATRM's step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.threats import check_eps_step, non_negative, parse_norm
from art_geometry.runtime.arguments import require_number
from art_geometry.search.atrm import ATRMOptions
from art_geometry.trainers.adversarial import ATRMExamples, atrm_examples
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective
from art_geometry.trainers.trainee import Trainee


class ATRMTrainer(Trainer):
    """Trains on ATRM's adversarial examples. With ``metric="euclidean"`` it is FGSM or PGD adversarial training.

    The options not listed here are those of `ATRMAttack`.

    Args:
        classifier: The classifier to train in place.
        eps: The training radius in raw input units: a number, or an array per feature or per training sample.
        max_iter: The attack's steps. The paper takes one.
        ratio: The share of each batch that is replaced by adversarial examples.
        ramp: The epochs over which the radius grows from zero. Without it, a large eps can collapse the model.
        noisy_start: Start from random noise of size eps. A single step is then not projected, so training points
            may lie up to twice eps away. False, with ``ramp=0``, is the paper's Algorithm 1.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        eps: float | np.ndarray,
        norm: float | str = np.inf,
        eps_step: float | np.ndarray | None = None,
        max_iter: int = 1,
        metric: str = "bfgs",
        ratio: float = 1.0,
        ramp: float = 1.0,
        noisy_start: bool = True,
        num_random_init: int = 0,
        sigma: float | None = None,
        mask: np.ndarray | None = None,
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
        self.num_random_init, self.decay = num_random_init, decay
        non_negative(eps, "eps")
        require_number("ratio", ratio, positive=True, at_most=1)
        require_number("ramp", ramp)
        check_eps_step(eps_step)
        ATRMOptions.of(self)

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        examples = atrm_examples(self, trainee, source.shape, ratio=self.ratio, ramp=self.ramp)
        return _Adversarial(replace(examples, noisy_start=self.noisy_start))


class _Adversarial(Objective):
    def __init__(self, examples: ATRMExamples) -> None:
        super().__init__(examples.trainee)
        self._examples, self.threat = examples, examples.threat

    def perturb(self, batch: Batch) -> Batch:
        return self._examples(batch)
