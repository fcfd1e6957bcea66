"""The default form of the isometry penalty: its value, its gradient through gates, and its rules."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import art_geometry as ag
from art_geometry.geometry import isometry_loss, isometry_penalty, jacobian
from art_geometry.geometry.movable_gates import SHARPNESS, with_movable_gates
from art_geometry.recipes.networks import small_net
from tests import oracles
from tests.support import DEVICE, Apply, accuracy, mlp, wrap
from tests.test_training import QUICK, X_TEST, Y_TEST, X, Y, flat_gradient, new, one_sgd_step

pytestmark = pytest.mark.usefixtures("on_device")

# Each form, with the bounds and the outer slope of its gate.
GATES = {
    "module": (nn.ReLU(), 0, None, 0),
    "in place": (nn.ReLU(inplace=True), 0, None, 0),
    "method": (Apply(lambda a: a.relu_()), 0, None, 0),
    "clamp": (Apply(lambda a: a.clamp(min=0)), 0, None, 0),
    "leaky": (nn.LeakyReLU(0.2, inplace=True), 0, None, 0.2),
    "relu6": (nn.ReLU6(), 0, 6, 0),
    "hardtanh": (nn.Hardtanh(-0.5, 1.0), -0.5, 1.0, 0),
}


def two_layers(activation):
    return nn.Sequential(nn.Linear(5, 12), activation, nn.Linear(12, 4)).double()


def batch(rows=6):
    return 3 * torch.randn(rows, 5, dtype=torch.float64), torch.randint(4, (rows,))


def by_hand(model, x, labels, radius, weight, gate, exact):
    """The loss of a network with one hidden layer, from its Jacobian written out as ``W2 diag(slope) W1``."""
    _, low, high, leak = gate
    a = model[0](x)
    steepness, slope = SHARPNESS / a.detach().square().mean().sqrt(), 1.0
    for depth in [a - low] + ([] if high is None else [high - a]):
        soft = (steepness * depth).sigmoid()
        slope = slope * ((depth > 0) + soft - soft.detach())
    logits = model[2](leak * a + (1 - leak) * a.clamp(low, high))
    J = model[2].weight @ ((leak + (1 - leak) * slope)[..., None] * model[0].weight)
    p = logits.softmax(1)
    B = p.sqrt()[..., None] * (J - p[:, None] @ J)
    v = F.one_hot(logits.argsort(1)[:, -2], 4).double()
    v = F.normalize(v - p.sqrt() * (p.sqrt() * v).sum(1, keepdim=True))
    stretch = torch.linalg.matrix_norm(B, 2) if exact else (v[:, None] @ B).flatten(1).norm(dim=1)
    delta = 2 * torch.arccos((p / 4).sqrt().sum(1))
    excess = (stretch**2 - (delta / radius) ** 2).relu() / 3**2
    return F.cross_entropy(logits, labels, reduction="none") + torch.log(1 + weight * excess)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("form", GATES)
def test_value_and_gradient_are_those_of_the_jacobian_written_out(form, exact):
    model, (x, labels) = two_layers(GATES[form][0]), batch()
    found = isometry_loss(model, x, labels, 20.0, noise=0, weight=500, probes=None if exact else 0)
    expected = by_hand(model, x, labels, 20.0, 500, GATES[form], exact)
    assert (found > F.cross_entropy(model(x), labels, reduction="none") + 0.01).any()
    assert_close(found, expected)
    assert_close(flat_gradient(found.sum(), model), flat_gradient(expected.sum(), model))


def test_on_a_smooth_network_it_is_the_papers_bound_with_its_true_gradient():
    model, (x, labels) = two_layers(nn.SiLU()), batch(3)

    def oracle():
        terms = [oracles.isometry_terms(model, row, 20.0) for row in x]
        excess = torch.stack([(torch.linalg.eigvalsh(gram)[-1] - k).relu() / 9 for gram, k in terms])
        return (F.cross_entropy(model(x), labels, reduction="none") + (500 * excess).log1p()).sum().item()

    found = isometry_loss(model, x, labels, 20.0, noise=0, weight=500, probes=None).sum()
    assert found.item() == pytest.approx(oracle())
    bias, direction, ends = model[0].bias, torch.randn(12, dtype=torch.float64), []
    (gradient,) = torch.autograd.grad(found, bias)
    for step in (1e-6, -2e-6):
        bias.data += step * direction
        ends.append(oracle())
    assert (gradient @ direction).item() == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("form", GATES)
def test_gates_change_no_logit_no_jacobian_and_no_gradient_of_the_loss(form):
    model, (x, labels) = two_layers(GATES[form][0]), batch()
    gated = with_movable_gates(model)
    assert torch.equal(gated(x), model(x))
    assert_close(jacobian(gated, x), jacobian(model, x))
    assert_close(*(flat_gradient(F.cross_entropy(f(x), labels), model) for f in (gated, model)))


def test_a_clamp_that_guards_a_logarithm_is_no_gate():
    model, (x, _) = two_layers(nn.Tanh()), batch()

    def f(x):
        return (8 * model(x)).softmax(1).clamp_min(1e-30).log()

    sizes = (jacobian(g, x, create_graph=True).square().sum() for g in (f, with_movable_gates(f)))
    assert_close(*(flat_gradient(size, model) for size in sizes))


@pytest.mark.parametrize("batchnorm", [False, True])
def test_a_step_of_the_trainer_is_the_gradient_of_the_function(batchnorm):
    hidden = nn.Sequential(nn.BatchNorm1d(32), nn.ReLU()) if batchnorm else nn.ReLU()
    model = mlp(64, 10, activation=lambda: hidden).double()
    x, y = torch.tensor(X[:30]).double(), torch.tensor(Y[:30])
    expected = flat_gradient(isometry_loss(model, x, y, 9.0, noise=0).mean(), model)
    before = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    one_sgd_step(ag.PartialIsometryTrainer(wrap(model, (1, 8, 8), 10), radius=9.0, noise=0), X[:30], Y[:30])
    assert_close(before - nn.utils.parameters_to_vector(model.parameters()).cpu(), expected)


def test_gates_still_move_under_the_speed_ups():
    model, x, y = small_net(), torch.rand(64, 1, 28, 28), torch.arange(64) % 10
    expected = flat_gradient(isometry_loss(model, x, y, 300.0, noise=0).mean(), model)
    with_true_gradient = (
        F.cross_entropy(model(x), y)
        + (0.25 * (9 * 300) ** 2 * isometry_penalty(model, x, 300.0, probes=0, condition="bound")).log1p().mean()
    )
    assert (flat_gradient(with_true_gradient, model) - expected).norm() > 0.1 * expected.norm()
    found = one_sgd_step(ag.PartialIsometryTrainer(wrap(model, (1, 28, 28), 10), radius=300.0, noise=0), x, y)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_the_loss_works_under_autocast_and_without_gradients():
    model, x, y = mlp(64, 10), torch.tensor(X[:30]), torch.tensor(Y[:30])
    plain = isometry_loss(model, x, y, 9.0, noise=0)
    with torch.autocast(DEVICE, torch.bfloat16):
        halved = isometry_loss(model, x, y, 9.0, noise=0)
    gradients = [flat_gradient(loss.mean(), model) for loss in (plain, halved)]
    assert halved.dtype == torch.float32 and F.cosine_similarity(*gradients, dim=0) > 0.9
    with torch.no_grad():
        assert torch.equal(isometry_loss(model, x, y, 9.0, noise=0), plain)


def training_inputs(x, last=lambda v: v, **method):
    """What the model was given in each of three epochs of one batch."""
    seen, ends = [], []
    spy = Apply(lambda v: (spy.training and seen.append(v.detach().cpu().numpy())) or last(v))
    trainer = ag.PartialIsometryTrainer(wrap(nn.Sequential(spy, nn.Linear(3, 2)), (3,), 2), radius=1.0, **method)
    options = {"batch_size": len(x), "nb_epochs": 3, "callback": lambda _: ends.append(seen[-1]), "verbose": False}
    trainer.fit(x, np.zeros(len(x)), **options)
    return np.array(ends)


def test_noise_grows_spares_masked_features_and_leaves_the_box_only_where_the_model_allows():
    x = np.zeros((3000, 3), np.float32)
    noisy = training_inputs(x, noise=np.array([0.1, 0.2, 0.3]), mask=np.array([1, 1, 0]), ramp=2)
    np.testing.assert_allclose(noisy.std(1), np.outer([0.5, 1, 1], [0.1, 0.2, 0]), rtol=0.05)
    assert training_inputs(x, lambda v: (v + 0.01).sqrt(), noise=0.1).min() == 0


def fitted(x, y, **method):
    classifier = wrap(nn.Linear(x.shape[1], int(y.max()) + 1), x.shape[1:], int(y.max()) + 1, clip_values=None)
    trainer = ag.PartialIsometryTrainer(classifier, **method)
    trainer.fit(x, y, batch_size=len(x), nb_epochs=1, verbose=False)
    return trainer


def clouds(gap, rows=4000, features=50):
    """Two classes of unit variance, whose means lie `gap` apart."""
    y = np.arange(rows) % 2
    return np.random.randn(rows, features) + y[:, None] * gap / np.sqrt(features), y


@pytest.mark.parametrize(
    ("gap", "eps", "radius"),
    [
        (2.0, None, 1.4 * 2),
        (0.0, None, 0.15 * np.sqrt(50)),
        (6.0, None, 0.7 * np.sqrt(50 + 3**2)),
        (2.0, 0.1, 6 * 0.1),
        (2.0, 0.7, 1.4 * 2),
        (2.0, 2.0, 3 * 2.0),
    ],
)
def test_the_radius_follows_the_gap_between_classes_within_its_limits(gap, eps, radius):
    trainer = fitted(*clouds(gap), eps=eps)
    assert trainer.radius_ == pytest.approx(radius, rel=0.04)
    length = 1.5 * trainer.radius_ if eps is None else 4 * eps
    assert trainer.noise_ * np.sqrt(50) == pytest.approx(length * 50 / 200)


def test_sampling_error_does_not_pass_for_a_gap_between_many_small_classes():
    x = np.random.randn(600, 50)
    assert fitted(x, np.arange(600) % 200).radius_ == pytest.approx(0.15 * np.sqrt(50), rel=0.03)


def test_batchnorm_ends_with_the_statistics_of_clean_inputs():
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), mlp(64, 10))
    ag.PartialIsometryTrainer(wrap(model, (1, 8, 8), 10), noise=0.5).fit(X[:1024], Y[:1024], **QUICK)
    np.testing.assert_allclose(model[1].running_var.cpu(), X[:1024].var(0).ravel(), atol=2e-3)
    assert model[1].momentum == 0.1


def test_raw_bytes_lose_no_accuracy():
    accuracies = []
    for make in (ag.Trainer, ag.PartialIsometryTrainer):
        classifier = new(clip_values=(0, 255), lr=3e-3)
        make(classifier).fit(255 * X, Y, **QUICK | {"nb_epochs": 15})
        accuracies.append(accuracy(classifier, 255 * X_TEST, Y_TEST))
    assert accuracies[1] > accuracies[0] - 0.03 > 0.85


def test_fine_tuning_a_confident_model_keeps_its_accuracy():
    """Without the logarithm, the penalty's gradient on such a model is hundreds of times the loss's."""
    classifier = new()
    ag.Trainer(classifier).fit(X, Y, **QUICK | {"nb_epochs": 10})
    classifier.model[-1].weight.data *= 5
    classifier.set_params(optimizer=torch.optim.SGD(classifier.model.parameters(), 0.01, momentum=0.9))
    before = accuracy(classifier, X_TEST, Y_TEST)
    ag.PartialIsometryTrainer(classifier).fit(X[:384], Y[:384], batch_size=32, nb_epochs=1, verbose=False)
    assert accuracy(classifier, X_TEST, Y_TEST) > before - 0.08


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"eps": 0}, "eps must be positive"),
        ({"eps": 0.5, "radius": 2}, "Pass no radius"),
        ({"eps": 0.5, "condition": "isometry"}, "no other condition"),
        ({"noise": -1}, "noise"),
        ({"condition": "equality"}, "condition"),
        ({"condition": "isometry", "probes": 0}, "probes"),
    ],
)
def test_bad_options_are_refused(method, message):
    with pytest.raises(ValueError, match=message):
        ag.PartialIsometryTrainer(new(), **method)
