"""What only a GPU can show. Run with ART_GEOMETRY_DEVICE=cuda."""

import copy
from functools import partial

import numpy as np
import pyautoattack
import pytest
import torch
from torch import nn

import art_geometry as ag
from art_geometry.recipes.networks import small_net
from tests.support import DEVICE, digits, digits_classifier, weights, wrap

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs ART_GEOMETRY_DEVICE=cuda")
X, Y, X_TEST, Y_TEST = digits()
TRAINERS = {
    "plain": ag.Trainer,
    "exact": ag.PartialIsometryTrainer,
    "probe": partial(ag.PartialIsometryTrainer, probes=1),
    "bound": partial(ag.PartialIsometryTrainer, probes=1, condition="bound"),
    "atrm": partial(ag.ATRMTrainer, eps=0.1),
    "atrm, eps per sample": partial(ag.ATRMTrainer, eps=np.linspace(0.1, 1, 200), norm=2, ratio=0.5),
    "pgd": partial(ag.ATRMTrainer, eps=0.1, max_iter=3, metric="euclidean"),
    "jacobian": ag.JacobianTrainer,
    "fisher": ag.FisherInformationTrainer,
    "distillation": ag.DistillationTrainer,
    "vat": partial(ag.VATTrainer, eps=0.5),
}


@pytest.mark.parametrize("method", TRAINERS)
def test_replayed_training_gives_the_same_weights(method):
    model, runs = nn.Sequential(nn.Dropout(0.1), small_net(side=8, batchnorm=True)).double(), []
    for cuda_graphs in (False, True):
        torch.manual_seed(0)
        trainer = TRAINERS[method](wrap(copy.deepcopy(model), (1, 8, 8), 10, lr=1e-3))
        trainer.fit(X[:200], Y[:200], batch_size=32, nb_epochs=4, cuda_graphs=cuda_graphs, verbose=False)
        runs.append((weights(trainer.classifier), [record["loss"] for record in trainer.history]))
    torch.testing.assert_close(runs[1][0], runs[0][0], rtol=0, atol=1e-6)
    assert runs[1][1] == pytest.approx(runs[0][1], rel=1e-5)


@pytest.mark.parametrize("norm", [np.inf, 2])
@pytest.mark.parametrize("metric", ["bfgs", "euclidean"])
def test_a_replayed_attack_gives_the_same_examples(metric, norm):
    attack = partial(ag.ATRMAttack, digits_classifier(), norm, np.linspace(0.05, 0.5, 101), metric=metric)
    found = [attack(max_iter=5, batch_size=8, cuda_graphs=on).generate(X[:101], Y[:101]) for on in (False, True)]
    np.testing.assert_allclose(*found, atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(lambda x: x / max(1.0, x.max().item()), "moves values"), (lambda x: x * np.random.rand(), "random numbers")],
)
def test_a_step_that_would_replay_wrongly_is_refused(layer, reason):
    trainer = ag.Trainer(digits_classifier(before=[layer]))
    with pytest.raises(ValueError, match=reason):
        trainer.fit(X, Y, cuda_graphs=True, verbose=False)
    trainer.fit(X, Y, nb_epochs=1, verbose=False)
    assert trainer.history[0]["accuracy"] > 0.5


def test_a_replayed_step_still_stops_at_a_non_finite_loss():
    factor = torch.ones((), device=DEVICE)
    classifier, good = digits_classifier(after=[lambda z: z * factor]), []

    def spoil(record):
        good.append(weights(classifier))
        factor.fill_(torch.nan)

    with pytest.raises(FloatingPointError):
        ag.Trainer(classifier).fit(X, Y, cuda_graphs=True, callback=spoil, verbose=False)
    assert torch.equal(weights(classifier), good[0])


@pytest.mark.parametrize("protocol", ["standard", "fast"])
def test_tf32_leaves_no_more_survivors_than_pyautoattack(protocol, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    classifier = wrap(small_net(side=8), (1, 8, 8), 10)
    ag.Trainer(classifier).fit(X, Y, nb_epochs=5, verbose=False)
    x, y = torch.tensor(X_TEST[:200], device=DEVICE), torch.tensor(Y_TEST[:200], device=DEVICE)
    direct = pyautoattack.AutoAttack(classifier.model.eval(), eps=0.1, seed=0, device=DEVICE)
    survivors = int((direct.run_standard_evaluation(x, y)[1] == y).sum())
    report = ag.evaluate(classifier, X_TEST[:200], Y_TEST[:200], eps=0.1, protocol=protocol, verbose=False)
    assert 20 < report.robust.sum() <= survivors + 1


def test_running_out_of_gpu_memory_shrinks_the_batch():
    def hungry(x):
        torch.empty(2**48 * (len(x) > 10), device=DEVICE)
        return x

    attack = partial(ag.ATRMAttack, eps=0.1, max_iter=3, metric="euclidean", verbose=False)
    found = attack(digits_classifier(before=[hungry])).generate(X[:50], Y[:50])
    np.testing.assert_allclose(found, attack(digits_classifier()).generate(X[:50], Y[:50]), atol=1e-6)
