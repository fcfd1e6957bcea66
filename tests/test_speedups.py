"""Whatever speed-ups are on, the function is the plain model's."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import art_geometry as ag
from art_geometry.adapter.network import opened
from art_geometry.geometry import jacobian
from art_geometry.geometry.jacobians import Linearization
from art_geometry.runtime import chunks, convolutions, products, speedups
from art_geometry.runtime.speedups import QuickForward, Workload, in_full_precision
from art_geometry.runtime.switch import SWITCH, Speedup
from art_geometry.runtime.trial import TRIAL_ROWS, Trial
from tests.random_models import CLASSES, HABITS, SHAPE, Model, images, random_model
from tests.support import DEVICE, Apply, digits, digits_classifier, wrap

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="most speed-ups are for the CPU")
ROWS, SEEDS = 12, range(len(HABITS) + 9)
LARGE_JOB = Workload(per_pass=ROWS, total=1e9)


@pytest.fixture
def used(monkeypatch):
    """Makes every speed-up suit a tiny model on any CPU. It holds those that ran on more rows than a check's."""
    capabilities = {"cpu_name": "AMD", "avx512_f": True, "avx512_bf16": True}
    monkeypatch.delenv(SWITCH, raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(products, "is_large_dense", lambda weight: weight.ndim == 2)
    monkeypatch.setattr(speedups, "_pays", lambda trial, workload: True)
    monkeypatch.setattr("art_geometry.geometry.jacobians._LEAST_PULLS_FOR_SPEEDUPS", 1)
    seen, forced = set(), QuickForward.forced

    def watched(self, x):
        logits = forced(self, x)
        seen.update(self.speedups if len(x) > TRIAL_ROWS else ())
        return logits

    monkeypatch.setattr(QuickForward, "forced", watched)
    return seen


def error(found, expected):
    found, expected = (torch.cat([part.detach().flatten() for part in parts]) for parts in (found, expected))
    return float((found - expected).norm() / expected.norm())


def weight_gradients(value, model):
    return torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)


def looped_jacobian(model, x):
    x = x.clone().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        logits = model(x)
        return torch.stack([torch.autograd.grad(column.sum(), x, create_graph=True)[0] for column in logits.T], 1)


def search_error(model, x, mixed_precision=False):
    slope, leaf = torch.randn(len(x), CLASSES, dtype=x.dtype), x.clone().requires_grad_()
    logits = model(leaf)
    (gradient,) = torch.autograd.grad(logits, leaf, slope)
    with opened(wrap(model, SHAPE, CLASSES), x.numpy()) as network:
        ours = network.for_search(LARGE_JOB, mixed_precision)
        found_logits, found_gradient = ours.gradient(x, lambda _: slope)
        with torch.no_grad():
            forward_only = ours(x)
    return max(error([found_logits, forward_only], [logits, logits]), error([found_gradient], [gradient]))


def curvature_error(model, x):
    slope, leaf = torch.randn(len(x), CLASSES, dtype=x.dtype), x.clone().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        (pulled,) = torch.autograd.grad(model(leaf), leaf, slope, create_graph=True)
        (again,) = torch.autograd.grad(pulled, leaf, x)
    with opened(wrap(model, SHAPE, CLASSES), x.numpy()) as network:
        at = network.for_search(LARGE_JOB).linearize(x)
        found = at.pull(slope, graph=True)
        return max(error([found], [pulled]), error([at.gradient(found, x)], [again]))


def jacobian_error(model, x):
    found, expected = jacobian(model, x, create_graph=True), looped_jacobian(model, x)
    in_weights = (weight_gradients(matrix.square().sum(), model) for matrix in (found, expected))
    return max(error([found], [expected]), error(*in_weights))


def training_error(model, x):
    """One step of SGD at a rate of 1 subtracts the gradient."""
    y, before = torch.arange(len(x)) % CLASSES, [weight.detach().clone() for weight in model.parameters()]
    expected = weight_gradients(F.cross_entropy(model.train()(x), y), model)
    classifier = wrap(model, SHAPE, CLASSES)
    classifier.set_params(optimizer=torch.optim.SGD(model.parameters(), 1.0))
    ag.Trainer(classifier).fit(x, y, batch_size=len(x), nb_epochs=1, verbose=False)
    return error([old - new for old, new in zip(before, model.parameters(), strict=True)], expected)


ANYWHERE = [Speedup.CHANNELS_LAST, Speedup.THIN_GRADIENT, Speedup.DENSE]
PATHS = {
    "search": (search_error, [*ANYWHERE, Speedup.FOLDING]),
    "curvature": (curvature_error, [*ANYWHERE, Speedup.FOLDING, Speedup.DOUBLE_BACKWARD]),
    "jacobian": (jacobian_error, [*ANYWHERE, Speedup.DOUBLE_BACKWARD]),
    "training": (training_error, ANYWHERE),
}


