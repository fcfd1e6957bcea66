"""What only a GPU can show. Run with ART_GEOMETRY_DEVICE=cuda."""

from functools import partial

import numpy as np
import pyautoattack
import pytest
import torch

import art_geometry as ag
from art_geometry.recipes.networks import small_net
from tests.support import DEVICE, digits, digits_classifier, wrap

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
