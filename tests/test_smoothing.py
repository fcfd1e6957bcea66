import json
import os

import numpy as np
import pytest
import torch
from art.defences.postprocessor import Postprocessor
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from scipy.integrate import quad
from scipy.special import ndtr
from scipy.stats import binom
from torch import nn

import art_geometry as ag
from art_geometry.certificates.sequential import SequentialTest
from art_geometry.certificates.smoothing import Smoothing
from art_geometry.cli import main
from art_geometry.evaluation import radii
from tests.support import Apply, digits, digits_classifier, wrap

NORMAL, ALONG = np.array([0.6, 0.8]), np.array([0.8, -0.6])


def half_plane(*before, **options):
    """Class 1 lies on one side of a line. Smoothing keeps the line, so a point's true radius is its distance."""
    layer = nn.Linear(2, 2, bias=False)
    layer.load_state_dict({"weight": torch.tensor(np.stack([-NORMAL, NORMAL]))})
    return wrap(nn.Sequential(*map(Apply, before), layer), (2,), 2, clip_values=None, **options)


def at_distances(distances):
    x = np.outer(distances, NORMAL) + np.outer(np.linspace(-1, 1, len(distances)), ALONG)
    return x.astype(np.float32), np.ones(len(x), int)


def test_the_evidence_is_the_likelihood_ratio_under_jeffreys_prior():
    hits, draws, needed = 57, 60, ndtr(0.8)
    mixture = quad(lambda p: p ** (hits - 0.5) * (1 - p) ** (draws - hits - 0.5) / np.pi, 0, 1, epsabs=0)[0]
    evidence = mixture / (needed**hits * (1 - needed) ** (draws - hits))
    for factor, expected in ((1.001, True), (0.999, False)):
        test = SequentialTest(np.array([0.4]), sigma=0.5, alpha=factor / evidence, max_draws=draws)
        assert test.decide(np.array([hits]), draws)[0].item() == expected


@pytest.mark.parametrize("radius", [0, 1, 2])
def test_the_exact_chance_of_a_false_certificate_is_under_alpha_even_with_a_look_at_every_draw(radius):
    test = SequentialTest(np.array([radius]), sigma=1, alpha=0.05, max_draws=600)
    chances, false = np.ones(1), 0.0  # of each number of hits, among the runs that go on
    for draws in range(1, test.max_draws + 1):
        chances = np.convolve(chances, binom.pmf([0, 1], 1, ndtr(radius)))
        stopped = test.decide(np.arange(draws + 1), draws)[0][:, 0]
        false, chances = false + chances[stopped].sum(), chances * ~stopped
    assert test.alpha / 50 < false <= test.alpha


def test_few_of_thousands_of_points_just_inside_the_radius_are_certified():
    x, y = at_distances(np.full(2000, 0.4995))
    options = {"sigma": 0.5, "alpha": 0.1, "max_draws": 500, "batch_size": 1000, "verbose": False}
    result = ag.certify(half_plane(), x, y, eps=0.5, **options)
    assert 0 < result.certified_accuracy <= 0.1 and (result.outcome == "undecided").mean() > 0.8
    assert result.draws.max() == 500 and result.certified.shape == (2000,)


def test_each_radius_is_decided_as_the_closed_form_says_in_raw_units(tmp_path):
    distances, eps = np.array([-0.3, 0.1, 0.45, 0.8, 3.0]), np.array([0.6, 0.0, 0.25, 1.0])
    classifier = half_plane(preprocessing=(0.0, 10.0))
    result = ag.certify(classifier, *at_distances(distances), eps=eps, norm=2, sigma=0.5, verbose=False)
    assert (result.outcome == np.where(distances[:, None] > eps, "proved", "refuted")).all()
    assert result.certified_accuracy.tolist() == [0.4, 0.8, 0.6, 0.2]
    assert result.draws[0] < 200 < result.draws[-1] < 1000
    assert all(words in " ".join(str(result).split()) for words in ("smoothed classifier", "99.9% for each point"))
    result.save(tmp_path / "result.json")
    assert str(ag.Certificates.load(tmp_path / "result.json")) == str(result)
    assert result.plot().axes[0].lines[0].get_xydata().tolist() == [[0, 0.8], [0.25, 0.6], [0.6, 0.4], [1, 0.2]]


def test_arts_smoothed_classifier_brings_its_own_noise_and_confidence():
    smoothed, (x, y) = half_plane(cls=PyTorchRandomizedSmoothing, scale=0.25, alpha=0.01), at_distances([0.1, 0.5])
    result = ag.certify(smoothed, x, y, eps=0.3, verbose=False)
    assert (result.sigma, result.alpha, result.certified.tolist()) == (0.25, 0.01, [False, True])
    with pytest.raises(ValueError, match="Leave sigma out"):
        ag.certify(smoothed, x, y, eps=0.3, sigma=0.5)


