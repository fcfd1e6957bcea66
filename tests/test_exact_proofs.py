"""A proof is tested without the attacks that run before it in `certify`, which would hide a false one."""

import itertools
import os
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from art.defences.postprocessor import Rounded
from art.defences.preprocessor import SpatialSmoothing
from art.estimators.classification import PyTorchClassifier
from scipy.optimize import OptimizeResult
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import Normalize

import art_geometry as ag
from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.network import opened
from art_geometry.adapter.schema import Schema
from art_geometry.adapter.threats import threat_model
from art_geometry.certificates import exact, program
from art_geometry.certificates.affine import Affine
from art_geometry.certificates.dense import read
from art_geometry.certificates.region import regions
from art_geometry.evaluation import proofs
from tests.support import Apply, digits, digits_classifier, linear, mlp, wrap

X, Y = digits()[2][:30], digits()[3][:30]


def decided(classifier, x, eps, *, mask=None, constraints=None, seconds=60, threshold=None):
    """The model's own classes, which of them are proved, and for which the solver has an example."""
    with opened(classifier, x, threshold=threshold) as network:
        threat = threat_model(network, x.shape, np.inf, eps, mask, Schema.of(x, constraints))
        dense, labels = read(network, Decisions(network, x), np.inf), network.predict(x)
        pairs = zip(regions(threat, network.tensor(x)), labels, strict=True)
        answers = [exact.decide(dense, region, label, seconds) for region, label in pairs]
    return labels, np.array([a.proved for a in answers]), np.array([a.candidate is not None for a in answers])


def classes(classifier, x, threshold=None):
    with opened(classifier, x, threshold=threshold) as network, torch.no_grad():
        return network.logits(network.tensor(x)).argmax(1).cpu().numpy()


def random_network(seed, inputs):
    """Its biases are set so that gates and classes change within the unit cube."""
    torch.manual_seed(seed)
    widths, outputs = [inputs, *[6] * (1 + seed % 3)], (3, 1, 2, 4)[seed % 4]
    layers = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), nn.BatchNorm1d(after, momentum=1), nn.ReLU(inplace=seed % 2 == 0)]
    ending = [nn.Sigmoid() if outputs == 1 else nn.Softmax(1)] * (seed % 3 == 1)
    model = nn.Sequential(*layers, nn.Linear(6, outputs), nn.BatchNorm1d(outputs, momentum=1), *ending)
    model((torch.rand(200, inputs) - 0.4) / 0.3)
    return wrap(model.eval(), (inputs,), max(outputs, 2), preprocessing=(0.4, 0.3))


@pytest.mark.parametrize("seed", range(12))
def test_in_two_dimensions_an_exhaustive_search_agrees(seed):
    classifier, rng = random_network(seed, 2), np.random.default_rng(seed)
    x, eps = rng.random((10, 2), np.float32), rng.uniform(0.02, 0.2, (10, 2))
    threshold = 0.6 if classifier.nb_classes == 2 else None
    labels, proved, suspect = decided(classifier, x, eps, threshold=threshold)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 61)] * 2), -1).reshape(-1, 2)
    everywhere = (x[:, None] + eps[:, None] * grid).clip(0, 1).reshape(-1, 2)
    broken = (classes(classifier, everywhere, threshold).reshape(10, -1) != labels[:, None]).any(1)
    assert not (proved & broken).any()
    assert (proved | suspect).sum() >= 9 and (proved | broken).sum() >= 9


@pytest.mark.parametrize("seed", range(int(os.environ.get("ART_GEOMETRY_NETWORKS", "1"))))
def test_the_default_protocol_breaks_no_proved_point(seed):
    """It takes seconds for each network, so the environment has to ask for more."""
    classifier, x = random_network(seed, 5), np.random.default_rng(seed).random((12, 5), np.float32)
    labels, proved, _ = decided(classifier, x, 0.06)
    assert 0 < proved.sum() < len(x)
    assert ag.evaluate(classifier, x[proved], labels[proved], eps=0.06, verbose=False).robust.all()


@pytest.mark.parametrize("seed", range(4))
def test_under_constraints_a_list_of_all_valid_rows_agrees(seed):
    classifier, rng = random_network(seed, 6), np.random.default_rng(seed)
    x = np.hstack([rng.integers(9, size=(8, 3)) / 8, np.eye(3)[rng.integers(3, size=8)]]).astype(np.float32)
    constraints = ag.Constraints(increasing=[0], one_hot=[[3, 4, 5]], grid=1 / 8)
    switch = np.arange(8) % 2
    eps = np.column_stack([np.full((8, 3), 0.2), *[switch] * 3])
    labels, proved, suspect = decided(classifier, x, eps, mask=[1, 1, 0, 1, 1, 1], constraints=constraints)
    holds = []
    for row, label, may_switch in zip(x, labels, switch, strict=True):
        choices = itertools.product((0, 1 / 8), (-1 / 8, 0, 1 / 8), np.eye(3) if may_switch else [row[3:]])
        valid = np.array([[row[0] + up, row[1] + move, row[2], *job] for up, move, job in choices]).clip(0, 1)
        holds.append((classes(classifier, valid) == label).all())
    assert (proved <= holds).all() and (suspect != holds).all()
    assert (proved | suspect).sum() >= 7  # a near tie is undecided


