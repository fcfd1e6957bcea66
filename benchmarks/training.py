"""What the trainers achieve at their defaults. Weights and finished rows are kept, so it can be stopped and run again.

python -m benchmarks.training [--protocol fast] [--points N] [regular expression for the rows' names ...]
"""

import argparse
import copy
import re
import time
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import art_geometry as ag
from benchmarks import training_tasks as tasks
from benchmarks.common import CACHE, seed_all, store, stored


class Row(NamedTuple):
    task: tasks.Task
    trainer: object
    seed: int = 0
    fit_options: dict | None = None


def rows():
    pgd = partial(ag.ATRMTrainer, max_iter=10, metric="euclidean")
    for seed in range(3):
        yield f"MNIST: isometry, seed {seed}", Row(tasks.MNIST, ag.PartialIsometryTrainer, seed)
    yield "MNIST: plain", Row(tasks.MNIST, ag.Trainer)
    yield "MNIST, LeNet: isometry", Row(tasks.LENET, ag.PartialIsometryTrainer)

    for name, task, eps, noises, weights in (
        ("Fashion-MNIST", tasks.FASHION, 1.0, (0.2, 0.4, 0.6), (0.03, 0.1, 0.3, 1.0)),
        ("CIFAR-10, BatchNorm", tasks.CIFAR_BATCHNORM, 0.5, (0.08, 0.15, 0.3), (0.003, 0.01, 0.03, 0.1, 0.3)),
    ):
        yield f"{name}: isometry", Row(task, partial(ag.PartialIsometryTrainer, eps=eps))
        yield f"{name}: PGD-10", Row(task, partial(pgd, eps=eps, norm=2))
        for noise in noises:
            yield f"{name}: noise {noise}", Row(task, partial(ag.PartialIsometryTrainer, noise=noise, weight=0))
        for weight in weights:
            yield f"{name}: Jacobian {weight}", Row(task, partial(ag.JacobianTrainer, weight=weight))

    yield "ResNet-18: as given", Row(tasks.resnet(steps=0), None)
    for optimizer in tasks.FINE_TUNERS:
        for steps in (12, 200):
            row = Row(tasks.resnet(steps, optimizer), ag.PartialIsometryTrainer, fit_options={"mixed_precision": True})
            yield f"ResNet-18: isometry, {steps} steps of {optimizer}", row

    for name, task in tasks.SMALL.items():
        yield f"{name}: plain", Row(task, ag.Trainer)
        yield f"{name}: isometry", Row(task, ag.PartialIsometryTrainer)

    atrm = partial(ag.ATRMTrainer, eps=0.3)
    for seed in range(3):
        yield f"MNIST at 0.3: ATRM, seed {seed}", Row(tasks.MNIST_WIDE, atrm, seed)
    yield "MNIST at 0.3: ATRM, Euclidean metric", Row(tasks.MNIST_WIDE, partial(atrm, metric="euclidean"))
    yield "MNIST at 0.3: PGD-10", Row(tasks.MNIST_WIDE, partial(pgd, eps=0.3))
    recipe = partial(ag.ATRMTrainer, eps=0.32, metric="euclidean")
    yield "MNIST at 0.3, recipe", Row(tasks.RECIPE, recipe, fit_options={"augment": tasks.shift_by_a_pixel})
    yield "MNIST at 0.3, constant rate: ATRM", Row(tasks.MNIST_LONG, atrm)
    for steps in (8, 16):
        yield f"CIFAR-10 at {steps}/255: ATRM", Row(tasks.cifar_long(steps / 255), partial(atrm, eps=steps / 255))


def train(row, data):
    """The weights to judge, which are the last or those of each epoch, and what the training cost."""
    task, (x, y, _, _) = row.task, data
    seed_all(row.seed)
    classifier, states = task.classifier(x, y), []
    if row.trainer is None:
        return {"states": [classifier.model.state_dict()], "seconds": 0.0, "history": [], "warnings": []}
    options = {"batch_size": task.batch_size, "nb_epochs": task.epochs, "verbose": False} | (row.fit_options or {})
    if task.one_cycle:
        steps = task.epochs * -(-len(x) // task.batch_size)
        cycle = torch.optim.lr_scheduler.OneCycleLR(classifier.optimizer, task.rate, total_steps=steps)
        options |= {"scheduler": cycle, "scheduler_interval": "batch"}
    if task.judge_each_epoch:
        options["callback"] = lambda _: states.append(copy.deepcopy(classifier.model.state_dict()))
    trainer, start = row.trainer(classifier), time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(x, y, **options)
    return {
        "seconds": time.process_time() - start,
        "states": states or [classifier.model.state_dict()],
        "history": trainer.history,
        "warnings": [str(warning.message) for warning in caught],
    }


def trained(name, row):
    """One run for each fold of the task's data."""
    path = CACHE / "training" / (re.sub(r"[^\w.]+", "-", name) + ".pt")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save([train(row, data) for data in row.task.folds()], path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return torch.load(path)


def percent(row, runs, correct, state=-1):
    """The share of all folds' test points for which `correct(classifier, x, y)` holds."""
    verdicts = []
    for run, (x, y, x_test, y_test) in zip(runs, row.task.folds(), strict=True):
        classifier = row.task.classifier(x, y)
        classifier.model.load_state_dict(run["states"][state])
        verdicts.append(correct(classifier, x_test, y_test))
    return round(100 * float(np.concatenate(verdicts).mean()), 2)


def measure(name, row, protocol, points=None):
    """A figure goes under its protocol's name, and that of its `points` if they are not the task's usual ones."""
    result, key = stored("training").get(name), protocol if points is None else f"{protocol} on {points}"
    points = points or row.task.points
    if result is not None and key in result["robust"]:
        return
    runs = trained(name, row)
    result = result or {
        "clean": percent(row, runs, lambda classifier, x, y: classifier.predict(x).argmax(1) == y),
        "seconds": round(sum(run["seconds"] for run in runs), 1),
        "attack_steps": [record["attack_steps"] for record in runs[0]["history"] if "attack_steps" in record],
        "warnings": [warning for run in runs for warning in run["warnings"]],
        "robust": {},
    }

    def robust(threat, classifier, x, y):
        return ag.evaluate(classifier, x[:points], y[:points], protocol=protocol, verbose=False, **threat).robust

    result["robust"][key] = [
        percent(row, runs, partial(robust, threat), state)
        for threat in row.task.threats()
        for state in range(len(runs[0]["states"]))
    ]
    store("training", name, result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--protocol", default="fast")
    parser.add_argument("--points", type=int)
    parser.add_argument("patterns", nargs="*", default=[""])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for pattern in arguments.patterns:
        for name, row in rows():
            if re.search(pattern, name):
                measure(name, row, arguments.protocol, arguments.points)
