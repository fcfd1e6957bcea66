"""Every kind of classifier through every public class. docs/classifiers.md lists the exceptions."""

import copy
import functools
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import art_geometry as ag
from tests.kinds import KINDS
from tests.support import weights

ATTACKS = {
    "ATRMAttack": functools.partial(ag.ATRMAttack, max_iter=3),
    "ATRMAttack, euclidean": functools.partial(ag.ATRMAttack, max_iter=3, metric="euclidean"),
    "MarginAttack": ag.MarginAttack,
    "MinimumNormAttack": functools.partial(ag.MinimumNormAttack, norm=np.inf),
    "FisherSpectralAttack": ag.FisherSpectralAttack,
    "StandardAutoAttack": ag.StandardAutoAttack,
}
TRAINERS = {
    "ATRMTrainer": lambda c, eps, mask: ag.ATRMTrainer(c, eps=eps, mask=mask),
    "ATRMTrainer, euclidean": lambda c, eps, mask: ag.ATRMTrainer(c, eps=eps, mask=mask, metric="euclidean"),
    "PartialIsometryTrainer": lambda c, eps, mask: ag.PartialIsometryTrainer(c, mask=mask),
    "JacobianTrainer": lambda c, eps, mask: ag.JacobianTrainer(c, mask=mask),
    "VATTrainer": lambda c, eps, mask: ag.VATTrainer(c, eps=eps, mask=mask),
    "FisherInformationTrainer": lambda c, eps, mask: ag.FisherInformationTrainer(c),
    "DistillationTrainer": lambda c, eps, mask: ag.DistillationTrainer(c, temperature=2),
}
CURVATURE, PENALTIES = ("ATRMAttack", "ATRMTrainer"), ("PartialIsometryTrainer", "JacobianTrainer", "VATTrainer")


def refuses(kind, name):
    return bool(kind.no_second_derivative) and (name in CURVATURE or (name in PENALTIES and not kind.penalty_trains))


def fresh(name):
    kind = KINDS[name]
    torch.manual_seed(0)
    classifier = kind.classifier()
    x, y = kind.data(np.float64 if name == "float64" else np.float32)
    mask = np.ones(kind.shape, np.float32)
    mask.flat[0] = 0
    return kind, classifier, x, y, mask


