import pytest
import torch
from torch import nn
from torch.testing import assert_close

from art_geometry.geometry import boundary_distance, fisher_rao_distance, fisher_spectrum, isometry_penalty
from tests import oracles
from tests.support import mlp

pytestmark = pytest.mark.usefixtures("on_device")
VARIANTS = [
    {"probes": probes} | options
    for probes in (None, 2)
    for options in ({}, {"matrix_norm": "spectral"}, {"condition": "bound"})
]


def problem(classes=5, features=7, activation=nn.Tanh, rows=4):
    model = mlp(features, classes, activation=activation).double()
    model[-1].weight.data *= 4
    return model, torch.randn(rows, features, dtype=torch.float64)


@pytest.mark.parametrize(("classes", "features"), [(2, 3), (3, 7), (10, 20), (10, 4)])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize(("name", "order"), [("fro", "fro"), ("spectral", 2)])
def test_penalty_equals_equation_24(classes, features, activation, name, order):
    model, x = problem(classes, features, activation)
    expected = torch.stack([oracles.equation_24(model, row, 1.7, order) for row in x])
    assert_close(isometry_penalty(model, x, 1.7, matrix_norm=name), expected, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("probes", [None, 60])
def test_bound_is_the_top_eigenvalues_excess(probes):
    model, x = problem(rows=8)
    for radius in (0.3, 8.0):
        terms = [oracles.isometry_terms(model, row, radius) for row in x]
        expected = torch.stack([(torch.linalg.eigvalsh(gram)[-1] - k).relu() / 16 for gram, k in terms])
        assert_close(
            isometry_penalty(model, x, radius, condition="bound", probes=probes), expected, rtol=1e-5, atol=1e-12
        )
    assert expected.min() > 0


def test_power_steps_converge_to_the_spectral_norm():
    model, x = problem()
    exact = isometry_penalty(model, x, 8.0, matrix_norm="spectral")
    assert_close(isometry_penalty(model, x, 8.0, matrix_norm="spectral", probes=80), exact, rtol=1e-5, atol=0)


def test_probes_converge_to_the_mean_length_of_the_defect_on_the_sphere():
    model, x = problem(rows=2)
    estimate = isometry_penalty(model, x.repeat(4000, 1), 1.7, probes=5).view(-1, 2).mean(0)
    v = nn.functional.normalize(torch.randn(200_000, 4, dtype=torch.float64), dim=1)
    expected = torch.stack([2 * (v @ oracles.isometry_defect(model, row, 1.7)).norm(dim=1).mean() / 16 for row in x])
    assert_close(estimate, expected, rtol=0.01, atol=0)


def conv_net(batchnorm):
    norm = nn.BatchNorm2d(3) if batchnorm else nn.Identity()
    layers = [
        nn.Conv2d(1, 3, 3),
        norm,
        nn.Softplus(),
        nn.Conv2d(3, 4, 2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 4),
    ]
    return nn.Sequential(*layers).double()


# Power steps hold their direction constant, so they have the gradient of their limit only.
@pytest.mark.parametrize("options", [*VARIANTS[:4], {"probes": 100, "condition": "bound"}], ids=str)
@pytest.mark.parametrize("batchnorm", [False, True])
def test_weight_gradient_matches_finite_differences(options, batchnorm):
    model, x = conv_net(batchnorm), 3 * torch.randn(3, 1, 7, 7, dtype=torch.float64)

    def value():
        torch.manual_seed(1)
        return isometry_penalty(model, x, 9.0, **options).sum()

    for weight, gradient in zip(
        model.parameters(), torch.autograd.grad(value(), list(model.parameters())), strict=True
    ):
        step = 1e-6 * torch.randn_like(weight)
        weight.data += step
        ahead = value()
        weight.data -= 2 * step
        behind = value()
        weight.data += step
        assert_close((ahead - behind) / 2, (gradient * step).sum(), rtol=1e-4, atol=1e-15)


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@pytest.mark.parametrize("size", [0.0, 1e4])
def test_finite_on_uniform_and_on_saturated_outputs(options, size):
    model = mlp(7, 5)
    penalty = isometry_penalty(lambda v: size * model(v), torch.randn(6, 7), 2.0, **options)
    gradients = torch.autograd.grad(penalty.sum(), list(model.parameters()))
    assert penalty.isfinite().all() and all(gradient.isfinite().all() for gradient in gradients)
    assert size or (penalty < 1e-12).all()


def test_mask_and_per_feature_radius_rescale_the_jacobian():
    model, x = problem(rows=1)
    radii, mask = torch.linspace(1, 3, 7, dtype=torch.float64), torch.tensor([1, 1, 0, 1, 0, 1, 1])
    radius = radii.square().mean().sqrt()
    expected = oracles.equation_24(lambda u: model(x + u * mask * radii / radius), torch.zeros_like(x[0]), radius)
    assert_close(isometry_penalty(model, x, radii, mask=mask)[0], expected)


def test_spectrum_is_that_of_the_dense_fisher_metric():
    model, x = problem()
    expected = torch.stack([torch.linalg.eigvalsh(oracles.fisher_metric(model, row)).flip(0)[:4] for row in x])
    assert_close(fisher_spectrum(model, x), expected)


def test_spectrum_keeps_its_precision_on_a_confident_model():
    layer, x = nn.Linear(6, 3), torch.randn(4, 6)
    layer.bias.data = torch.tensor([0.0, 40.0, 1.0])
    single = fisher_spectrum(layer, x)
    assert_close(single.double(), fisher_spectrum(layer.double(), x.double()), rtol=1e-3, atol=0)


def test_fisher_rao_distance_closed_forms():
    p, q = torch.randn(2, 9, 4, dtype=torch.float64).softmax(-1)
    assert_close(fisher_rao_distance(p, q), 2 * torch.arccos((p * q).sqrt().sum(-1)))
    assert fisher_rao_distance(*torch.eye(2)).item() == pytest.approx(torch.pi)
    assert not fisher_rao_distance(p, p).any()


def test_boundary_distance_is_the_least_over_the_boundary():
    logits = torch.tensor([[2.0, 0.5, -1.0]], dtype=torch.float64)
    tie = torch.linspace(1 / 3, 0.5, 20001, dtype=torch.float64)
    boundary = torch.stack([tie, tie, (1 - 2 * tie).clamp_min(0)], 1)
    assert_close(boundary_distance(logits)[0], fisher_rao_distance(logits.softmax(1), boundary).min())


@pytest.mark.parametrize(
    "bad", [{"radius": 0}, {"radius": float("nan")}, {"probes": 0}, {"condition": "x"}, {"matrix_norm": 2}]
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        isometry_penalty(*problem(), **{"radius": 1.0} | bad)
