import functools
import warnings

import numpy as np
import pytest
import torch
from art.attacks.evasion import FastGradientMethod
from art.data_generators import NumpyDataGenerator, PyTorchDataGenerator
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import art_geometry as ag
from art_geometry.geometry import isometry_penalty, jacobian
from art_geometry.runtime import chunks
from tests.support import DEVICE, Apply, accuracy, digits, digits_classifier, linear, mlp, weights, wrap

X, Y, X_TEST, Y_TEST = digits()
QUICK = {"batch_size": 64, "nb_epochs": 2, "verbose": False}


def new(*after, **options):
    torch.manual_seed(0)
    return wrap(mlp(64, 10, *after), (1, 8, 8), 10, **options)


def robust_accuracy(classifier, x=X_TEST, y=Y_TEST, eps=0.5):
    return accuracy(classifier, ag.MarginAttack(classifier, 2, eps, verbose=False).generate(x, y), y)


def one_sgd_step(trainer, x, y, **options):
    """The gradient that one step applies."""
    classifier = trainer.classifier
    classifier.set_params(optimizer=torch.optim.SGD(classifier.model.parameters(), 1.0))
    before = weights(classifier)
    trainer.fit(x, y, batch_size=len(x), nb_epochs=1, verbose=False, **options)
    return before - weights(classifier)


def flat_gradient(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))]).double().cpu()


METHODS = {
    "isometry": ag.PartialIsometryTrainer,
    "equation 24": lambda c: ag.PartialIsometryTrainer(c, condition="isometry"),
    "probe": lambda c: ag.PartialIsometryTrainer(c, condition="isometry", probes=1),
    "spectral": lambda c: ag.PartialIsometryTrainer(c, condition="isometry", matrix_norm="spectral"),
    "bound": lambda c: ag.PartialIsometryTrainer(c, condition="printed-bound", probes=1),
    "trades": lambda c: ag.TRADESTrainer(c, eps=0.5, norm=2, max_iter=3),
    "with FGSM": lambda c: ag.PartialIsometryTrainer(c, attack=FastGradientMethod(c, 2, 0.5, batch_size=64), ratio=0.5),
    "with ATRM": lambda c: ag.PartialIsometryTrainer(c, attack=ag.ATRMAttack(c, 2, 0.5, max_iter=2)),
    "atrm": lambda c: ag.ATRMTrainer(c, eps=0.5, norm=2),
    "pgd": lambda c: ag.ATRMTrainer(c, eps=0.5, norm=2, max_iter=3, metric="euclidean", ratio=0.5),
    "jacobian": ag.JacobianTrainer,
    "vat": lambda c: ag.VATTrainer(c, eps=0.5),
}


@functools.cache
def accuracies_after(make):
    classifier = new()
    make(classifier).fit(X, Y, **QUICK | {"nb_epochs": 15})
    return accuracy(classifier, X_TEST, Y_TEST), robust_accuracy(classifier)


@pytest.mark.parametrize("method", METHODS)
def test_is_more_robust_than_plain_training(method):
    (clean, robust), (plain_clean, plain_robust) = accuracies_after(METHODS[method]), accuracies_after(ag.Trainer)
    assert clean > plain_clean - 0.05 and robust > plain_robust + 0.05


