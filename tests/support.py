"""Small classifiers and data for the tests. ART_GEOMETRY_DEVICE=cuda puts them on the GPU."""

import functools
import os

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from sklearn.datasets import load_digits
from torch import nn

DEVICE = os.environ.get("ART_GEOMETRY_DEVICE", "cpu")
DEVICE_TYPE = "gpu" if DEVICE == "cuda" else "cpu"
if DEVICE == "cuda" and not torch.cuda.is_available():
    raise RuntimeError("ART_GEOMETRY_DEVICE=cuda, but torch finds no GPU.")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(inputs, classes, *after, hidden=32, activation=nn.ReLU):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, classes), *after)


def wrap(model, shape, classes, *, loss=None, lr=1e-2, clip_values=(0.0, 1.0), cls=PyTorchClassifier, **options):
    optimizer = lr and torch.optim.Adam(model.parameters(), lr)
    loss = loss or nn.CrossEntropyLoss()
    return cls(model, loss, shape, classes, optimizer, clip_values=clip_values, device_type=DEVICE_TYPE, **options)


def linear(weight, bias, clip_values=None, **options):
    layer = nn.Linear(*weight.shape[::-1]).double()
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return wrap(layer, weight.shape[1:], len(weight), clip_values=clip_values, **options)


@functools.cache
def digits():
    """x_train, y_train, x_test, y_test as 8 x 8 images in [0, 1]."""
    data, order = load_digits(), np.random.default_rng(0).permutation(1797)
    x, y = (data.images[order, None] / 16).astype(np.float32), data.target[order]
    x.flags.writeable = False
    return x[:1297], y[:1297], x[1297:], y[1297:]


@functools.cache
def _digits_weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        classifier = wrap(mlp(64, 10), (1, 8, 8), 10)
        classifier.fit(*digits()[:2], batch_size=64, nb_epochs=10)
    return classifier.model.state_dict()


def digits_classifier(before=(), after=(), **options):
    """A trained network, with functions in front of it and behind it."""
    model = mlp(64, 10)
    model.load_state_dict(_digits_weights())
    return wrap(nn.Sequential(*map(Apply, before), *model, *map(Apply, after)), (1, 8, 8), 10, **options)


def accuracy(classifier, x, y):
    return (classifier.predict(x).argmax(1) == y).mean()


def distances(x_adv, x, norm):
    return np.linalg.norm((x_adv.astype(np.float64) - x).reshape(len(x), -1), norm, axis=1)


def weights(classifier):
    return torch.cat([value.detach().flatten().double().cpu() for value in classifier.model.state_dict().values()])


def titles(report):
    return {warning.kind.value for warning in report.warnings}
