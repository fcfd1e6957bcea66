"""What every trainer offers: averaging, augmentation, clipping, stopping, a user's penalty, and the alarms."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import art_geometry as ag
from art_geometry.cli import main
from tests.support import DEVICE, Apply, accuracy, digits_classifier, linear, mlp, weights, wrap
from tests.test_training import QUICK, X_TEST, Y_TEST, X, Y, flat_gradient, new, one_sgd_step

HELD_OUT = X_TEST[:100], Y_TEST[:100]


def with_batchnorm():
    torch.manual_seed(0)
    return wrap(mlp(64, 10, activation=lambda: nn.Sequential(nn.BatchNorm1d(32), nn.ReLU())), (1, 8, 8), 10)


@pytest.mark.parametrize("decay", [0.7, 1.0])
def test_the_average_is_the_weighted_mean_of_the_steps_and_does_not_steer_them(decay):
    plain, steps = new(), []
    plain.optimizer.register_step_post_hook(lambda *_: steps.append(weights(plain)))
    ag.Trainer(plain).fit(X[:256], Y[:256], **QUICK)
    trainer = ag.Trainer(new())
    trainer.fit(X[:256], Y[:256], average=decay, validation_data=HELD_OUT, **QUICK)
    shares = decay ** torch.arange(len(steps)).flip(0).double()
    assert_close(weights(trainer.classifier), shares @ torch.stack(steps) / shares.sum(), rtol=0, atol=1e-6)
    assert trainer.history[-1]["val_accuracy"] == accuracy(trainer, *HELD_OUT)


def test_batchnorm_fits_the_averaged_weights():
    classifier = with_batchnorm()
    ag.Trainer(classifier).fit(X[:1024], Y[:1024], average=1.0, **QUICK)
    hidden, norm = classifier.model[:2](torch.tensor(X[:1024], device=DEVICE)), classifier.model[2][0]
    assert_close(norm.running_mean, hidden.mean(0), rtol=0, atol=1e-5)
    assert_close(norm.running_var, hidden.var(0), rtol=0.02, atol=0)


@pytest.mark.parametrize("make", [ag.PartialIsometryTrainer, lambda c: ag.TRADESTrainer(c, eps=0.1, max_iter=2)])
def test_all_options_together_resume_bit_for_bit(make, tmp_path):
    def fit(nb_epochs, **changes):
        trainer = make(with_batchnorm())
        options = {
            "average": 0.9,
            "clip_norm": 0.5,
            "augment": lambda x: x * torch.rand_like(x),
            "nb_epochs": nb_epochs,
        }
        trainer.fit(X[:128], Y[:128], **QUICK | options | changes)
        return weights(trainer.classifier)

    path = tmp_path / "run.pt"
    fit(1, checkpoint=path)
    whole = fit(2)
    for _ in ("resumed", "only loaded"):
        assert_close(fit(2, checkpoint=path), whole, rtol=0, atol=1e-3 * (DEVICE != "cpu"))
    for name, value in (("average", None), ("clip_norm", 1.0), ("augment", lambda x: x.flip(3))):
        with pytest.raises(ValueError, match=f"different {name}"):
            fit(2, checkpoint=path, **{name: value})


def test_clip_norm_shortens_the_gradient_and_keeps_its_direction():
    free, clipped = (one_sgd_step(ag.Trainer(new()), X[:30], Y[:30], clip_norm=limit) for limit in (1e6, 0.01))
    assert_close(clipped, 0.01 * free / free.norm(), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("augment", "x", "y"),
    [
        (lambda x: x.flip(3), X[:30, ..., ::-1], Y[:30]),
        (Apply(lambda x: 1 - x), 1 - X[:30], Y[:30]),
        (torch.sqrt, np.sqrt(X[:30]), Y[:30]),
        (lambda x, labels: (x / 2, 9 - labels), X[:30] / 2, 9 - Y[:30]),
    ],
)
def test_augment_comes_before_the_attack(augment, x, y):
    def step(x, y, **options):
        return one_sgd_step(ag.ATRMTrainer(new(), eps=0.3, norm=2, noisy_start=False), x, y, **options)

    assert_close(step(X[:30], Y[:30], augment=augment), step(x, y), rtol=0, atol=1e-5)


def test_torchvisions_transforms_mix_the_labels_too():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    seen = []
    trainer = ag.Trainer(new(), penalty=lambda f, x, labels: seen.append(labels) or f(x).square().mean())
    trainer.fit(X[:64], Y[:64], augment=v2.Compose([v2.RandomCrop(8, padding=1), v2.MixUp(num_classes=10)]), **QUICK)
    assert seen[0].shape == (64, 10) and seen[0].amax(1).min() < 1
    assert_close(seen[0].sum(1), torch.ones_like(seen[0][:, 0]))


def test_patience_stops_a_run_and_a_resumed_one_stays_stopped(tmp_path):
    for _ in range(2):
        trainer = ag.Trainer(digits_classifier(lr=1e-9))
        options = {"validation_data": HELD_OUT, "patience": 2, "checkpoint": tmp_path / "run.pt", "nb_epochs": 9}
        trainer.fit(X[:64], Y[:64], **QUICK | options)
        assert len(trainer.history) == 3


@pytest.mark.parametrize("answer", [True, np.True_, torch.tensor(True)])
def test_any_true_from_a_callback_stops_the_run(answer):
    trainer = ag.Trainer(digits_classifier())
    trainer.fit(X[:64], Y[:64], callback=lambda _: answer, **QUICK)
    assert len(trainer.history) == 1


def test_a_loader_validates_as_its_arrays_do():
    records = []
    for data in (HELD_OUT, DataLoader(TensorDataset(*map(torch.tensor, HELD_OUT)), 32, shuffle=True)):
        trainer = ag.Trainer(new())
        trainer.fit(X, Y, validation_data=data, validation_eps=0.05, **QUICK)
        records.append([trainer.history[-1][key] for key in ("loss", "val_accuracy", "val_robust_accuracy")])
    assert records[0] == pytest.approx(records[1]) and 0 < records[0][2] < records[0][1]


def test_a_users_penalty_joins_the_loss_and_leaves_batchnorm_one_update():
    def penalty(f, x, labels):
        return f(x).square().sum(1)

    twin, classifier = with_batchnorm().model, with_batchnorm()
    x, y = torch.tensor(X[:30], device=DEVICE), torch.tensor(Y[:30], device=DEVICE)
    logits = twin(x)
    gradient = flat_gradient(F.cross_entropy(logits, y) + logits.square().sum(1).mean(), twin)
    one_sgd_step(ag.Trainer(classifier, penalty=penalty), x, y)
    before, after = (nn.utils.parameters_to_vector(m.parameters()).double().cpu() for m in (twin, classifier.model))
    assert_close(before - after, gradient, rtol=0, atol=1e-5)
    assert_close(list(classifier.model.buffers()), list(twin.buffers()))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ({}, {"average": True}, "decay per step"),
        ({}, {"average": 1.5}, "average"),
        ({}, {"clip_norm": 0}, "clip_norm"),
        ({}, {"patience": 2}, "validation_data"),
        ({}, {"augment": "flip"}, "augment"),
        ({}, {"augment": lambda x: x[..., :4]}, "keep the inputs' shape"),
        ({}, {"augment": lambda x, labels: x}, "pair of tensors"),
        ({"penalty": 0.1}, {}, "penalty"),
        ({"penalty": lambda f, x, labels: f(x).detach().sum()}, {}, "gradient in the weights"),
    ],
)
def test_bad_options_are_refused(method, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ag.Trainer(new(), **method).fit(X, Y, **QUICK | options)


@pytest.mark.parametrize(("margin", "robust"), [(0.99, 0), (1.01, 1)])
def test_the_records_robust_accuracy_is_exact_on_a_linear_model(margin, robust):
    slope, x, y = np.random.randn(5), np.random.randn(64, 5), np.arange(64) % 2
    x += np.outer(margin * 0.2 * abs(slope).sum() * (2 * y - 1) - x @ slope, slope) / (slope @ slope)
    trainer = ag.Trainer(linear(np.stack([0 * slope, slope]), np.zeros(2), lr=1e-12))
    trainer.fit(x, y, validation_eps=0.2, **QUICK)
    assert (trainer.history[0]["clean_accuracy"], trainer.history[0]["robust_accuracy"]) == (1, robust)


def test_a_point_that_the_search_cannot_move_is_not_recorded_as_robust():
    trainer = ag.Trainer(digits_classifier([torch.Tensor.detach]))
    trainer.fit(X[:64], Y[:64], **QUICK)
    assert trainer.history[-1]["clean_accuracy"] > 0.9 and trainer.history[-1]["robust_accuracy"] == 0


def reports_by_epoch(trainer, x, y, callback=lambda record: None, **options):
    """The warnings given by the time of each epoch's callback."""
    given = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ag.TrainingWarning)
        options["callback"] = lambda record: given.append([str(w.message) for w in caught]) or callback(record)
        trainer.fit(x, y, **QUICK | options)
    assert all(w.filename == __file__ for w in caught)
    return [*given, [str(w.message) for w in caught]]


