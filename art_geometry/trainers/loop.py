"""The training loop that every method runs on."""

from __future__ import annotations

import copy
import time
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from tqdm.auto import tqdm

from art_geometry.runtime import ranks
from art_geometry.runtime.checkpoints import Checkpoint
from art_geometry.runtime.modes import module_mode
from art_geometry.runtime.randomness import random_state, set_random_state
from art_geometry.trainers.batches import Source
from art_geometry.trainers.final_check import check_final_model
from art_geometry.trainers.objective import Batch, Objective
from art_geometry.trainers.options import FitOptions, Record
from art_geometry.trainers.resuming import require_same_settings
from art_geometry.trainers.step import OptimizerStep
from art_geometry.trainers.validation import Validation


class Loop:
    """One run. It appends a record to `history` after each epoch."""

    def __init__(
        self,
        objective: Objective,
        source: Source,
        options: FitOptions,
        validation: Validation | None,
        history: list[Record],
    ) -> None:
        self._objective, self._source, self._options, self._validation = objective, source, options, validation
        self._history, self._network = history, objective.network
        self._model, self._optimizer = self._network.model, self._network.classifier.optimizer
        self._first_rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._best: dict[str, Any] | None = None

    def run(self, checkpoint: Checkpoint | None, saved: dict[str, Any] | None) -> None:
        options = self._options
        if saved is not None:
            self._restore(saved)
        ranks.copy_from_first([*self._model.parameters(), *self._model.buffers()])
        step = OptimizerStep(self._objective, self._optimizer)
        steps, done = self._source.steps, len(self._history)
        quiet = not (options.verbose and ranks.is_first())
        collapsed = None
        with tqdm(total=options.nb_epochs * steps, initial=done * steps, desc="Training", disable=quiet) as progress:
            for epoch in range(done, options.nb_epochs):
                start, cpu_start = time.perf_counter(), time.process_time()
                rate = float(self._optimizer.param_groups[0]["lr"])
                self._train(epoch, step, progress)
                means, collapsed = step.summary()
                record = {"epoch": epoch + 1, **means, "lr": rate, "seconds": time.perf_counter() - start}
                record["cpu_seconds"] = time.process_time() - cpu_start
                self._finish(record)
                progress.set_postfix({name: value for name, value in record.items() if "accuracy" in name})
                if checkpoint is not None:
                    checkpoint.save(self._state())
                if options.callback is not None and any(ranks.gather(_asks_to_stop(options.callback(dict(record))))):
                    break
        if options.keep_best and self._best is not None:
            self._model.load_state_dict(self._best["weights"])
        self._optimizer.zero_grad()
        if len(self._history) > done:
            accuracy = 0.0 if options.keep_best else self._history[-1]["accuracy"]  # the best epoch may be another
            check_final_model(self._network, self._source, collapsed, step.minority_share(), accuracy)

    def _train(self, epoch: int, step: OptimizerStep, progress: tqdm) -> None:
        network, options = self._network, self._options
        step.reset()
        with module_mode(self._model, training=True, freeze_batchnorm=options.freeze_batchnorm):
            for number, (x, y, rows) in enumerate(self._source.epoch(epoch), start=1):
                index = None if rows is None else network.labels(rows)
                step(Batch(network.tensor(x), network.labels(y), index, epoch + number / self._source.steps))
                if options.scheduler is not None and options.scheduler_interval == "batch":
                    options.scheduler.step()
                progress.update()
        if ranks.count() > 1:  # each rank's running statistics saw only its own rows
            statistics = [buffer for buffer in self._model.buffers() if buffer.is_floating_point()]
            ranks.add_up([buffer.div_(ranks.count()) for buffer in statistics])

    def _finish(self, record: Record) -> None:
        scheduler = self._options.scheduler
        if self._validation is not None:
            record.update(self._validation())
        self._history.append(record)
        score = record.get("val_robust_accuracy", record.get("val_accuracy"))
        if self._options.keep_best:
            rank = (score, record["val_accuracy"])
            if self._best is None or rank >= self._best["rank"]:
                self._best = {"rank": rank, "weights": copy.deepcopy(self._model.state_dict())}
        if isinstance(scheduler, ReduceLROnPlateau):
            accuracy = record["accuracy"] if score is None else score
            error = record["loss"] + record["penalty"] if score is None else 1 - score
            scheduler.step(accuracy if scheduler.mode == "max" else error)
        elif scheduler is not None and self._options.scheduler_interval == "epoch":
            scheduler.step()

    def _state(self) -> dict[str, Any]:
        scheduler, generator = self._options.scheduler, self._source.generator
        return {
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "first_rates": self._first_rates,
            "history": self._history,
            "best": self._best,
            "random": ranks.gather(random_state()),
            "loader": None if generator is None else generator.get_state(),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        if len(saved["history"]) > self._options.nb_epochs:
            raise ValueError(f"checkpoint holds {len(saved['history'])} epochs, more than nb_epochs.")
        require_same_settings(self._optimizer, self._options.scheduler, saved)
        self._first_rates = saved.get("first_rates", self._first_rates)
        self._model.load_state_dict(saved["model"])
        self._optimizer.load_state_dict(saved["optimizer"])
        if self._options.scheduler is not None:
            self._options.scheduler.load_state_dict(saved["scheduler"])
        if self._source.generator is not None and saved["loader"] is not None:
            self._source.generator.set_state(saved["loader"])
        self._history[:], self._best = saved["history"], saved["best"]
        set_random_state(saved["random"][ranks.index() % len(saved["random"])])


def _asks_to_stop(answer: Any) -> bool:
    """Only a truth value counts, numpy's and torch's included: a callback may return whatever its logger did."""
    value = answer.item() if isinstance(answer, np.generic | np.ndarray | Tensor) and answer.ndim == 0 else answer
    return value is True
