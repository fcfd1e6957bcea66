"""The protocols beside pyautoattack's standard version, on one thread, in CPU seconds and in passes.

python -m benchmarks.protocols [compare [name prefix ...] | published | curves]
"""

import sys
import time
import warnings

import numpy as np
import torch

from art_geometry import evaluate, robustness_curve
from benchmarks.common import images, store, stored
from benchmarks.published import HARD, PUBLISHED
from benchmarks.zoo import CASES, load, reference


def timed(function, classifier, x, y, **options):
    evaluate(classifier, x[:2], y[:2], eps=0, verbose=False)  # imports and first calls are not the protocol's
    start = time.process_time()
    result = function(classifier, x, y, verbose=False, **options)
    return result, round(time.process_time() - start, 2)


def on_case(function, case, **options):
    classifier, x, y = load(case.model)
    return timed(function, classifier, x[: case.points], y[: case.points], norm=case.norm, **options)


def passes(report):
    return sum(tally["forward_passes"] + tally["gradient_passes"] for tally in report.attacks.values())


def compared(case):
    """One after the other, so that the machine's speed is the same for all three."""
    robust, seconds, count = reference(case)
    row = {
        "points": case.points,
        "standard": {"left": int(robust.sum()), "seconds": round(seconds, 1), "passes": count},
    }
    for protocol in ("fast", "thorough"):
        report, seconds = on_case(evaluate, case, eps=case.eps, protocol=protocol)
        row[protocol] = {"left": int(report.robust.sum()), "seconds": seconds, "passes": passes(report)}
        row[protocol]["only_standard_broke"] = int((report.robust & ~robust).sum())
    return row


def compare(*prefixes):
    for case in CASES:
        if case.name.startswith(prefixes or "") and case.name not in stored("protocols"):
            store("protocols", case.name, compared(case))


def curves():
    for case in CASES:
        if case.name in ("undefended-Linf-0.08", "fashion-pgd-L2-1", "cifar_cnn_a_adv-Linf-0.00784"):
            store("curves", case.name, curve_cost(case))


def curve_cost(case):
    """Ten radii, and the whole curve, against the dearest of those radii alone."""
    radii = np.linspace(case.eps / 10, case.eps, 10)
    curve, seconds = on_case(robustness_curve, case, eps=radii, protocol="fast")
    whole, whole_seconds = on_case(robustness_curve, case, protocol="fast")
    singles = [on_case(evaluate, case, eps=eps, protocol="fast") for eps in radii]
    alone = np.array([report.robust_accuracy for report, _ in singles])
    return {
        "dearest_radius_seconds": max(cost for _, cost in singles),
        "seconds": seconds,
        "most_points_over": round(100 * float((curve.robust_accuracy - alone).max()), 1),
        "whole_seconds": whole_seconds,
        "whole_most_points_over": round(100 * float((whole.accuracy_at(radii) - alone).max()), 1),
    }


def published():
    for name, known in PUBLISHED.items():
        classifier, x, y = load(name)
        sizes = [1000, len(x)] if len(x) > 1000 else [len(x)]
        runs = [timed(evaluate, classifier, x[:n], y[:n], eps=known.eps, protocol="fast") for n in sizes]
        result = {"points": sizes, "seconds": [seconds for _, seconds in runs], "passes": [passes(r) for r, _ in runs]}
        store("published", name, result | {"ours": round(100 * runs[-1][0].robust_accuracy, 2)})
    x, y = (part[HARD] for part in images("mnist")[2:])
    reports = [evaluate(load("mnist_cnn_a_adv")[0], x, y, eps=0.3, seed=seed, verbose=False) for seed in range(3)]
    store("published", "hard", {"points": len(x), "broken": [int((~report.robust).sum()) for report in reports]})


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    tasks = {task.__name__: task for task in (compare, published, curves)}
    for name in sys.argv[1:2] or tasks:
        tasks[name](*sys.argv[2:])
