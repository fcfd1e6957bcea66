import numpy as np
import pytest
import torch
from torch import nn

from art_geometry import FisherSpectralAttack, MarginAttack, evaluate, profile
from tests import oracles
from tests.support import DEVICE, accuracy, digits, digits_classifier, linear, mlp, wrap

X, Y = (part[:100] for part in digits()[2:])


@pytest.mark.parametrize(("norm", "dual", "eps"), [(np.inf, 1, 0.1), (2, 2, 0.3)])
def test_margin_attack_breaks_exactly_the_breakable_points_of_a_linear_model(norm, dual, eps):
    weight, x = np.random.randn(10, 12) * np.random.uniform(0.3, 2, (10, 1)), np.random.randn(300, 12)
    classifier, y = linear(weight, np.zeros(10)), (x @ weight.T).argmax(1)
    gaps = weight[y][:, None] - weight
    robust = (np.einsum("ncd,nd->nc", gaps, x) - eps * np.linalg.norm(gaps, dual, axis=2) >= 0).all(1)
    x_adv = MarginAttack(classifier, norm, eps, verbose=False).generate(x, y)
    assert 0.2 < robust.mean() < 0.9 and ((classifier.predict(x_adv).argmax(1) == y) == robust).all()


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**10])
def test_margin_attack_ignores_the_scale_of_the_logits(scale):
    examples = []
    for classifier in (digits_classifier(), digits_classifier(after=[lambda z: scale * z])):
        torch.manual_seed(0)
        examples.append(MarginAttack(classifier, eps=0.1, verbose=False).generate(X, Y))
    assert (examples[0] == examples[1]).all()


def test_margin_search_costs_no_more_with_1000_classes():
    passes = []
    for classes in (10, 1000):
        classifier, x = wrap(mlp(20, classes), (20,), classes), np.random.rand(20, 20).astype(np.float32)
        report = evaluate(classifier, x, classifier.predict(x).argmax(1), eps=1e-6, protocol="fast", verbose=False)
        passes.append(report.attacks["first look"]["gradient_passes"])
    assert passes[0] == passes[1]


def test_spectral_attack_follows_the_top_eigenvector_uphill():
    classifier, x = wrap(mlp(6, 4, activation=nn.Tanh).double(), (6,), 4, clip_values=None), np.random.randn(8, 6)
    y = np.eye(4)[classifier.predict(x).argmax(1)]
    steps = FisherSpectralAttack(classifier, 2, 0.01, verbose=False).generate(x) - x
    for step, row in zip(steps, torch.tensor(x, device=DEVICE), strict=True):
        top = torch.linalg.eigh(oracles.fisher_metric(classifier.model, row)).eigenvectors[:, -1]
        assert abs(step @ top.cpu().numpy()) == pytest.approx(0.01)
    assert (classifier.compute_loss(x + steps, y) > classifier.compute_loss(x - steps, y)).all()


def test_spectral_attack_works_on_a_saturated_model():
    classifier = digits_classifier(after=[lambda z: 1e4 * z])
    assert accuracy(classifier, FisherSpectralAttack(classifier, eps=0.3, verbose=False).generate(X, Y), Y) < 0.1


def test_profile_of_a_binary_linear_model():
    weight, x = np.random.randn(2, 5), np.random.randn(7, 5) / 4
    classifier, slope = linear(weight, np.zeros(2)), np.linalg.norm(weight[1] - weight[0])
    found, p = profile(classifier, x, radius=2.0, verbose=False), 1 / (1 + np.exp(-x @ (weight[1] - weight[0])))
    distance = np.abs(2 * np.arcsin(np.sqrt(p)) - np.pi / 2)
    np.testing.assert_allclose(found.spectrum[:, 0], p * (1 - p) * slope**2)
    np.testing.assert_allclose(found.boundary_distance, distance)
    np.testing.assert_allclose(found.first_order_radius, distance / np.sqrt(p * (1 - p)) / slope)
    np.testing.assert_allclose(found.isometry_defect, np.abs(p * (1 - p) * slope**2 - (distance / 2) ** 2))
    assert "Median" in str(found) and len(found.plot().axes) == 4


def test_profile_defect_is_zero_only_for_a_flat_spectrum():
    centre = np.zeros((1, 3))
    assert profile(linear(np.eye(3), np.zeros(3)), centre, verbose=False).isometry_defect[0] < 1e-12
    assert profile(linear(np.diag([1.0, 1, 9]), np.zeros(3)), centre, verbose=False).isometry_defect[0] > 0.6
