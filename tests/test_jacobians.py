import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from art_geometry.geometry import hessian_vector_product, isometry_penalty, jacobian
from art_geometry.geometry.jacobians import Linearization
from art_geometry.runtime import chunks
from tests import oracles
from tests.support import mlp

pytestmark = pytest.mark.usefixtures("on_device")


def looped(model, x):
    x = x.clone().requires_grad_()
    logits = model(x)
    return torch.stack([torch.autograd.grad(column.sum(), x, create_graph=True)[0] for column in logits.T], 1)


def test_train_mode_batchnorm_gives_each_row_its_own_jacobian():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()
    x, before = torch.randn(9, 4, dtype=torch.float64), copy.deepcopy(model.state_dict())
    hidden = model[0](x).detach()

    def with_fixed_statistics(v):
        return model[2:](
            F.batch_norm(model[0](v), hidden.mean(0), hidden.var(0, False), model[1].weight, model[1].bias)
        )

    assert_close(jacobian(model, x), looped(with_fixed_statistics, x))
    assert_close(model.state_dict(), before)


def test_the_same_pass_gives_batchnorms_own_loss_gradient_and_running_statistics():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, momentum=None), mlp(12, 3)).double()
    twin, x = copy.deepcopy(model), torch.randn(5, 2, 3, 3, dtype=torch.float64)
    Linearization(model, x, update_running=True).logits.square().sum().backward()
    twin(x).square().sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert_close(model.state_dict(), twin.state_dict())


def test_dropout_uses_one_mask_for_all_classes():
    zeros = jacobian(nn.Sequential(nn.Dropout(0.5), nn.Linear(30, 4)), torch.ones(6, 30)) == 0
    assert zeros.any() and (zeros == zeros[:, :1]).all()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Hardswish])
def test_hessian_vector_product_matches_the_dense_hessian(activation):
    model, labels = mlp(5, 4, activation=activation).double(), torch.tensor([0, 3, 1])
    x, v = torch.randn(2, 3, 5, dtype=torch.float64)
    expected = torch.stack([oracles.loss_hessian(model, x[i], labels[i]) @ v[i] for i in range(3)])
    assert_close(hessian_vector_product(model, x, labels, v), expected)


def test_running_out_of_memory_shrinks_the_chunk_and_goes_on():
    model, x = mlp(5, 3), torch.randn(50, 5)

    def small_device(v):
        if len(v) > 7:
            raise torch.OutOfMemoryError
        return model(v)

    assert_close(jacobian(small_device, x), looped(model, x))


def test_a_jacobian_too_large_for_memory_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(chunks, "free_bytes", lambda device: 2**30)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
    with pytest.raises(MemoryError, match=r"needs about 9\.0 GiB"):
        jacobian(model, torch.zeros(8, 3, 224, 224))
    with pytest.raises(MemoryError, match="probes=1"):
        isometry_penalty(model, torch.zeros(1, 3, 224, 224), 1.0)


def test_a_detached_input_is_refused():
    model = mlp(5, 3)
    with pytest.raises(ValueError, match="no gradient"):
        jacobian(lambda v: model(v.detach()), torch.randn(2, 5))
