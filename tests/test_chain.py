"""The quick forms of plain Sequential models and of convolution's gradient, against torch's own."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import art_geometry as ag
from art_geometry.recipes.networks import lenet, small_net
from art_geometry.runtime.chain import Chain
from art_geometry.runtime.kernels import Kernels
from art_geometry.runtime.transposed import transposed_convolution
from tests.support import DEVICE, Apply, digits, digits_classifier, mlp, weights, wrap

S, ReLU = nn.Sequential, nn.ReLU
MODELS = {
    "lenet": ((1, 28, 28), lenet),
    "batchnorm": ((3, 12, 12), lambda: small_net(channels=3, side=12, batchnorm=True)),
    "table": (
        (300,),
        lambda: S(ReLU(True), nn.Linear(300, 200, False), nn.BatchNorm1d(200), nn.Dropout(), mlp(200, 3)),
    ),
    "ends in a ReLU": ((2, 5, 5), lambda: S(ReLU(), nn.MaxPool2d(2, 1, 1), mlp(72, 4), ReLU())),
    "ends in a convolution": ((6, 7, 9), lambda: S(nn.Conv2d(6, 8, (3, 2), (2, 3), (1, 0), 2, 2), nn.Flatten())),
    "ReLU after flattening": ((1, 6, 6), lambda: S(nn.Conv2d(1, 5, 3), nn.Flatten(), ReLU(), mlp(80, 3))),
    "overlapping pools": (
        (2, 9, 8),
        lambda: S(nn.Conv2d(2, 4, 1), ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True), nn.MaxPool2d((2, 1)), mlp(32, 3)),
    ),
    "a layer used twice": ((4,), lambda: S(layer := nn.Linear(4, 4), ReLU(), layer)),
}


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [5, 37])  # 37 are padded to 40
@pytest.mark.parametrize("name", MODELS)
def test_a_chain_has_the_models_values_and_gradient(name, rows, dtype):
    shape, build = MODELS[name]
    model, x = build().to(dtype), torch.randn(rows, *shape, dtype=dtype)
    model(2 * x + 1)  # gives BatchNorm statistics of its own
    chain, before = Chain.of(model.eval(), x.ndim), x.clone()
    x.requires_grad_()
    found, expected = chain(x), model(x.clone())
    slope = torch.randn_like(expected)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(output, x, slope)[0] for output in (found, expected)))
    assert torch.equal(x, before)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model[1].register_forward_hook(lambda module, args, output: -output),
        lambda model: model[2].register_full_backward_hook(lambda module, into, out: out),
        lambda model: nn.utils.parametrizations.spectral_norm(model[1]),
        lambda model: setattr(model[2], "forward", torch.tanh),
        lambda model: model.append(nn.Dropout().train()),
        lambda model: model.append(Doubled(3, 3).eval()),
        lambda model: model.append(nn.BatchNorm1d(3, track_running_stats=False).eval()),
    ],
)
def test_a_model_with_any_behaviour_of_its_own_is_no_chain(alter):
    model = mlp(4, 3).eval()
    assert Chain.of(model, 2) is not None
    alter(model)
    assert Chain.of(model, 2) is None


@pytest.mark.parametrize("options", [{}, {"preprocessing": (0.3, 0.5)}], ids=str)
def test_attacks_and_training_do_not_depend_on_the_chain(options):
    x, y = (part[:96] for part in digits()[:2])
    results = []
    for before in ([], [lambda v: v]):
        torch.manual_seed(0)
        classifier = wrap(digits_classifier(before).model.double(), (1, 8, 8), 10, **options)
        ag.ATRMTrainer(classifier, eps=0.1, max_iter=3).fit(x, y, batch_size=32, nb_epochs=2, verbose=False)
        results.append((weights(classifier), ag.ATRMAttack(classifier, 2, 0.5, max_iter=5).generate(x, y)))
    np.testing.assert_allclose(results[0][0], results[1][0], atol=1e-9)
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-9)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(pairs(1, 5), pairs(1, 6), pairs(0, 5), pairs(1, 3), pairs(1, 14), st.integers(1, 5))
def test_the_transposed_convolution_is_the_input_gradient(kernel, stride, padding, dilation, size, channels):
    assume(all(size[i] + 2 * padding[i] > dilation[i] * (kernel[i] - 1) for i in (0, 1)))
    x = torch.randn(2, channels, *size, dtype=torch.float64, device=DEVICE, requires_grad=True)
    weight, layout = torch.randn(3, channels, *kernel).to(x), (stride, padding, dilation, 1)
    output = torch.conv2d(x, weight, None, *layout)
    grad = torch.randn_like(output)
    assert_close(transposed_convolution(grad, weight, size, layout), torch.autograd.grad(output, x, grad)[0])


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("between", [lambda h: h, lambda h: (h.register_hook(torch.neg), h)[1]], ids=["plain", "hook"])
def test_pooling_before_a_relu_changes_no_gradient(between):
    model = S(nn.Conv2d(1, 32, 3), ReLU(), Apply(between), nn.MaxPool2d(2), mlp(32 * 121, 3))
    x = torch.randn(8, 1, 24, 24, requires_grad=True)
    with Kernels():
        found = model(x)
    assert_close(*(torch.autograd.grad(logits[:, 0].sum(), x)[0] for logits in (found, model(x))))
