"""Whatever a released version stored opens whole, and its checkpoints resume."""

import shutil
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

import art_geometry as ag
from art_geometry.reporting import storage
from tests import released
from tests.support import accuracy, weights


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copy(released.FOLDER / name, tmp_path)


def test_a_report_opens_whole():
    report = ag.Report.load(released.FOLDER / "report.json")
    assert (report.name, report.clean_accuracy, report.robust_accuracy) == ("digits", 0.975, 0.55)
    assert report.attacks["Square"]["forward_passes"] == 110_088 and "55.0% (38.5 to 70.7)" in str(report)
    assert accuracy(released.classifier(), report.x_adv, released.Y) == 0.55


def test_a_curve_opens_whole(tmp_path):
    curve = ag.RobustnessCurve.load(released.FOLDER / "curve.json")
    assert curve.eps.tolist() == [0.04, 0.08] and curve.robust_accuracy.tolist() == [0.875, 0.55]
    curve.save_html(tmp_path / "page.html")
    curve.save(tmp_path / "again.json")
    assert (ag.RobustnessCurve.load(tmp_path / "again.json").reports[0].x_adv == curve.reports[0].x_adv).all()


def test_an_experiment_result_opens_whole():
    value = storage.load(released.FOLDER / "result.json", "result", lambda content: content["value"])
    assert value["robust"] == [277, 1000] and value["check"] == {"fast": 35, "standard": 35, "points": 100}


def test_an_evaluation_resumes_where_it_stopped(copy):
    """The file was left during Square, so no gradient attack may run again."""
    differentiated = []
    model = released.classifier(lambda x: differentiated.append(len(x) * x.requires_grad) or x)
    report = released.evaluate(model, protocol="standard", checkpoint=copy("evaluation.ckpt"))
    finished = ag.Report.load(released.FOLDER / "report.json")
    assert (report.outcome == finished.outcome).all() and (report.broken_by == finished.broken_by).all()
    np.testing.assert_array_equal(report.x_adv, finished.x_adv)
    assert sum(differentiated) < finished.attacks["APGD-CE"]["gradient_passes"]


def test_a_curve_resumes(copy):
    curve = released.curve(released.classifier(), checkpoint=copy("curve.ckpt"))
    assert curve.robust_accuracy.tolist() == [0.875, 0.55]
    assert curve.reports[1].attacks["earlier run"]["broken"] == 17


def test_an_evaluation_at_the_default_protocol_of_its_day_resumes_at_todays(copy):
    path = copy("evaluation.ckpt")
    for _ in range(2):  # the second time from the migrated file
        report = released.evaluate(released.classifier(), checkpoint=path)
        assert report.attacks["earlier run"]["broken"] == 17 and report.robust_accuracy == 0.55


def test_a_released_checkpoint_of_another_run_is_still_refused(copy):
    with pytest.raises(ValueError, match="different threat model"):
        released.evaluate(released.classifier(), eps=0.07, protocol="standard", checkpoint=copy("evaluation.ckpt"))
    with pytest.raises(ValueError, match="different method"):
        released.fit_atrm(copy("atrm.ckpt"), 3, max_iter=1, ratio=0.5)
    for fit, name in ((released.fit_atrm, "atrm.ckpt"), (released.fit_isometry, "isometry.ckpt")):
        with pytest.raises(ValueError, match="different method"):  # today's defaults are other methods
            fit(copy(name), 3)


@pytest.mark.parametrize(
    ("name", "fit"),
    [
        ("atrm", partial(released.fit_atrm, max_iter=1)),
        ("isometry", partial(released.fit_isometry, condition="isometry")),
    ],
)
def test_training_resumes_to_the_weights_that_the_release_reached(name, fit, copy):
    path = copy(f"{name}.ckpt")
    trainer = fit(path, 3)
    expected = safetensors.torch.load_file(released.FOLDER / "weights-after-resuming.safetensors")[name]
    torch.testing.assert_close(weights(trainer.classifier).float(), expected, rtol=0, atol=2e-3)
    assert len(trainer.history) == 3 and len(fit(path, 4).history) == 4
