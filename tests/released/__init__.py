"""Files that commit 2ce663d wrote, all at format version 1, and the calls that wrote them. Never write them again."""

from pathlib import Path

import safetensors.torch
import torch
from torch.utils.data import DataLoader, TensorDataset

import art_geometry as ag
from tests.support import Apply, digits, mlp, wrap

FOLDER = Path(__file__).parent
X, Y = (part[:40] for part in digits()[2:])


def classifier(before=lambda x: x):
    model = mlp(64, 10, hidden=12)
    model.load_state_dict(safetensors.torch.load_file(FOLDER / "weights.safetensors"))
    return wrap(torch.nn.Sequential(Apply(before), model), (1, 8, 8), 10)


def evaluate(model, **options):
    return ag.evaluate(model, X, Y, **{"eps": 0.08, "verbose": False} | options)


def curve(model, **options):
    return ag.robustness_curve(model, X, Y, eps=[0.04, 0.08], protocol="fast", verbose=False, **options)


def fit_atrm(checkpoint, nb_epochs, **method):
    trainer = ag.ATRMTrainer(classifier(), eps=0.1, **method)
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.classifier.optimizer, 1, 0.5)
    options = {"validation_data": (X, Y), "keep_best": True, "scheduler": scheduler, "verbose": False}
    trainer.fit(*digits()[:2], nb_epochs=nb_epochs, checkpoint=checkpoint, **options)
    return trainer


def fit_isometry(checkpoint, nb_epochs, **method):
    trainer = ag.PartialIsometryTrainer(classifier(), **method)
    data = TensorDataset(*map(torch.tensor, digits()[:2]))
    loader = DataLoader(data, 128, shuffle=True, generator=torch.Generator().manual_seed(0))
    trainer.fit_generator(loader, nb_epochs, checkpoint=checkpoint, verbose=False)
    return trainer
