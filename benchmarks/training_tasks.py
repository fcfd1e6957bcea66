"""The data, networks and threats on which the trainers are measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from sklearn import datasets
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torchvision.transforms import Normalize

from art_geometry.recipes.networks import lenet, small_net
from benchmarks import zoo
from benchmarks.common import images, wrap

FINE_TUNERS = {"SGD": (partial(torch.optim.SGD, momentum=0.9), 1e-3), "Adam": (torch.optim.Adam, 1e-4)}


@dataclass(frozen=True)
class Task:
    """`folds` gives a list of (x_train, y_train, x_test, y_test), and `threats` a list of `evaluate`'s keywords."""

    folds: Callable
    network: Callable
    epochs: int
    threats: Callable
    rate: float = 5e-3
    one_cycle: bool = True
    optimizer: Callable = torch.optim.Adam
    batch_size: int = 100
    points: int = 500
    clip_values: tuple | None = (0.0, 1.0)
    standardize: bool = False
    judge_each_epoch: bool = False

    def classifier(self, x, y):
        classifier = wrap(self.network(), x.shape[1:], int(y.max()) + 1, self.clip_values)
        classifier.set_params(optimizer=self.optimizer(classifier.model.parameters(), self.rate))
        if self.standardize:
            classifier.set_params(preprocessing=(x.mean(0), x.std(0)))
        return classifier


def l2(eps):
    return lambda: [{"eps": eps, "norm": 2}]


def linf(eps):
    return lambda: [{"eps": eps}]


def pictures(name):
    return lambda: [images(name)]


def batchnorm_net():
    layers = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def recipe_net():
    """A first layer of stride 1 can learn to threshold each pixel, which is most of MNIST's robustness."""
    layers = [Normalize([0.13], [0.31]), nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()]
    for inputs, outputs in ((16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10))


def shift_by_a_pixel(x):
    top, left = torch.randint(3, (2,)).tolist()
    return nn.functional.pad(x, (1, 1, 1, 1))[..., top : top + 28, left : left + 28]


def mlp(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, classes))


def resnet18():
    return zoo.load("resnet18")[0].model


def cifar_long(eps):
    return replace(
        MNIST_LONG,
        folds=pictures("cifar10"),
        network=partial(small_net, channels=3, side=32),
        epochs=10,
        threats=linf(eps),
    )


def resnet(steps, optimizer="SGD"):
    """Fine-tuning for one pass over `steps` batches of 32. Only the longer run is attacked, since that is slow."""

    def folds():
        x, y, x_test, y_test = images("cifar10")
        rows = slice(32 * steps or None)
        return [(x[rows], y[rows], x_test[:1000], y_test[:1000])]

    make, rate = FINE_TUNERS[optimizer]
    threats = list if 0 < steps < 100 else l2(0.25)
    return Task(folds, resnet18, 1, threats, rate, one_cycle=False, optimizer=make, batch_size=32, points=100)


def digits(top=1.0):
    x, y = datasets.load_digits(return_X_y=True)
    x = (x * top / 16).astype(np.float32)
    test, train = np.split(np.random.default_rng(0).permutation(len(x)), [500])
    return [(x[train], y[train], x[test], y[test])]


def pairs_of_digits():
    """Two digits side by side make 100 classes."""
    ((x, y, x_test, y_test),) = digits()

    def pairs(x, y, count):
        left, right = np.random.default_rng(0).integers(len(x), size=(2, count))
        return np.hstack([x[left], x[right]]), 10 * y[left] + y[right]

    return [(*pairs(x, y, 10000), *pairs(x_test, y_test, 1000))]


def table(load, standardize):
    """These tables are small, so each row is tested once, in three folds."""
    x, y = load(return_X_y=True)
    x = x.astype(np.float32)
    splits = StratifiedKFold(3, shuffle=True, random_state=0).split(x, y)
    folds = [(x[train], y[train], x[test], y[test]) for train, test in splits]
    network = partial(mlp, x.shape[1], y.max() + 1)
    return Task(lambda: folds, network, 100, linf(0.25 * x.std(0)), clip_values=None, standardize=standardize)


MNIST = Task(pictures("mnist"), small_net, 3, lambda: linf(0.15)() + l2(1.5)())
LENET = replace(MNIST, network=lenet, epochs=5, rate=3e-3)
FASHION = Task(pictures("fashion"), small_net, 3, l2(1.0))
CIFAR_BATCHNORM = Task(pictures("cifar10"), batchnorm_net, 4, l2(0.5), rate=3e-3)
MNIST_WIDE = Task(pictures("mnist"), small_net, 6, linf(0.3))
RECIPE = replace(MNIST_WIDE, network=recipe_net, epochs=20, rate=2e-3, points=10000)
MNIST_LONG = replace(MNIST_WIDE, epochs=20, rate=1e-3, one_cycle=False, judge_each_epoch=True)
SMALL = {
    "Digits in 0-1": Task(digits, partial(mlp, 64, 10), 50, l2(0.5)),
    "Digits in 0-255": Task(partial(digits, 255), partial(mlp, 64, 10), 50, l2(0.5 * 255), clip_values=(0.0, 255.0)),
    "100 classes": Task(pairs_of_digits, partial(mlp, 128, 100), 20, l2(0.4)),
    "Cancer, raw": table(datasets.load_breast_cancer, standardize=False),
    "Cancer, scaled": table(datasets.load_breast_cancer, standardize=True),
    "Wine, raw": table(datasets.load_wine, standardize=False),
    "Wine, scaled": table(datasets.load_wine, standardize=True),
    "Iris, scaled": table(datasets.load_iris, standardize=True),
}
