import random

import numpy as np
import pyautoattack
import pytest
import torch
from art.attacks import EvasionAttack
from art.defences.postprocessor import HighConfidence
from torch import nn

import art_geometry as ag
from tests.support import DEVICE, Apply, accuracy, digits, digits_classifier, distances, linear, titles, wrap

X, Y = (part[:100] for part in digits()[2:])


def evaluate(classifier, x=X, y=Y, **options):
    return ag.evaluate(classifier, x, y, **{"eps": 0.1, "protocol": "fast", "verbose": False} | options)


def staircase(x):
    return torch.round(16 * x) / 16


@pytest.mark.parametrize(("norm", "name", "eps", "before"), [(np.inf, "Linf", 0.1, [staircase]), (2, "L2", 0.5, [])])
@pytest.mark.full_square
def test_standard_protocol_is_pyautoattack(norm, name, eps, before):
    classifier, x, y = digits_classifier(before), X[:40], Y[:40]
    direct = pyautoattack.AutoAttack(classifier.model.eval(), norm=name, eps=eps, seed=3, device=DEVICE)
    x_adv, predicted = direct.run_standard_evaluation(torch.tensor(x), torch.tensor(y))
    report = evaluate(classifier, x, y, eps=eps, norm=norm, seed=3, protocol="standard")
    assert report.protocol == "standard AutoAttack" and list(report.attacks) == ["APGD-CE", "APGD-T", "FAB-T", "Square"]
    assert before or report.warnings == []
    assert 0 < report.robust_accuracy < 1 and (report.robust == (predicted.numpy() == y)).all()
    np.testing.assert_allclose(report.x_adv, x_adv, atol=1e-4)


@pytest.mark.parametrize(
    ("protocol", "classes", "norm", "dual", "masked"),
    [
        ("standard", 2, np.inf, 1, False),
        ("standard", 3, 2, 2, False),
        ("standard", 4, 1, np.inf, False),
        ("standard", 5, 3, 1.5, True),
        ("fast", 2, 2, 2, True),
        ("fast", 12, np.inf, 1, True),
    ],
)
def test_verdicts_on_linear_models_are_exact(protocol, classes, norm, dual, masked):
    weight, x = np.random.randn(classes, 7), 50 * np.random.randn(40, 7)
    eps = np.random.uniform(5, 15, 7) if masked else 12.0
    mask = np.arange(7) > 1 if masked else np.ones(7)
    y = (x @ weight.T).argmax(1)
    gaps = weight[y][:, None] - weight
    robust = (np.einsum("ncd,nd->nc", gaps, x) - np.linalg.norm(gaps * eps * mask, dual, axis=2) >= 0).all(1)
    report = evaluate(linear(weight, np.zeros(classes)), x, y, eps=eps, norm=norm, mask=mask, protocol=protocol)
    assert 0 < robust.mean() < 1 and (report.robust == robust).all() and ("AutoAttack" in report.protocol) != masked
    assert (
        distances((report.x_adv - x) / eps, 0 * x, norm).max() <= 1 + 1e-12 and (report.x_adv == x)[:, mask == 0].all()
    )


