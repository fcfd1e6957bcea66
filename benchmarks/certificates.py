"""What `certify` proves, and at what cost: python -m benchmarks.certificates [linear] [exact] [smoothing] [art]

Weights, finished rows and ART's radii are kept, so it can be stopped and run again.
"""

import json
import sys
import time

import numpy as np
import torch
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from scipy.stats import beta

import art_geometry as ag
from benchmarks.common import CACHE, images, seed_all, store, stored, wrap
from benchmarks.published import PUBLISHED, load_published
from benchmarks.training import Row, train
from benchmarks.training_tasks import MNIST

NAME = "certificates"
FOLDER = CACHE / NAME
SIGMA, ALPHA, RADII = 0.5, 0.001, [0.5, 1.0, 1.25]
POINTS, ART_POINTS, ART_DRAWS = 200, 200, 100_000
ART_RADII = [0.25, 0.5, 0.75, 1.0]
TRAINERS = {
    "Noise of 0.5 alone": {"noise": SIGMA, "weight": 0},
    "Isometry, noise of 0.5": {"noise": SIGMA},
    "Isometry, defaults": {},
}


def trained(name):
    path, classifier = FOLDER / f"{name}.pt", wrap(MNIST.network())
    if not path.exists():
        row = Row(MNIST, lambda classifier: ag.PartialIsometryTrainer(classifier, **TRAINERS[name]))
        torch.save(train(row, images("mnist"))["states"][-1], path)
    classifier.model.load_state_dict(torch.load(path))
    return classifier


def smoothed(name, points, radii):
    """The result on the first test images, and its CPU seconds per point."""
    classifier, (_, _, x, y) = trained(name), images("mnist")
    start = time.process_time()
    result = ag.certify(classifier, x[:points], y[:points], eps=radii, sigma=SIGMA, alpha=ALPHA, verbose=False)
    return result, (time.process_time() - start) / points


def smoothing(names=TRAINERS):
    for name in names:
        if name not in stored(NAME):
            result, seconds = smoothed(name, POINTS, RADII)
            undecided = (result.outcome == "undecided").sum(0).tolist()
            row = {"points": POINTS, "certified": result.certified.sum(0).tolist(), "undecided": undecided}
            store(NAME, name, row | {"draws": round(result.draws.mean()), "seconds": round(seconds, 3)})


def art_radius(classifier, row):
    """The radius that ART certifies for a test image's label, and the CPU seconds that it takes."""
    path, (_, _, x, y) = FOLDER / f"art-{row}.json", images("mnist")
    if not path.exists():
        peer = PyTorchRandomizedSmoothing(classifier.model, classifier.loss, x.shape[1:], 10, scale=SIGMA, alpha=ALPHA)
        # The same Clopper-Pearson bound as ART's, which needs statsmodels for it.
        peer._lower_confidence_bound = lambda hits, draws: beta.ppf(ALPHA, hits, draws - hits + 1) if hits else 0.0
        seed_all(int(row))
        start = time.process_time()
        (predicted,), (radius,) = peer.certify(x[row : row + 1], ART_DRAWS, batch_size=500)
        path.write_text(json.dumps([float(radius) if predicted == y[row] else -1, time.process_time() - start]))
    return json.loads(path.read_text())


def art():
    """ART is slow, so it is credited with every certificate of ours, and runs where it could add a true one."""
    name = "Noise of 0.5 alone"
    ours, seconds = smoothed(name, ART_POINTS, ART_RADII)
    theirs, classifier, times = ours.certified.copy(), trained(name), []
    for row in np.union1d(np.flatnonzero((ours.outcome == "undecided").any(1)), range(3)):
        radius, art_seconds = art_radius(classifier, row)
        theirs[row] |= radius >= np.array(ART_RADII)
        times.append(art_seconds)
    counts = {"ours": ours.certified.sum(0).tolist(), "art": theirs.sum(0).tolist(), "art_points": len(times)}
    cost = {"seconds": round(seconds, 3), "art_seconds": round(np.mean(times), 3), "draws": round(ours.draws.mean())}
    store(NAME, "ART", {"points": ART_POINTS, "radii": ART_RADII} | counts | cost)


def exact(name="mnist_lpd_mlp_01"):
    classifier, x, y = load_published(name)
    start = time.process_time()
    result = ag.certify(classifier, x, y, eps=PUBLISHED[name].eps, keep_examples=False, verbose=False)
    result.save(FOLDER / f"{name}.json", overwrite=True)
    counts = {kind: int((result.outcome == kind).sum()) for kind in ("proved", "broken", "undecided")}
    store(NAME, name, counts | {"published": PUBLISHED[name].proved, "seconds": round(time.process_time() - start)})


def linear(points=2000, alpha=0.05, max_draws=2000):
    """Each point is 0.1% nearer to the boundary than the radius, so every certificate is false."""
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[0.6, 0.8]]), "bias": torch.zeros(1)})
    classifier, along = wrap(model, (2,), 2, None), np.random.default_rng(0).normal(size=(points, 1))
    rows = {}
    for radius in (0.25, 0.5, 1.0):
        x = 0.999 * radius * np.array([0.6, 0.8]) + along * np.array([0.8, -0.6])
        options = {"sigma": SIGMA, "alpha": alpha, "max_draws": max_draws, "batch_size": 500, "verbose": False}
        rows[radius] = int(ag.certify(classifier, x, np.ones(points), eps=radius, **options).certified.sum())
    store(NAME, "linear", {"points": points, "alpha": alpha, "max_draws": max_draws, "false": rows})


if __name__ == "__main__":
    torch.set_num_threads(1)
    FOLDER.mkdir(parents=True, exist_ok=True)
    parts = {part.__name__: part for part in (linear, exact, smoothing, art)}
    for part in sys.argv[1:] or parts:
        parts[part]()
