import csv
import dataclasses
import functools
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import art_geometry as ag
from art_geometry.reporting import plots
from art_geometry.reporting.caveats import Caveat, Doubt
from art_geometry.reporting.tables import Table, radius_text
from tests.support import digits, digits_classifier, mlp, wrap

X, Y = (part[:60] for part in digits()[2:])
MARKUP = '<script>alert(1)</script> $\\nope{$ & "x"'


@functools.cache
def curve():
    names = [f"<b>{digit}</b>" for digit in range(10)]
    return ag.robustness_curve(
        digits_classifier(), X, Y, eps=[0.05, 0.12], protocol="fast", name=MARKUP, class_names=names, verbose=False
    )


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def assert_same(first, second):
    for field in dataclasses.fields(first):
        np.testing.assert_equal(getattr(first, field.name), getattr(second, field.name))


def test_figures_add_up():
    report = curve().reports[1]
    assert report.robust_interval == pytest.approx(tuple(binomtest(report.robust.sum(), 60).proportion_ci()))
    assert sum(attack["broken"] for attack in report.attacks.values()) == report.correct.sum() - report.robust.sum()
    shares = [counts["robust"] / counts["points"] for counts in report.per_class.values()]
    assert shares[0] == min(report.robust[label == Y].mean() for label in set(Y)) and shares == sorted(shares)
    assert report.eps_share == pytest.approx(0.12) and f"{report.robust_accuracy:.1%}" in str(report)


def test_the_worst_class_is_shown_among_many():
    report = curve().reports[0]
    many = dataclasses.replace(
        report, labels=np.arange(60), predicted=np.arange(60), class_names=[f"c{i}." for i in range(60)]
    )
    assert "Worst 10 of 60" in str(many) and f"c{np.argmin(report.robust)}." in str(many)


def test_json_round_trip_and_no_silent_overwrite(tmp_path):
    curve().save(tmp_path / "curve.json")
    for loaded, report in zip(ag.RobustnessCurve.load(tmp_path / "curve.json").reports, curve().reports, strict=True):
        assert_same(loaded, report)
    report.save(tmp_path / "report.json")
    assert_same(ag.Report.load(tmp_path / "report.json"), report)
    with pytest.raises(FileExistsError):
        report.save(tmp_path / "curve.json")
    with pytest.raises(ValueError, match=r"not an art_geometry report.*curve"):
        ag.Report.load(tmp_path / "curve.json")


def test_damaged_and_newer_files_are_named(tmp_path):
    path = tmp_path / "report.json"
    curve().reports[0].save(path)
    text = path.read_text()
    newer, edited = json.dumps(json.loads(text) | {"version": 3}), text.replace('"robust"', '"Robust"')
    for content, message in ((text[:-9], "damaged"), (newer, "upgrade"), (edited, "not an outcome")):
        path.write_text(content)
        with pytest.raises(ValueError, match=message):
            ag.Report.load(path)


def test_a_version_1_file_opens():
    report = ag.Report.load(Path(__file__).parent / "report-v1.json")
    assert (report.clean_accuracy, report.robust_accuracy, report.norm) == (0.75, 0.5, np.inf)
    np.testing.assert_allclose(report.x_adv[0], [2, 0])
    assert report.ids.tolist() == list("0123") and (report.gallery_examples == report.x_adv[2]).all()


