import dataclasses
import pickle

import numpy as np
import pytest
import scipy.io
import torch
from torchvision import datasets

from art_geometry.loading import data
from art_geometry.recipes import experiments, networks, studies
from art_geometry.recipes.reproduce import reproduce
from art_geometry.recipes.runs import Options, Run
from art_geometry.trainers.base import Trainer
from tests.support import DEVICE, digits


@pytest.mark.parametrize(
    ("factory", "shape", "parameters"),
    [
        (networks.lenet, (1, 28, 28), 1_199_882),
        (networks.conv_small, (1, 28, 28), 131_810),
        (networks.conv_large, (3, 32, 32), 3_121_802),
        (networks.densenet121, (3, 32, 32), 6_964_106),
    ],
)
def test_networks(factory, shape, parameters):
    model = factory()
    assert model(torch.rand(2, *shape)).shape == (2, 10) and sum(p.numel() for p in model.parameters()) == parameters


def test_named_data_sets_are_read_from_their_real_formats(tmp_path, monkeypatch):
    for loader in (datasets.CIFAR10, datasets.SVHN):  # generated files cannot have the published checksums
        monkeypatch.setattr(loader, "download", lambda self: None)
        monkeypatch.setattr(loader, "_check_integrity", lambda self: True)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *args: True)
    images, labels = np.random.randint(256, size=(3, 32, 32, 3), dtype=np.uint8), np.array([0, 3, 9], np.uint8)
    scipy.io.savemat(tmp_path / "test_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": [[10], [3], [9]]})
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(3, -1), "labels": labels.tolist()}
    (folder / "test_batch").write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    for name in ("MNIST", "FashionMNIST"):
        (folder := tmp_path / name / "raw").mkdir(parents=True)
        for split in ("train", "t10k"):
            (folder / f"{split}-images-idx3-ubyte").write_bytes(
                np.array([2051, 3, 32, 32], ">i4").tobytes() + images[..., 0].tobytes()
            )
            (folder / f"{split}-labels-idx1-ubyte").write_bytes(np.array([2049, 3], ">i4").tobytes() + labels.tobytes())
    for name in data.NAMED:
        split = data.read(name, "test", root=str(tmp_path))
        assert (split.x == (images[..., 0] if "mnist" in name else images)).all() and (split.y == labels).all()


@pytest.fixture
def options(tmp_path):
    x, y, x_test, y_test = digits()
    np.savez(tmp_path / "digits.npz", x_train=x[:500], y_train=y[:500], x_test=x_test[:50], y_test=y_test[:50])
    return Options(
        str(tmp_path), data=str(tmp_path / "digits.npz"), epochs=2, test_points=3, device=DEVICE, verbose=False
    )


@pytest.mark.filterwarnings("ignore:Training collapsed", "ignore:radius is")
@pytest.mark.parametrize("name", ["ISO_MNIST", "ISO_CIFAR10", "ATRM_MNIST", "ATRM_CIFAR10"])
def test_every_row_is_tuned_with_the_same_effort_and_trains(name, options):
    study = dataclasses.replace(getattr(studies, name), network=networks.small_net, threats=())
    run = Run(study, dataclasses.replace(options, train_points=80))
    for key, method in study.methods.items():
        run.trained(key, 0)
        history = run.saved(f"{key}-seed0.training")["history"]
        assert len(history) == 2 and np.isfinite(history[-1]["loss"])
        assert len(run.saved(f"{key}.tuning")["scores"]) == 3 if method.grid else key.endswith(("base", "defaults"))


@pytest.mark.filterwarnings("ignore:Training collapsed")
@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("iso-table1", "base"),
        ("iso-table2", "base"),
        ("iso-figure3", "base"),
        ("atrm-table1", "base"),
        ("atrm-figure3", "atrm"),
    ],
)
def test_reproduce_writes_its_table_and_plot_and_resumes(name, row, options, tmp_path, monkeypatch):
    experiment = experiments.EXPERIMENTS[name]
    small = dataclasses.replace(experiment.studies[0], network=networks.small_net, learning_rate=1e-2)
    monkeypatch.setitem(experiments.EXPERIMENTS, name, experiment._replace(studies=(small,)))
    seeds = [0, 1] if name == "atrm-table1" else [0]
    table = reproduce(name, options, [row], seeds)
    assert "not run" not in table.rows[0] and ("(2 seeds)" in table.text()) == (len(seeds) == 2)
    assert (tmp_path / f"{name}-reduced.png").exists() and table.markdown() in (
        tmp_path / f"{name}-reduced.md"
    ).read_text()
    monkeypatch.setattr(Trainer, "_train", None)
    assert reproduce(name, options, [row], seeds) == table
    with pytest.raises(ValueError, match="another epochs"):
        reproduce(name, dataclasses.replace(options, epochs=3), [row], seeds)