def test_a_linear_model_is_proved_up_to_its_closed_form_radius_and_no_further():
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(2, 7)), rng.normal(size=(20, 7))
    radius = np.abs(x @ (weight[1] - weight[0])) / np.abs(weight[1] - weight[0]).sum()
    classifier = linear(weight, np.zeros(2))
    assert decided(classifier, x, radius[:, None] - 1e-5)[1].all()
    assert not decided(classifier, x, radius[:, None])[1].any()


def test_a_point_that_only_rounding_breaks_is_not_proved():
    """On paper the shifts cancel, and 0.51 is over 0.5. In float32 it becomes 0.5."""
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([-0.5])})
    classifier = wrap(nn.Sequential(Apply(lambda x: x + 1e6 - 1e6), layer), (1,), 2)
    assert classifier.predict(np.float32([[0.7], [0.51]])).ravel().tolist() == [0.1875, 0]
    assert not decided(classifier, np.float32([[0.7]]), 0.19)[1].any()


def test_the_error_bound_holds_against_exact_arithmetic():
    rng = np.random.default_rng(0)
    weight, bias, shift, v = (np.float32(10 ** rng.uniform(-3, 3, s) * rng.choice([-1, 1], s)) for s in (40, 1, 40, 40))
    shifted = Affine.shift(shift.astype(float))
    bound = shifted.then(Affine.rounded(weight[None].astype(float), bias.astype(float), terms=40)).error(np.abs(v))[0]
    terms = np.column_stack([weight, v, shift]).tolist()
    true = sum(Fraction(w) * (Fraction(a) + Fraction(b)) for w, a, b in terms) + Fraction(bias.item())
    sums = [rng.permutation(np.append(weight * (v + shift), bias)).cumsum()[-1].item() for _ in range(200)]
    assert bound / 200 < max(abs(Fraction(found) - true) for found in sums) <= bound


def test_the_solver_proves_more_than_linear_bounds_and_a_failed_solver_proves_nothing(monkeypatch):
    classifier, x = random_network(2, 2), np.random.default_rng(0).random((12, 2), np.float32)
    solved, bounded = (decided(classifier, x, 0.1, seconds=seconds)[1] for seconds in (60, 0))
    assert (solved >= bounded).all() and solved.sum() > bounded.sum()
    for status in (1, 2, 4):  # out of time, infeasible, and any other failure
        monkeypatch.setattr(program, "milp", lambda *_, status=status, **__: OptimizeResult(status=status, x=None))
        assert (decided(classifier, x, 0.1)[1] == bounded).all()


