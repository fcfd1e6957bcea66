import numpy as np
import pytest
import torch
from art.attacks.evasion import AutoAttack, ProjectedGradientDescent
from art.defences.trainer import AdversarialTrainer
from art.metrics import adversarial_accuracy
from scipy.optimize import linprog
from torch import nn

from art_geometry import ATRMAttack, FisherSpectralAttack, MarginAttack, StandardAutoAttack
from tests import oracles
from tests.support import DEVICE, accuracy, digits, digits_classifier, distances, linear, mlp, wrap

X, Y = (part[:60] for part in digits()[2:])
METRICS = ["bfgs", "hessian", "euclidean"]


def generate(classifier, x, y=None, **options):
    return ATRMAttack(classifier, verbose=False, **options).generate(x, y)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def curved(activation, rows=12):
    model = mlp(6, 4, activation=activation).double()
    model[1].weight.data *= 4
    model[-1].weight.data *= 4
    x, y = np.random.randn(rows, 6), np.random.randint(4, size=rows)
    samples = list(zip(torch.tensor(x, device=DEVICE), torch.tensor(y, device=DEVICE), strict=True))
    return wrap(model, (6,), 4, clip_values=None), x, y, samples


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_direction_matches_the_printed_algorithm_2(activation):
    classifier, x, y, samples = curved(activation, 30)
    steps, checked = generate(classifier, x, y, norm=2, eps=0.1, max_iter=1) - x, []
    for step, sample in zip(steps, samples, strict=True):
        expected, positive = oracles.algorithm_2(classifier.model, *sample)
        if positive:
            assert cosine(step, expected.cpu().numpy()) > 0.9999
            checked.append(cosine(step, oracles.loss_gradient(classifier.model, *sample).cpu().numpy()))
    assert len(checked) > 10 and min(checked) < 0.99  # the plain gradient would not pass


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("sigma", [None, 1.0])
def test_direction_is_finite_and_non_zero_on_a_saturated_model(metric, sigma):
    classifier = digits_classifier(after=[lambda z: 1e4 * z], clip_values=None)
    lengths = distances(generate(classifier, X, norm=2, eps=0.5, max_iter=1, metric=metric, sigma=sigma), X, 2)
    np.testing.assert_allclose(lengths, 0.5, rtol=1e-4)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_hessian_metric_matches_the_dense_solution(activation):
    classifier, x, y, samples = curved(activation)
    steps = generate(classifier, x, y, norm=2, eps=0.1, max_iter=1, metric="hessian", damping=0.01) - x
    for step, sample in zip(steps, samples, strict=True):
        metric = oracles.damped_hessian(classifier.model, *sample, 0.01)
        expected = torch.linalg.solve(metric, oracles.loss_gradient(classifier.model, *sample)).cpu().numpy()
        np.testing.assert_allclose(step, 0.1 * expected / np.linalg.norm(expected), atol=1e-8)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("metric", ["bfgs", "hessian"])
@pytest.mark.parametrize("p", [1.5, 2, 3, np.inf])
def test_sigma_gives_equations_17_and_18(activation, metric, p):
    classifier, x, y, samples = curved(activation, 5)
    steps = generate(classifier, x, y, norm=p, eps=1e3, sigma=0.02, max_iter=1, metric=metric) - x
    for step, sample in zip(steps, samples, strict=True):
        model = classifier.model
        dense = oracles.bfgs_matrix(model, *sample) if metric == "bfgs" else oracles.damped_hessian(model, *sample, 0.1)
        expected = oracles.equation_17(dense, oracles.loss_gradient(model, *sample), 0.02, p)
        np.testing.assert_allclose(step, expected.cpu().numpy(), rtol=1e-6, atol=1e-9)


def test_many_steps_stay_in_both_balls():
    classifier, x, y, samples = curved(nn.Tanh)
    steps = generate(classifier, x, y, norm=2, eps=0.1, sigma=0.1, max_iter=10, metric="hessian", num_random_init=2) - x
    metrics = [oracles.damped_hessian(classifier.model, *sample, 0.1).cpu().numpy() for sample in samples]
    shares = np.array([[np.sqrt(s @ m @ s), np.linalg.norm(s)] for s, m in zip(steps, metrics, strict=True)]) / 0.1
    assert shares.max() < 1 + 1e-9 and (shares.max(0) > 0.99).all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("p", "dual"), [(1, np.inf), (2, 2), (3, 1.5), (np.inf, 1)])