@pytest.mark.parametrize("chunk_bytes", [2**30, 2**12])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_step_is_the_gradient_of_equation_25(chunk_bytes, reduction, monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_TENSOR_BYTES", chunk_bytes)
    loss = nn.CrossEntropyLoss(torch.linspace(0.5, 2, 10, device=DEVICE), reduction=reduction)
    classifier, x, y = new(loss=loss), torch.tensor(X[:30], device=DEVICE), torch.tensor(Y[:30], device=DEVICE)
    penalty = getattr(isometry_penalty(classifier.model, x, 2.0), reduction)()
    expected = flat_gradient(loss(classifier.model(x), y) + 40 * penalty, classifier.model)
    found = one_sgd_step(ag.PartialIsometryTrainer(classifier, radius=2.0, weight=40, condition="isometry"), x, y)
    assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_the_papers_atrm_step_trains_on_the_attacks_examples():
    classifier, twin = new(), new()
    x_adv = ag.ATRMAttack(twin, 2, 0.5, max_iter=1, verbose=False).generate(X[:30], Y[:30])
    trainer = ag.ATRMTrainer(classifier, eps=0.5, norm=2, max_iter=1, ramp=0, noisy_start=False)
    assert_close(
        one_sgd_step(trainer, X[:30], Y[:30]), one_sgd_step(ag.Trainer(twin), x_adv, Y[:30]), atol=1e-6, rtol=0
    )


def test_comparison_penalties_have_their_closed_forms():
    weight, x, y = np.random.randn(2, 5), np.random.randn(1, 5).repeat(4000, 0), np.zeros(4000)

    def penalty(make):
        trainer = make(linear(weight, np.zeros(2)))
        trainer.fit(x, y, batch_size=len(x), nb_epochs=1, verbose=False)
        return trainer.history[0]["penalty"]

    def probabilities(shift):
        return torch.tensor([0, x[0] @ (weight[1] - weight[0]) + shift]).softmax(0)

    p, reach = probabilities(0), 0.3 * np.linalg.norm(weight[1] - weight[0])
    divergence = np.mean([(p * (p / probabilities(shift)).log()).sum() for shift in (reach, -reach)])
    assert penalty(lambda c: ag.JacobianTrainer(c, weight=2)) == pytest.approx((weight**2).sum(), rel=0.03)
    assert penalty(lambda c: ag.FisherInformationTrainer(c, weight=1)) == pytest.approx((1 / p).sum().item(), rel=1e-5)
    assert penalty(lambda c: ag.VATTrainer(c, eps=0.3)) == pytest.approx(divergence, rel=0.02)
    assert penalty(lambda c: ag.VATTrainer(c, eps=0.3, power_steps=0)) == pytest.approx(divergence / 5, rel=0.15)


def test_fisher_information_stays_finite_on_a_saturated_model():
    trainer = ag.FisherInformationTrainer(digits_classifier(after=[lambda z: 1e3 * z]))
    trainer.fit(X, Y, **QUICK)
    assert weights(trainer.classifier).isfinite().all()


def test_distillation_leaves_a_saturated_student():
    classifier = new()
    ag.DistillationTrainer(classifier).fit(X, Y, **QUICK | {"nb_epochs": 30})
    top = np.sort(classifier.predict(X_TEST))
    assert accuracy(classifier, X_TEST, Y_TEST) > 0.85 and np.median(top[:, -1] - top[:, -2]) > 20


@pytest.mark.parametrize("method", ["atrm", "isometry", "jacobian"])
def test_pixels_in_0_to_255_train_the_same(method):
    results = []
    for top in (1, 255):
        classifier = new(clip_values=(0, top), preprocessing=(0, top), lr=1e-3)
        classifier.model.double()
        trainer = ag.ATRMTrainer(classifier, eps=0.1 * top) if method == "atrm" else METHODS[method](classifier)
        trainer.fit(top * X.astype(np.float64), Y, **QUICK)
        results.append(weights(classifier))
    assert_close(*results)


def test_a_final_softmax_is_not_applied_twice():
    assert_close(
        *(one_sgd_step(ag.Trainer(new(*head)), X[:20], Y[:20]) for head in ([], [nn.Softmax(1)])), atol=1e-6, rtol=0
    )


def test_features_on_different_scales_get_a_radius_each():
    x, y = load_breast_cancer(return_X_y=True)
    trainer = ag.PartialIsometryTrainer(
        wrap(mlp(30, 2), (30,), 2, clip_values=None, preprocessing=(x.mean(0), x.std(0)))
    )
    trainer.fit(x, y, **QUICK | {"nb_epochs": 5})
    np.testing.assert_allclose(trainer.radius_, 0.7 * np.sqrt(30) * x.std(0), rtol=1e-5)
    assert accuracy(trainer.classifier, x.astype(np.float32), y) > 0.96


def test_the_radius_of_equation_24_follows_the_spread_and_a_small_one_warns():
    trainer = ag.PartialIsometryTrainer(new(), condition="isometry")
    trainer.fit(X, Y, **QUICK)
    assert trainer.radius_ == pytest.approx(0.75 * np.sqrt(X.var(0).sum()))
    with pytest.warns(UserWarning, match="less robust"):
        ag.PartialIsometryTrainer(new(), radius=0.5, condition="isometry").fit(X, Y, **QUICK)


def test_the_penalty_spares_masked_features():
    classifier, mask = new(), np.ones((1, 8, 8))
    mask[:, :4] = 0
    ag.PartialIsometryTrainer(classifier, mask=mask, condition="bound", weight=300).fit(
        X, Y, **QUICK | {"nb_epochs": 8}
    )
    sensitivity = jacobian(classifier.model, torch.tensor(X_TEST, device=DEVICE)).abs()
    assert sensitivity[..., :4, :].mean() > 1.5 * sensitivity[..., 4:, :].mean()


@pytest.mark.parametrize("foreign", [False, True])
def test_training_examples_respect_a_per_sample_mask_and_the_ramp(foreign):
    x, seen = np.full((8, 4), 0.5, np.float32), []
    mask, x[:, 0] = np.ones((8, 4)), np.arange(8) / 8
    mask[:, 0], mask[::2, 1] = 0, 0
    model = nn.Sequential(
        Apply(lambda v: (model.training and seen.append(v.detach().cpu().numpy())) or v), nn.Linear(4, 2)
    )
    classifier, last = wrap(model, (4,), 2), []
    if foreign:
        trainer = ag.PartialIsometryTrainer(
            classifier, attack=FastGradientMethod(classifier, eps=0.2), noise=0, mask=mask, ramp=2
        )
    else:
        trainer = ag.ATRMTrainer(classifier, eps=0.2, mask=mask, ramp=2, noisy_start=False)
    with pytest.warns(UserWarning, match="collapsed"):
        trainer.fit(x, np.arange(8) % 2, nb_epochs=3, callback=lambda _: last.append(seen[-1]), verbose=False)
    for batch, eps in zip(last, (0.1, 0.2, 0.2), strict=True):
        np.testing.assert_allclose(np.abs(batch[batch[:, 0].argsort()] - x), eps * mask, atol=1e-6)


@pytest.mark.parametrize("method", ["isometry", "atrm", "vat", "trades"])
@pytest.mark.parametrize("freeze", [False, True])
def test_batchnorm_statistics_update_once_per_step(method, freeze):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10)).eval()
    METHODS[method](wrap(model, (1, 8, 8), 10)).fit(X[:129], Y[:129], freeze_batchnorm=freeze, **QUICK)
    assert model[2].num_batches_tracked == (0 if freeze else 4) and bool(model[2].running_mean.any()) != freeze


