"""The training loop that every method runs on."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from tqdm.auto import tqdm

from art_geometry.runtime import ranks
from art_geometry.runtime.checkpoints import Checkpoint
from art_geometry.runtime.modes import module_mode
from art_geometry.runtime.randomness import random_state, set_random_state
from art_geometry.trainers.averaging import WeightAverage
from art_geometry.trainers.batches import Source
from art_geometry.trainers.objective import Batch, Objective
from art_geometry.trainers.options import Record
from art_geometry.trainers.resuming import require_same_settings
from art_geometry.trainers.running_statistics import refit_batchnorm
from art_geometry.trainers.scoring import Scoring, standing
from art_geometry.trainers.step import OptimizerStep


class Loop:
    """One run. It appends a record to `history` after each epoch."""

    def __init__(self, objective: Objective, source: Source, history: list[Record]) -> None:
        self._objective, self._source, self._history = objective, source, history
        self._network, self._options = objective.network, objective.trainee.options
        self._model, self._optimizer = self._network.model, self._network.classifier.optimizer
        self._first_rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._average = None if self._options.average is None else WeightAverage(self._model, self._options.average)
        self._best: dict[str, Any] | None = None

    def run(self, scoring: Scoring, checkpoint: Checkpoint | None, saved: dict[str, Any] | None) -> None:
        options = self._options
        if saved is not None:
            self._restore(saved)
        ranks.copy_from_first([*self._model.parameters(), *self._model.buffers()])
        step = OptimizerStep(self._objective, self._optimizer)
        steps, done = self._source.steps, len(self._history)
        quiet, stop = not (options.verbose and ranks.is_first()), False
        with tqdm(total=options.nb_epochs * steps, initial=done * steps, desc="Training", disable=quiet) as progress:
            while len(self._history) < options.nb_epochs and not stop and not self._out_of_patience():
                record = self._train_epoch(step, progress)
                with self._as_delivered(record["epoch"]) as trained_weights:
                    record |= scoring.scores()
                    self._history.append(record)
                    self._follow(record)
                    progress.set_postfix({name: value for name, value in record.items() if "accuracy" in name})
                    if checkpoint is not None:
                        checkpoint.save(self._state(trained_weights))
                    scoring.report(self._history)
                    if options.callback is not None:
                        stop = any(ranks.gather(_asks_to_stop(options.callback(dict(record)))))
        self._optimizer.zero_grad()
        delivered = self._deliver()
        scoring.report_final(self._history[: int(delivered["epoch"])])

    def _train_epoch(self, step: OptimizerStep, progress: tqdm) -> Record:
        network, options, epoch = self._network, self._options, len(self._history)
        start, cpu_start = time.perf_counter(), time.process_time()
        rate = float(self._optimizer.param_groups[0]["lr"])
        step.reset()
        with module_mode(self._model, training=True, freeze_batchnorm=options.freeze_batchnorm):
            for number, (x, y, rows) in enumerate(self._source.epoch(epoch), start=1):
                index = None if rows is None else network.labels(rows)
                step(Batch(network.tensor(x), network.labels(y), index, epoch + number / self._source.steps))
                if self._average is not None:
                    self._average.update()
                if options.scheduler is not None and options.scheduler_interval == "batch":
                    options.scheduler.step()
                progress.update()
        if ranks.count() > 1:  # each rank's running statistics saw only its own rows
            statistics = [buffer for buffer in self._model.buffers() if buffer.is_floating_point()]
            ranks.add_up([buffer.div_(ranks.count()) for buffer in statistics])
        record = {"epoch": epoch + 1, **step.means(), **self._objective.record(), "lr": rate}
        return record | {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}

    @contextmanager
    def _as_delivered(self, epochs: float) -> Iterator[dict[str, Any]]:
        """Makes the model what it would be if the run ended now. It yields the state from which training goes on."""
        if self._average is None:
            if self._objective.skews_statistics:
                refit_batchnorm(self._objective, self._source, epochs)
            yield self._model.state_dict()
            return
        trained_weights = copy.deepcopy(self._model.state_dict())
        try:
            self._load_average(self._average, epochs)
            yield trained_weights
        finally:
            self._model.load_state_dict(trained_weights)

    def _load_average(self, average: WeightAverage, epochs: float) -> None:
        average.copy_to_model()
        refit_batchnorm(self._objective, self._source, epochs)

    def _deliver(self) -> Record:
        """Gives the model its final weights, and returns the record of their epoch."""
        if self._options.keep_best and self._best is not None:
            self._model.load_state_dict(self._best["weights"])
            return max(reversed(self._history), key=standing)
        if self._average is not None:
            self._load_average(self._average, len(self._history))
        return self._history[-1]

    def _follow(self, record: Record) -> None:
        """Lets the best weights and the scheduler follow an epoch's scores."""
        scheduler, rank = self._options.scheduler, standing(record)
        if self._options.keep_best and (self._best is None or rank >= self._best["rank"]):
            self._best = {"rank": rank, "weights": copy.deepcopy(self._model.state_dict())}
        if isinstance(scheduler, ReduceLROnPlateau):
            accuracy = rank[0] if rank else record["accuracy"]
            error = 1 - accuracy if rank else record["loss"] + record["penalty"]
            scheduler.step(accuracy if scheduler.mode == "max" else error)
        elif scheduler is not None and self._options.scheduler_interval == "epoch":
            scheduler.step()

    def _out_of_patience(self) -> bool:
        if self._options.patience is None or not self._history:
            return False
        return len(self._history) - max(self._history, key=standing)["epoch"] >= self._options.patience

    def _state(self, trained_weights: dict[str, Any]) -> dict[str, Any]:
        scheduler, generator = self._options.scheduler, self._source.generator
        return {
            "model": trained_weights,
            "optimizer": self._optimizer.state_dict(),
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "average": None if self._average is None else self._average.state_dict(),
            "method": self._objective.state_dict(),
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
        self._objective.load_state_dict(saved.get("method", {}))
        if self._options.scheduler is not None:
            self._options.scheduler.load_state_dict(saved["scheduler"])
        if self._average is not None:
            self._average.load_state_dict(saved["average"])
        if self._source.generator is not None and saved["loader"] is not None:
            self._source.generator.set_state(saved["loader"])
        self._history[:], self._best = saved["history"], saved["best"]
        set_random_state(saved["random"][ranks.index() % len(saved["random"])])


def _asks_to_stop(answer: Any) -> bool:
    """Only a truth value counts, numpy's and torch's included: a callback may return whatever its logger did."""
    value = answer.item() if isinstance(answer, np.generic | np.ndarray | Tensor) and answer.ndim == 0 else answer
    return value is True
