"""Draws the manual's figures: python -m docs.draw [name ...]. The papers' come from benchmarks.papers."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits, make_blobs
from sklearn.model_selection import train_test_split
from torch import nn

import art_geometry as ag
from art_geometry.loading.models import wrap
from art_geometry.reporting.plots import NotebookFigure, tidy
from benchmarks.common import stored
from docs.result_tables import strongest

FOLDER = Path(__file__).parent / "figures"
OURS, PEER = "C0", "0.45"
EVALUATED = {
    "pgd-Linf-0.2": "PGD-trained, L∞ 0.2",
    "pgd-L2-1.5": "PGD-trained, L2 1.5",
    "lenet-isometry-Linf-0.15": "LeNet, L∞ 0.15",
    "cifar_cnn_a_adv-Linf-0.00784": "CIFAR-10 net, L∞ 2/255",
    "resnet18-Linf-0.00392": "ResNet-18, L∞ 1/255",
}
LAYERS = {
    "cli": "Arguments and commands",
    "recipes": "The papers' experiments, and the demo",
    "loading": "Users' models, weights and data files",
    "evaluation": "Protocols, standings and warnings",
    "certificates": "Smoothing and exact proofs",
    "reporting": "Results as plain data: tables, plots, pages, files",
    "trainers": "One loop, and an objective for each method",
    "attacks": "Thin ART classes around the searches",
    "adapter": "From an ART classifier to logits and gradients",
    "search": "Searches on tensors, and AutoAttack's members",
    "geometry": "Jacobians, curvature, penalties, the threat model",
    "runtime": "Checked speed-ups, chunks, checkpoints, ranks",
}


def cost():
    figure = NotebookFigure(10, 3.9)
    evaluating, training = figure.subplots(1, 2)
    for name, title in EVALUATED.items():
        row = stored("protocols")[name]
        theirs, ours = ((row[p]["seconds"], 100 * row[p]["left"] / row["points"]) for p in ("standard", "fast"))
        evaluating.annotate(
            "", ours, theirs, arrowprops={"arrowstyle": "->", "color": "0.7", "shrinkA": 6, "shrinkB": 6}
        )
        dots = [evaluating.scatter(*theirs, color=PEER), evaluating.scatter(*ours, color=OURS)]
        evaluating.annotate(title, theirs, (0, 7), textcoords="offset points", fontsize=8, ha="center")
    evaluating.legend(dots, ["AutoAttack", "Our fast protocol"], frameon=False, loc="lower left")
    evaluating.set(xscale="log", xlim=(0.5, 1500), ylim=(0, 100), ylabel="Robust accuracy reported (%)")
    evaluating.set_title("Evaluating: lower is tighter", loc="left")
    evaluating.xaxis.set_major_formatter("{x:g}")

    for prefix, title in (("isometry", "Partial isometry"), ("PGD", "PGD-10"), ("noise", "Noise"), ("Jac", "Jacobian")):
        tried = [row for name, row in stored("training").items() if name.startswith(f"CIFAR-10, BatchNorm: {prefix}")]
        best = max(tried, key=lambda row: row["clean"] + strongest(row)[1][0])
        point = best["seconds"], strongest(best)[1][0]
        training.scatter(*point, color=OURS if prefix == "isometry" else PEER)
        label, side = f"{title}, {best['clean']:.0f}% clean", -1 if prefix == "PGD" else 1
        place = {"ha": "left" if side > 0 else "right", "va": "center"}
        training.annotate(label, point, (8 * side, 0), textcoords="offset points", fontsize=8, **place)
    training.set(xlim=(0, None), ylim=(0, 55), ylabel="Robust accuracy at L2 0.5 (%)")
    training.set_title("Training on CIFAR-10: higher is better", loc="left")
    for axes in (evaluating, training):
        axes.set_xlabel("CPU seconds")
        tidy(axes)
    return figure


def on_digits(trainer):
    """A trained classifier, and its test data."""
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x.astype("f").reshape(-1, 1, 8, 8) / 16, y, random_state=0)
    torch.manual_seed(0)
    np.random.seed(0)
    classifier = wrap(
        nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), x, learning_rate=3e-3
    )
    trainer(classifier).fit(x, y, batch_size=64, nb_epochs=50, verbose=False)
    return classifier, x_test, y_test


def curves():
    trainers = {
        "Plain": ag.Trainer,
        "Noise alone": partial(ag.PartialIsometryTrainer, eps=0.5, weight=0),
        "Partial isometry": partial(ag.PartialIsometryTrainer, eps=0.5),
        "ATRM": partial(ag.ATRMTrainer, eps=0.5, norm=2),
    }
    curve = partial(ag.robustness_curve, eps=np.arange(1, 9) / 8, norm=2, protocol="fast", verbose=False)
    return ag.compare({name: curve(*on_digits(trainer)) for name, trainer in trainers.items()}).plot()


def geometry():
    x, y = make_blobs(600, centers=[(-1, -0.6), (1, -0.6), (0, 1)], cluster_std=0.65, random_state=0)
    torch.manual_seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))
    classifier = wrap(model, x.astype("f"), clip=None, learning_rate=1e-2, device="cpu")
    ag.Trainer(classifier).fit(x, y, nb_epochs=40, verbose=False)

    def grid(side, count):
        return np.stack(np.meshgrid(*[np.linspace(-side, side, count, dtype="f")] * 2), -1).reshape(-1, 2)

    figure, classes = NotebookFigure(8.4, 4.3), classifier.predict(grid(1.2, 600)).argmax(1).reshape(600, 600)
    metric, steps = figure.subplots(1, 2)
    for axes, title in ((metric, "Steps of Fisher-Rao length 0.04"), (steps, "One step of L2 length 0.2")):
        axes.imshow(classes, "Pastel1", vmax=8, extent=(-1.2, 1.2, -1.2, 1.2), origin="lower")
        axes.set(title=title, xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), xticks=[], yticks=[])

    points, angles = torch.tensor(grid(0.9, 7)), torch.linspace(0, 2 * torch.pi, 60)
    jacobian, p = ag.geometry.jacobian(model, points), model(points).softmax(1).detach()
    _, stretches, directions = torch.linalg.svd(p.sqrt()[..., None] * (jacobian - p[:, None] @ jacobian))
    circle = torch.stack([angles.cos(), angles.sin()])
    for ellipse in points[..., None] + 0.04 * directions.mT @ (circle / stretches[..., None]):
        metric.plot(*ellipse.numpy(), color="0.2", linewidth=1)

    starts = grid(0.9, 6)
    for name, label, colour in (("euclidean", "Gradient", "0.2"), ("bfgs", "ATRM", "C3")):
        moves = ag.ATRMAttack(classifier, 2, 0.2, max_iter=1, metric=name, verbose=False).generate(starts) - starts
        steps.quiver(
            *starts.T, *moves.T, color=colour, angles="xy", scale_units="xy", scale=1, width=0.005, label=label
        )
    steps.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    return figure


def architecture():
    figure = NotebookFigure(7.4, 4.8)
    axes = figure.subplots()
    for row, (name, job) in enumerate(LAYERS.items()):
        axes.barh(row, 1, 0.86, color="#e8e8e8" if row < 3 else "#d4e6f4" if row < 9 else "#d9ecd4")
        axes.text(0.02, row, name, va="center", family="monospace", weight="bold")
        axes.text(0.26, row, job, va="center")
    for row, text in ((1, "Files and\ncommands"), (5.5, "ART classifiers\nand arrays"), (10, "Tensors only")):
        axes.text(1.03, row, text, va="center", color="0.3")
    axes.annotate("", (-0.03, 11.4), (-0.03, -0.4), arrowprops={"arrowstyle": "->", "color": "0.3"})
    axes.text(-0.05, 5.5, "Imports point down", rotation=90, va="center", ha="right", color="0.3")
    axes.set(xlim=(-0.1, 1.25), ylim=(11.6, -0.6))
    axes.axis("off")
    return figure


def report():
    """A screenshot of the page, which Chromium writes itself."""
    result = ag.evaluate(*on_digits(ag.Trainer), eps=0.1, protocol="fast", name="Digits", verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        page, browser = Path(folder, "report.html"), shutil.which("chromium") or "chromium-browser"
        result.save_html(page)
        flags = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1000,862"]
        subprocess.run(
            [browser, *flags, f"--screenshot={FOLDER}/report.png", page.as_uri()], check=True, capture_output=True
        )


if __name__ == "__main__":
    drawings = {draw.__name__: draw for draw in (cost, curves, geometry, architecture, report)}
    for name in sys.argv[1:] or drawings:
        if (figure := drawings[name]()) is not None:
            figure.savefig(FOLDER / f"{name}.png", dpi=130)