@pytest.mark.parametrize("max_iter", [1, 10])
def test_reaches_the_optimum_of_a_linear_model(metric, p, dual, max_iter):
    weight, x = np.random.randn(2, 8), np.random.randn(5, 8)
    x_adv = generate(linear(weight, np.zeros(2)), x, np.zeros(5), norm=p, eps=0.3, metric=metric, max_iter=max_iter)
    np.testing.assert_allclose((x_adv - x) @ (weight[1] - weight[0]), 0.3 * np.linalg.norm(weight[1] - weight[0], dual))


def test_reaches_the_l1_optimum_inside_the_box():
    weight, x = np.random.randn(2, 8), np.random.rand(1, 8)
    gain, x_adv = weight[1] - weight[0], generate(linear(weight, np.zeros(2), (0, 1)), x, [0], norm=1, eps=1.5)
    room = np.where(gain > 0, 1 - x[0], x[0])
    best = linprog(-np.abs(gain), np.ones((1, 8)), [1.5], bounds=[(0, limit) for limit in room])
    assert (x_adv - x)[0] @ gain == pytest.approx(-best.fun, rel=1e-3)


@pytest.mark.parametrize(("norm", "eps"), [(np.inf, 0.1), (2, 0.5)])
@pytest.mark.parametrize("options", [{}, {"metric": "euclidean"}, {"decay": 0.9}], ids=str)
def test_is_at_least_as_strong_as_arts_pgd(norm, eps, options):
    classifier, (x, y) = digits_classifier(), digits()[2:]
    theirs = ProjectedGradientDescent(
        classifier, norm, eps, eps / 8, options.get("decay"), max_iter=20, batch_size=500, verbose=False
    )
    ours = generate(classifier, x, y, norm=norm, eps=eps, max_iter=20, **options)
    assert accuracy(classifier, ours, y) <= accuracy(classifier, theirs.generate(x, y), y)


def test_targeted_attack_reaches_its_targets():
    classifier, targets = digits_classifier(), (Y + 3) % 10
    assert accuracy(classifier, generate(classifier, X, targets, eps=0.6, max_iter=40, targeted=True), targets) == 1


def test_restarts_and_steps_keep_each_samples_best():
    classifier = digits_classifier(before=[lambda x: x + 0.1 * torch.sin(40 * x)])
    losses = []
    for restarts in (1, 4):
        torch.manual_seed(0)
        x_adv = generate(classifier, X, Y, eps=0.02, eps_step=0.04, max_iter=3, num_random_init=restarts)
        losses.append(classifier.compute_loss(x_adv, np.eye(10)[Y]) + 100 * (classifier.predict(x_adv).argmax(1) != Y))
    assert (losses[0] >= classifier.compute_loss(X.copy(), np.eye(10)[Y]) - 1e-6).all()
    assert (losses[1] >= losses[0] - 1e-6).all() and (losses[1] > losses[0]).any()


@pytest.mark.parametrize("shape", [(60,), (60, 1, 1, 1), (1, 8, 8), (60, 1, 8, 8)])
def test_eps_arrays(shape):
    eps = np.random.rand(*shape) * (np.random.rand(*shape) > 0.2)
    moved = np.abs(generate(digits_classifier(clip_values=None), X, Y, eps=eps, max_iter=1, batch_size=7) - X)
    np.testing.assert_allclose(
        moved, np.broadcast_to(eps.reshape(-1, 1, 1, 1) if eps.ndim == 1 else eps, X.shape), atol=1e-6
    )


@pytest.mark.parametrize("attack", [ATRMAttack, FisherSpectralAttack])
def test_results_do_not_depend_on_the_batch_or_the_reduction(attack):
    options = {"norm": 2, "eps": 0.3, "verbose": False} | ({"max_iter": 3} if attack is ATRMAttack else {})
    whole = attack(digits_classifier(), **options).generate(X, Y)
    summed = digits_classifier(loss=nn.CrossEntropyLoss(reduction="sum"))
    np.testing.assert_allclose(attack(summed, batch_size=1, **options).generate(X[:9], Y[:9]), whole[:9], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"metric": "hessian"}, {"sigma": 0.3}], ids=str)
