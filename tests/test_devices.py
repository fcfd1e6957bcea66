"""Every public call on a stand-in for a GPU: it agrees with the CPU, and its loops do not wait for the device."""

import functools
import traceback

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import art_geometry as ag
from art_geometry import geometry
from art_geometry.runtime import chunks, speedups
from tests.stand_in import STAND_IN, moved, stand_in
from tests.support import DEVICE, digits, digits_classifier, mlp, weights, wrap

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu", reason="a real GPU needs no stand-in"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # such short runs learn nothing, and say so
]
X, Y = digits()[2][:8].astype(np.float64), digits()[3][:8]
MASK = np.arange(64).reshape(1, 8, 8) % 7 > 0


def trained(**options):
    return wrap(digits_classifier(**options).model.double(), (1, 8, 8), 10)


def convolutional():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), mlp(36, 10, hidden=12)]
    return wrap(nn.Sequential(*layers).double(), (1, 8, 8), 10, preprocessing=(0.3, 0.4))


def run(call, make, *, on_device=True):
    """The result of `call` on a new classifier, and the number of reads."""
    torch.manual_seed(0)
    np.random.seed(0)
    classifier = make()
    if not on_device:
        return call(classifier), 0
    with stand_in() as device:
        moved(classifier)
        device.operations = 0
        result = call(classifier)
    assert device.operations > 10
    return result, device.reads


def assert_agrees(call, make=convolutional):
    assert_close(run(call, make)[0], run(call, make, on_device=False)[0], rtol=1e-5, atol=1e-6)


def extra_reads(call, short, long, make=convolutional):
    first, second = (run(functools.partial(call, length), make)[1] for length in (short, long))
    return second - first


def test_the_stand_in_keeps_a_gpus_rules():
    with stand_in() as device:
        x = torch.tensor([1.0, -2.0], device=STAND_IN)
        y = x * torch.tensor(2.0) + torch.ones(2, device=x.device)[torch.tensor([1, 0])]
        assert device.reads == 0
        for refused in (lambda: x + torch.ones(2), lambda: torch.cat([x, torch.ones(2)]), lambda: torch.ones(2)[x > 0]):
            with pytest.raises(RuntimeError, match="same device"):
                refused()
        for refused in (x.numpy, lambda: np.asarray(x)):
            with pytest.raises(TypeError, match="numpy"):
                refused()
        assert y.tolist() == [3, -3]
        for read in (x[0].item, x[0].__bool__, x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], lambda: x.equal(y)):
            before = device.reads
            read()
            assert device.reads == before + 1


ATTACKS = {
    "atrm": functools.partial(ag.ATRMAttack, max_iter=3, num_random_init=1, decay=0.5),
    "atrm, euclidean": functools.partial(ag.ATRMAttack, norm=1, max_iter=3, metric="euclidean"),
    "atrm, hessian": functools.partial(ag.ATRMAttack, norm=2, max_iter=2, metric="hessian", lanczos_steps=3),
    "atrm, sigma": functools.partial(ag.ATRMAttack, norm=2, max_iter=2, sigma=0.5, targeted=True),
    "margin": ag.MarginAttack,
    "margin, L2": functools.partial(ag.MarginAttack, norm=2),
    "minimum norm": ag.MinimumNormAttack,
    "spectral": functools.partial(ag.FisherSpectralAttack, norm=2),
    "standard": functools.partial(ag.StandardAutoAttack, seed=0),
}


@pytest.mark.parametrize("name", ATTACKS)
def test_attacks_agree_with_the_cpu(name):
    plain = name == "standard"
    eps, mask = (0.5, None) if plain else (np.linspace(0.5, 1.5, 8).reshape(8, 1, 1, 1) * (1 + ("L2" in name)), MASK)
    assert_agrees(lambda c: ATTACKS[name](c, eps=eps, mask=mask, verbose=False).generate(X, Y), trained)


def test_a_gpus_speedups_agree_with_the_cpu(monkeypatch):
    monkeypatch.setattr(speedups, "_pays", lambda trial, workload: True)

    def call(classifier):
        report = ag.evaluate(classifier, X, classifier.predict(X).argmax(1), eps=1.0, protocol="fast", verbose=False)
        assert {"channels-last", "batchnorm-folding"} <= set(report.settings["speedups"])
        return report.robust, ag.ATRMAttack(classifier, 2, 0.5, max_iter=2, verbose=False).generate(X, Y)

    assert_agrees(call)


