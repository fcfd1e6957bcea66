"""Both methods beside plain training, on scikit-learn's digits, with no download."""

from functools import partial

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from art_geometry.evaluation.api import evaluate
from art_geometry.loading.models import wrap
from art_geometry.reporting.report import Report
from art_geometry.runtime.randomness import seeded
from art_geometry.trainers.atrm import ATRMTrainer
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.isometry import PartialIsometryTrainer

EPS = 0.5


def demo(
    *, seed: int = 0, device: str = "auto", epochs: int = 50, points: int = 300, verbose: bool = True
) -> list[Report]:
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(images, digits.target, test_size=points, random_state=0)
    reports = []
    trainers = {
        "Plain": Trainer,
        "ATRM": partial(ATRMTrainer, eps=EPS, norm=2),
        "Partial isometry": partial(PartialIsometryTrainer, eps=EPS),
    }
    for name, trainer in trainers.items():
        with seeded(seed):
            model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
            classifier = wrap(model, x, learning_rate=1e-3, device=device)
            trainer(classifier).fit(x, y, batch_size=64, nb_epochs=epochs, verbose=verbose)  # type: ignore[operator]
        reports.append(evaluate(classifier, x_test, y_test, eps=EPS, norm=2, seed=seed, name=name, verbose=verbose))
    return reports
