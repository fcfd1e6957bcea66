"""Plain modules, loaders and DataFrames give what the ART call on arrays gives."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import art_geometry as ag
from tests.credit import CONSTRAINTS, EPS, RADII, WEIGHTS, applicants, assert_valid, can_flip, decisions, scorer
from tests.support import digits, digits_classifier, mlp, titles

X, Y = (part[:60].copy() for part in digits()[2:])
QUIET = {"protocol": "fast", "verbose": False}
TABLE = applicants(80).set_axis([f"A{number}" for number in range(80)])
NAMES = ["refused", "approved"]


def loader(x=X, y=Y, **options):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=7, **options)


def test_a_module_with_a_loader_gives_the_verdicts_of_the_art_call():
    classifier = digits_classifier()
    expected = ag.evaluate(classifier, X, Y, eps=0.1, **QUIET)
    model, state = classifier.model.train(), torch.get_rng_state()
    whole = ag.evaluate(model, loader(), eps=0.1, **QUIET)
    parts = ag.evaluate(model, loader().dataset, eps=0.1, batch_size=8, keep_examples=True, **QUIET)
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert (whole.outcome == expected.outcome).all() and (parts.outcome == expected.outcome).all()
    assert whole.x_adv is None and ((classifier.predict(parts.x_adv).argmax(1) == Y) == parts.robust).all()
    assert (parts.gallery_inputs == X[parts.gallery]).all() and len(parts.gallery) == 12 and parts.gallery[-1] >= 32
    assert sum(attack["broken"] for attack in parts.attacks.values()) == (parts.outcome == "broken").sum()
    assert parts.provenance["inputs_hash"] == expected.provenance["inputs_hash"] and parts.ids[-1] == "59"
    assert parts.progress[-1][1] == pytest.approx(parts.robust_accuracy) and "Passes per point" in str(parts)
    np.testing.assert_allclose(
        ag.profile(model, loader(), batch_size=8, verbose=False).spectrum,
        ag.profile(classifier, X, verbose=False).spectrum,
        rtol=1e-2,
        atol=1e-5,
    )


def test_ten_times_the_points_need_no_more_memory():
    class Noise(IterableDataset):
        def __init__(self, points):
            self.points = points

        def __iter__(self):
            return ((np.random.rand(3, 48, 48).astype(np.float32), 0) for _ in range(self.points))

    model, peaks = mlp(3 * 48 * 48, 2, hidden=4), []
    for points in (8, 64, 640):  # the first run pays for imports
        tracemalloc.start()
        assert len(ag.evaluate(model, Noise(points), eps=0, batch_size=16, **QUIET).labels) == points
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_loader_resumes_part_by_part(tmp_path):
    gradients = []
    classifier = digits_classifier([lambda x: gradients.append(len(x) * x.requires_grad) or x])
    options = {"eps": 0.3, "batch_size": 8, "checkpoint": tmp_path / "run.pt"} | QUIET
    first, spent = ag.evaluate(classifier, loader(shuffle=True), **options), sum(gradients)
    again = ag.evaluate(classifier, loader(shuffle=True), **options)
    assert (first.labels == again.labels).all() and sum(gradients) - spent < spent / 10


def test_a_constant_predictor_is_seen_when_each_part_holds_one_class():
    model, labels = digits_classifier(after=[lambda z: 1e-3 * z + torch.eye(10)[0].to(z)]).model, np.arange(8) // 4
    assert "Constant predictor" in titles(ag.evaluate(model, loader(X[:8], labels), eps=0, batch_size=1, **QUIET))
    assert "Constant predictor" in titles(ag.evaluate(model, X[:8], eps=0, **QUIET))


def test_a_normalized_range_is_asked_for_and_then_changes_nothing():
    expected = ag.evaluate(digits_classifier(), X, Y, eps=0.1, **QUIET).robust
    model = digits_classifier([lambda x: (x + 1) / 2]).model
    with pytest.raises(ValueError, match=r"from -1 to 1.*preprocessing=\(mean, std\).*clip_values"):
        ag.evaluate(model, 2 * X - 1, Y, eps=0.1)
    assert (ag.evaluate(model, X, Y, eps=0.1, preprocessing=(0.5, 0.5), **QUIET).robust == expected).all()
    assert (ag.evaluate(model, 2 * X - 1, Y, eps=0.2, clip_values=(-1, 1), **QUIET).robust == expected).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": loader(), "y": Y}, "leave y out"),
        ({"x": loader(), "eps": np.full(60, 0.1)}, "With a loader, eps"),
        ({"x": loader(X[:0], Y[:0])}, "no rows"),
        ({"x": pd.DataFrame(255 * X.reshape(60, 64))}, "from 0 to 255"),
        ({"x": X, "y": Y.astype(str)}, "Pass class_names"),
        ({"x": X, "y": Y * 0, "flip_from": 3}, "No point is of the class 3"),
        ({"x": X * 0, "y": Y, "eps": 0.5 / 255, "constraints": ag.Constraints(grid=1 / 255)}, "no input could change"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ag.evaluate(digits_classifier().model, **{"eps": 0.1} | options | QUIET)


def test_labels_that_number_a_few_folders_are_named_as_the_cause():
    report = ag.evaluate(mlp(64, 1000), X, Y % 4, eps=0, **QUIET)
    assert titles(report) >= {"Labels do not match"} and "stop at 3, the model has 1000 classes" in str(report)


def test_refusals_of_a_table_flip_by_the_smallest_valid_change():
    options = {"eps": EPS, "constraints": CONSTRAINTS, "class_names": NAMES, "flip_from": "refused"}
    report = ag.evaluate(scorer(), TABLE, **options, **QUIET)
    refused = TABLE[decisions(TABLE) == 0]
    assert report.ids.tolist() == refused.index.tolist() and (report.robust == ~can_flip(refused, np.inf)).all()
    assert report.own_labels and "no labels" in str(report) and "class refused" in str(report)
    assert_valid(refused, report.x_adv, np.inf)
    assert (decisions(report.x_adv) == ~report.robust).all()

    # The fewest fields that close a row's gap are those that gain most.
    x = refused.to_numpy(float)
    gap, job_gain = -(x @ WEIGHTS + scorer().bias[1].item()), WEIGHTS[4:].max() - x[:, 4:] @ WEIGHTS[4:]
    gains = np.c_[np.tile(np.abs(WEIGHTS * np.floor(RADII))[:4], (len(x), 1)), job_gain]
    fewest = 1 + (np.sort(gains)[:, ::-1].cumsum(1) < gap[:, None]).sum(1)
    changes = report.changes
    fields = changes.assign(field=changes["column"].str[:3]).groupby("id", sort=False)["field"].nunique()
    assert fields.tolist() == fewest[~report.robust].tolist()
    by_debt = changes[changes["id"].map(changes["id"].value_counts()).eq(1) & changes["column"].eq("debt")]
    needed = gap[refused.index.get_indexer(by_debt["id"])] / WEIGHTS[1]
    assert len(by_debt) and np.allclose(by_debt["change"], needed, atol=1)


def test_a_column_of_text_labels_and_bounds_by_name():
    table = TABLE.assign(decision=np.array(NAMES)[decisions(TABLE)])
    options = {"eps": {"debt": 1e5}, "clip_values": {"debt": (0, None)}, "class_names": NAMES}
    report = ag.evaluate(scorer(), table, "decision", **options, **QUIET)
    assert report.clean_accuracy == 1 and report.x_adv[:, 1].min() >= 0
    assert (report.robust == (decisions(TABLE.assign(debt=0)) == 0)).all()


def test_a_curve_over_an_allowance_runs_over_its_multiples():
    x, labels = TABLE.to_numpy(np.float32), decisions(TABLE)
    curve = ag.robustness_curve(scorer(), x, labels, eps=RADII / 4, clip_values=(None, None), **QUIET)
    gap, reach = np.abs(x @ WEIGHTS + scorer().bias[1].item()), np.abs(WEIGHTS) @ RADII / 4
    assert curve.eps.tolist() == [0.25, 0.5, 1, 2] and "0.5 \N{MULTIPLICATION SIGN} allowance" in str(curve)
    assert curve.robust_accuracy.tolist() == [(gap > multiple * reach).mean() for multiple in curve.eps]


def test_a_saved_table_report_holds_the_whole_threat_model(tmp_path):
    report = ag.evaluate(scorer(), TABLE[:8], eps=EPS, constraints=CONSTRAINTS, threshold=0.3, **QUIET)
    report.save(tmp_path / "report.json")
    loaded = ag.Report.load(tmp_path / "report.json")
    assert loaded.settings["threshold"] == 0.3 and np.allclose(loaded.threat["radius"], RADII)
    assert loaded.threat["one_hot"] == [[4, 5, 6]] and loaded.changes.equals(report.changes) and len(loaded.changes)
    loaded.save_html(tmp_path / "page.html")
    assert "<td>age</td><td>3</td><td>can only rise, whole numbers</td>" in (tmp_path / "page.html").read_text()
    assert "L-infinity by column" in str(loaded) and ag.Gate(baseline=loaded).check(report)
    assert "FAILED  clean accuracy is unknown" in str(ag.Gate(clean=0.5).check(report))
