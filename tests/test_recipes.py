import dataclasses
import pickle

import numpy as np
import pytest
import scipy.io
import torch
from torchvision import datasets

from art_geometry.loading import data
from art_geometry.recipes import experiments, networks, runs, studies, tuning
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


@pytest.mark.filterwarnings("ignore::art_geometry.TrainingWarning", "ignore:radius is")
@pytest.mark.parametrize("name", ["ISO_MNIST", "ISO_CIFAR10", "ATRM_MNIST", "ATRM_CIFAR10"])
def test_every_row_is_tuned_with_the_same_effort_and_trains(name, options, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_ADDED", 0)
    study = dataclasses.replace(getattr(studies, name), threats=())
    run = Run(study, dataclasses.replace(options, train_points=80, schedule="small"))
    for key, method in study.methods.items():
        run.trained(key, 0)
        history = run.saved(f"{key}-seed0.training")["history"]
        assert len(history) == 2 and np.isfinite(history[-1]["loss"])
        assert (
            len(run.saved(f"{key}.tuning")["scores"]) == 3
            if method.grid
            else key.endswith(("base", "defaults", "auto"))
        )


@pytest.mark.parametrize("name", ["ISO_MNIST", "ISO_CIFAR10", "ATRM_MNIST", "ATRM_CIFAR10", "ATRM_SVHN"])
def test_the_small_network_is_normalized_like_the_papers(name):
    study = getattr(studies, name)
    kinds = [
        {type(layer) for layer in factory(channels=3, side=32).modules()}
        for factory in (study.network, study.small_network)
    ]
    assert (torch.nn.BatchNorm2d in kinds[0]) == (torch.nn.BatchNorm2d in kinds[1])


@pytest.mark.parametrize(
    ("peak", "chosen", "tried"), [(2, 2, 3), (4, 4, 4), (0.25, 0.25, 6), (16, 16, 6), (1000, 64, 7)]
)
def test_the_grid_grows_until_its_edge_loses(peak, chosen, tried):
    result = tuning.tune((1, 2, 4), lambda value: [-abs(np.log(value / peak))])
    assert (result["chosen"], len(result["grid"]), tuning.won_at_edge(result)) == (chosen, tried, peak == 1000)
    assert tuning.tune((1, 2, 4), lambda value: [0.5])["chosen"] == 2


@pytest.mark.filterwarnings("ignore::art_geometry.TrainingWarning")
@pytest.mark.parametrize(
    ("schedule", "shortened", "ramp"), [("small", False, 1), ("reduced", True, 1), ("reduced", False, 0)]
)
def test_pgd_has_a_ramp_only_on_the_small_network(schedule, shortened, ramp, options):
    run = Run(studies.ISO_MNIST, dataclasses.replace(options, train_points=20, schedule=schedule))
    assert run._fit(run.study.methods["at"], 0.05, run.train_set, 0, shortened).ramp == ramp


def test_a_candidate_that_diverges_loses(options, monkeypatch):
    def diverge(*_, **__):
        raise FloatingPointError

    monkeypatch.setattr(runs.Run, "_fit", diverge)
    assert Run(studies.ISO_MNIST, options)._score(studies.ISO_MNIST.methods["fir"], 1.0) == [0, 0, 0]


@pytest.mark.filterwarnings("ignore::art_geometry.TrainingWarning")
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
    monkeypatch.setattr(tuning, "MOST_ADDED", 0)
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