@pytest.mark.parametrize("result", [curve, lambda: curve().reports[1]])
def test_the_page_is_self_contained_and_names_stay_text(result, tmp_path):
    result().save_html(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert MARKUP in page.text and "<b>3</b>" in page.text and not page.tags & {"script", "b", "link"}
    assert len(page.sources) >= 36 and all(source.startswith("data:image/png") for source in page.sources)


def test_a_page_for_tabular_data(tmp_path):
    classifier, x = wrap(mlp(5, 2), (5,), 2, clip_values=None), np.random.randn(3, 5).astype(np.float32)
    ag.evaluate(classifier, x, classifier.predict(x).argmax(1), eps=9, verbose=False).save_html(tmp_path / "page.html")
    assert Page((tmp_path / "page.html").read_text()).text.count("feature 4: ") == 3


def test_comparison_table_and_plots():
    reports = ag.compare(dict(zip((MARKUP, "second"), curve().reports, strict=True)))
    assert "second" in str(reports) and "script" not in Page(reports._repr_html_()).tags
    assert [bar.get_width() for bar in reports.plot().axes[0].patches[2:]] == curve().robust_accuracy.tolist()
    lines = ag.compare([curve(), curve().reports[0]]).plot()
    assert lines.axes[0].lines[0].get_ydata()[1:].tolist() == curve().robust_accuracy.tolist()
    assert lines._repr_png_().startswith(b"\x89PNG") and reports.plot()._repr_png_().startswith(b"\x89PNG")


def test_the_page_opens_with_the_verdict_and_ends_with_the_passes(tmp_path):
    report = dataclasses.replace(curve().reports[1], eps=8 / 255, warnings=[Caveat(Doubt.NOT_CONVERGED, "go on.")])
    report.save_html(tmp_path / "page.html", gate=ag.Gate(robust=0).check(report))
    text, point = Page((tmp_path / "page.html").read_text()).text, report.gallery[0]
    confidence = torch.tensor(digits_classifier().predict(X[[point]])).softmax(1).max()
    in_order = [
        *(f"robust on {report.robust.sum()} of 60 images", "pixel by up to 8/255 (", "The gate failed", "go on."),
        *("Balanced", f"<b>{Y[point]}</b> ({confidence:.0%})", report.provenance["weights_hash"], "Forward passes"),
    ]
    assert sorted(in_order, key=text.index) == in_order


def test_radii_read_as_typed_on_an_axis_that_shows_small_ones():
    typed = {"8/255": 8 / 255, "0.5/255": np.float32(0.5 / 255), "0.2": 0.2, "0.2857": 2 / 7, "2,500": 2500}
    assert [radius_text(eps) for eps in typed.values()] == list(typed)
    reports = [dataclasses.replace(curve().reports[0], eps=levels / 255) for levels in (0.25, 1, 16)]
    labels = plots.curves([reports]).axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == ["0", "0.25/255", "1/255", "16/255"]


def test_gates():
    smaller, report = curve().reports
    worst = min(report.robust[label == Y].mean() for label in set(Y))
    floors = {"robust": report.robust_accuracy, "clean": report.clean_accuracy, "worst_class": worst}
    assert ag.Gate(**floors).check(report)
    assert not any(ag.Gate(**{name: floor + 0.001}).check(report) for name, floor in floors.items())

    better, fall = dataclasses.replace(report, outcome=smaller.outcome), smaller.robust_accuracy - floors["robust"]
    assert ag.Gate(baseline=better, max_drop=fall).check(report)
    assert not ag.Gate(baseline=better, max_drop=fall - 0.001).check(report)
    other_data = dataclasses.replace(report, provenance={"inputs_hash": "other"})
    assert "data differs" in str(ag.Gate(baseline=other_data).check(report))

    doubted = dataclasses.replace(report, warnings=[Caveat(Doubt.RANDOMIZED, "")])
    assert not ag.Gate().check(doubted) and ag.Gate(accept=["Randomized model"]).check(doubted)
    with pytest.raises(ValueError, match="robust must be"):
        ag.Gate(robust=40)


def test_exports_hold_the_figures_and_text_stays_text(tmp_path):
    report = dataclasses.replace(curve().reports[1], name="=A1_&{50%}", class_names=["@x", *"123456789"])
    comparison = ag.compare([report, curve()])
    assert comparison.to_frame()["robust_accuracy"].tolist() == [report.robust_accuracy, *curve().robust_accuracy]
    assert (report.to_frame()["outcome"] == "robust").mean() == report.robust_accuracy
    assert r"=A1\_\&\{50\%\} & L-infinity 0.12 & 60" in comparison.to_latex()
    for result, column, cell in ((comparison, "model", "'=A1_&{50%}"), (report, "label", "'@x")):
        result.save_csv(tmp_path / "out.csv", overwrite=True)
        assert cell in [row[column] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]


def test_odd_names_are_shown_as_text(tmp_path):
    report = dataclasses.replace(curve().reports[1], name="caf\udce9\n" + "x" * 60, class_names=["\udce9"] * 10)
    for save in (report.save, report.save_csv, report.save_html):
        save(tmp_path / "out", overwrite=True)
    assert "caf?" in (tmp_path / "out").read_text() and str(report).encode()
    assert plots.literal(report.name).count("x") == 60 and Table(["a\nb"], []).markdown().count("\n") == 1