@pytest.mark.parametrize("clipped", [True, False])
def test_pixels_in_0_to_255_get_the_same_attack(options, clipped):
    unit = digits_classifier(clip_values=(0, 1) if clipped else None)
    bytes_ = digits_classifier(clip_values=(0, 255) if clipped else None, preprocessing=(0, 255))
    expected = generate(unit, X, Y, norm=2, eps=0.5, max_iter=1, **options)
    np.testing.assert_allclose(
        generate(bytes_, 255 * X, Y, norm=2, eps=127.5, max_iter=1, **options) / 255, expected, atol=1e-3
    )


def test_every_form_of_inputs_and_labels_gives_the_same_examples(tmp_path):
    classifier, pixels = digits_classifier(clip_values=(0, 16), preprocessing=(0, 16)), X * 16
    np.save(tmp_path / "x.npy", pixels)
    inputs = [pixels.astype(dtype) for dtype in (np.uint8, np.int64, np.float16, np.float64, ">f4", object)]
    inputs += [np.asfortranarray(pixels), pixels[::-1].copy()[::-1], np.load(tmp_path / "x.npy", "r"), pixels.tolist()]
    inputs += [torch.tensor(pixels, requires_grad=True), torch.tensor(pixels).bfloat16()]
    labels = [
        Y[:, None],
        np.eye(10)[Y],
        np.eye(10, dtype=bool)[Y],
        0.9 * np.eye(10)[Y] + 0.01,
        Y.astype(float),
        list(Y),
    ]
    expected = generate(classifier, pixels, Y, eps=1, max_iter=2)
    for x, y in [(x, Y) for x in inputs] + [(pixels, y) for y in (*labels, torch.tensor(Y))]:
        found = generate(classifier, x, y, eps=1, max_iter=2)
        assert found.dtype == np.float32 and (found == expected).all()
    with torch.inference_mode():
        assert (generate(classifier, pixels, Y, eps=1, max_iter=2) == expected).all()


def test_a_refused_parameter_changes_nothing():
    attack = ATRMAttack(digits_classifier(), eps=0.1, max_iter=2, verbose=False)
    with pytest.raises(ValueError, match="metric"):
        attack.set_params(eps=0.3, metric="newton")
    assert (attack.eps, attack.metric) == (0.1, "bfgs")
    attack.set_params(eps=0.2)
    assert distances(attack.generate(X, unknown_keyword=1), X, np.inf).max() == pytest.approx(0.2)


def test_warns_when_the_steps_cannot_reach_eps():
    with pytest.warns(UserWarning, match="cannot reach eps"):
        generate(digits_classifier(), X, eps=0.3, eps_step=0.01, max_iter=5)


@pytest.mark.parametrize(("step", "fault"), [(torch.round, "zero"), (torch.sqrt, "not finite")])
def test_warns_of_useless_gradients(step, fault):
    with pytest.warns(UserWarning, match=f"gradient was {fault} on 60 of 60"):
        assert np.isfinite(generate(digits_classifier(before=[step]), X, max_iter=2, metric="euclidean")).all()


def test_summary_writer_records_each_step(tmp_path):
    generate(digits_classifier(), X[:2], max_iter=2, summary_writer=str(tmp_path))
    assert any("norm-L2" in str(path) for path in tmp_path.rglob("events*"))


def test_mixed_precision_is_about_as_strong(bfloat16):
    classifier = digits_classifier()
    left = [
        accuracy(classifier, generate(classifier, X, Y, eps=0.1, max_iter=5, mixed_precision=on), Y)
        for on in (False, True)
    ]
    assert left[1] == pytest.approx(left[0], abs=0.04) and left[0] < 0.7


@pytest.mark.parametrize("make", [ATRMAttack, MarginAttack, FisherSpectralAttack, StandardAutoAttack])
def test_works_inside_arts_own_tools(make):
    classifier, x, y = digits_classifier(), X[:20].copy(), np.eye(10)[Y[:20]]
    attack = make(classifier, eps=0.5, verbose=False)
    assert attack.generate(x[:0]).shape == (0, 1, 8, 8)
    assert adversarial_accuracy(classifier, x, y, attack_crafter=attack) < 0.2
    assert (
        accuracy(classifier, AutoAttack(classifier, eps=0.5, attacks=[attack], targeted=True).generate(x, y), Y[:20])
        < 0.2
    )
    attack.set_params(targeted=False)
    x_adv = attack.generate(x, y)
    before = classifier.compute_loss(x_adv, y).mean()
    AdversarialTrainer(classifier, attack, ratio=1.0).fit(x, y, nb_epochs=2)
    assert classifier.compute_loss(x_adv, y).mean() < before