def test_votes_are_those_of_predict():
    class Swap(Postprocessor):
        def __call__(self, predictions):
            return predictions[:, ::-1]

    x, y = at_distances([-1, 1])
    options = {"eps": 0.2, "sigma": 0.5, "verbose": False}
    swapped, undefined = (
        half_plane(postprocessing_defences=Swap(True)),
        half_plane(lambda x: x + 0 * (x[:, :1] + 5).log()),
    )
    assert ag.certify(swapped, x, y, **options).certified.tolist() == [True, False]
    assert not ag.certify(half_plane(), x, y, threshold=0.99, **options).certified.any()
    far = (x - 9 * ALONG).astype(np.float32)  # where the logarithm is NaN
    assert ag.certify(undefined, np.vstack([x, far, x]), [0, 1] * 3, **options).certified[:4].tolist() == [1, 1, 0, 0]


def test_a_model_that_draws_once_for_a_whole_batch_gets_no_false_certificates():
    """It is right in half of its passes. Were 64 votes taken from one pass, half of the points would be certified."""
    coin = half_plane(lambda x: x * torch.randn(()).sign() * (1 + torch.rand(())))
    options = {"eps": 0.1, "sigma": 0.5, "max_draws": 64, "batch_size": 2, "verbose": False}
    assert not ag.certify(coin, *at_distances(np.full(16, 5)), **options).certified.any()


def test_a_model_that_reseeds_torch_does_not_repeat_the_noise():
    seen = []

    def reseed(x):
        torch.default_generator.manual_seed(0)
        seen.append(x.clone())
        return x

    ag.certify(half_plane(reseed), *at_distances([0.5]), eps=0.5, sigma=0.5, max_draws=256, verbose=False)
    noisy = torch.cat([batch for batch in seen if len(batch) == 64])
    assert len(noisy.unique(dim=0)) == len(noisy) == 256


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    (x, y), run, calls = at_distances(np.linspace(0, 1, 9)), Smoothing.run, []
    options = {"eps": 0.4, "sigma": 0.5, "max_draws": 2000, "batch_size": 3, "verbose": False}
    expected = ag.certify(half_plane(), x, y, **options)

    def interrupted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return run(*arguments, **keywords)

    monkeypatch.setattr(Smoothing, "run", interrupted)
    options["checkpoint"] = tmp_path / "run.pt"
    with pytest.raises(KeyboardInterrupt):
        ag.certify(half_plane(), x, y, **options)
    resumed = ag.certify(half_plane(), x, y, **options)
    assert len(calls) == 4 and (resumed.draws == expected.draws).all() and (resumed.outcome == expected.outcome).all()
    with pytest.raises(ValueError, match="different protocol"):
        ag.certify(half_plane(), x, y, **options | {"sigma": 0.4})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": np.inf}, "L2"),
        ({"eps": 3.0}, "could not certify a radius of 3"),
        ({"eps": -1}, "non-negative"),
        ({"eps": [[0.1, 0.2]]}, "differ by feature"),
        ({"mask": [1, 0]}, "no option 'mask'"),
        ({"sigma": 0}, "sigma must be"),
        ({"alpha": 0.999}, "alpha must be"),
        ({"sigma": None, "alpha": 0.01}, "Pass sigma"),
    ],
)
def test_what_cannot_be_certified_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ag.certify(half_plane(), *at_distances([1, 2]), **{"eps": 0.5, "sigma": 0.5} | options)


def test_a_model_that_mixes_rows_even_slightly_is_refused():
    with pytest.raises(ValueError, match="independent votes"):
        ag.certify(half_plane(lambda x: x + 1e-3 * x.mean().detach()), *at_distances([1, 2]), eps=0.5, sigma=0.5)


def test_both_commands(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    x, y, classifier = digits()[2][:20], digits()[3][:20], digits_classifier()
    np.savez("data.npz", x=x, y=y)
    torch.save(classifier.model.state_dict(), "net.pt")
    (tmp_path / "net.py").write_text("from tests.support import mlp\ndef build(): return mlp(64, 10)")
    subject = ["net.py:build", "--weights", "net.pt", "--data", "data.npz", "--json", "--quiet"]

    outputs = ["--plot", "radii.png", "--report", "radii.json"]
    assert main(["certify", *subject, "--sigma", "0.2", "--max-draws", "2000", *outputs]) == 0
    printed = json.loads(capfd.readouterr().out)
    expected = ag.certify(classifier, x, y, eps=printed["eps"], sigma=0.2, max_draws=2000, verbose=False)
    assert printed["certified_accuracy"] == expected.certified_accuracy.tolist() and expected.certified.any()
    assert (ag.Certificates.load("radii.json").outcome == expected.outcome).all()
    assert (tmp_path / "radii.png").read_bytes().startswith(b"\x89PNG")

    prove = radii.prove
    monkeypatch.setattr(radii, "prove", lambda standings: (os.write(1, b"a line from the solver"), prove(standings)))
    assert main(["evaluate", *subject, "--eps", "0.06", "--certify"]) == 0
    printed = json.loads(capfd.readouterr().out)
    assert 0 < printed["certified_accuracy"] == printed["robust_accuracy"] < printed["clean_accuracy"]
