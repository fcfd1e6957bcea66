"""Defended classifiers that others trained, whose weights and `points.npz` are read from the data folder.

The two MLPs are from Salman et al. (robust-verify-benchmark). The other networks, two of them by Dathathri et al., and
the lists of points are from alpha-beta-CROWN.
"""

from typing import NamedTuple

import numpy as np
from safetensors.torch import load_file
from torch import nn
from torchvision.transforms import Normalize

from art_geometry.recipes.networks import small_net
from benchmarks.common import DATA, images, wrap

# MNIST test images on which a MIP solver breaks mnist_cnn_a_adv at L-infinity 0.3, and standard AutoAttack does not.
HARD = [273, 1729, 2113, 2318, 2745, 2769, 3343, 3468, 4311, 4547, 4868, 7071, 7799, 8049, 8258, 8374, 8578, 8702]
HARD += [9697, 9711]


class Published(NamedTuple):
    """Robust accuracy in percent, by the best published attack and by proof, on `points` test images."""

    eps: float
    points: int
    attacked: float
    proved: float


PUBLISHED = {
    "mnist_lpd_mlp_01": Published(0.1, 10000, attacked=85.55, proved=85.55),
    "mnist_lpd_mlp_03": Published(0.3, 10000, attacked=40.15, proved=40.15),
    "mnist_cnn_a_adv": Published(0.3, 200, attacked=76.5, proved=76.0),
    "cifar_cnn_a_adv": Published(2 / 255, 200, attacked=50.0, proved=48.5),
    "cifar_resnet2b": Published(2 / 255, 10000, attacked=54.82, proved=26.88),
}


class Block(nn.Module):
    def __init__(self, inputs, stride):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(inputs, 16, 3, stride, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))
        self.skip = nn.Conv2d(inputs, 16, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.skip(x) + self.branch(x)).relu()


def layers(name):
    def head(features):
        return [nn.Linear(features, 100), nn.ReLU(), nn.Linear(100, 10)]

    if name.startswith("mnist_lpd"):
        return [nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), *head(100)]
    if name == "mnist_cnn_a_adv":
        return list(small_net())
    if name == "cifar_cnn_a_adv":
        mean, deviation = (np.array([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]) / 255).tolist()
        return [Normalize(mean, deviation), *small_net(channels=3, side=32)]
    stem = [Normalize([0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616]), nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU()]
    return [*stem, Block(8, stride=2), Block(16, stride=1), nn.Flatten(), *head(1024)]


def load_published(name):
    """The classifier, and the inputs and labels behind its published figure. cifar_resnet2b gets only 200 of them."""
    model = nn.Sequential(*layers(name))
    model.load_state_dict(load_file(DATA / f"{name}.safetensors"))
    with np.load(DATA / "points.npz") as points:
        if name.startswith("cifar"):
            x, y = points["cifar_x"].transpose(0, 3, 1, 2) / np.float32(255), points["cifar_y"].astype(np.int64)
        else:
            rows = points["mnist_index"] if name == "mnist_cnn_a_adv" else slice(None)
            x, y = (part[rows] for part in images("mnist")[2:])
    return wrap(model.eval(), x.shape[1:]), np.ascontiguousarray(x), y
