"""Each table and figure of the papers: what is measured on a trained model, and under which name it is saved."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from art.estimators.classification import PyTorchClassifier

from art_geometry.attacks.atrm import ATRMAttack
from art_geometry.evaluation.api import evaluate, robustness_curve
from art_geometry.recipes import studies
from art_geometry.recipes.runs import Run
from art_geometry.reporting.report import Report

type Measure = Callable[[Run, PyTorchClassifier, str], Any]
CHECKED_POINTS = 100
FIGURE_RADII = [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4]


class Experiment(NamedTuple):
    title: str
    studies: tuple[studies.Study, ...]
    measures: dict[str, Measure]
    rows: tuple[str, ...] | None = None

    @property
    def usual_rows(self) -> list[str]:
        return list(self.rows or (key for key, method in self.studies[0].methods.items() if not method.extra))


def _evaluate(run: Run, classifier: PyTorchClassifier, name: str, points: int | None = None, **options: Any) -> Report:
    x, y = (part[:points] for part in run.attacked_set)
    return evaluate(classifier, x, y, checkpoint=run.folder / f"{name}.pt", verbose=run.options.verbose, **options)


def _counts(report: Report) -> dict[str, Any]:
    titles = [warning.kind.value for warning in report.warnings]
    return {"robust": [int(report.robust.sum()), len(report.robust)], "warnings": titles}


def is_checked(run: Run) -> bool:
    """Whether AutoAttack also runs on some points. On DenseNet it would take longer than all the rest."""
    return run.options.schedule == "reduced" and run.study.name == studies.ISO_MNIST.name


def _white_box(norm: float, eps: float, run: Run, classifier: PyTorchClassifier, name: str) -> Any:
    if run.options.schedule == "full":
        return _counts(_evaluate(run, classifier, name, norm=norm, eps=eps, protocol="standard"))
    fast = _evaluate(run, classifier, name, norm=norm, eps=eps, protocol="fast")
    if not is_checked(run):
        return _counts(fast)
    standard = _evaluate(run, classifier, f"{name}.check", CHECKED_POINTS, norm=norm, eps=eps, protocol="standard")
    check = {"fast": int(fast.robust[:CHECKED_POINTS].sum()), "standard": int(standard.robust.sum())}
    return _counts(fast) | {"check": check | {"points": len(standard.robust)}}


def _transfer(eps: float, run: Run, classifier: PyTorchClassifier, name: str) -> Any:
    surrogate = run.trained("base", 1000)  # "another unregularized model": a seed that no row uses
    return _counts(_evaluate(run, classifier, name, eps=eps, protocol="transfer", surrogate=surrogate))


def _correct_points(run: Run, classifier: PyTorchClassifier) -> tuple[np.ndarray, np.ndarray]:
    x, y = run.attacked_set
    correct = classifier.predict(x).argmax(1) == y
    return x[correct], y[correct]


def _pgd_curve(run: Run, classifier: PyTorchClassifier, name: str) -> Any:
    """The paper's attack, 40 steps of 0.01, on the correct points. One that falls stays fallen at larger radii."""
    x, y = _correct_points(run, classifier)
    total, counts = len(y), []
    for eps in FIGURE_RADII:
        if len(y):
            attack = ATRMAttack(classifier, np.inf, eps, 0.01, max_iter=40, metric="euclidean", verbose=False)
            standing = classifier.predict(attack.generate(x, y)).argmax(1) == y
            x, y = x[standing], y[standing]
        counts.append([len(y), total])
    return counts


def _fast_curve(run: Run, classifier: PyTorchClassifier, name: str) -> Any:
    options = {"protocol": "fast", "checkpoint": run.folder / f"{name}.pt", "verbose": run.options.verbose}
    curve = robustness_curve(classifier, *_correct_points(run, classifier), eps=FIGURE_RADII, **options)
    return [_counts(report)["robust"] for report in curve.reports]


_ATRM = (studies.ATRM_MNIST, studies.ATRM_CIFAR10, studies.ATRM_SVHN)
EXPERIMENTS = {
    "atrm-table1": Experiment("ATRM, Table 1: test error on MNIST", _ATRM[:1], {}),
    "atrm-table2": Experiment("ATRM, Table 2: test error on CIFAR-10", _ATRM[1:2], {}),
    "atrm-table3": Experiment("ATRM, Table 3: test error on SVHN", _ATRM[2:], {}),
    "atrm-figure3": Experiment("ATRM, Figure 3: convergence", _ATRM, {}, ("atrm", "atrm-auto")),
    "iso-table1": Experiment(
        "Partial isometry, Table 1: accuracy on MNIST",
        (studies.ISO_MNIST,),
        {"l2": partial(_white_box, 2, 1.5), "linf": partial(_white_box, np.inf, 0.15)},
    ),
    "iso-table2": Experiment(
        "Partial isometry, Table 2: accuracy on CIFAR-10, under its transfer attack and under a white-box one",
        (studies.ISO_CIFAR10,),
        {
            "pgd4": partial(_transfer, 4 / 255),
            "pgd8": partial(_transfer, 8 / 255),
            "linf4": partial(_white_box, np.inf, 4 / 255),
            "linf8": partial(_white_box, np.inf, 8 / 255),
        },
    ),
    "iso-figure3": Experiment(
        "Partial isometry, Figure 3: accuracy on MNIST's correct points by L-infinity radius",
        (studies.ISO_MNIST,),
        {"pgd-curve": _pgd_curve, "fast-curve": _fast_curve},
        ("base", "iso", "at", "iso-defaults", "atrm-auto"),
    ),
}


def measure(experiment: Experiment, run: Run, rows: Sequence[str], seeds: Sequence[int]) -> None:
    """Does whatever the folder still lacks."""
    for seed in seeds:
        for key in rows:
            trained = cache(partial(run.trained, key, seed))
            if run.saved(f"{key}-seed{seed}.training") is None:
                trained()
            for kind, function in experiment.measures.items():
                name = f"{key}-seed{seed}.{kind}"
                if run.saved(name) is None:
                    run.result(name, partial(function, run, trained(), name))
