"""Data, devices and result files shared by the benchmarks."""

import contextlib
import functools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier

import art_geometry
from art_geometry.runtime.files import atomic_writer

DEVICE = os.environ.get("ART_GEOMETRY_DEVICE", "cpu")
DATA = Path(os.environ.get("ART_GEOMETRY_DATA", "data"))
CACHE = Path(os.environ.get("ART_GEOMETRY_CACHE", ".cache"))
RESULTS = Path(__file__).parent / "results"


@functools.cache
def images(name):
    """x_train, y_train, x_test, y_test of `DATA/<name>.npz`, channels first and in [0, 1]."""
    with np.load(DATA / f"{name}.npz") as file:
        arrays = [file[key] for key in ("x_train", "y_train", "x_test", "y_test")]
    for i in (0, 2):
        x = arrays[i][:, None] if arrays[i].ndim == 3 else arrays[i].transpose(0, 3, 1, 2)
        arrays[i], arrays[i + 1] = np.ascontiguousarray(x, np.float32) / 255, arrays[i + 1].astype(np.int64)
    return arrays


def wrap(model, shape=(1, 28, 28), nb_classes=10, clip_values=(0.0, 1.0)):
    return PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        shape,
        nb_classes,
        torch.optim.Adam(model.parameters(), 1e-3),
        clip_values=clip_values,
        device_type="gpu" if DEVICE == "cuda" else "cpu",
    )


@contextlib.contextmanager
def counted_passes(model):
    """Gives a list whose one item counts the rows sent through `model`, with a gradient or without."""
    passes = [0]

    def count(_, args):
        passes[0] += len(args[0])

    with model.register_forward_pre_hook(count):
        yield passes


def seed_all(seed):
    np.random.seed(seed)
    torch.manual_seed(seed)


def with_commits(name):
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def stored(name):
    return {key: {k: v for k, v in row.items() if k != "commit"} for key, row in with_commits(name).items()}


@functools.cache
def library_commit():
    """The last commit that changed the library, with a plus if it has been edited since."""

    def git(*words):
        return subprocess.check_output(["git", *words, "."], cwd=art_geometry.__path__[0], text=True).strip()

    return git("log", "-1", "--format=%h") + "+" * bool(git("status", "--porcelain"))


def store(name, key, value):
    rows = {key: value | {"commit": library_commit()}}
    lines = ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in (with_commits(name) | rows).items())
    with atomic_writer(RESULTS / f"{name}.json") as file:
        file.write(f"{{\n{lines}\n}}\n".encode())
    print(key, value, flush=True)
