"""What only a GPU can show. Run with ART_GEOMETRY_DEVICE=cuda."""

from functools import partial

import numpy as np
import pyautoattack
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

import art_geometry as ag
from art_geometry.recipes.networks import small_net
from tests.support import DEVICE, digits, digits_classifier, mlp, weights, wrap

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs ART_GEOMETRY_DEVICE=cuda")
X, Y, X_TEST, Y_TEST = digits()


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


def twice_trained(make, fit):
    """The weights and history without and with graphs, and the share of the model's calls that is left with them."""
    runs = []
    for cuda_graphs in (False, True):
        torch.manual_seed(0)
        np.random.seed(0)
        layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.1), mlp(36, 10)]
        classifier, calls = wrap(nn.Sequential(*layers).double(), (1, 8, 8), 10, preprocessing=(0.3, 0.4)), []
        trainer = make(classifier)
        layers[0].register_forward_hook(lambda layer, *_, calls=calls: calls.append(layer.training))
        fit(trainer, nb_epochs=3, cuda_graphs=cuda_graphs, verbose=False)
        history = [[record[key] for key in ("loss", "penalty", "accuracy")] for record in trainer.history]
        runs.append((weights(classifier), history, sum(calls)))
    return runs[0][:2], runs[1][:2], runs[1][2] / runs[0][2]


RECORDED = {
    "plain": ag.Trainer,
    "own penalty": partial(ag.Trainer, penalty=lambda f, x, labels: f(x).square().mean()),
    "isometry": ag.PartialIsometryTrainer,
    "Eq. 24": partial(ag.PartialIsometryTrainer, condition="isometry"),
    "ATRM, whose steps rise": partial(ag.ATRMTrainer, eps=0.3),
    "ATRM, radii per row": partial(ag.ATRMTrainer, eps=0.2 * X.mean((1, 2, 3), keepdims=True), norm=2, ratio=0.5),
    "PGD": partial(ag.ATRMTrainer, eps=0.1, max_iter=3, metric="euclidean", ramp=2),
    "TRADES": partial(ag.TRADESTrainer, eps=0.1, max_iter=2),
    "Jacobian": ag.JacobianTrainer,
    "VAT": partial(ag.VATTrainer, eps=0.5),
    "distillation": ag.DistillationTrainer,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", RECORDED)
def test_graphs_change_no_weight(name, monkeypatch):
    monkeypatch.setattr("art_geometry.trainers.step_count._LARGEST_GAP", -1)
    plain, replayed, share = twice_trained(RECORDED[name], lambda t, **options: t.fit(X, Y, batch_size=40, **options))
    torch.testing.assert_close(replayed, plain, rtol=1e-4, atol=1e-5)
    assert share < 0.8


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_graphs_work_with_a_loader_and_the_options_of_a_long_run(tmp_path_factory):
    def fit(trainer, nb_epochs, **options):
        loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 100, shuffle=True, pin_memory=True)
        options |= {"augment": v2.RandomCrop(8, padding=1), "average": 0.9, "clip_norm": 0.5}
        options |= {"validation_data": (X_TEST, Y_TEST), "checkpoint": tmp_path_factory.mktemp("run") / "run.pt"}
        for epochs in (1, nb_epochs):
            trainer.fit_generator(loader, epochs, **options)

    plain, replayed, _ = twice_trained(ag.PartialIsometryTrainer, fit)
    torch.testing.assert_close(replayed, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(lambda x: x if x.sum() > 0 else -x, "moves values"), (lambda x: x + np.random.rand(), "draws random numbers")],
)
def test_a_model_that_a_graph_would_change_is_refused(layer, reason):
    classifier = digits_classifier(before=[layer])
    with pytest.raises(ValueError, match=reason):
        ag.Trainer(classifier).fit(X, Y, nb_epochs=1, cuda_graphs=True, verbose=False)
    assert weights(classifier).isfinite().all() and torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_replayed_step_that_is_not_finite_keeps_the_last_good_weights():
    poison = torch.zeros((), device=DEVICE)
    layers = [nn.Flatten(), nn.BatchNorm1d(64), mlp(64, 10)]
    layers[0].register_forward_hook(lambda layer, args, output: output + poison)
    classifier, good = wrap(nn.Sequential(*layers), (1, 8, 8), 10), []

    def spoil(record):
        good.append(weights(classifier))
        poison.fill_(torch.nan)

    with pytest.raises(FloatingPointError):
        ag.Trainer(classifier).fit(X, Y, nb_epochs=2, cuda_graphs=True, callback=spoil, verbose=False)
    assert weights(classifier).equal(good[0])