TRAINERS = {
    "plain": ag.Trainer,
    "atrm": functools.partial(ag.ATRMTrainer, eps=0.1, max_iter=2, ratio=0.5, mask=MASK),
    "pgd": functools.partial(ag.ATRMTrainer, eps=0.1, max_iter=2, metric="euclidean"),
    "isometry": functools.partial(ag.PartialIsometryTrainer, mask=MASK),
    "equation 24": functools.partial(ag.PartialIsometryTrainer, condition="isometry", mask=MASK),
    "equation 24, one probe": functools.partial(ag.PartialIsometryTrainer, condition="isometry", probes=1),
    "atrm, auto": functools.partial(ag.ATRMTrainer, eps=0.1),
    "trades": functools.partial(ag.TRADESTrainer, eps=0.1, max_iter=2),
    "jacobian": ag.JacobianTrainer,
    "fisher": ag.FisherInformationTrainer,
    "vat": functools.partial(ag.VATTrainer, eps=0.5),
    "distillation": ag.DistillationTrainer,
}


@pytest.mark.parametrize("name", TRAINERS)
def test_trainers_agree_with_the_cpu(name):
    def call(classifier):
        classifier.set_params(optimizer=torch.optim.SGD(classifier.model.parameters(), 1e-3))
        trainer = TRAINERS[name](classifier)
        trainer.fit(X, Y, batch_size=4, nb_epochs=1, verbose=False)
        return weights(classifier), [trainer.history[0][key] for key in ("loss", "penalty", "accuracy")]

    assert_agrees(call)


def test_validation_loaders_and_checkpoints_agree_with_the_cpu(tmp_path_factory):
    def call(classifier):
        loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 4)
        options = {"validation_data": (X, Y), "validation_eps": 0.5, "keep_best": True, "verbose": False}
        path = tmp_path_factory.mktemp("run") / "run.pt"
        for epochs in (1, 2):
            ag.Trainer(classifier).fit_generator(loader, epochs, checkpoint=path, **options)
        return weights(classifier)

    assert_agrees(call, trained)


@pytest.mark.parametrize(("protocol", "eps"), [("fast", 0.1), ("standard", 0.4), ("transfer", 0.1)])
def test_evaluate_agrees_with_the_cpu(protocol, eps, tmp_path_factory):
    def call(classifier):
        options = {"protocol": protocol, "checkpoint": tmp_path_factory.mktemp("run") / "run.pt", "verbose": False}
        surrogate = classifier if protocol == "transfer" else None
        report = ag.evaluate(classifier, X, Y, eps=eps, surrogate=surrogate, **options)
        assert report.robust.any() == (eps == 0.1) and report.robust.sum() < report.correct.sum()
        return report.robust, report.x_adv

    assert_agrees(call, trained)


def test_the_black_box_searches_agree_with_the_cpu():
    def hidden():
        return trained(before=[torch.Tensor.detach])

    def call(classifier):
        report = ag.evaluate(classifier, X[:3], Y[:3], eps=0.09, protocol="fast", verbose=False)
        assert {"black box", "black box (probes)"} <= report.attacks.keys()
        return report.robust

    assert_agrees(call, hidden)


def test_a_curve_and_a_profile_agree_with_the_cpu():
    def call(classifier):
        curve = ag.robustness_curve(classifier, X[:4], Y[:4], eps=[0.3, 0.5], protocol="fast", verbose=False)
        profile = ag.profile(classifier, X, radius=1.0, mask=MASK, verbose=False)
        whole = ag.robustness_curve(classifier, X[:2], Y[:2], protocol="fast", budget=40, verbose=False)
        return [report.x_adv for report in curve.reports], whole.distances, profile.spectrum, profile.predicted

    assert_agrees(call, trained)


@pytest.mark.parametrize("options", [{"eps": 0.05}, {"eps": [0.1, 0.3], "sigma": 0.25, "max_draws": 200}])
def test_certificates_agree_with_the_cpu(options):
    assert_agrees(lambda classifier: ag.certify(classifier, X, Y, verbose=False, **options).certified, trained)


