"""Models as people write them. Each is attacked and trained as the function it is, or refused with the cause."""

import copy
import itertools
import json
import sys
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import art_geometry as ag
from art_geometry.cli import main
from art_geometry.geometry import fisher_spectrum, hessian_vector_product, isometry_penalty, jacobian
from art_geometry.runtime import speedups
from art_geometry.runtime.second_order import RECURRENT
from tests.kinds import Recurrent
from tests.support import DEVICE, Apply, digits, digits_classifier, mlp, titles, weights, wrap

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the references run on the CPU")
X, Y = (part[:24] for part in digits()[2:])
INPUTS, LABELS = torch.tensor(X), torch.tensor(Y)


def trained():
    return digits_classifier().model


def classifier_of(model, **options):
    """Nested, so that ART calls the model's own forward."""
    return wrap(nn.Sequential(model), (1, 8, 8), 10, **options)


def evaluate(classifier, x=X, y=Y, **options):
    return ag.evaluate(classifier, x, y, **{"eps": 0.1, "protocol": "fast", "verbose": False} | options)


def attack(classifier, **options):
    options = {"eps": 0.05, "max_iter": 2, "metric": "euclidean", "mixed_precision": False, "verbose": False} | options
    return ag.ATRMAttack(classifier, **options).generate(X, Y)


def fit(classifier, trainer=ag.Trainer):
    torch.manual_seed(0)
    trainer(classifier).fit(X, Y, batch_size=12, nb_epochs=1, verbose=False)
    return weights(classifier)


def looped(model, x=INPUTS):
    x = x.clone().requires_grad_()
    return torch.stack([torch.autograd.grad(column.sum(), x, retain_graph=True)[0] for column in model(x).T], 1)


def with_batchnorm():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 10))


@pytest.fixture(scope="module")
def robust():
    verdicts = evaluate(digits_classifier()).robust
    assert 0 < verdicts.sum() < len(X) - 2
    return verdicts.tolist()


def copy_into_zeros(conv, x):
    h = conv(x)
    keep = torch.zeros_like(h)
    keep.view(len(h), -1).copy_(h.flatten(1))
    return keep + h / 10


def patched_method(conv, x):
    conv._conv_forward = MethodType(lambda _, v, weight, bias: F.conv2d(v, weight.flip(2), bias), conv)
    return conv(x)


