"""Tunes and trains a study's models in a folder, from which any part of the work can be resumed."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier
from torch.utils.data import DataLoader

from art_geometry.adapter.arrays import check_labels, class_indices
from art_geometry.adapter.network import opened
from art_geometry.adapter.threats import threat_model
from art_geometry.loading import data
from art_geometry.loading.models import wrap
from art_geometry.loading.pixels import as_model_inputs
from art_geometry.recipes import networks
from art_geometry.recipes.studies import Method, Study
from art_geometry.recipes.tuning import tune
from art_geometry.reporting import storage
from art_geometry.runtime import ranks
from art_geometry.runtime.checkpoints import digest
from art_geometry.runtime.randomness import seeded
from art_geometry.runtime.speedups import Workload
from art_geometry.trainers.alarms import TrainingWarning
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.validation import Validation

type Arrays = tuple[np.ndarray, np.ndarray]
_VALIDATION_POINTS, _TUNING_POINTS, _TUNING_EPOCHS = 5000, 15000, 2
_SMALL_SCHEDULES_RATE = 3e-3


@dataclass(frozen=True)
class Options:
    """The command line's choices. None leaves a value to the schedule."""

    out: str
    schedule: str = "reduced"
    data: str | None = None
    data_root: str = "data"
    epochs: int | None = None
    train_points: int | None = None
    test_points: int | None = None
    pretrained: bool = True
    mixed_precision: bool = False
    device: str = "auto"
    verbose: bool = True