def test_a_fall_in_robustness_is_reported_once_in_its_epoch():
    switch = Apply(lambda x: x)
    trainer = ag.ATRMTrainer(wrap(nn.Sequential(switch, digits_classifier().model), (1, 8, 8), 10, lr=1e-9), eps=0.03)

    def magnify_perturbations_after_two(record):
        if record["epoch"] == 2:  # the digits' pixels are multiples of 1 / 16, so clean inputs are left as they are
            switch.function = lambda x: x + 20 * (x - (16 * x.detach()).round() / 16)

    reports = reports_by_epoch(trainer, X[:128], Y[:128], magnify_perturbations_after_two, nb_epochs=4)
    assert list(map(len, reports)) == [0, 0, 1, 1, 1] and "After epoch 3: Robust accuracy fell" in reports[2][0]
    assert trainer.history[2]["clean_accuracy"] == trainer.history[0]["clean_accuracy"]


@pytest.mark.parametrize(("bias", "message"), [(100.0, "predicts class 3 for everything"), (-100.0, "class 3 (0 of")])
def test_a_collapse_or_a_lost_class_is_reported_in_its_epoch(bias, message):
    classifier = digits_classifier(lr=1e-9)

    def spoil(record):
        classifier.model[-1].bias.data[3] = bias

    reports = reports_by_epoch(ag.Trainer(classifier), X[:400], Y[:400], spoil, batch_size=4)
    assert list(map(len, reports)) == [0, 1, 1] and message in reports[1][0]