def loader(**options):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 64, shuffle=True, **options)


@pytest.mark.parametrize(
    "generator",
    [
        loader,
        lambda: PyTorchDataGenerator(loader(), len(X), 64),
        lambda: NumpyDataGenerator(X, np.eye(10)[Y], 64, shuffle=True),
    ],
)
def test_fit_generator(generator):
    trainer = ag.PartialIsometryTrainer(new())
    trainer.fit_generator(generator(), 4, verbose=False)
    assert accuracy(trainer, X_TEST, Y_TEST) > 0.85 and trainer.get_classifier() is trainer.classifier


@pytest.mark.parametrize(
    ("make", "options", "rates"),
    [
        (lambda o: lr_scheduler.StepLR(o, 1, 0.5), {}, [1, 0.5, 0.25]),
        (lambda o: lr_scheduler.StepLR(o, 1, 0.5), {"scheduler_interval": "batch"}, [1, 1 / 8, 1 / 64]),
        (
            lambda o: lr_scheduler.StepLR(o, 1, 0.5),
            {"scheduler_interval": "batch", "drop_last": True},
            [1, 1 / 4, 1 / 16],
        ),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.99), {}, [1, 1, 0.1]),
    ],
)
def test_schedulers(make, options, rates):
    trainer = ag.Trainer(new())
    trainer.fit(X[:150], Y[:150], scheduler=make(trainer.classifier.optimizer), **QUICK | {"nb_epochs": 3} | options)
    assert [record["lr"] * 100 for record in trainer.history] == pytest.approx(rates)


