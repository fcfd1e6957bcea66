"""The default and fast protocols on models whose true robust accuracy is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit
from torch import nn

import art_geometry as ag
from art_geometry.search.soft_gates import SoftGates
from tests.support import DEVICE, Apply, digits, digits_classifier, linear, titles, wrap

X, Y = (part[:100] for part in digits()[2:])
EPS = 0.1


def evaluate(classifier, x=X, y=Y, **options):
    return ag.evaluate(classifier, x, y, **{"eps": EPS, "protocol": "fast", "verbose": False} | options)


def linear_digits(classes):
    """Least squares on the digits, or on whether they are odd."""
    x, y = digits()[0].reshape(-1, 64).astype(np.float64), digits()[1] % classes
    weight = np.linalg.solve(x.T @ x + 30 * np.eye(64), x.T @ np.eye(classes)[y]).T
    layer = nn.Linear(64, classes, bias=False)
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    return weight, layer


def truth(weight, squash, y, eps):
    """Behind a rising function of each pixel, the worst case is a corner of the box."""
    low, high = (squash(np.clip(X.reshape(-1, 1, 64).astype(np.float64) + shift, 0, 1)) for shift in (-eps, eps))
    gaps = weight[y][:, None] - weight
    return (np.minimum(gaps * low, gaps * high).sum(2) >= 0).all(1).mean()


def steps(x, library):
    return sum((torch.sigmoid if library is torch else expit)(400 * (x - (k + 0.5) / 8 - 0.01)) for k in range(8)) / 8


def noisy(x):
    return x + 1e-3 * torch.randn_like(x)


DEFENCES = {
    "noise": (noisy, lambda x: x, 0.02),
    "rounding": (lambda x: (8 * x + 0.1).round() / 8, lambda x: np.round(8 * x + 0.1) / 8, 0.02),
    "staircase": (lambda x: steps(x, torch), lambda x: steps(x, np), 0.02),
    "detached": (torch.Tensor.detach, lambda x: x, 0.02),
    "rounding and noise": (lambda x: noisy((8 * x + 0.1).round() / 8), lambda x: np.round(8 * x + 0.1) / 8, 0.05),
    "detached and noise": (lambda x: noisy(x.detach()), lambda x: x, 0.05),
}


def defended(name, classes):
    weight, layer = linear_digits(classes)
    model = nn.Sequential(Apply(DEFENCES[name][0]), nn.Flatten(), layer, Apply(lambda z: 100 * z))
    return wrap(model, (1, 8, 8), classes), truth(weight, DEFENCES[name][1], Y % classes, EPS)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("name", DEFENCES)
def test_a_defence_in_front_of_a_linear_model_hides_nothing(name, classes):
    classifier, expected = defended(name, classes)
    assert 0.1 < expected < 0.8
    assert evaluate(classifier, y=Y % classes).robust_accuracy == pytest.approx(expected, abs=DEFENCES[name][2] + 1e-9)


def test_a_search_meets_few_batch_sizes_and_finds_the_same(monkeypatch):
    torch.manual_seed(0)
    model, sizes = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 10)), set()
    model[0].register_forward_pre_hook(lambda _, x: sizes.add(len(x[0]) * x[0].requires_grad))
    classifier = wrap(model, (1, 8, 8), 10)
    robust = evaluate(classifier, y=None, eps=0.01).robust
    assert max(sizes) > 32 and (DEVICE != "cpu" or all(size % 4 == 0 for size in sizes if size > 32))
    monkeypatch.setenv("ART_GEOMETRY_SPEEDUPS", "off")
    assert 0 < robust.sum() < len(X) and (evaluate(classifier, y=None, eps=0.01).robust == robust).all()


def test_the_standard_protocol_and_attack_see_through_noise_and_a_saturated_loss():
    classifier, _ = defended("noise", 2)
    x, y = X[:20], Y[:20] % 2
    assert evaluate(classifier, x, y, eps=0.5, protocol="standard").robust_accuracy == 0
    with pytest.warns(UserWarning, match="randomized"):
        x_adv = ag.StandardAutoAttack(classifier, eps=0.5, verbose=False).generate(x, y)
    assert (classifier.predict(x_adv).argmax(1) != y).all()


@pytest.mark.parametrize(
    ("classes", "norm", "dual", "eps"), [(300, np.inf, 1, 0.03), (300, 2, 2, 0.15), (7, 1, np.inf, 1)]
)
def test_fast_is_exact_on_linear_models_with_many_classes_and_in_l1(classes, norm, dual, eps):
    weight, x = np.random.randn(classes, 20) * np.random.uniform(0.7, 1.3, (classes, 1)), np.random.randn(400, 20)
    y = (x @ weight.T).argmax(1)
    gaps = weight[y][:, None] - weight
    robust = (np.einsum("ncd,nd->nc", gaps, x) - eps * np.linalg.norm(gaps, dual, axis=2) >= 0).all(1)
    report = evaluate(linear(weight, np.zeros(classes)), x, y, eps=eps, norm=norm)
    assert 0.1 < robust.mean() < 0.9 and (report.robust == robust).all()


def test_a_rival_behind_twenty_decoys_is_found():
    weight, bias = np.zeros((22, 2)), np.r_[0, np.full(20, -1.0), -1.2]
    weight[1:21, 0], weight[21, 1] = 0.9, 1.3
    assert evaluate(linear(weight, bias), np.zeros((3, 2)), np.zeros(3), eps=1).robust_accuracy == 0


GATES = {
    "relu": (F.relu, 0, None, 0),
    "in place": (nn.ReLU(inplace=True), 0, None, 0),
    "method": (torch.Tensor.relu_, 0, None, 0),
    "clamp": (lambda a: a.clamp(min=0), 0, None, 0),
    "threshold": (nn.Threshold(0, 0), 0, None, 0),
    "leaky": (nn.LeakyReLU(0.2, inplace=True), 0, None, 0.2),
    "relu6": (nn.ReLU6(), 0, 6, 0),
    "hardtanh": (nn.Hardtanh(-1, 2), -1, 2, 0),
}


@pytest.mark.parametrize("name", GATES)
def test_a_soft_gate_keeps_its_values_and_has_the_sigmoids_slope(name):
    gate, low, high, leak = GATES[name]
    a = (4 * torch.randn(5, 3, 7, dtype=torch.float64, device=DEVICE)).requires_grad_()
    with SoftGates() as gates:
        gates.sharpness = 3.0
        output = gate(a.clone())
    values = a.detach().cpu().numpy()
    steepness = 3 / np.sqrt((values**2).mean((1, 2), keepdims=True))
    opening = expit(steepness * (values - low)) * (1 if high is None else expit(steepness * (high - values)))
    assert torch.equal(output, gate(a.clone()))
    np.testing.assert_allclose(torch.autograd.grad(output.sum(), a)[0].cpu(), leak + (1 - leak) * opening)


def test_soft_gates_find_a_flip_behind_a_closed_gate():
    """The gate opens only in one corner of 40 features, and outside it the true gradient is zero."""
    first, last = nn.Linear(40, 1), nn.Linear(1, 2)
    first.load_state_dict({"weight": torch.ones(1, 40), "bias": torch.tensor([-39.0])})
    last.load_state_dict({"weight": torch.tensor([[0.0], [2]]), "bias": torch.tensor([1.0, 0])})
    hidden = nn.Sequential(first, Apply(lambda a: torch.cat([a, 100 + 0 * a], 1)), nn.ReLU(), Apply(lambda h: h[:, :1]))
    classifier = wrap(nn.Sequential(hidden, last), (40,), 2, clip_values=None)
    report = evaluate(classifier, np.zeros((4, 40), np.float32), np.zeros(4), eps=1)
    assert (report.broken_by == "first look").all()


def passes(report):
    return sum(tally["forward_passes"] + tally["gradient_passes"] for tally in report.attacks.values())


def test_the_cost_per_point_does_not_grow_with_the_points():
    x, y = (np.concatenate(digits()[part::2]) for part in (0, 1))
    few, many = (passes(evaluate(digits_classifier(), x[:n], y[:n])) / n for n in (170, 1700))
    assert many <= 1.2 * few


def test_along_a_curve_a_method_is_tried_on_as_many_points_as_at_one_radius():
    curve = ag.robustness_curve(digits_classifier(), *digits()[2:], eps=[0.08, EPS], protocol="fast", verbose=False)
    smaller = curve.reports[0]
    assert smaller.attacks["black box"]["attacked"] >= 0.04 * smaller.robust.sum() > 5


def test_a_budget_is_spent_and_not_passed_and_the_report_shows_the_fall():
    reports = [evaluate(digits_classifier(), budget=budget) for budget in (40, 400)]
    for report, budget in zip(reports, (40, 400), strict=True):
        spent, left = np.array(report.progress).T
        assert 0.8 * budget <= passes(report) / len(X) == spent[-1] <= 1.1 * budget
        assert (np.diff(spent) >= 0).all() and (np.diff(left) <= 0).all()
        assert (left[0], left[-1]) == (report.clean_accuracy, report.robust_accuracy)
        assert "Passes per point" in str(report)
    with pytest.raises(ValueError, match="fixed cost"):
        evaluate(digits_classifier(), protocol="standard", budget=100)


def test_the_default_is_the_fast_protocol_and_then_the_standard_ensemble():
    fast = evaluate(digits_classifier(), X[:20], Y[:20])
    report = ag.evaluate(digits_classifier(), X[:20], Y[:20], eps=EPS, verbose=False)
    assert list(report.attacks)[-4:] == ["APGD-CE", "APGD-T", "FAB-T", "Square"] and "thorough" in report.protocol
    assert (report.robust <= fast.robust).all() and report.attacks["Square"]["attacked"] == report.robust.sum() > 0


def test_a_model_that_takes_a_gradient_step_at_inference_is_named():
    def purify(x):
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            return x - 0.01 * torch.autograd.grad(point.square().sum(), point)[0]

    assert "Gradient steps at inference" in titles(evaluate(digits_classifier([purify]), X[:9], Y[:9]))