def test_a_rare_class_that_adversarial_training_gives_up_is_reported():
    y = (np.arange(600) % 10 == 0).astype(int)
    x = np.random.randn(600, 4) + 1.5 * y[:, None]
    reports = []
    for make in (ag.Trainer, lambda c: ag.ATRMTrainer(c, eps=0.6)):
        trainer = make(wrap(nn.Linear(4, 2), (4,), 2, clip_values=None, lr=0.1))
        reports.append(reports_by_epoch(trainer, x, y, nb_epochs=12)[-1])
    assert reports[0] == [] and "class 1" in reports[1][0] and "Lost classes" in reports[1][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method vat --eps 1 --norm inf", "takes an L2 radius"),
        ("--method isometry --eps 0.03", "takes an L2 radius"),
        ("--method isometry --norm 2", "takes no --norm without --eps"),
        ("--method plain --norm 2", "takes no --norm"),
        ("--method jacobian --eps 1", "takes no --eps"),
        ("--method trades", "needs --eps"),
    ],
)
def test_the_train_command_never_ignores_a_norm_or_a_radius(flags, message, tmp_path, capsys):
    assert main(["train", "net:build", "--data", "digits", "--out", str(tmp_path / "w.pt"), *flags.split()]) != 0
    assert message in capsys.readouterr().err