@pytest.mark.parametrize("head", ["logit", "sigmoid", "two logits", "softmax"])
def test_a_binary_threshold_moves_the_boundary(head):
    layer = nn.Linear(1, 1 if head in ("logit", "sigmoid") else 2, bias=False)
    layer.weight.data = torch.tensor([[0.0], [1.0]])[-layer.out_features :]
    model = nn.Sequential(layer, {"sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(1)}.get(head, nn.Identity()))
    x, boundary = np.linspace(-30, 30, 241, dtype=np.float32)[:, None], np.log(0.2 / 0.8)
    report = evaluate(wrap(model, (1,), 2, clip_values=None), x, x[:, 0] > boundary, eps=25, threshold=0.2)
    assert report.clean_accuracy == 1 and (report.robust == (np.abs(x[:, 0] - boundary) > 25)).all()


def test_other_ranges_and_saturated_outputs_give_the_same_verdicts(bfloat16):
    expected = evaluate(digits_classifier()).robust
    shifted = digits_classifier(clip_values=(-255, 255), preprocessing=(-255, 510))
    assert (evaluate(shifted, 510 * X - 255, eps=51).robust == expected).all()
    assert (evaluate(digits_classifier(after=[lambda z: (1e3 * z).softmax(1)])).robust == expected).all()
    assert (evaluate(digits_classifier(), mixed_precision=True).robust == expected).all()


@pytest.mark.skipif(DEVICE != "cpu", reason="about CPUs")
def test_a_cpu_without_bfloat16_stays_in_float32_and_says_so(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True})
    report = evaluate(digits_classifier(), mixed_precision=True)
    assert not report.settings["mixed_precision"] and (report.x_adv == evaluate(digits_classifier()).x_adv).all()


def test_a_run_repeats_and_leaves_the_global_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    classifier = digits_classifier()
    before = states()
    with torch.inference_mode():
        first = evaluate(classifier)
    assert states() == before
    torch.manual_seed(9)
    assert (evaluate(classifier).x_adv == first.x_adv).all()


def test_a_sound_model_needs_no_costly_method_and_gets_no_warning():
    report = evaluate(digits_classifier())
    assert report.warnings == [] and report.attacks["black box"]["attacked"] > 0 and "AutoAttack" not in str(report)
    assert not {"black box (probes)", "FAB-T (nearest)", "Square (nearest)"} & set(report.attacks)


def test_misleading_gradients_bring_in_the_black_box():
    noise = torch.randn(1, 8, 8, device=DEVICE).sign()
    classifier = digits_classifier([lambda x: x.detach() + noise * (x - x.detach())])
    report, truth = evaluate(classifier), evaluate(digits_classifier())
    assert report.robust_accuracy <= truth.robust_accuracy + 0.01
    assert "Black-box beats white-box" in titles(report)


@pytest.mark.parametrize(("protocol", "step"), [("fast", staircase), ("standard", torch.Tensor.detach)])
def test_warns_of_zero_gradients_and_of_a_failed_unbounded_attack(protocol, step):
    report = evaluate(digits_classifier([step]), X[:20], Y[:20], protocol=protocol)
    assert {"Zero gradients", "Unbounded attack fails"} <= titles(report)
    assert report.robust_accuracy < report.clean_accuracy


@pytest.mark.parametrize("protocol", ["fast", "standard"])
def test_a_numerical_failure_is_never_robust(protocol):
    def trap(x):  # an infinite derivative, on inputs with a bright corner only
        return x + 0 * ((x[:, :, :1, :1] < 0.5) + 0 * x).sqrt()

    x = X[:6].copy()
    x[:3, 0, 0, 0] = 1
    classifier = digits_classifier([trap])
    report = evaluate(classifier, x, classifier.predict(x).argmax(1), eps=1e-3, protocol=protocol)
    assert report.outcome.tolist() == ["inconclusive"] * 3 + ["robust"] * 3 and "Non-finite values" in titles(report)


def test_non_finite_outputs_are_not_predictions():
    report = evaluate(digits_classifier(after=[lambda z: z * torch.nan]), X[:5], np.zeros(5))
    assert report.clean_accuracy == report.robust_accuracy == 0 and "Non-finite values" in titles(report)


def test_warns_when_the_gradient_attacks_have_not_converged():
    def pocket(x):  # so narrow that APGD's steps jump over it
        return torch.where(x < 0.5101, 100 * (x - 0.51), -1.0)

    x = np.full((20, 1), 0.509, np.float32)
    report = evaluate(wrap(Apply(pocket), (1,), 2, lr=None), x, np.zeros(20), protocol="standard", eps=0.4)
    assert "Not converged" in titles(report) and report.robust_accuracy == 0


def test_warns_of_a_constant_predictor():
    classifier = digits_classifier(after=[lambda z: z + 1e3 * torch.eye(10, device=DEVICE)[4]])
    assert "Constant predictor" in titles(evaluate(classifier))


@pytest.mark.parametrize(
    ("top", "eps", "warns"), [(1, 8, True), (1, 8 / 255, False), (255, 8 / 255, True), (255, 8, False)]
)
def test_warns_of_an_eps_for_another_pixel_scale(top, eps, warns):
    classifier = digits_classifier(clip_values=(0, top), preprocessing=(0, top))
    assert ("Scale of eps" in titles(evaluate(classifier, top * X, eps=eps))) == warns


@pytest.mark.parametrize("protocol", ["fast", "standard"])
def test_a_randomized_model_is_not_judged_by_a_lucky_draw(protocol):
    classifier = digits_classifier([lambda x: x + 0.1 * torch.randn_like(x)])
    report = evaluate(classifier, protocol=protocol, eps=0.05)
    assert ("randomized version" in report.protocol) == (protocol == "standard") and "Randomized model" in titles(
        report
    )
    assert 0.3 < report.robust_accuracy <= evaluate(digits_classifier(), eps=0.05).robust_accuracy
    broken = report.outcome == "broken"
    assert accuracy(classifier, report.x_adv[broken].repeat(50, 0), Y[broken].repeat(50)) < 0.75


def test_verdicts_follow_the_postprocessor():
    classifier = digits_classifier(after=[nn.Softmax(1)], postprocessing_defences=HighConfidence(0.9))
    report = evaluate(classifier, eps=0.05)
    assert report.clean_accuracy == accuracy(classifier, X, Y)
    assert (report.robust == (classifier.predict(report.x_adv).argmax(1) == Y)).all()
    assert report.robust_accuracy < evaluate(digits_classifier(), eps=0.05).robust_accuracy - 0.1


class Fixed(EvasionAttack):
    _estimator_requirements = ()

    def __init__(self, estimator, function):
        super().__init__(estimator=estimator)
        self.function = function

    def generate(self, x, y=None, **options):
        return self.function(x)


def test_added_attacks_count_but_only_inside_the_threat_model():
    def backdoor(x):
        return x + 9 * ((x[:, :, :1, :1] - 0.0123).abs() < 1e-6) * (1 - 2 * x.detach())

    def trigger(x):
        x[:, 0, 0, 0] = 0.0123
        return x

    classifier = digits_classifier([backdoor])
    alone = evaluate(classifier, eps=0.02)
    assert (evaluate(classifier, eps=0.02, attacks=[Fixed(classifier, lambda x: 1 - x)]).robust == alone.robust).all()
    report = evaluate(classifier, eps=0.02, attacks=[Fixed(classifier, trigger)])
    assert report.robust_accuracy < 0.1 < 0.8 < alone.robust_accuracy and "Fixed (attack 1)" in report.broken_by


def test_a_surrogate_gets_past_a_rounding_step():
    report = evaluate(digits_classifier([staircase]), protocol="transfer", surrogate=digits_classifier())
    assert list(report.attacks) == ["transfer"] and report.robust_accuracy < 0.6 and "Transfer only" in titles(report)


@pytest.mark.parametrize(("protocol", "radii"), [("fast", [0.15, 0, 0.05, 0.1, 0.3]), ("standard", [0, 0.12, 0.5])])
def test_curve_agrees_with_single_radii_and_never_increases(protocol, radii):
    classifier = digits_classifier()
    curve = ag.robustness_curve(classifier, X, Y, eps=radii, protocol=protocol, verbose=False)
    assert curve.eps.tolist() == sorted(radii) and curve.robust_accuracy[0] == curve.clean_accuracy
    assert (np.diff(curve.robust_accuracy) < 0).all()
    for report in curve.reports:
        assert (report.robust == evaluate(classifier, eps=report.eps).robust).all()
        assert distances(report.x_adv, X, np.inf).max() <= report.eps + 1e-6
        assert accuracy(classifier, report.x_adv, Y) == report.robust_accuracy
