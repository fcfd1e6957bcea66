"""What the trainers achieve at their defaults. Finished rows are kept, so it can be stopped and run again.

python -m benchmarks.training [name prefix ...]
"""

import sys
import time
from functools import partial

import numpy as np
import torch
from sklearn import datasets
from torch import nn

from art_geometry import ATRMTrainer, PartialIsometryTrainer, Trainer, evaluate
from art_geometry.recipes.networks import small_net
from benchmarks.common import images, seed_all, store, stored, wrap


def mlp(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, classes))


def split(x, y):
    order = np.random.default_rng(0).permutation(len(x))
    train, test = np.split(order, [len(x) - min(500, len(x) // 3)])
    return x[train].astype(np.float32), y[train], x[test].astype(np.float32), y[test]


def pictures(name, eps, norm=2, protocol="standard", **network):
    return images(name), wrap(small_net(**network)), 3, {"eps": eps, "norm": norm, "protocol": protocol}


def digits(classes=10):
    x, y = datasets.load_digits(return_X_y=True)
    return split(x / 16, y % classes), wrap(mlp(64, classes), (64,), classes), 50, {"eps": 0.5, "norm": 2}


def raw_table(load, standardize):
    x, y = load(return_X_y=True)
    classifier = wrap(mlp(x.shape[1], y.max() + 1), x.shape[1:], int(y.max()) + 1, None)
    if standardize:
        classifier.set_params(preprocessing=(x.mean(0), x.std(0)))
    return split(x, y), classifier, 100, {"eps": 0.25 * x.std(0), "protocol": "fast"}


def hundred_classes():
    """Two digits side by side."""
    x, y, x_test, y_test = digits()[0]

    def pairs(x, y, count):
        left, right = np.random.default_rng(0).integers(len(x), size=(2, count))
        return np.hstack([x[left], x[right]]), 10 * y[left] + y[right]

    data = *pairs(x, y, 10000), *pairs(x_test, y_test, 1000)
    return data, wrap(mlp(128, 100), (128,), 100), 20, {"eps": 0.4, "norm": 2, "protocol": "fast"}


MNIST, LINF = partial(pictures, "mnist", 1.5), partial(pictures, "mnist", 0.15, np.inf)
TASKS = {
    "fashion": partial(pictures, "fashion", 1.0),
    "digits": digits,
    "odd or even": partial(digits, 2),
    "cancer raw": partial(raw_table, datasets.load_breast_cancer, False),
    "cancer standardized": partial(raw_table, datasets.load_breast_cancer, True),
    "wine standardized": partial(raw_table, datasets.load_wine, True),
    "iris standardized": partial(raw_table, datasets.load_iris, True),
    "100 classes": hundred_classes,
}
ROWS = {"mnist plain 0": (MNIST, Trainer)}
for seed in range(3):
    ROWS[f"mnist isometry {seed}"] = MNIST, PartialIsometryTrainer
    ROWS[f"mnist isometry batchnorm {seed}"] = partial(MNIST, batchnorm=True), PartialIsometryTrainer
    ROWS[f"mnist atrm {seed}"] = MNIST, partial(ATRMTrainer, eps=2.0, norm=2)
ROWS["linf atrm 0"] = LINF, partial(ATRMTrainer, eps=0.2)
ROWS["linf pgd-10 0"] = LINF, partial(ATRMTrainer, eps=0.2, max_iter=10, metric="euclidean")
for name, task in TASKS.items():
    ROWS[f"{name} plain 0"], ROWS[f"{name} isometry 0"] = (task, Trainer), (task, PartialIsometryTrainer)


def measure(name):
    task, trainer = ROWS[name]
    seed_all(int(name.split()[-1]))
    (x, y, x_test, y_test), classifier, epochs, threat = task()
    start = time.process_time()
    trainer(classifier).fit(x, y, batch_size=64, nb_epochs=epochs, verbose=False)
    seconds = time.process_time() - start
    report = evaluate(classifier, x_test[:500], y_test[:500], verbose=False, **threat)
    clean = float((classifier.predict(x_test).argmax(1) == y_test).mean())
    return {
        "clean": round(100 * clean, 2),
        "robust": round(100 * report.robust_accuracy, 1),
        "seconds": round(seconds, 1),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for prefix in sys.argv[1:] or [""]:
        for name in ROWS:
            if name.startswith(prefix) and name not in stored("training"):
                store("training", name, measure(name))
