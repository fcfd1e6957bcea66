import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import art_geometry as ag
from tests.support import accuracy, digits, digits_classifier, distances, linear

X, Y = (part[:60] for part in digits()[2:])
NORMS = [(np.inf, 1), (2, 2), (1, np.inf)]


def generate(classifier, x, y=None, **options):
    return ag.MinimumNormAttack(classifier, verbose=False, **options).generate(x, y)


def exact_distances(weight, x, dual):
    y = (x @ weight.T).argmax(1)
    gaps = weight[y][:, None] - weight
    with np.errstate(invalid="ignore"):
        return np.nanmin(np.einsum("ncd,nd->nc", gaps, x) / np.linalg.norm(gaps, dual, axis=2), axis=1)


@pytest.mark.parametrize(("norm", "dual"), NORMS)
@pytest.mark.parametrize("classes", [2, 10, 100])
def test_it_is_exact_on_linear_models(classes, norm, dual):
    weight, x = np.random.randn(classes, 12), 50 * np.random.randn(60, 12)
    classifier = linear(weight, np.zeros(classes))
    x_adv = generate(classifier, x, norm=norm)
    np.testing.assert_allclose(distances(x_adv, x, norm), exact_distances(weight, x, dual), rtol=1e-3)
    assert ((x_adv @ weight.T).argmax(1) != (x @ weight.T).argmax(1)).all()


def distance_in_the_box(slope, gap, room, norm):
    """The least change whose gain along `slope` is `gap`, when each feature can move by its `room`."""
    if norm == 1:
        order = np.argsort(-slope)
        return np.interp(gap, np.r_[0, (slope * room)[order].cumsum()], np.r_[0, room[order].cumsum()])
    shape = np.ones_like(slope) if norm == np.inf else slope
    scale = brentq(lambda t: slope @ np.minimum(t * shape, room) - gap, 0, 1e9)
    return np.linalg.norm(np.minimum(scale * shape, room), norm)


@pytest.mark.parametrize("norm", [np.inf, 2, 1])
@pytest.mark.parametrize("targeted", [False, True])
def test_it_is_exact_inside_the_box_and_the_mask(norm, targeted):
    weight, x, mask = np.random.randn(2, 40), np.random.rand(30, 40).round(1), np.arange(40) >= 5
    y = (x @ weight.T).argmax(1)
    gains = weight[1 - y] - weight[y]
    rooms = np.where(gains > 0, 1 - x, x) * mask
    expected = [distance_in_the_box(abs(g), -g @ row, room, norm) for g, row, room in zip(gains, x, rooms, strict=True)]
    classifier = linear(weight, np.zeros(2), (0, 1))
    x_adv = generate(classifier, x, 1 - y if targeted else y, norm=norm, mask=mask, targeted=targeted)
    np.testing.assert_allclose(distances(x_adv, x, norm), expected, rtol=1e-3)
    assert x_adv.min() >= 0 and x_adv.max() <= 1 and (x_adv == x)[:, ~mask].all()


@pytest.mark.parametrize("norm", [np.inf, 2, 1])
def test_it_reaches_its_targets_on_a_network(norm):
    classifier, targets = digits_classifier(), (Y + 3) % 10
    assert accuracy(classifier, generate(classifier, X, targets, norm=norm, targeted=True), targets) == 1


def test_minimal_returns_the_smallest_change_up_to_eps():
    classifier = digits_classifier()
    nearest = distances(generate(classifier, X, Y, norm=np.inf), X, np.inf)
    found = distances(ag.ATRMAttack(classifier, eps=0.1, minimal=True, verbose=False).generate(X, Y), X, np.inf)
    assert 0.2 < (nearest <= 0.1).mean() < 0.8
    np.testing.assert_allclose(found, np.where(nearest <= 0.1, nearest, 0), rtol=0.01)


def test_the_whole_curve_of_a_linear_model(tmp_path):
    weight, x = np.random.randn(5, 8), np.random.randn(50, 8)
    y, expected = (x @ weight.T).argmax(1), exact_distances(weight, x, 2)
    y[0], expected[0] = (y[0] + 1) % 5, 0
    curve = ag.robustness_curve(linear(weight, np.zeros(5)), x, y, norm=2, protocol="fast", verbose=False)
    np.testing.assert_allclose(curve.distances, expected, rtol=1e-3)
    assert curve.median_distance == pytest.approx(np.median(expected[1:]), rel=1e-3) and "median" in str(curve)
    np.testing.assert_allclose(curve.accuracy_at(curve.eps), curve.robust_accuracy)
    assert curve.accuracy_at(0) == pytest.approx(0.98) and len(curve.plot().axes[0].lines[0].get_xdata()) == 50
    curve.save(tmp_path / "curve.json")
    assert (ag.RobustnessCurve.load(tmp_path / "curve.json").distances == curve.distances).all()


@pytest.mark.parametrize("hide", [torch.Tensor.detach, lambda x: x.detach() + (x - x.detach()).flip(2)])
def test_the_whole_curve_does_not_trust_a_hidden_or_wrong_gradient(hide):
    def curve(*before):
        return ag.robustness_curve(digits_classifier(before), X[:10], Y[:10], protocol="fast", verbose=False)

    hidden = curve(hide)
    assert np.isfinite(hidden.distances).all() and hidden.median_distance < 1.1 * curve().median_distance