CONVOLUTIONS = {
    "copy into zeros": copy_into_zeros,
    "patched method": patched_method,
    "new parameter": lambda conv, x: conv(x) + F.conv2d(x, nn.Parameter(conv.weight.detach() * 2)),
    "view_as": lambda conv, x: conv(x).view_as(torch.empty(len(x), 216)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_large_batch_meets_the_models_own_function(name, monkeypatch):
    monkeypatch.setattr(speedups, "_pays", lambda trial, workload: True)
    stem, conv = nn.Conv2d(1, 3, 1), nn.Conv2d(3, 6, 3)
    layer = Apply(partial(CONVOLUTIONS[name], conv))
    layer.conv = conv
    model = nn.Sequential(stem, layer, mlp(216, 10, activation=nn.Tanh)).double()
    x, y = (torch.tensor(part[:200]) for part in digits()[:2])
    x = x.double().requires_grad_()
    gradient, *in_weights = torch.autograd.grad(F.cross_entropy(model(x), y), [x, *model.parameters()])
    classifier, before = classifier_of(model), copy.deepcopy(list(model.parameters()))
    found = ag.ATRMAttack(classifier, eps=0.1, max_iter=1, metric="euclidean", batch_size=200, verbose=False)
    assert_close(torch.tensor(found.generate(x, y)), (x + 0.1 * gradient.sign()).clamp(0, 1))
    classifier.set_params(optimizer=torch.optim.SGD(model.parameters(), 1e-3))
    ag.Trainer(classifier).fit(x, y, batch_size=200, nb_epochs=1, verbose=False)
    assert_close([(old - new) / 1e-3 for old, new in zip(before, model.parameters(), strict=True)], in_weights)


NORMALIZING = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    def forward(self, x):
        return super().forward(3 * x - 1)
"""


def test_the_command_line_runs_a_sequentials_own_forward(tmp_path, monkeypatch, capsys, robust):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(NORMALIZING)
    torch.save(trained().state_dict(), "net.pt")
    np.savez("data.npz", x=X, y=Y)
    line = "evaluate net.py:Net --weights net.pt --data data.npz --eps 0.1 --protocol fast --json --quiet --device cpu"
    assert main(line.split()) == 0
    expected = evaluate(digits_classifier(before=[lambda x: 3 * x - 1])).robust_accuracy
    assert json.loads(capsys.readouterr().out)["robust_accuracy"] == expected != np.mean(robust)


@pytest.mark.parametrize("call", [evaluate, attack, fit])
@pytest.mark.parametrize("how", ["forward", "hook", "pre-hook"])
def test_a_sequential_that_art_runs_otherwise_is_refused(how, call):
    model = trained()
    if how == "forward":
        model.forward = lambda x: nn.Sequential.forward(model, 3 * x - 1)
    elif how == "hook":
        model.register_forward_hook(lambda _, __, logits: logits.flip(1))
    else:
        model.register_forward_pre_hook(lambda _, inputs: 1 - inputs[0])
    with pytest.raises(ValueError, match=r"skips the forward.*nn\.Sequential\(model\)"):
        call(wrap(model, (1, 8, 8), 10))


def checkpointed(model, reentrant=False):
    layer = Apply(partial(checkpoint, model, use_reentrant=reentrant))
    layer.model = model
    return layer


def test_checkpointed_batchnorm_gives_each_row_its_own_jacobian():
    model = with_batchnorm()
    before, hidden = copy.deepcopy(model.state_dict()), model[:2](INPUTS).detach()
    expected = looped(lambda x: model[3:](F.batch_norm(model[:2](x), hidden.mean(0), hidden.var(0, False))))
    assert_close(jacobian(checkpointed(model), INPUTS), expected)
    assert_close(model.state_dict(), before)


def test_checkpointing_changes_no_penalty_training():
    model, trainer = with_batchnorm().double(), ag.JacobianTrainer
    assert_close(*(fit(classifier_of(nest(copy.deepcopy(model))), trainer) for nest in (checkpointed, nn.Sequential)))


def timm_vit(saving):
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(img_size=8, patch_size=4, in_chans=1, num_classes=10, embed_dim=8, depth=1, num_heads=2)
    model.set_grad_checkpointing(saving)
    return model


def densenet(saving):
    from torchvision.models import DenseNet

    return nn.Sequential(nn.Conv2d(1, 3, 1), DenseNet(4, (2,), 4, 1, num_classes=10, memory_efficient=saving))


@pytest.mark.parametrize("build", [timm_vit, densenet])
def test_libraries_checkpointing_changes_nothing(build):
    results = []
    for saving in (True, False):
        torch.manual_seed(0)
        classifier = classifier_of(build(saving).double())
        results.append([attack(classifier, metric="bfgs"), fit(classifier, ag.JacobianTrainer)])
    assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "call", [evaluate, attack, fit, lambda c: jacobian(c.model, INPUTS), lambda c: isometry_penalty(c.model, INPUTS, 1)]
)
def test_reentrant_checkpointing_is_named(call):
    with pytest.raises(ValueError, match="use_reentrant=False"):
        call(classifier_of(checkpointed(trained(), reentrant=True)))


class InThreads(nn.DataParallel):
    """As on two cards."""

    def __init__(self, module):
        super().__init__(module)
        self.device_ids = [0, 1]

    def forward(self, x):
        if not self.device_ids:
            return super().forward(x)
        with ThreadPoolExecutor(1) as pool:
            return torch.cat(list(pool.map(self.module, x.chunk(2))))


@pytest.mark.parametrize("nest", [lambda m: m, nn.Sequential, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_data_parallel_is_unwrapped(nest):
    model = with_batchnorm()
    parallel, before = InThreads(model), copy.deepcopy(model.state_dict())
    assert_close(jacobian(nest(parallel), INPUTS), jacobian(model, INPUTS))
    assert_close(*(hessian_vector_product(f, INPUTS, LABELS, INPUTS) for f in (nest(parallel), model)))
    assert_close(*(isometry_penalty(f, INPUTS, 1.0) for f in (nest(parallel), model)))
    assert_close(model.state_dict(), before)
    assert parallel.device_ids == [0, 1]


def test_data_parallel_trains_as_its_module():
    model, trainer = with_batchnorm().double(), ag.JacobianTrainer
    assert_close(*(fit(classifier_of(nest(copy.deepcopy(model))), trainer) for nest in (InThreads, nn.Sequential)))


MIXING = {
    "standardized": lambda x: (x - x.mean(0)) / (x.std(0) + 0.3),
    "detached mean": lambda x: x - x.mean(0).detach(),
    "faint mean": lambda x: x - x.mean() / 1000,
    "detached range": lambda x: (x - x.amin(0).detach()) * 2,
    "detached overall mean": lambda x: x / (3 * x.mean().item()),
    "without a gradient": lambda x: (x - x.mean(0)).detach(),
    "batchnorm without statistics": nn.BatchNorm2d(1, track_running_stats=False),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_rows_is_refused(name):
    with pytest.raises(ValueError, match="mixes the rows"):
        evaluate(digits_classifier(before=[MIXING[name]]))


def test_rows_are_seen_to_mix_when_the_sampled_ones_are_alike():
    with pytest.raises(ValueError, match="mixes the rows"):
        evaluate(digits_classifier(before=[MIXING["detached mean"]]), X[[0, 1, 0, 2, 0]], Y[[0, 1, 0, 2, 0]])


def test_unused_classes_masked_far_down_hide_no_mixing():
    mask = partial(torch.Tensor.masked_fill, mask=torch.arange(10) > 7, value=-1e4)
    with pytest.raises(ValueError, match="mixes the rows"):
        evaluate(digits_classifier(before=[MIXING["detached mean"]], after=[mask]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", [evaluate, attack, lambda c: ag.profile(c, X[:4], verbose=False)])
def test_quantization_observers_keep_their_buffers(call):
    model = trained().train()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)(INPUTS[:2] / 2)
    before = copy.deepcopy(model.state_dict())
    call(classifier_of(model))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("own_wrappers", [False, True])
def test_two_threads_take_turns_on_a_training_model(own_wrappers):
    threads, start = [], threading.Barrier(2)

    def dawdle(x):
        threads.append(threading.get_ident())
        time.sleep(0.002)
        return x

    def work(classifier):
        start.wait()
        return evaluate(classifier, eps=1.0).x_adv

    model = nn.Sequential(Apply(dawdle), with_batchnorm()).train()
    before, first = copy.deepcopy(model.state_dict()), classifier_of(model)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(work, [first, classifier_of(model) if own_wrappers else first]))
    assert len(list(itertools.groupby(threads))) == 2
    assert all((x_adv == evaluate(first, eps=1.0).x_adv).all() for x_adv in found)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules()) and all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_work_under_the_new_precision_setting(cell, monkeypatch):
    model, x = Recurrent(cell), torch.rand(4, 3, 4)
    expected = looped(model, x)
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    assert_close(jacobian(model, x), expected)
    x_adv = ag.ATRMAttack(wrap(model, (3, 4), 3), eps=0.1, verbose=False).generate(x)
    assert (x_adv != x.numpy()).any() and torch.backends.cudnn.enabled and torch.backends.fp32_precision == "ieee"


@pytest.mark.parametrize(("is_cuda", "differentiated"), [(True, True), (True, False), (False, True)])
def test_cudnn_is_off_only_where_it_lacks_the_derivative(is_cuda, differentiated):
    with torch.set_grad_enabled(differentiated):
        enabled = RECURRENT[torch.lstm](lambda _: torch.backends.cudnn.enabled, SimpleNamespace(is_cuda=is_cuda))
    assert enabled != (is_cuda and differentiated) and torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    ("low", "head"),
    [(-torch.inf, nn.Identity()), (-torch.inf, nn.Softmax(1)), (-3e38, nn.LogSoftmax(1)), (-1e4, nn.Identity())],
    ids=str,
)
def test_masked_classes_count_as_sliced_ones(low, head):
    x, y = X[Y < 6], Y[Y < 6]
    sliced = evaluate(wrap(nn.Sequential(trained(), Apply(lambda z: z[:, :6])), (1, 8, 8), 6), x, y, eps=0.1)
    masked = digits_classifier(after=[lambda z: z.masked_fill(torch.arange(10) >= 6, low), head])
    assert evaluate(masked, x, y, eps=0.1).robust.tolist() == sliced.robust.tolist() and sliced.robust.any()


def hugging_face_output(logits):
    from transformers.modeling_outputs import ImageClassifierOutput

    return ImageClassifierOutput(logits=logits)


PACKINGS = {
    "tuple": lambda z: (z, z.flip(1)),
    "list": lambda z: [z, None],
    "named tuple": lambda z: namedtuple("Output", "features logits")(z.flip(1), z),
    "dict": lambda z: {"features": z.flip(1), "logits": z},
    "hugging face": hugging_face_output,
}


@pytest.mark.parametrize("name", PACKINGS)
def test_logits_are_taken_from_a_packed_output(name, robust):
    assert evaluate(digits_classifier(after=[PACKINGS[name]])).robust.tolist() == robust
    model = nn.Sequential(trained(), Apply(lambda z: PACKINGS[name](z) if model.training else z))
    for trainer in (ag.Trainer, ag.JacobianTrainer):
        model[0].load_state_dict(trained().state_dict())
        assert_close(fit(classifier_of(model), trainer), fit(classifier_of(trained()), trainer))


def test_an_output_without_logits_is_refused():
    with pytest.raises(TypeError, match="must return a tensor"):
        evaluate(digits_classifier(after=[lambda z: {"scores": z}]))


def under_inference_mode():
    state = trained().state_dict()
    with torch.inference_mode():
        model = mlp(64, 10)
        model.load_state_dict(state)
    return model


CONVERSIONS = {
    "export": lambda: torch.export.export(trained(), (INPUTS[:5],)).module(),
    "export, any batch": lambda: torch.export.export(
        trained(), (INPUTS,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    ).module(),
    "inference mode": under_inference_mode,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CONVERSIONS)
def test_converted_models_get_the_same_verdicts(name, robust):
    assert evaluate(wrap(CONVERSIONS[name](), (1, 8, 8), 10, lr=None)).robust.tolist() == robust


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_is_evaluated_without_gradients():
    model = quantization.quantize_dynamic(trained(), {nn.Linear})
    report = evaluate(wrap(model, (1, 8, 8), 10, lr=None), X[:8], Y[:8], eps=0.1)
    unquantized = evaluate(wrap(trained(), (1, 8, 8), 10, lr=None), X[:8], Y[:8], eps=0.1)
    assert 0 < report.robust_accuracy <= unquantized.robust_accuracy < report.clean_accuracy
    assert "Zero gradients" in titles(report)


@pytest.mark.parametrize("cast", [lambda ids: ids, torch.Tensor.long], ids=["as given", "cast by the model"])
@pytest.mark.parametrize("call", [ag.evaluate, lambda c, x, y, eps: ag.MarginAttack(c, eps=eps).generate(x, y)])
def test_token_ids_are_refused(call, cast):
    classifier = wrap(nn.Sequential(Apply(cast), nn.Embedding(20, 4), mlp(20, 3)), (5,), 3, clip_values=None)
    with pytest.raises(ValueError, match="Attack the embeddings"):
        call(classifier, np.arange(20).reshape(4, 5), [0, 1, 2, 0], eps=0.1)


def test_a_model_with_a_position_embedding_is_not_taken_for_one_of_tokens(robust):
    layer = Apply(lambda x: x + 0 * layer.positions(torch.arange(8)))
    layer.positions = nn.Embedding(8, 8)
    assert evaluate(digits_classifier(before=[layer])).robust.tolist() == robust


@pytest.mark.parametrize(
    "setting", [partial(torch.autocast, "cpu", torch.bfloat16), torch.no_grad, torch.inference_mode]
)
def test_the_callers_setting_changes_no_result(setting, robust):
    classifiers = [digits_classifier() for _ in range(3)]
    expected = attack(classifiers[0], metric="bfgs"), fit(classifiers[0], ag.JacobianTrainer)
    with setting():
        assert evaluate(classifiers[1]).robust.tolist() == robust
        assert_close((attack(classifiers[1], metric="bfgs"), fit(classifiers[2], ag.JacobianTrainer)), expected)


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize(
    "function",
    [
        jacobian,
        fisher_spectrum,
        lambda f, x: isometry_penalty(f, x, 1.0),
        lambda f, x: isometry_penalty(f, x, 1.0, condition="bound"),
        lambda f, x: hessian_vector_product(f, x, torch.zeros(len(x), dtype=torch.long), x),
    ],
)
def test_geometry_works_under_the_callers_autocast(function, rows, monkeypatch):
    monkeypatch.setattr(speedups, "_pays", lambda trial, workload: True)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), mlp(144, 10, activation=nn.Tanh))
    x = torch.rand(rows, 1, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        found = function(model, x)
    expected = function(model, x)
    assert found.dtype == torch.float32 and (found - expected).norm() <= 0.05 * expected.norm()


@pytest.mark.parametrize(("value", "top"), [(-3e-8, 1), (1 + 1.2e-7, 1), (-8e-6, 255)])
def test_rounding_just_outside_the_box_is_accepted(value, top, robust):
    x = np.where(round(value) == X, np.float32(value), X * top)
    classifier = digits_classifier(before=[lambda v: v / top], clip_values=(0, top))
    assert evaluate(classifier, x, eps=0.1 * top).robust.tolist() == robust
    with pytest.raises(ValueError, match="outside the classifier's clip_values"):
        evaluate(classifier, x - 1e-3 * top)


def swap_in_place(p):
    p[:, [0, 1]] = p[:, [1, 0]]
    return p


@pytest.mark.parametrize("edit", [swap_in_place, lambda p: p.mul_(torch.arange(1.0, 11)).div_(p.sum(1, True))])
def test_an_edit_after_the_final_softmax_counts(edit):
    in_place = digits_classifier(after=[lambda z: edit((z / 4).softmax(1))])
    as_logits = digits_classifier(after=[lambda z: edit((z / 4).softmax(1).clone()).log()])
    assert (attack(in_place) == attack(as_logits)).mean() > 0.999
    assert evaluate(in_place).robust.tolist() == evaluate(as_logits).robust.tolist()


class Counting(nn.Module):
    def __init__(self, step, normalize):
        super().__init__()
        self.step, self.normalize = step, normalize
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("variance", torch.ones(1))

    def forward(self, x):
        count = torch.tensor(1).add_(self.step)
        return (F.batch_norm(x, self.mean, self.variance, training=True) if self.normalize else x) * count


@pytest.mark.parametrize(("step", "normalize"), [(1, False), (2, False), (2, True)])
def test_a_models_own_counter_counts(step, normalize):
    model = nn.Sequential(Counting(step, normalize), with_batchnorm())
    model[1].eval()
    deviation = (INPUTS.var(correction=0) + 1e-5).sqrt() if normalize else 1
    expected = looped(lambda x: model[1]((x - normalize * INPUTS.mean()) / deviation * (1 + step)))
    assert_close(jacobian(model, INPUTS), expected, rtol=1e-4, atol=1e-5)
