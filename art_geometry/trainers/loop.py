"""The training loop that every method runs on."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from tqdm.auto import tqdm

from art_geometry.adapter.options import require_choice, require_integer
from art_geometry.runtime import ranks
from art_geometry.runtime.checkpoints import Checkpoint
from art_geometry.runtime.files import PathLike
from art_geometry.runtime.modes import module_mode, random_state, set_random_state
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective
from art_geometry.trainers.outcome import check_outcome
from art_geometry.trainers.step import Step
from art_geometry.trainers.validation import Validation

Record = dict[str, float]


@dataclass(frozen=True)
class FitOptions:
    """The keywords of `fit` and `fit_generator`; `fit` describes them."""

    validation_data: Any = None
    validation_eps: Any = None
    validation_norm: Any = None
    keep_best: bool = False
    nb_epochs: int = 20
    scheduler: Any = None
    scheduler_interval: str = "epoch"
    freeze_batchnorm: bool = False
    mixed_precision: bool = False
    checkpoint: PathLike | None = None
    callback: Callable[[Record], Any] | None = None
    verbose: bool = True

    def check(self, optimizer: Any) -> None:
        require_integer("nb_epochs", self.nb_epochs)
        require_choice("scheduler_interval", self.scheduler_interval, ("epoch", "batch"))
        if self.scheduler is not None and getattr(self.scheduler, "optimizer", None) is not optimizer:
            raise ValueError("scheduler must be a torch scheduler on classifier.optimizer.")
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.scheduler_interval != "epoch":
            raise ValueError("ReduceLROnPlateau needs scheduler_interval='epoch'.")
        if self.validation_data is None and (self.keep_best or self.validation_eps is not None):
            raise ValueError("keep_best and validation_eps need validation_data.")
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be a function of one epoch's record, got {self.callback!r}.")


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
        self._best: dict[str, Any] | None = None

    def run(self, checkpoint: Checkpoint | None, saved: dict[str, Any] | None) -> None:
        options = self._options
        if saved is not None:
            self._restore(saved)
        ranks.copy_from_first([*self._model.parameters(), *self._model.buffers()])
        step = Step(self._objective, self._optimizer)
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
                if options.callback is not None and any(ranks.gather(options.callback(dict(record)) is True)):
                    break
        if options.keep_best and self._best is not None:
            self._model.load_state_dict(self._best["weights"])
        self._optimizer.zero_grad()
        if len(self._history) > done:
            accuracy = 0.0 if options.keep_best else self._history[-1]["accuracy"]  # the best epoch may be another
            check_outcome(self._network, self._source, collapsed, step.minority_share(), accuracy)

    def _train(self, epoch: int, step: Step, progress: tqdm) -> None:
        network, options = self._network, self._options
        step.reset()
        with module_mode(self._model, training=True, freeze_batchnorm=options.freeze_batchnorm):
            for number, rows in enumerate(self._source.epoch(epoch), 1):
                index = None if rows.positions is None else network.labels(rows.positions)
                step(Batch(network.tensor(rows.x), network.labels(rows.y), index, epoch + number / self._source.steps))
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
            "history": self._history,
            "best": self._best,
            "random": ranks.gather(random_state()),
            "loader": None if generator is None else generator.get_state(),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        if len(saved["history"]) > self._options.nb_epochs:
            raise ValueError(f"checkpoint holds {len(saved['history'])} epochs, more than nb_epochs.")
        self._model.load_state_dict(saved["model"])
        self._optimizer.load_state_dict(saved["optimizer"])
        if self._options.scheduler is not None:
            self._options.scheduler.load_state_dict(saved["scheduler"])
        if self._source.generator is not None and saved["loader"] is not None:
            self._source.generator.set_state(saved["loader"])
        self._history[:], self._best = saved["history"], saved["best"]
        set_random_state(saved["random"][ranks.index() % len(saved["random"])])