class Written(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(64, 64), nn.Linear(64, 10), body

    def forward(self, x):
        return self.second(self.body(self.first(x.flatten(1))))


def write_through_a_view(h):
    h.view(-1, 8, 8).relu_()
    return h


def swallow_errors(h):
    try:
        return h.tanh()
    except ValueError:
        return h


def under_autocast(h):
    with torch.autocast("cpu", torch.bfloat16):
        return (h @ torch.eye(64, device=h.device)).float()


def rare_branch(h):
    return -h if bool(h.max() > 1e3) else h


def rare_write(h):
    return h.clamp_(max=1e3)


REFUSED = {
    "tanh": torch.tanh,
    "leaky_relu": F.leaky_relu,
    "Tensor.max": rare_branch,
    "skip connection": lambda h: h + h.relu(),
    "another name": write_through_a_view,
    "Tensor.tanh": swallow_errors,
    "batch size": lambda h: 2 * h if len(h) > 1000 else h,
    "random numbers": lambda h: -h if np.random.rand() < 1e-9 else h,
    "dropout": lambda h: F.dropout(h, 1e-9),
    "add with these arguments": lambda h: torch.add(h, 1, alpha=2),
    "half": lambda h: h.half().float(),
    "after a softmax": lambda h: h.softmax(1),
    "across rows": lambda h: h.reshape(-1, 32).reshape(-1, 64),
    "autocast": under_autocast,
    "not finite": lambda h: h * 1e20 * 1e-20,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_modelled_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"cannot model .*{name}"):
        ag.certify(Written(REFUSED[name]), X, Y, eps=0.01, verbose=False)


def unseen(function):
    """Calls torch's kernels past Python's overrides, as a C++ extension does."""

    def call(h):
        with torch._C.DisableTorchFunction():
            return function(h)

    return call


def test_what_lies_around_or_hides_the_model_is_refused():
    class Abstaining(PyTorchClassifier):
        pass

    for name, classifier in {
        "SpatialSmoothing": digits_classifier(preprocessing_defences=SpatialSmoothing(channels_first=True)),
        "Rounded": digits_classifier(postprocessing_defences=Rounded()),
        "Abstaining": digits_classifier(cls=Abstaining),
        "extension": Written(unseen(rare_branch)),
        "such as a C": Written(unseen(rare_write)),
        "see into": Written(unseen(torch.tanh)),
        "conv2d": nn.Sequential(nn.Conv2d(1, 1, 1), mlp(64, 10)),
        "sigmoid of several": digits_classifier(after=[torch.sigmoid]),
    }.items():
        with pytest.raises(ValueError, match=name):
            ag.certify(classifier, X, Y, eps=0.01, verbose=False)
    with pytest.raises(ValueError, match="L-infinity"):
        ag.certify(digits_classifier(), X, Y, eps=0.01, norm=2)
    with pytest.raises(ValueError, match="one radius"):
        ag.robustness_curve(digits_classifier(), X, Y, eps=[0.01, 0.02], certify=True)


def test_matrix_products_in_low_precision_are_refused():
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(ValueError, match="full precision"):
            ag.certify(digits_classifier(), X, Y, eps=0.01)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_other_ways_to_write_a_network_get_the_same_proofs():
    def doubled_in_place(x):
        x = x.view(x.size(0), -1).clone()
        x *= 2
        return F.dropout(0.5 * x.to(x.device), training=False) @ torch.eye(64, device=x.device)

    before = [Normalize([0.5], [0.25]), lambda x: x / 4 + 0.5, doubled_in_place]
    rewritten = digits_classifier(before, after=[lambda z: F.log_softmax(z, dim=1)])
    expected = decided(digits_classifier(), X, 0.05, seconds=0)[1]
    assert 0 < expected.sum() < len(X) and (decided(rewritten, X, 0.05, seconds=0)[1] == expected).all()


def test_each_broken_point_has_an_example_that_predict_confirms(monkeypatch):
    monkeypatch.setattr(proofs, "GLANCE", ())
    classifier = digits_classifier()
    result = ag.certify(classifier, X, Y, eps=0.07, verbose=False)
    broken = result.outcome == "broken"
    assert (broken == ~result.certified).all() and 0 < result.certified_accuracy < 1
    assert ((classifier.predict(result.x_adv).argmax(1) != Y) == broken).all()
    assert np.abs(result.x_adv - X).max() <= 0.07 + 1e-6 and "smoothed" not in str(result)


def test_a_report_gives_both_bounds_and_attacks_only_undecided_points(tmp_path):
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 4)
    options = {"eps": 0.06, "certify": True, "time_limit": 0, "protocol": "fast", "batch_size": 4, "verbose": False}
    report = ag.evaluate(digits_classifier(), loader, **options)
    assert (report.robust >= report.proved).all() and 0 < report.certified_accuracy < report.robust_accuracy
    assert report.attacks["first look"]["attacked"] == report.attacks["exact solver"]["attacked"] - report.proved.sum()
    report.save(tmp_path / "report.json")
    report.save_html(tmp_path / "report.html")
    low, high = np.floor(1000 * report.certified_accuracy) / 10, np.ceil(1000 * report.robust_accuracy) / 10
    for text in (str(ag.Report.load(tmp_path / "report.json")), (tmp_path / "report.html").read_text()):
        assert f"between {low}% and {high}%" in text
    assert report.to_frame()["proved"].tolist() == report.proved.tolist()


def test_proofs_resume_from_a_checkpoint_of_the_same_function_only(tmp_path, monkeypatch):
    options = {"eps": 0.05, "checkpoint": tmp_path / "run.pt", "verbose": False}
    first = ag.certify(digits_classifier(after=[lambda z: z + 0]), X, Y, **options)
    monkeypatch.delattr(proofs, "decide")
    assert (ag.certify(digits_classifier(after=[lambda z: z + 0]), X, Y, **options).outcome == first.outcome).all()
    with pytest.raises(ValueError, match="different"):
        ag.certify(digits_classifier(after=[lambda z: z + 1e-3]), X, Y, **options)


def test_a_table_is_proved_by_column_name():
    """Ben needs 500 more income, Ada 4,000, and Cy would have to get younger."""
    rows = pd.DataFrame({"income": [49_500, 46_000, 50_400], "age": [30, 30, 31]}, index=["Ben", "Ada", "Cy"])
    scorer = nn.Linear(2, 1)
    scorer.load_state_dict({"weight": torch.tensor([[1e-3, -2.0]]), "bias": torch.tensor([10.0])})
    rules = ag.Constraints(increasing=["age"], integer=["age", "income"])
    result = ag.certify(scorer, rows, eps={"income": 1000, "age": 1}, constraints=rules, verbose=False)
    assert dict(zip(result.ids, result.outcome, strict=True)) == {"Ben": "broken", "Ada": "proved", "Cy": "proved"}
