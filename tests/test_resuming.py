"""A checkpoint resumes its own run and no other, and no output costs the user a result or an input."""

import base64
import errno
import json
import os
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from art.data_generators import NumpyDataGenerator, PyTorchDataGenerator
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

import art_geometry as ag
from art_geometry.cli import main
from tests.support import DEVICE, digits, digits_classifier, mlp, weights, wrap

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # such short runs learn nothing, and say so
X, Y = (part[:40] for part in digits()[:2])
DATA = TensorDataset(torch.tensor(X), torch.tensor(Y))


class Rows(Dataset):
    """A user's own data set, which shows its rows only one by one."""

    def __init__(self, x=X, y=Y, augment=lambda x: x):
        self._x, self._y, self._augment = x, y, augment

    def __len__(self):
        return len(self._x)

    def __getitem__(self, row):
        return self._augment(self._x[row].copy()), self._y[row]


def setup(*, loss=None, optimizer=torch.optim.SGD, lr=0.1, decay=0.0, schedule=None, **options):
    torch.manual_seed(0)
    classifier = wrap(mlp(64, 10), (1, 8, 8), 10, loss=loss, **options)
    classifier.set_params(optimizer=optimizer(classifier.model.parameters(), lr, weight_decay=decay))
    return classifier, schedule and schedule(classifier.optimizer)


def train(classifier, scheduler, path, epochs, data=None, **options):
    trainer = ag.Trainer(classifier)
    options |= {"nb_epochs": epochs, "scheduler": scheduler, "checkpoint": path, "verbose": False}
    trainer.fit(X, Y, batch_size=20, **options) if data is None else trainer.fit_generator(data, **options)
    return trainer.history


def assert_refused(path, cause, call):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"different.*{cause}"):
        call()
    assert path.read_bytes() == before


def halves(loader):
    return loader(range(20)), loader(range(20, 40))


def noisy(x):
    return x * np.random.default_rng().uniform(0.9, 1)  # a generator that nothing else can seed


OTHER_DATA = {
    "labels": lambda: [DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), 10) for y in (Y, (Y + 1) % 10)],
    "labels of a data set": lambda: [DataLoader(Rows(y=y), 10, shuffle=True) for y in (Y, (Y + 1) % 10)],
    "labels under augmentation": lambda: [DataLoader(Rows(y=y, augment=noisy), 10) for y in (Y, (Y + 1) % 10)],
    "inputs of a data set": lambda: [DataLoader(Rows(x), 10) for x in (X, X / 2)],
    "subset": lambda: halves(lambda rows: DataLoader(Subset(DATA, rows), 10, shuffle=True)),
    "random sampler": lambda: halves(lambda rows: DataLoader(DATA, 10, sampler=SubsetRandomSampler(rows))),
    "list as sampler": lambda: halves(lambda rows: DataLoader(DATA, 10, sampler=list(rows))),
    "list of batches": lambda: halves(lambda rows: DataLoader(DATA, batch_sampler=[list(rows)])),
    "ART's numpy generator": lambda: halves(lambda rows: NumpyDataGenerator(X[rows], Y[rows], 10)),
    "ART's torch generator": lambda: halves(lambda r: PyTorchDataGenerator(DataLoader(Subset(DATA, r), 10), 20, 10)),
}


@pytest.mark.parametrize("name", OTHER_DATA)
def test_other_labels_or_another_fold_are_refused(name, tmp_path):
    path, (first, other) = tmp_path / "run.pt", OTHER_DATA[name]()
    train(*setup(), path, 1, first)
    assert_refused(path, "data set", lambda: train(*setup(), path, 2, other))
    assert len(train(*setup(), path, 2, OTHER_DATA[name]()[0])) == 2


def weighted(top):
    return {"loss": nn.CrossEntropyLoss(torch.linspace(1, top, 10, device=DEVICE))}


def scheduled(kind, *args, **options):
    return {"schedule": lambda optimizer: kind(optimizer, *args, **options)}


STEPS, ONE_CYCLE = scheduled(lr_scheduler.StepLR, 1, 0.5), scheduled(lr_scheduler.OneCycleLR, 0.1, total_steps=9)