def survey(measure, used, tolerance=1e-8, seeds=SEEDS):
    """The models on which `measure` is over the tolerance, and on how many each speed-up ran."""
    wrong, counts = {}, Counter()
    for seed in seeds:
        model = random_model(seed)
        used.clear()
        if not (found := measure(model, images(ROWS))) <= tolerance:
            wrong[seed] = found, [block.habit for block in model.blocks]
        counts.update(used)
    return wrong, counts


@pytest.mark.filterwarnings("ignore::UserWarning")  # one large step ruins a model, and fit says so
@pytest.mark.parametrize("path", PATHS)
def test_random_models_keep_their_logits_and_gradients(path, used):
    measure, expected = PATHS[path]
    wrong, counts = survey(measure, used)
    assert wrong == {}
    assert all(counts[speedup] >= len(SEEDS) / 5 for speedup in expected), counts


def test_random_models_stay_close_in_bfloat16(used):
    wrong, counts = survey(lambda model, x: search_error(model.float(), x.float(), "auto"), used, tolerance=0.1)
    assert wrong == {}
    assert counts[Speedup.BFLOAT16] >= len(SEEDS) / 3 and counts[Speedup.ATTENTION] >= 1, counts


def test_random_models_keep_their_function_in_chunks(used, monkeypatch):
    monkeypatch.setattr("art_geometry.runtime.trial.chunk_size", lambda *_: 4)
    wrong, counts = survey(search_error, used, seeds=SEEDS[-9:])
    assert wrong == {} and counts[Speedup.THIN_GRADIENT] > 0


@pytest.mark.parametrize("path", ["search", "jacobian"])
def test_the_property_fails_without_the_check(path, used, monkeypatch):
    """A wrong speed-up is harmless, until the check is broken too."""
    in_blocks = convolutions._in_blocks
    monkeypatch.setattr(convolutions, "_in_blocks", lambda *arguments: 1.1 * in_blocks(*arguments))
    wrong, counts = survey(PATHS[path][0], used, seeds=range(2))
    assert wrong == {} and not counts[Speedup.THIN_GRADIENT] and counts[Speedup.CHANNELS_LAST]
    monkeypatch.setattr(speedups, "_errors", lambda found, reference: [0.0, 0.0])
    assert len(survey(PATHS[path][0], used, seeds=range(2))[0]) == 2


@pytest.mark.parametrize("habit", ["residual", "harmless writes", "attention"])
def test_common_habits_keep_their_speedups(habit, used):
    assert search_error(Model([habit, "plain"]).eval(), images(ROWS).float(), "auto") < 0.1
    assert {Speedup.CHANNELS_LAST, Speedup.FOLDING, Speedup.BFLOAT16} <= used


def evaluate(model, x, **options):
    y = model(x).argmax(1)
    return ag.evaluate(wrap(model, SHAPE, CLASSES), x, y, eps=0.5, protocol="fast", verbose=False, **options)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("on", {"channels-last", "batchnorm-folding", "first-layer-gradient", "dense-as-convolution", "bfloat16"}),
        ("batchnorm-folding,channels-last", {"channels-last", "batchnorm-folding"}),
        ("off", set()),
    ],
)
def test_the_switch_chooses_and_the_report_says_what_ran(setting, expected, used, monkeypatch):
    monkeypatch.setenv(SWITCH, setting)
    report = evaluate(random_model(0).float(), images(ROWS).float())
    assert set(report.settings["speedups"]) == {speedup.value for speedup in used} == expected


def test_the_switch_reaches_training_and_geometry(used, monkeypatch):
    monkeypatch.setenv(SWITCH, "off")
    model, x = random_model(0), images(ROWS)
    assert jacobian_error(model, x) < 1e-8 and curvature_error(model, x) < 1e-8
    ag.ATRMTrainer(wrap(model, SHAPE, CLASSES), eps=0.1).fit(x, np.zeros(ROWS), nb_epochs=1, verbose=False)
    assert not used


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv(SWITCH, "of")
    with pytest.raises(ValueError, match=f"{SWITCH} must be on, off"):
        evaluate(random_model(0), images(ROWS))


@pytest.mark.parametrize("wanted", ["auto", True])
def test_bfloat16_gives_way_when_it_loses_the_signal(wanted, used):
    model = Model(["plain"]).eval()
    with torch.no_grad():  # an offset that swamps 8 bits, and that BatchNorm takes off again
        model.stem.bias += 300
        model.blocks[0].conv.padding_mode = "replicate"
        model.blocks[0].norm.running_mean += 300 * model.blocks[0].conv.weight.sum((1, 2, 3))
    report = evaluate(model, images(ROWS).float(), mixed_precision=wanted)
    assert "bfloat16" not in report.settings["speedups"] and Speedup.BFLOAT16 not in used