def test_validation_keeps_the_best_weights_and_does_not_disturb_training():
    plain, trainer, snapshots = METHODS["atrm"](new()), METHODS["atrm"](new()), []

    def spoil_after_two(record):
        snapshots.append(weights(trainer.classifier))
        trainer.classifier.optimizer.param_groups[0]["lr"] = 0.01 if record["epoch"] < 2 else 3.0
        return record["epoch"] == 3

    for each, options in ((plain, {}), (trainer, {"nb_epochs": 9, "keep_best": True, "callback": spoil_after_two})):
        torch.manual_seed(1)
        each.fit(X, Y, validation_data=(X_TEST, Y_TEST) if options else None, **QUICK | options)
    assert len(trainer.history) == 3 and not torch.equal(snapshots[1], snapshots[2])
    assert torch.equal(weights(trainer.classifier), snapshots[1]) and torch.equal(
        weights(plain.classifier), snapshots[1]
    )
    assert trainer.history[1]["val_accuracy"] == accuracy(plain, X_TEST, Y_TEST)
    assert trainer.history[1]["val_robust_accuracy"] == pytest.approx(robust_accuracy(plain.classifier), abs=0.01)


@pytest.mark.parametrize("method", ["isometry", "probe", "atrm"])
def test_mixed_precision_learns_in_bfloat16(method, bfloat16):
    model, types = (
        nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), mlp(128, 10, hidden=64)),
        set(),
    )
    model[2].register_forward_hook(lambda _, __, output: types.add(output.dtype))
    trainer = METHODS[method](wrap(model, (1, 8, 8), 10))
    trainer.fit(X, Y, mixed_precision=True, **QUICK | {"nb_epochs": 3})
    assert (
        torch.bfloat16 in types and model[2].weight.dtype == torch.float32 and accuracy(trainer, X_TEST, Y_TEST) > 0.85
    )


@pytest.mark.parametrize(
    ("poison", "what"), [(lambda z: z * torch.nan, "loss"), (lambda z: z + (0 * z).abs().sqrt(), "gradient")]
)
@pytest.mark.parametrize("method", ["spectral", "atrm"])
def test_a_non_finite_step_is_not_taken(poison, what, method):
    switch, good = Apply(lambda z: z), []
    classifier = wrap(nn.Sequential(mlp(64, 16), switch, nn.BatchNorm1d(16), nn.Linear(16, 10)), (1, 8, 8), 10)

    def poison_the_next_epoch(_):
        switch.function = poison
        good.append(weights(classifier))

    with pytest.raises(FloatingPointError, match=f"{what} is not finite" if method == "atrm" else "not finite"):
        METHODS[method](classifier).fit(X, Y, callback=poison_the_next_epoch, **QUICK)
    assert torch.equal(weights(classifier), good[0])


def test_a_collapse_is_reported():
    with pytest.warns(UserWarning, match="collapsed"):
        ag.ATRMTrainer(new(lr=0.3), eps=1.0, ramp=0).fit(X, Y, **QUICK)


@pytest.mark.parametrize("from_loader", [False, True])
def test_a_model_that_works_only_in_training_is_reported(from_loader):
    def fit(momentum):
        model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, momentum=momentum), mlp(64, 10))
        trainer = ag.ATRMTrainer(wrap(model, (1, 8, 8), 10), eps=0.01)
        if from_loader:
            loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 32)
            trainer.fit_generator(loader, nb_epochs=4, verbose=False)
        else:
            trainer.fit(X, Y, batch_size=32, nb_epochs=4, verbose=False)

    with pytest.warns(UserWarning, match=r"Training accuracy was 9\d%, but predict gets [1-7]\d%"):
        fit(momentum=0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(momentum=0.1)
