import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image

import art_geometry as ag
from art_geometry.cli import arguments, main
from art_geometry.loading.weights import load_weights
from art_geometry.recipes import experiments
from tests.support import DEVICE, digits, digits_classifier

Y = np.sort(digits()[3][:60])
PIXELS = np.round(255 * digits()[2][:60][np.argsort(digits()[3][:60], kind="stable")]).astype(np.uint8)
LETTERS = np.array(list("jihgfedcba"))
MODEL = """
from torch import nn
def build():
    print("noise on stdout")
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(MODEL)
    torch.save(digits_classifier().model.state_dict(), "net.pt")
    np.savez("data.npz", x=PIXELS, y=Y)

    def call(line):
        code = main([*line.split(), "--device", DEVICE, "--quiet"])
        return code, *capsys.readouterr()

    return call


EVALUATE = "evaluate net.py:build --weights net.pt --data data.npz --eps 26/255 --protocol fast --json"


@functools.cache
def expected():
    return ag.evaluate(digits_classifier(), PIXELS / np.float32(255), Y, eps=26 / 255, protocol="fast", verbose=False)


def save_folder():
    for number, (image, label) in enumerate(zip(PIXELS, Y, strict=True)):
        (folder := Path("images", "test", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).convert(["L", "RGB", "RGBA"][number % 3]).save(folder / f"{number:02}.PNG")
    (folder / "._01.png").write_bytes(b"metadata")
    (folder.parent / ".ipynb_checkpoints").mkdir()


@pytest.mark.parametrize(
    ("arrays", "flags"),
    [
        ({"x": PIXELS, "y": Y}, ""),
        ({"X_test": PIXELS[:, 0], "Y_test": np.eye(10)[Y], "X_train": PIXELS[:1], "Y_train": Y[:1]}, ""),
        ({"images": PIXELS.transpose(0, 2, 3, 1) / 255, "labels": Y[:, None]}, ""),
        ({"x": PIXELS.astype(np.float32), "y": Y.astype(float)}, ""),
        ({"a": PIXELS.reshape(60, 64), "b": Y}, "--keys a b --input-shape 1 8 8"),
        ({"x": PIXELS * 2.0 - 255, "y": Y}, "--data-range -255 255"),
        (None, "--data images"),
        (None, "--data images --input-shape 1 8 8"),
        ({"x": PIXELS.reshape(60, 64).astype(np.int64), "y": Y}, "--data-range 0 255"),
        ({"x": PIXELS, "y": LETTERS[Y]}, f"--classes {' '.join(LETTERS)}"),
        ({}, "--data x.npy --labels y.npy"),
        ({}, "--data pair.pt"),
    ],
)
def test_data_as_people_save_it_gives_the_librarys_result(run, arrays, flags):
    np.save("x.npy", PIXELS)
    np.save("y.npy", Y)
    torch.save((torch.tensor(PIXELS), torch.tensor(Y)), "pair.pt")
    save_folder() if arrays is None else np.savez_compressed("data.npz", **arrays)
    code, out, _ = run(f"{EVALUATE} {flags} --report report.json")
    assert code == 0 and json.loads(out)["robust_accuracy"] == expected().robust_accuracy
    assert (ag.Report.load("report.json").robust == expected().robust).all()


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({"x": PIXELS // 16, "y": Y}, "", "--data-range"),
        ({"x": PIXELS / 100 - 1, "y": Y}, "", "--data-range"),
        ({"x": PIXELS.reshape(60, 64), "y": Y}, "", "--data-range 0 255"),
        ({"x": PIXELS.reshape(60, 64).astype(np.int64), "y": Y}, "", "--data-range 0 255"),
        ({"x": PIXELS, "y": LETTERS[Y]}, "", "--classes"),
        ({"x": PIXELS}, "", "--no-labels"),
        ({"x": PIXELS.reshape(60, 4, 4, 4), "y": Y}, "", "--layout"),
        ({"a": PIXELS, "b": Y}, "", "--keys"),
        ({"x": PIXELS, "y": Y + 1}, "", "outside classes"),
        ({"x": PIXELS[:, :, 1:], "y": Y}, "", "--input-shape"),
        ({"x": PIXELS, "y": Y}, "--data net.py", "not an .npz"),
        ({"x": PIXELS, "y": Y}, "--weights data.npz", "damaged"),
        ({"x": PIXELS, "y": Y}, "--report a.json --html a.json", "file of its own"),
    ],
)
def test_ambiguous_or_bad_files_get_a_message(run, arrays, flags, message):
    np.savez("data.npz", **arrays)
    code, out, err = run(f"{EVALUATE} {flags}")
    assert (code, out) == (2, "") and message in err and "Traceback" not in err


def test_weights_as_people_save_them_but_never_pickled_code(run):
    state = digits_classifier().model.state_dict()
    safetensors.torch.save_file(state, "net.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, "wrapped.pt")
    lightning = {f"model._orig_mod.{key}": value for key, value in state.items()} | {"loss.weight": torch.ones(10)}
    torch.save({"state_dict": lightning, "best": np.float64(0.9)}, "lightning.ckpt")
    for file in ("net.safetensors", "wrapped.pt", "lightning.ckpt"):
        assert json.loads(run(f"{EVALUATE} --weights {file}")[1])["robust_accuracy"] == expected().robust_accuracy
    torch.save(torch.nn.Linear(2, 2), "pickled.pt")
    assert "pickled model is never loaded" in run(f"{EVALUATE} --weights pickled.pt")[2]


def test_gate_and_outputs(run, tmp_path):
    assert run(f"{EVALUATE} --fail-under 10% --html page.html")[0] == 0
    code, _, err = run(f"{EVALUATE} --fail-under 0.9 --eps 0.01 0.1")
    assert code == 1 and "under 90.00%" in err
    (tmp_path / "page.html").write_text("mine")
    assert run(f"{EVALUATE} --html page.html")[0] == 2 and (tmp_path / "page.html").read_text() == "mine"
    assert run(f"{EVALUATE} --html page.html --force")[0] == 0 and "<table" in (tmp_path / "page.html").read_text()


def test_tied_weights_load_and_two_sets_of_weights_are_refused(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    saved, loaded = tied(), tied()
    safetensors.torch.save_model(saved, tmp_path / "tied.safetensors")
    load_weights(loaded, tmp_path / "tied.safetensors")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())
    torch.save(torch.nn.ModuleDict({"student": saved, "teacher": tied()}).state_dict(), tmp_path / "two.pt")
    with pytest.raises(ValueError, match=r"both 'student\.' and 'teacher\.'"):
        load_weights(loaded, tmp_path / "two.pt")


def test_no_eps_gives_the_whole_curve_and_its_median(run):
    line = EVALUATE.replace("--eps 26/255", "--points 10 --budget 30")
    code, out, _ = run(f"{line} --report curve.json --html page.html")
    curve = ag.RobustnessCurve.load("curve.json")
    assert code == 0 and json.loads(out)[0]["median_distance"] == curve.median_distance > 0
    assert curve.reports[0].settings["budget"] == 30 and f"{curve.median_distance:.4g}" in Path("page.html").read_text()
    assert "A gate needs a radius" in run(f"{line} --fail-under 10%")[2]


def test_a_gate_fails_on_a_warning_and_on_a_fall(run):
    assert run(f"{EVALUATE} --report before.json")[0] == 0
    state = digits_classifier().model.state_dict()
    torch.save(state | {"3.bias": state["3.bias"] + 1e3 * torch.eye(10)[3]}, "constant.pt")
    code, _, err = run(f"{EVALUATE} --weights constant.pt --baseline before.json --max-drop 5% --eps 0.5/255")
    assert code == 1 and "eps or norm differs" in err and "Constant predictor" in err
    np.savez("data.npz", x=PIXELS[:4], y=[3, 3, 3, 0])
    code, out, _ = run(f"{EVALUATE} --weights constant.pt --fail-under 70%")
    assert code == 1 and [check["passed"] for check in json.loads(out)["gate"]["checks"]] == [True, False]


@pytest.mark.parametrize(
    "method", ["isometry --set probes=1 condition=bound", "atrm --eps 0.1", "pgd --eps 0.5 --norm 2"]
)
def test_train_then_evaluate(run, method):
    line = "train net.py:build --data data.npz --out new.safetensors"
    code, out, _ = run(f"{line} --lr 0.02 --epochs 40 --json --method {method}")
    assert code == 0 and len(json.loads(out)["history"]) == 40
    assert json.loads(run(f"{EVALUATE} --weights new.safetensors")[1])["robust_accuracy"] > 0.6


def test_demo(run):
    code, out, _ = run("demo --epochs 3 --points 2 --html demo.html")
    assert code == 0 and out.count("standard AutoAttack") == 3 and Path("demo.html").resolve().as_uri() in out
    assert "Partial isometry" in Path("demo.html").read_text()
    assert run("demo --html demo.html")[0] == 2


@pytest.mark.parametrize("weights", ["trained.pt", "trained.safetensors"])
def test_trained_weights_know_the_order_of_their_columns(run, weights):
    table = pd.DataFrame(PIXELS.reshape(-1, 64) / 255).add_prefix("pixel ").assign(digit=Y)
    table.to_csv("table.csv", index=False)
    table.iloc[:, ::-1].to_csv("reversed.csv", index=False)
    assert run(f"train net.py:build --data table.csv --labels digit --method plain --lr 0.03 --out {weights}")[0] == 0
    line = f"evaluate net.py:build --weights {weights} --labels digit --eps 0 --json --data"
    accuracies = [json.loads(run(f"{line} {file}")[1])["clean_accuracy"] for file in ("table.csv", "reversed.csv")]
    assert accuracies[0] == accuracies[1] > 0.6


def test_weights_in_the_format_before_torch_1_6_are_refused_with_the_cause(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"format of torch before 1\.6"):
        load_weights(torch.nn.Identity(), str(tmp_path / "old.pt"))


def test_help_loads_no_heavy_library():
    code = "import sys, art_geometry.cli as c; c.parser().format_help(); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert set(arguments.EXPERIMENTS) == set(experiments.EXPERIMENTS)
