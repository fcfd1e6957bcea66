"""The fast protocol beside pyautoattack's standard version, on one thread, in CPU seconds.

python -m benchmarks.protocols [fast | standard | curve | standard-curve] [name prefix ...]
"""

import sys
import time

import numpy as np
import torch

from art_geometry import evaluate, robustness_curve
from benchmarks.common import store
from benchmarks.zoo import CASES, load, reference


def timed(function, case, **options):
    classifier, x, y = load(case.model)
    evaluate(classifier, x[:2], y[:2], eps=0, verbose=False)  # imports and first calls are not the protocol's
    start = time.process_time()
    result = function(classifier, x[: case.points], y[: case.points], norm=case.norm, verbose=False, **options)
    return result, time.process_time() - start


def against_reference(case, protocol):
    robust, reference_seconds = reference(case)
    report, seconds = timed(evaluate, case, eps=case.eps, protocol=protocol)
    return {
        "held_out": case.held_out,
        "kind": case.kind,
        "points": case.points,
        "reference": int(robust.sum()),
        "ours": int(report.robust.sum()),
        "verdicts_that_differ": int((robust != report.robust).sum()),
        "reference_seconds": round(reference_seconds, 1),
        "seconds": round(seconds, 2),
        "speedup": round(reference_seconds / seconds, 2),
        "audit": report.audit,
        "warnings": [warning.split(":")[0] for warning in report.warnings],
    }


def curve_cost(case, protocol):
    radii = np.linspace(case.eps / 10, case.eps, 10)
    curve, seconds = timed(robustness_curve, case, eps=radii, protocol=protocol)
    # Standard AutoAttack costs most where most points survive, which is at the smallest radius.
    singles = [
        timed(evaluate, case, eps=eps, protocol=protocol) for eps in (radii if protocol == "fast" else radii[:1])
    ]
    return {
        "curve": [int(report.robust.sum()) for report in curve.reports],
        "single": [int(report.robust.sum()) for report, _ in singles],
        "seconds": round(seconds, 2),
        "ratio_to_dearest_radius": round(seconds / max(cost for _, cost in singles), 2),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    task, *prefixes = sys.argv[1:] or ["fast"]
    for case in CASES:
        if case.name.startswith(tuple(prefixes) or ""):
            if task.endswith("curve"):
                protocol = "standard" if task == "standard-curve" else "fast"
                store("curves", f"{case.name} {protocol}", curve_cost(case, protocol))
            else:
                store(f"protocol-{task}", case.name, against_reference(case, task))