@pytest.mark.parametrize(
    ("first", "other", "cause"),
    [
        (weighted(2), weighted(3), "weight in the loss"),
        ({}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "label_smoothing"),
        ({}, {"loss": nn.CrossEntropyLoss(reduction="sum")}, "reduction"),
        ({}, {"decay": 0.01}, "weight_decay"),
        ({}, {"preprocessing": (0.5, 1.0)}, "mean"),
        ({"preprocessing": (0.5, 1.0)}, {"preprocessing": (0.5, 2.0)}, "std"),
        ({}, {"clip_values": (0.0, 2.0)}, "clip_values"),
        ({}, {"optimizer": torch.optim.Adam}, "optimizer"),
        ({}, {"lr": 0.01}, "learning rate"),
        (STEPS, STEPS | {"lr": 0.05}, "learning rate"),
        (STEPS, scheduled(lr_scheduler.StepLR, 1, 0.9), "gamma"),
        (ONE_CYCLE, scheduled(lr_scheduler.OneCycleLR, 0.2, total_steps=9), "learning rate"),
        (ONE_CYCLE, scheduled(lr_scheduler.OneCycleLR, 0.1, total_steps=20), "total_steps"),
    ],
)
def test_other_settings_are_refused_by_name(first, other, cause, tmp_path):
    path = tmp_path / "run.pt"
    train(*setup(**first), path, 1)
    assert_refused(path, cause, lambda: train(*setup(**other), path, 2))


def warm_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=1), lr_scheduler.CosineAnnealingLR(optimizer, 4)]
    return lr_scheduler.SequentialLR(optimizer, parts, [1])


SCHEDULES = {
    "none": {},
    "steps": STEPS,
    "one cycle": ONE_CYCLE,
    "one cycle with Adam": ONE_CYCLE | {"optimizer": torch.optim.Adam},
    "plateau": scheduled(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9),
    "restarts": scheduled(lr_scheduler.CosineAnnealingWarmRestarts, 1, 2),
    "cyclic": scheduled(lr_scheduler.CyclicLR, 0.01, 0.1, 2),
    "sequential": {"schedule": warm_then_cosine},
}


@pytest.mark.parametrize("same_objects", [True, False])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_run_resumes_whatever_its_schedule_has_done(name, same_objects, tmp_path):
    whole, part = setup(**SCHEDULES[name]), None
    expected = train(*whole, None, 4)
    for epochs in (2, 3, 4):
        part = part if part and same_objects else setup(**SCHEDULES[name])
        history = train(*part, tmp_path / "run.pt", epochs)
    assert [record["lr"] for record in history] == [record["lr"] for record in expected]
    assert_close(weights(part[0]), weights(whole[0]))


@pytest.mark.parametrize("augment", [noisy, lambda x: x * np.random.rand(), lambda x: x * torch.rand(()).item()])
def test_a_loader_with_random_augmentation_resumes(augment, tmp_path):
    first = train(*setup(), tmp_path / "run.pt", 1, DataLoader(Rows(augment=augment), 10, shuffle=True))
    np.random.seed(1)
    resumed = train(*setup(), tmp_path / "run.pt", 2, DataLoader(Rows(augment=augment), 10, shuffle=True))
    assert resumed[:1] == first and len(resumed) == 2