def repeated(kind, x, y):
    """Rows for half of the kind's epochs, since the search after each epoch costs more than its steps."""
    rows = np.tile(np.arange(len(x)), -(-kind.epochs // 2))
    return x[rows], y[rows]


@functools.cache
def trained(name):
    kind, classifier, x, y, mask = fresh(name)
    ag.Trainer(classifier).fit(*repeated(kind, x, y), batch_size=16, nb_epochs=2, verbose=False)
    assert (scores(classifier, x).argmax(1) == y).mean() > 0.9
    return kind, classifier, x[:6], y[:6], mask


def scores(classifier, x):
    """ART's own prediction, as logits."""
    raw = classifier.predict(x).astype(np.float64)
    raw = raw.reshape(len(x), -1, raw.shape[1]).mean(1)
    if raw.shape[1] == 1:
        return np.hstack([np.full_like(raw, 0.5 * isinstance(classifier.loss, torch.nn.BCELoss)), raw])
    return np.log(raw + 1e-30) if raw.min() >= 0 and np.allclose(raw.sum(1), 1) else raw


def loss(classifier, x, y):
    return torch.nn.functional.cross_entropy(torch.tensor(scores(classifier, x)), torch.tensor(y)).item()


@contextmanager
def left_as_found(classifier, *arrays, training=False):
    model = classifier.model
    modules, parameters = list(model.modules()), list(model.parameters())
    for number, module in enumerate(modules):
        module.training = bool(number % 2)
    for parameter in parameters:
        parameter.grad = None if training else torch.ones_like(parameter)
    parameters[-1].requires_grad_(False)

    def state():
        flags = [[module.training for module in modules], [(p.requires_grad, p.stride()) for p in parameters]]
        values = [] if training else [weights(classifier).tolist(), [p.grad.sum().item() for p in parameters]]
        return flags, values, [array.tobytes() for array in arrays], torch.initial_seed()

    before = copy.deepcopy(state())
    yield
    assert state() == before
    parameters[-1].requires_grad_(True)


def assert_allowed(classifier, x_adv, x, eps, mask):
    assert x_adv.shape == x.shape and x_adv.dtype == x.dtype
    assert (np.abs(x_adv - x) <= eps * mask * (1 + 1e-5)).all()
    if classifier.clip_values is not None:
        assert (x_adv >= classifier.clip_values[0]).all() and (x_adv <= classifier.clip_values[1]).all()


@pytest.mark.filterwarnings("ignore:AutoAttack cannot express")
@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("name", KINDS)
def test_attack(name, attack):
    kind, classifier, x, y, mask = trained(name)
    eps = 0.6 * (kind.high - kind.low)
    generate = ATTACKS[attack](classifier, eps=eps, verbose=False).generate
    if refuses(kind, attack):
        with pytest.raises(ValueError, match=f"{kind.no_second_derivative}.*metric='euclidean'"):
            generate(x, y)
        return
    for own_mask in (mask, None) if attack == "StandardAutoAttack" else (mask,):
        with left_as_found(classifier, x, y, mask):
            x_adv = generate(x, y, mask=own_mask)
        assert_allowed(classifier, x_adv, x, eps, 1 if own_mask is None else mask)
        assert loss(classifier, x_adv, y) > loss(classifier, x, y) + 0.1


@pytest.mark.parametrize("protocol", ["standard", "fast"])
@pytest.mark.parametrize("name", KINDS)
def test_evaluate(name, protocol):
    kind, classifier, x, y, mask = trained(name)
    eps, mask = 0.9 * (kind.high - kind.low), mask if protocol == "fast" else np.ones_like(mask)
    with left_as_found(classifier, x, y, mask):
        report = ag.evaluate(classifier, x, y, eps=eps, mask=mask, protocol=protocol, verbose=False)
    assert_allowed(classifier, report.x_adv, x, eps, mask)
    assert report.clean_accuracy == (scores(classifier, x).argmax(1) == y).mean() and report.robust_accuracy == 0
    assert (scores(classifier, report.x_adv).argmax(1) != y).all()


@pytest.mark.parametrize("name", KINDS)
def test_profile(name):
    kind, classifier, x, _, mask = trained(name)
    with left_as_found(classifier, x):
        found = ag.profile(classifier, x[:2], mask=mask, verbose=False)
    assert found.spectrum.shape == (2, kind.classes - 1) and (found.spectrum[:, 0] > 0).all()
    assert (found.predicted == scores(classifier, x[:2]).argmax(1)).all()


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("name", KINDS)
def test_trainer(name, trainer):
    kind, classifier, x, y, mask = fresh(name)
    method = TRAINERS[trainer](classifier, 0.03 * (kind.high - kind.low), mask)
    if refuses(kind, trainer):
        with pytest.raises(ValueError, match=f"{kind.no_second_derivative}.* or (pass|use)"):
            method.fit(x, y)
        return
    x, y = repeated(kind, x, y)
    with left_as_found(classifier, x, y, mask, training=True):
        method.fit(x, y, batch_size=16, nb_epochs=2, verbose=False)
    assert (scores(classifier, x).argmax(1) == y).mean() > 0.8


def test_the_manual_lists_exactly_the_exceptions():
    page = (Path(__file__).parents[1] / "docs" / "classifiers.md").read_text()
    for name, kind in KINDS.items():
        refused = "ATRM's curvature" + ", and the isometry, Jacobian and VAT trainers" * refuses(kind, PENALTIES[0])
        assert (f"| {name} | {refused} |" in page) == refuses(kind, CURVATURE[0])
