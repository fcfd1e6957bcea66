"""Folders of photos, hub models and CSV files, as users have them."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import art_geometry as ag
from art_geometry.cli import main
from art_geometry.loading import data, hubs, photos
from art_geometry.loading.classes import Classes, in_model_classes
from art_geometry.loading.split import Split
from tests.credit import EPS, RULES, applicants, assert_valid, can_flip, decisions

TABLE = applicants(30)
CSV = TABLE.assign(decision=np.array(["refused", "approved"])[decisions(TABLE)]).to_csv(index=False)
EUROPEAN = CSV.replace(",", ";").replace(".", ",")
FILES = {"Tabby_Cat/a.jfif": (90, 60), "n02099601/b.png": (40, 75), "340/c.webp": (300, 200)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def evaluate(line):
    code = main(f"evaluate {line} --protocol fast --device cpu --quiet --report report.json".split())
    return ag.Report.load("report.json") if code == 0 else None


def save_photo(path, size=(8, 8)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    blocks = Image.fromarray(np.random.randint(256, size=(4, 4, 3), dtype=np.uint8))
    blocks.resize(size).save(path, "JPEG" if path.endswith("jfif") else None)


def read_table(text, **options):
    Path("table.csv").write_text(text)
    file = data.FileOptions(labels="decision", **options)
    return data.find("table.csv", "test", root="", points=None, seed=0, file=file)


def test_a_timm_model_sees_photos_as_its_own_pipeline_does():
    import timm

    model = timm.create_model("test_resnet.r160_in1k").eval()
    torch.save(model.state_dict(), "weights.pt")
    for name, size in FILES.items():
        save_photo(f"photos/{name}", size)
    report = evaluate("timm:test_resnet.r160_in1k --weights weights.pt --data photos --eps 0 --keep-examples")
    assert dict(zip(report.ids, report.labels, strict=True)) == dict(zip(FILES, (281, 207, 340), strict=True))

    config = timm.data.resolve_model_data_config(model)
    x = torch.stack([timm.data.create_transform(**config)(Image.open(f"photos/{name}")) for name in report.ids])
    normalized = (report.x_adv - np.reshape(config["mean"], (3, 1, 1))) / np.reshape(config["std"], (3, 1, 1))
    np.testing.assert_allclose(normalized, x, atol=1e-5)
    assert (model(x).argmax(1).numpy() == report.predicted).all() and report.class_names[340] == "zebra"


def test_hugging_face_and_torchvision_bring_their_preprocessing():
    import transformers
    from torchvision.models import SqueezeNet1_1_Weights

    labels = {0: "tabby, tabby cat", 1: "dog"}
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], id2label=labels)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, image_mean=[0.2, 0.4, 0.6])
    for part in (transformers.ResNetForImageClassification(config), processor):
        part.save_pretrained("local")
    save_photo("photo.png", (70, 50))
    photo = Image.open("photo.png")
    for spec, pretrained, own, cat in (
        ("hf:local", True, processor(photo)["pixel_values"][0], 0),
        ("torchvision:squeezenet1_1", False, SqueezeNet1_1_Weights.DEFAULT.transforms()(photo), 281),
    ):
        hub = hubs.published(spec, pretrained=pretrained)
        np.testing.assert_allclose(((np.asarray(hub.transform(photo)).T - hub.mean) / hub.std).T, own, atol=1e-4)
        assert hub.classes.index("tabby cat") == cat


def test_a_missing_hub_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match=r"needs timm.*art-geometry\[timm\]"):
        hubs.published("timm:resnet18")


def test_folders_map_by_a_file_and_an_ambiguous_name_is_asked_about():
    classes = Classes(["crane", "tabby", "crane"], [["bird"], ["cat"], []])
    split = Split(None, np.array([1, 0]), ["crane", "pets"])
    assert in_model_classes(split, 3, classes, {"crane": 2, "pets": "cat"}).y.tolist() == [1, 2]
    assert in_model_classes(split, 9, None, {"crane": 8, "pets": 4}).y.tolist() == [4, 8]
    with pytest.raises(ValueError, match=r"It could be 0 \(crane\), 2 \(crane\).*--class-map"):
        in_model_classes(split, 3, classes, None)


def test_splits_are_never_taken_for_classes():
    for folder in ("png/training", "png/testing", "folds/a", "folds/b"):
        for digit in "012":
            save_photo(f"{folder}/{digit}/0.png")
    assert data.read("png", "train").class_names == list("012")
    with pytest.raises(ValueError, match="splits or classes"):
        data.read("folds", "train")


def test_bad_photos_are_named():
    save_photo("photos/a/whole.png", (64, 64))
    save_photo("photos/a/small.png")
    with pytest.raises(ValueError, match=r"whole.png has size.*--input-shape"):
        data.read("photos", "test")
    Path("cut.png").write_bytes(Path("photos/a/whole.png").read_bytes()[:200])
    Image.new("1", (12_000, 12_000)).save("huge.png")
    for name, message in (("cut.png", "cut.png is damaged"), ("huge.png", "huge.png is over the limit of 80")):
        with pytest.raises(ValueError, match=message):
            photos.read(Path(name))


def test_a_csv_file_gives_exactly_the_rows_that_can_be_flipped():
    pd.read_csv(io.StringIO(CSV)).iloc[:, ::-1].assign(remark="seen").to_csv("table.csv", index=False)
    Path("threat.json").write_text(json.dumps({"columns": list(TABLE), "eps": EPS, **RULES}))
    line = "tests.credit:scorer --data table.csv --labels decision --classes refused approved --threat threat.json"
    report = evaluate(f"{line} --name credit")
    assert (report.robust == ~can_flip(TABLE, np.inf)).all() and (report.name, report.ids[0]) == ("credit", "line 2")
    assert_valid(TABLE, report.x_adv, np.inf)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CSV.replace(",", ";"), {}),
        (EUROPEAN, {"decimal": ","}),
        ("\ufeff" + CSV.replace("\n", "\r\n"), {}),
        ("Loans in March,,,,,,,\n\n" + CSV.replace("\n", "\n,,,,,,,\n\n"), {}),
        ("".join(f"{row or ''},{line}\n" for row, line in enumerate(CSV.splitlines())), {}),
    ],
    ids=["semicolons", "decimal commas", "byte-order mark", "title and empty rows", "index column"],
)
def test_a_table_reads_the_same_however_it_was_saved(text, options):
    split = read_table(text, **options)
    assert split.x.columns.equals(TABLE.columns) and (split.x.to_numpy() == TABLE.to_numpy(float)).all()
    assert (np.array(split.class_names)[split.y] == "approved").tolist() == decisions(TABLE).tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EUROPEAN, "line 2, column 'income'.*--decimal ,"),
        ("a;decision\n1.250;0\n2.500;1", "'1.250' has a point that may separate thousands"),
        ("a,b,decision\n1,,0", "line 2, column 'b': '' is empty"),
        ("a,decision\n1,yes\n2,", "line 3, column 'decision': '' is empty"),
        ("a,a,decision\n1,2,0", "'a' twice"),
        ("a,decision\n1,0\n1,250,0", "line 3: a cell has no column name"),
        ("3,1\n4,0", "Add a header"),
    ],
    ids=lambda value: value[:12],
)
def test_an_unclear_table_gets_its_line_and_column_named(text, message):
    with pytest.raises(ValueError, match=message):
        read_table(text)