def test_an_evaluation_resumes_where_a_near_tie_falls_the_other_way(tmp_path):
    card = {"rounding": 1e-5}

    def tie(logits):
        """Class 1 is level with class 0, but for the card's rounding."""
        return torch.cat([logits[:, :1], logits[:, :1] + card["rounding"], logits[:, 2:]], 1)

    def evaluate():
        options = {"eps": 0.3, "protocol": "fast", "checkpoint": tmp_path / "run.pt", "verbose": False}
        return ag.evaluate(classifier, X, Y, **options)

    classifier = digits_classifier(after=[tie])
    first, card["rounding"] = evaluate(), -1e-5
    assert (classifier.predict(X).argmax(1) != first.predicted).any()
    assert (evaluate().outcome == first.outcome).all()
    card["rounding"] = 5.0
    assert_refused(tmp_path / "run.pt", "model", evaluate)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text("from tests.support import mlp\ndef build():\n    return mlp(64, 10)\n")
    torch.save(digits_classifier().model.state_dict(), "w.pt")
    np.savez("data.npz", x=X, y=Y)

    def call(command, flags):
        work = "--eps 0.5 --protocol fast" if command == "evaluate" else "--method plain --epochs 1"
        line = f"{command} net.py:build --weights w.pt --data data.npz {work} {flags} --json --quiet --device {DEVICE}"
        return main(line.split()), *capsys.readouterr()

    return call


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("command", "flag", "file", "key"),
    [
        ("evaluate", "--report", "out.json", "robust_accuracy"),
        ("evaluate", "--html", "out.html", "robust_accuracy"),
        ("train", "--out", "out.pt", "history"),
        ("train", "--out", "out.safetensors", "history"),
    ],
)
def test_on_a_full_disk_the_result_comes_first_and_then_a_clear_error(command, flag, file, key, run, monkeypatch):
    monkeypatch.setattr(os, "fsync", full_disk)
    code, out, err = run(command, f"{flag} {file}")
    assert code == 2 and key in json.loads(out) and not list(Path().glob("*out*"))
    assert f"Could not write {file}: No space left" in err and "Traceback" not in err


def test_a_disk_that_fills_inside_torchs_archive_is_named(run, monkeypatch):
    class Small:
        def __init__(self, file):
            self.flush, self.room = file.flush, 1000

        def write(self, data):
            self.room -= len(data)
            return len(data) if self.room > 0 else full_disk()

    save = torch.save
    monkeypatch.setattr(torch, "save", lambda content, file: save(content, Small(file)))
    code, _, err = run("train", "--out out.pt --checkpoint run.pt")
    assert code == 2 and "Could not write run.pt: No space left" in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("evaluate", "--report w.pt"),
        ("evaluate", "--report folder/../w.pt"),
        ("evaluate", "--report link.pt"),
        ("evaluate", "--html data.npz"),
        ("evaluate", "--report net.py"),
        ("evaluate", "--checkpoint w.pt"),
        ("evaluate", "--report out --html out"),
        ("train", "--out data.npz"),
        ("train", "--out out --checkpoint out"),
    ],
)
def test_no_output_replaces_an_input_or_another_output(command, flags, run):
    Path("link.pt").symlink_to("w.pt")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, out, err = run(command, f"{flags} --force")
    assert (code, out) == (2, "") and "a file of its own" in err
    assert before == {path: path.read_bytes() for path in before}


@pytest.fixture(scope="module")
def report_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.json"
    ag.evaluate(digits_classifier(), X, Y, eps=0.5, protocol="fast", verbose=False).save(path)
    return path.read_text()


def load(text, folder):
    (folder / "report.json").write_text(text)
    return ag.Report.load(folder / "report.json")


@pytest.mark.parametrize("text", ["[" * 10**5, '{"a":' * 10**5], ids=["lists", "objects"])
def test_a_deeply_nested_report_is_refused(text, tmp_path):
    with pytest.raises(ValueError, match="damaged"):
        load(text, tmp_path)


@pytest.mark.parametrize(("shape", "error"), [([40, 1, 8, 8], ValueError), ([2**40], MemoryError), ([-1], ValueError)])
def test_a_huge_compressed_array_is_never_unpacked(shape, error, report_text, tmp_path):
    content = json.loads(report_text)
    content["x_adv"] |= {"shape": shape, "zlib_base64": base64.b64encode(zlib.compress(bytes(2**24), 1)).decode()}
    tracemalloc.start()
    try:
        with pytest.raises(error, match=r"damaged|needs about"):
            load(json.dumps(content), tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("key", ["labels", "predicted", "outcome", "broken_by", "gallery_predictions"])
def test_a_report_with_arrays_of_unequal_length_is_refused(key, report_text, tmp_path):
    content = json.loads(report_text)
    content[key].pop()
    with pytest.raises(ValueError, match="damaged"):
        load(json.dumps(content), tmp_path)