class Run:
    def __init__(self, study: Study, options: Options) -> None:
        self.study, self.options = study, options
        overrides = {key: getattr(options, key) for key in ("epochs", "train_points", "test_points")}
        self.schedule = getattr(study, options.schedule)._replace(**{k: v for k, v in overrides.items() if v})
        self.folder = Path(options.out) / f"{study.name}-{options.schedule}"
        self.train_set, self.test_set = self._read("train", self.schedule.train_points), self._read("test", None)
        settings = self.schedule._asdict() | {"data": digest([self.train_set, self.test_set])}
        settings |= {"mixed_precision": options.mixed_precision, "pretrained": options.pretrained}
        if (earlier := self.result("settings", lambda: settings)) != settings:
            changed = ", ".join(key for key in settings if earlier.get(key) != settings[key])
            raise ValueError(f"{self.folder} holds results for another {changed}. Choose another --out.")

    def saved(self, name: str) -> Any:
        path = self.folder / f"{name}.json"
        return ranks.from_first(
            storage.load(path, "result", lambda content: content["value"]) if path.exists() else None
        )

    def result(self, name: str, compute: Callable[[], Any]) -> Any:
        """The saved value of `name`, which is computed and saved if there is none."""
        if (value := self.saved(name)) is None:
            value = json.loads(json.dumps(compute()))
            storage.write_text(self.folder / f"{name}.json", storage.dumps("result", {"value": value}) + "\n", True)
        return value

    @cached_property
    def attacked_set(self) -> Arrays:
        """A fixed random part of the test set."""
        chosen = np.random.default_rng(0).permutation(len(self.test_set[0]))[: self.schedule.test_points]
        return self.test_set[0][chosen], self.test_set[1][chosen]

    def trained(self, key: str, seed: int) -> PyTorchClassifier:
        """Trains, resumes or just loads one model, and saves its history as the result `<key>-seed<seed>.training`."""
        method, name = self.study.methods[key], f"{key}-seed{seed}"
        tuning = partial(tune, method.grid, partial(self._score, method))
        value = self.result(f"{key}.tuning", tuning)["chosen"] if method.grid else None
        # Studies of test error plot it by epoch; it chooses nothing.
        watch = {} if self.study.threats else {"validation_data": self.test_set}
        trainer = self._fit(method, value, self.train_set, seed, False, checkpoint=self.folder / f"{name}.pt", **watch)
        records = [*getattr(trainer, "teacher_history_", []), *trainer.history]
        seconds = sum(
            record["cpu_seconds" if trainer.classifier.device.type == "cpu" else "seconds"] for record in records
        )
        correct = int((trainer.predict(self.test_set[0]).argmax(1) == self.test_set[1]).sum())
        summary = {"value": value, "seconds": seconds, "clean": [correct, len(self.test_set[1])]}
        self.result(f"{name}.training", lambda: summary | {"history": trainer.history})
        return trainer.classifier

    def _read(self, split: str, points: int | None) -> Arrays:
        raw = data.read(self.options.data or self.study.data, split, root=self.options.data_root, points=points)
        x = as_model_inputs(raw)[0]
        if x.ndim != 4 or x.shape[2] != x.shape[3]:
            raise ValueError(f"The recipes take square images, not inputs of shape {x.shape[1:]}.")
        trial = wrap(networks.small_net(channels=x.shape[1], side=x.shape[2]), x, device="cpu")
        return x, class_indices(check_labels(trial, raw.y, len(x), "The label array"))

    def _fit(self, method: Method, value: Any, arrays: Arrays, seed: int, shortened: bool, **options: Any) -> Trainer:
        study, schedule, (x, y) = self.study, self.schedule, arrays
        keywords = ({method.tuned: value} if method.grid else {}) | (
            {"probes": schedule.probes} if method.uses_probes else {}
        )
        small = self.options.schedule == "small"
        factory: Any = study.small_network if small or shortened else study.network
        if method.ramp_if_small and (small or shortened):
            keywords["ramp"] = 1
        extra = {"pretrained": self.options.pretrained} if factory is networks.densenet121 else {}
        epochs = min(_TUNING_EPOCHS, schedule.epochs) if shortened else schedule.epochs
        # So few epochs need standardized inputs and a one-cycle rate to get anywhere.
        rate = _SMALL_SCHEDULES_RATE if small else study.learning_rate
        mean, std = self._statistics if small else (0.0, 1.0)
        with seeded(seed):
            model = factory(channels=x.shape[1], side=x.shape[2], **extra)
            classifier = wrap(model, x, learning_rate=rate, mean=mean, std=std, device=self.options.device)
            if study.one_cycle or small:
                steps = epochs * -(-len(x) // schedule.batch_size)
                cycle = torch.optim.lr_scheduler.OneCycleLR(classifier.optimizer, rate, steps + 1)
                options |= {"scheduler": cycle, "scheduler_interval": "batch"}
            options |= {"nb_epochs": epochs, "verbose": self.options.verbose}
            options["mixed_precision"] = self.options.mixed_precision
            trainer = method.trainer(classifier, **keywords)
            if study.augment:
                trainer.fit_generator(_augmented(x, y, schedule.batch_size), **options)
            else:
                trainer.fit(x, y, batch_size=schedule.batch_size, **options)
        return trainer

    @cached_property
    def _statistics(self) -> tuple[float, float]:
        return float(self.train_set[0].mean()), float(self.train_set[0].std())

    def _score(self, method: Method, value: Any) -> list[float]:
        """Clean and robust accuracy on a validation split of the training set."""
        (x, y), shortened = self.train_set, self.options.schedule != "full"
        order = np.random.default_rng(0).permutation(len(x))
        held, kept = np.split(order, [min(_VALIDATION_POINTS, len(x) // 5)])
        kept = kept[:_TUNING_POINTS] if shortened else kept
        checkpoint = None if shortened else self.folder / f"tuning-{digest([method.title, value])[:8]}.pt"
        try:  # a bad candidate simply loses
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TrainingWarning)
                classifier = self._fit(
                    method, value, (x[kept], y[kept]), 0, shortened, checkpoint=checkpoint
                ).classifier
        except FloatingPointError:
            return [0.0] * (1 + len(self.study.threats))
        with opened(classifier, x) as network:
            model = network.for_search(Workload(per_pass=len(held), total=len(x)))
            threats = [None, *(threat_model(network, x.shape, *threat) for threat in self.study.threats)]
            clean, *robust = (Validation(network, lambda: model, (x[held], y[held]), threat)() for threat in threats)
        return [clean["val_accuracy"], *(scores["val_robust_accuracy"] for scores in robust)]


def _augmented(x: np.ndarray, y: np.ndarray, batch_size: int) -> DataLoader[Any]:
    """Batches with random shifts of up to two pixels and horizontal flips, as in Miyato et al."""

    def collate(rows: list[int]) -> tuple[torch.Tensor, np.ndarray]:
        side, padded = x.shape[2], F.pad(torch.from_numpy(x[rows]), (2, 2, 2, 2), mode="reflect")
        shifts = torch.randint(5, (len(rows), 2)).tolist()
        images = torch.stack(
            [image[:, i : i + side, j : j + side] for image, (i, j) in zip(padded, shifts, strict=True)]
        )
        return torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, images.flip(3), images), y[rows]

    rows: Any = range(len(x))
    return DataLoader(rows, batch_size, shuffle=True, collate_fn=collate, drop_last=len(x) > batch_size)
