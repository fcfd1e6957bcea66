"""ATRM's automatic number of steps, its examples as a function, and TRADES."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import art_geometry as ag
from art_geometry.trainers.step_count import StepCount
from tests import credit
from tests.support import DEVICE, Apply, digits_classifier, linear, weights, wrap
from tests.test_training import X, Y, new


def counts_under(gaps, rows):
    """The count after each check, where the long search breaks a share `gap` more of `rows` points."""
    count, values = StepCount(), []
    for gap in gaps:
        while not count.check_due and count.value < 10:
            count.after_step()
        count.note(round(gap * rows), rows)
        count.after_step()
        values.append(count.value)
    return values


def test_the_count_rises_at_once_in_a_collapse_and_not_on_a_small_batchs_chance():
    assert counts_under([0.05] * 30 + [0.4, 0.03, 0.03], rows=100) == [1] * 30 + [2, 2, 2]
    assert counts_under([0, 0, 0.5, 0] * 2, rows=4) == [1] * 8
    assert counts_under([0.5] * 5, rows=1000) == [2, 3, 5, 10, 10]


class Hidden(nn.Module):
    """Wrong where the inputs' mean passes 0.56, behind a gate that is shut at every random start."""

    def __init__(self):
        super().__init__()
        self.height = nn.Parameter(torch.tensor(100.0))

    def forward(self, x):
        wrong = self.height * (x.mean(1, keepdim=True) - 0.55).relu() - 1
        return torch.cat([torch.zeros_like(wrong), wrong], 1)


def fit_hidden(nb_epochs, **options):
    trainer = ag.ATRMTrainer(wrap(Hidden(), (50,), 2, lr=1e-4), eps=0.1, ramp=0)
    trainer.fit(np.full((1500, 50), 0.5), np.zeros(1500), batch_size=50, nb_epochs=nb_epochs, verbose=False, **options)
    return trainer


def test_a_model_that_evades_one_step_gets_two_and_a_resumed_run_remembers(tmp_path):
    torch.manual_seed(0)
    whole = fit_hidden(3)
    assert [record["attack_steps"] for record in whole.history] == [1, 2, 2]
    assert whole.history[0]["accuracy"] == 1 and whole.history[2]["accuracy"] == 0
    torch.manual_seed(0)
    for nb_epochs in (1, 2, 3):
        resumed = fit_hidden(nb_epochs, checkpoint=tmp_path / "run.pt")
    assert torch.equal(weights(resumed.classifier), weights(whole.classifier))


def test_a_linear_model_keeps_one_step():
    trainer = ag.ATRMTrainer(wrap(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), (1, 8, 8), 10), eps=0.05)
    trainer.fit(X, Y, batch_size=32, nb_epochs=4, verbose=False)
    assert trainer.history[-1]["attack_steps"] == 1


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("metric", ["bfgs", "hessian", "euclidean"])
@pytest.mark.parametrize(("norm", "dual", "share"), [(np.inf, 1, 1.0), (2, 2, 0.98)])
def test_examples_reach_a_linear_models_worst_case(norm, dual, share, metric):
    model, x, mask = nn.Linear(6, 2).double(), torch.randn(20, 6).double(), torch.tensor([1, 1, 1, 1, 0, 0])
    options = {"norm": norm, "clip_values": None, "max_iter": 5, "metric": metric, "mask": mask}
    moved = ag.atrm_examples(model, x, torch.zeros(20, dtype=torch.long), 0.3, **options) - x
    slope = (model.weight[1] - model.weight[0]).detach() * mask
    assert (moved @ slope).mean() >= share * 0.3 * slope.norm(dual) - 1e-12
    assert moved.norm(norm, dim=1).max() <= 0.3 + 1e-12 and not moved[:, 4:].any()


@pytest.mark.usefixtures("on_device")
def test_examples_leave_the_model_as_found_and_work_under_autocast():
    model = nn.Sequential(nn.BatchNorm2d(1), digits_classifier().model).train()
    x, y = torch.tensor(X[:200]), torch.tensor(Y[:200])
    with torch.autocast(DEVICE, torch.bfloat16), torch.no_grad():
        x_adv = ag.atrm_examples(model, x, y, 0.2, clip_values=(0, 1))
    assert model.training and model[0].num_batches_tracked == 0 and all(p.grad is None for p in model.parameters())
    assert x_adv.dtype == x.dtype and 0 <= x_adv.min() <= x_adv.max() <= 1 and (x_adv - x).abs().max() < 0.2001
    assert (model.eval()(x_adv).argmax(1) == y).float().mean() < 0.2