def test_only_strided_depthwise_layers_and_the_ends_stay_out_of_bfloat16():
    depthwise = [nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 2, stride=2, groups=8)]
    model = nn.Sequential(nn.Conv2d(2, 8, 3), *depthwise, nn.Conv2d(8, 8, 2, 2), nn.Flatten(), nn.Linear(8, 3))
    x, types = torch.rand(3, 2, 8, 8), []
    quick = QuickForward(Trial(model, x), [Speedup.BFLOAT16])
    for layer in model[:4]:
        layer.register_forward_hook(lambda _, __, output: types.append(output.dtype))
    assert_close(quick.forced(x), model(x), atol=0.02, rtol=0)
    assert types[:4] == [torch.float32, torch.bfloat16, torch.float32, torch.bfloat16]


def test_atrm_finishes_in_full_precision_near_the_boundary(used):
    halved, (x, y) = [], digits()[2:]

    def note_precision(logits):
        halved.append(torch.is_autocast_enabled("cpu"))
        return logits.bfloat16().float() if halved[-1] else logits

    classifier = digits_classifier(after=[note_precision])
    attack = partial(ag.ATRMAttack, classifier, eps=0.1, max_iter=10, metric="euclidean", batch_size=500, verbose=False)
    mixed = attack(mixed_precision=True).generate(x, y)
    assert Speedup.BFLOAT16 in used and sum(halved) >= 10 and not any(halved[-3:])
    plain = attack(mixed_precision=False).generate(x, y)
    survivors = [(classifier.predict(x_adv).argmax(1) == y).sum() for x_adv in (mixed, plain)]
    assert 0 < survivors[0] <= survivors[1]


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(pairs(1, 5), pairs(1, 6), pairs(0, 5), pairs(1, 3), pairs(1, 14), st.integers(1, 5), st.sampled_from([1, 1, 2]))
def test_a_convolutions_gradients_are_torchs_own(kernel, stride, padding, dilation, size, channels, groups):
    assume(all(size[i] + 2 * padding[i] > dilation[i] * (kernel[i] - 1) for i in (0, 1)))
    shapes = (2, channels * groups, *size), (4, channels, *kernel), (4,)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def derivatives(convolve):
        output = convolve(*leaves, stride, padding, dilation, groups)
        first = torch.autograd.grad(output.sin().sum(), leaves, create_graph=True)
        return output, first, torch.autograd.grad(first[0].square().sum(), leaves)

    expected = derivatives(torch.conv2d)
    for thin in (False, True):
        assert_close(
            derivatives(partial(convolutions.with_input_gradient, torch.conv2d, thin=thin, every=True)), expected
        )


NETWORKS = {
    "lenet": lambda: [nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 8, 3), nn.ReLU(), nn.MaxPool2d(2)],
    "strided": lambda: [nn.Conv2d(3, 8, (4, 3), (3, 2), (1, 2), 2), nn.GELU(), nn.Conv2d(8, 8, 4, 3, 1)],
    "grouped": lambda: [nn.Conv2d(3, 6, 3, 2, groups=3), nn.GroupNorm(2, 6), nn.MaxPool2d(3, 2, 1, ceil_mode=True)],
    "padded": lambda: [nn.Conv2d(3, 4, 3, padding="same"), nn.Conv2d(4, 4, 3, 1, 1, padding_mode="reflect")],
    "batchnorm": lambda: [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), Apply(lambda h: h.mean(2))],
}


@pytest.mark.parametrize("by_vmap", [True, False])
@pytest.mark.parametrize("name", NETWORKS)
def test_all_classes_pull_back_through_the_speedups(name, by_vmap, used, monkeypatch):
    model = nn.Sequential(*NETWORKS[name](), nn.Flatten(), nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 3)).double().eval()
    x = torch.randn(5, 3, 12, 12, dtype=torch.float64)
    expected = looped_jacobian(model, x)
    trial = Trial(model, x[:TRIAL_ROWS], second_order=True, in_weights=True)
    at = Linearization(in_full_precision(trial, LARGE_JOB._replace(constant_weights=False)), x)
    pulls, pull = [], at.pull
    monkeypatch.setattr(at, "pull", lambda *args, **kwargs: (pulls.append(1), pull(*args, **kwargs))[1])
    monkeypatch.setattr(chunks, "_CPU_TENSOR_BYTES", 2**30 if by_vmap else 1)
    found = at.pull_each(torch.eye(3).double().expand(5, 3, 3), graph=True)
    assert Speedup.DOUBLE_BACKWARD in used and len(pulls) == (1 if by_vmap else 3)  # no silent fall back to the loop
    assert_close(found, expected)
    assert_close(*(weight_gradients(matrix.square().sum(), model) for matrix in (found, expected)))
