"""The models on which the protocols are compared, and pyautoattack's verdict on each. Both are cached."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyautoattack
import torch
from art.attacks.evasion import ProjectedGradientDescent
from torch import nn

import art_geometry
from art_geometry.recipes.networks import lenet, small_net
from benchmarks.blind import RECIPES, load_blind
from benchmarks.common import CACHE, DEVICE, counted_passes, images, seed_all, wrap
from benchmarks.published import PUBLISHED, load_published


class Case(NamedTuple):
    """`masked` models are those on which Square adds over half a point in pyautoattack.

    A case has more points where few survive, since only survivors cost AutoAttack much.
    """

    model: str
    norm: float
    eps: float
    points: int = 200
    masked: bool = False

    @property
    def name(self):
        return f"{self.model}-L{self.norm:g}-{self.eps:.3g}"


def both_norms(model, linf, l2, **options):
    return [Case(model, np.inf, linf, **options), Case(model, 2, l2, **options)]


CASES = [
    Case("undefended", np.inf, 0.08, points=500),
    Case("undefended", 2, 1.0),
    Case("pgd", np.inf, 0.2),
    Case("pgd", 2, 1.5, masked=True),
    *both_norms("pgd", 0.25, 2.5, points=500, masked=True),
    Case("isometry", np.inf, 0.15, points=500),
    Case("isometry", 2, 1.5),
    *both_norms("rounding", 0.08, 1.0, masked=True),
    *both_norms("hidden", 0.08, 1.0, masked=True),
    *both_norms("atrm", 0.15, 1.5),
    Case("fast-adversarial", np.inf, 0.2),
    Case("fast-adversarial", 2, 1.5, masked=True),
    *both_norms("scaled", 0.08, 1.0),
    *both_norms("fashion-atrm", 0.05, 1.0),
    Case("fashion-pgd", np.inf, 0.1),
    Case("fashion-pgd", 2, 1.0, masked=True),
    Case("fashion-pgd", np.inf, 0.15, masked=True),
    Case("fashion-pgd", 2, 2.0, points=500, masked=True),
    Case("lenet-isometry", np.inf, 0.15, points=100),
    Case("lenet-isometry", 2, 1.5),
    *both_norms("resnet18", 1 / 255, 0.15, points=30),
    *(Case(name, np.inf, known.eps, points=500 if "mlp" in name else 200) for name, known in PUBLISHED.items()),
    Case("mnist_cnn_a_adv", 1, 10.0, points=100),
    Case("cifar_cnn_a_adv", 1, 4.0, points=100),
    Case("blind-trades", np.inf, 0.1),
    Case("blind-noise", 2, 1.5, points=300),
    Case("blind-mixup", np.inf, 2 / 255),
]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def train_with_art_pgd(classifier, x, y, eps):
    """PGD-10 training by ART alone, so that these models owe nothing to the code under test."""
    attack = ProjectedGradientDescent(classifier, max_iter=10, num_random_init=1, batch_size=64, verbose=False)
    for epoch in range(3):
        for step, rows in enumerate(np.array_split(np.random.permutation(len(x)), len(x) // 64)):
            radius = eps * min(1, epoch + (step + 1) * 64 / len(x))
            attack.set_params(eps=radius, eps_step=radius / 4)
            classifier.fit(attack.generate(x[rows], y[rows]), y[rows], batch_size=128, nb_epochs=1)


def train(name, classifier, x, y):
    options = {"batch_size": 64, "nb_epochs": 1 if name.startswith("lenet") else 3, "verbose": False}
    if name.endswith("pgd"):
        train_with_art_pgd(classifier, x, y, 0.2 if name == "pgd" else 0.1)
    elif name.endswith("isometry"):
        art_geometry.PartialIsometryTrainer(classifier, condition="isometry", probes=1).fit(x, y, **options)
    elif name == "atrm":
        art_geometry.ATRMTrainer(classifier, eps=2.0, norm=2, max_iter=1).fit(x, y, **options)
    elif name == "fashion-atrm":
        art_geometry.ATRMTrainer(classifier, eps=1.0, norm=2, max_iter=1).fit(x, y, **options)
    elif name == "fast-adversarial":
        art_geometry.ATRMTrainer(classifier, eps=0.2, max_iter=1, metric="euclidean").fit(x, y, **options)
    else:
        classifier.fit(x, y, **options)


def load(name):
    """The trained classifier, its test inputs and their labels."""
    if name in RECIPES:
        return load_blind(name)
    if name == "hidden":  # the rounding model, where no search can see the rounding
        classifier, x, y = load("rounding")
        classifier.model.insert(0, Apply(lambda pixels: pixels.detach() + 0 * pixels))
        return classifier, x, y
    if name in PUBLISHED:
        return load_published(name)
    if name == "resnet18":
        from pyautoattack.examples.resnet import ResNet18

        model = ResNet18()
        path = Path(pyautoattack.__file__).parent / "examples" / "model_test.pt"
        # The file is part of a pinned dependency, and in a format that torch no longer reads as weights only.
        model.load_state_dict(torch.load(path, map_location="cpu", weights_only=False))
        return wrap(model.eval(), (3, 32, 32)), *images("cifar10")[2:]
    x, y, x_test, y_test = images("fashion" if name.startswith("fashion") else "mnist")
    seed_all(sum(name.encode()))
    model = lenet() if name.startswith("lenet") else small_net()
    path = CACHE / f"{name}.pt"
    if not path.exists():
        train(name, wrap(model), x, y)
        CACHE.mkdir(exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, map_location="cpu"))
    if name == "scaled":
        model.append(Apply(lambda logits: 1000 * logits))
    if name == "rounding":
        model.insert(0, Apply(lambda pixels: torch.round(pixels * 16) / 16))
    return wrap(model.eval()), x_test, y_test


def reference(case):
    """Which points survive pyautoattack's standard version on one thread, with the CPU seconds and passes it took."""
    # pyautoattack sees the same values and the same zero gradients in both.
    path = CACHE / f"{case.name.replace('hidden', 'rounding')}-{case.points}-{DEVICE}.npz"
    if not path.exists():
        classifier, x, y = load(case.model)
        x, y = torch.tensor(x[: case.points]), torch.tensor(y[: case.points])
        attack = pyautoattack.AutoAttack(classifier.model, norm=f"L{case.norm:g}", eps=case.eps, seed=0, device=DEVICE)
        start = time.process_time()
        with counted_passes(classifier.model) as passes:
            _, predicted = attack.run_standard_evaluation(x, y, batch_size=250)
        CACHE.mkdir(exist_ok=True)
        np.savez(path, robust=(predicted == y).numpy(), seconds=time.process_time() - start, passes=passes[0])
    with np.load(path) as file:
        return file["robust"], float(file["seconds"]), int(file["passes"])