def test_the_metric_shapes_the_last_step():
    model, x, y = digits_classifier().model, torch.tensor(X[:50], device=DEVICE), torch.tensor(Y[:50], device=DEVICE)
    found = []
    for metric in ("bfgs", "euclidean"):
        torch.manual_seed(0)
        found.append(ag.atrm_examples(model, x, y, 0.5, norm=2, clip_values=(0, 1), metric=metric))
    assert (found[0] - found[1]).abs().max() > 0.01


@pytest.mark.parametrize("divergence", ["kl", "fisher-rao"])
def test_trades_has_its_closed_form_on_a_linear_model(divergence):
    weight, x = np.random.randn(2, 5), np.random.randn(1, 5).repeat(2000, 0)
    trainer = ag.TRADESTrainer(linear(weight, np.zeros(2)), eps=0.1, weight=3, divergence=divergence, ramp=0)
    trainer.fit(x, np.zeros(2000), batch_size=2000, nb_epochs=1, verbose=False)

    # The search ends at either of two corners, as its random start decides.
    slope = weight[1] - weight[0]
    p, *corners = (torch.tensor([0, x[0] @ slope + s * 0.1 * abs(slope).sum()]).softmax(0) for s in (0, 1, -1))
    if divergence == "kl":
        values = [(p * (p / q).log()).sum() for q in corners]
    else:
        values = [(2 * torch.arccos((p * q).sqrt().sum())) ** 2 for q in corners]
    assert trainer.history[0]["penalty"] == pytest.approx(3 * np.mean(values), rel=0.02)
    assert trainer.history[0]["loss"] == pytest.approx(-p[0].log().item(), rel=1e-5)


@pytest.mark.parametrize("divergence", ["kl", "fisher-rao"])
def test_trades_stays_finite_on_saturated_and_masked_logits(divergence):
    masked = torch.tensor([0.0] * 9 + [-torch.inf], device=DEVICE)
    classifier = digits_classifier(after=[lambda z: 1e3 * z + masked])
    trainer = ag.TRADESTrainer(classifier, eps=0.1, divergence=divergence, max_iter=2)
    trainer.fit(X[Y < 9][:64], Y[Y < 9][:64], nb_epochs=1, verbose=False)
    assert weights(classifier).isfinite().all()


def test_trades_differentiates_both_distributions():
    """With one feature the search ends at either end of the interval, each half of the time."""
    layer = nn.Linear(1, 1, bias=False).double()
    layer.weight.data.fill_(2.0)
    classifier = wrap(nn.Sequential(layer, Apply(lambda z: torch.cat([0 * z, z], 1))), (1,), 2, clip_values=(1.0, 2.0))
    classifier.set_params(optimizer=torch.optim.SGD(layer.parameters(), 1.0))
    trainer = ag.TRADESTrainer(classifier, eps=0.5, weight=1, ramp=0)
    trainer.fit(np.full((4000, 1), 1.5), np.ones(4000), batch_size=4000, nb_epochs=1, verbose=False)

    w = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    p, *corners = (torch.stack([0 * w, w * x]).softmax(0) for x in (1.5, 1.0, 2.0))
    loss = -p[1].log() + sum((p * (p / q).log()).sum() for q in corners) / 2
    assert_close(2 - layer.weight.cpu()[0, 0], torch.autograd.grad(loss, w)[0], rtol=0.01, atol=0)


@pytest.mark.parametrize("make", [ag.ATRMTrainer, partial(ag.ATRMTrainer, max_iter=1), ag.TRADESTrainer])
def test_training_examples_obey_constraints_given_by_name(make):
    table, seen = credit.applicants(32), []
    spy = Apply(lambda x: (spy.training and seen.append(x.detach().cpu().numpy())) or x)
    classifier = wrap(nn.Sequential(spy, credit.scorer()), (7,), 2, clip_values=None, lr=1e-12)
    trainer = make(classifier, eps=credit.EPS, constraints=credit.CONSTRAINTS, ramp=0)
    data = table, credit.decisions(table)
    trainer.fit(*data, validation_data=data, nb_epochs=1, verbose=False)
    assert trainer.history[0]["val_robust_accuracy"] == 1 - credit.can_flip(table, np.inf).mean()

    one = table.iloc[[0] * 32]
    trainer.fit(one, credit.decisions(one), nb_epochs=1, verbose=False)
    credit.assert_valid(one, seen[-1][-32:], np.inf)
    assert (seen[-1][-32:] != one.to_numpy(np.float32)).any(1).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda c: ag.ATRMTrainer(c, eps=0.1, max_iter="many"), "'auto' or a positive integer"),
        (lambda c: ag.TRADESTrainer(c, eps=0.1, divergence="js"), "divergence"),
        (lambda c: ag.atrm_examples(c.model, torch.rand(2, 64), torch.rand(2), 0.1, clip_values=None), "labels"),
        (lambda c: ag.atrm_examples(c.model, torch.rand(2, 64), torch.arange(2), -1, clip_values=None), "eps"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(new())