def penalty(**options):
    def gradient(f, x, y):
        value = geometry.isometry_penalty(f, x, 2.0, mask=torch.tensor(MASK), **options).sum()
        return torch.autograd.grad(value, f[0].weight)[0]

    return gradient


def projected_step(f, x, y):
    threat = geometry.ThreatModel(2, x.new_full((1, 1, 1, 1), 0.5), (x.new_zeros(()), x.new_ones(())))
    return threat.project(x, x + 3 * threat.sample(x))


# Each with the eigendecompositions after which torch itself looks for an error.
GEOMETRY = {
    "jacobian": (lambda f, x, y: geometry.jacobian(f, x), 0),
    "hessian": (lambda f, x, y: geometry.hessian_vector_product(f, x, y, x), 0),
    "spectrum": (lambda f, x, y: geometry.fisher_spectrum(f, x), 1),
    "boundary": (lambda f, x, y: geometry.boundary_distance(f(x)), 0),
    "distance": (lambda f, x, y: geometry.fisher_rao_distance(f(x).softmax(1), f(1 - x).softmax(1)), 0),
    "threat model": (projected_step, 0),
    "penalty": (penalty(), 0),
    "penalty, one probe": (penalty(probes=1), 0),
    "spectral penalty": (penalty(matrix_norm="spectral"), 1),
    "spectral penalty, one probe": (penalty(matrix_norm="spectral", probes=1), 0),
    "bound": (penalty(condition="bound"), 1),
    "bound, one probe": (penalty(condition="bound", probes=1), 0),
}


@pytest.mark.parametrize("name", GEOMETRY)
def test_geometry_agrees_with_the_cpu_and_reads_nothing(name):
    function, decompositions = GEOMETRY[name]

    def call(classifier):
        result = function(classifier.model, *(torch.tensor(part, device=classifier.device) for part in (X, Y)))
        assert result.device == classifier.device
        return result.detach().cpu()

    found, reads = run(call, convolutional)
    assert_close(found, run(call, convolutional, on_device=False)[0])
    assert reads - 1 <= decompositions


@pytest.mark.parametrize("options", [{"metric": "euclidean"}, {"norm": 2}, {"norm": 1, "decay": 0.9}, {"sigma": 0.5}])
def test_atrms_steps_read_nothing(options):
    def call(steps, classifier):
        ag.ATRMAttack(classifier, eps=0.1, max_iter=steps, verbose=False, **options).generate(X, Y)

    assert extra_reads(call, 2, 14) == 0


@pytest.mark.parametrize("name", TRAINERS)
def test_a_training_step_reads_once(name):
    classifier, reads = convolutional(), []
    with stand_in() as device:
        moved(classifier)
        classifier.optimizer.register_step_post_hook(lambda *_: reads.append(device.reads))
        TRAINERS[name](classifier).fit(*(part[:12] for part in digits()[:2]), batch_size=3, nb_epochs=1, verbose=False)
    assert np.diff(reads[-4:]).tolist() == [1, 1, 1]


def waits_before_passes(call):
    """Whether the host waited before each pass with a gradient, and each without. AutoAttack's own are left out."""
    waits, reads = {True: [], False: []}, [0]

    def note(x):
        if not any("pyautoattack" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)):
            waits[x.requires_grad].append(device.reads > reads[-1])
        reads.append(device.reads)
        return x

    classifier = trained(before=[note])
    with stand_in() as device:
        call(moved(classifier))
    return waits


def test_the_margin_and_window_searches_look_only_every_few_steps():
    """In a large ball every point breaks at once. In a small one none does, so each search takes all its steps."""
    evaluate = functools.partial(ag.evaluate, x=X[:2], y=Y[:2], protocol="fast", verbose=False)
    short, long = (waits_before_passes(functools.partial(evaluate, eps=eps)) for eps in (1.0, 0.01))
    for with_gradient in (True, False):
        more_steps = len(long[with_gradient]) - len(short[with_gradient])
        assert more_steps >= 40 and sum(long[with_gradient]) - sum(short[with_gradient]) <= more_steps / 2


def test_chunks_on_a_gpu_follow_its_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * 2**30, 80 * 2**30))
    statistics = {"reserved_bytes": {"all": {"current": 2 * 2**30}}, "allocated_bytes": {"all": {"current": 2**30}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: statistics)
    assert chunks.chunk_size(torch.device("cuda"), 2**20, 2**20) == 1024
