"""The evaluate command."""

import math
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from art_geometry.cli.inputs import Loaded, check_outputs, given, load_lazily
from art_geometry.cli.result import Result, summary
from art_geometry.evaluation.api import evaluate, robustness_curve
from art_geometry.loading.classes import Classes
from art_geometry.loading.photos import Photos
from art_geometry.loading.settings import read_threat
from art_geometry.reporting import storage
from art_geometry.reporting.comparison import compare
from art_geometry.reporting.curve import RobustnessCurve
from art_geometry.reporting.gates import Gate
from art_geometry.reporting.report import Report
from art_geometry.runtime.randomness import seeded

_STDOUT, _STDERR = 1, 2
_PASSED_ON = (
    "norm",
    "protocol",
    "budget",
    "certify",
    "time_limit",
    "seed",
    "batch_size",
    "checkpoint",
    "mixed_precision",
    "threshold",
    "keep_examples",
)


def run(args: Namespace) -> Result:
    check_outputs(args, args.report, args.html, args.csv, args.latex)
    threat = read_threat(args.threat, args.grid)
    if "eps" in threat and args.eps:
        raise ValueError("Give the radius once: with --eps, or as eps in the file of --threat.")
    if args.multiples and args.eps:
        raise ValueError("--multiples is for the allowance in the file of --threat. --eps takes several radii itself.")
    has_radius = "eps" in threat or bool(args.eps)
    is_curve = not has_radius or bool(args.multiples) or len(args.eps or ()) > 1
    gate = _gate(args, is_curve)
    if gate is not None and not has_radius:
        raise ValueError("A gate needs a radius to judge. Pass --eps.")
    columns = threat.pop("columns", None)
    args.columns = args.columns or columns
    with seeded(args.seed):
        loaded = load_lazily(args, "test", clip_values=threat.pop("clip_values", None))

    with _solver_prints_to_stderr() if args.certify else nullcontext():
        result = _measured(args, loaded, threat, is_curve)
    reports = [_named(report, args, loaded) for report in getattr(result, "reports", [result])]
    result = replace(result, reports=reports) if isinstance(result, RobustnessCurve) else reports[0]
    verdict = None if gate is None else gate.check(reports[-1])

    def save() -> None:
        for path, write in (
            (args.report, result.save),
            (args.html, partial(result.save_html, gate=verdict)),
            (args.csv, result.save_csv if isinstance(result, Report) else compare([result]).save_csv),
            (args.latex, lambda path, overwrite: storage.write_text(path, compare([result]).to_latex(), overwrite)),
        ):
            if path:
                write(path, overwrite=args.force)

    summaries = [summary(report) for report in reports]
    if not has_radius and isinstance(result, RobustnessCurve):
        median = result.median_distance if math.isfinite(result.median_distance) else None
        summaries = [entry | {"median_distance": median} for entry in summaries]
    if verdict is None:
        return Result(str(result), summaries if is_curve else summaries[0], save=save)
    summaries[-1]["gate"] = {"passed": bool(verdict), "checks": [check._asdict() for check in verdict.checks]}
    failure = "; ".join(check.text for check in verdict.checks if not check.passed)
    return Result(f"{result}\n\nGate\n{verdict}", summaries if is_curve else summaries[0], failure, save)


@contextmanager
def _solver_prints_to_stderr() -> Iterator[None]:
    """HiGHS now and then writes a line to the process's own stdout, past Python's, which would break the JSON."""
    stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        os.dup2(stdout, _STDOUT)
        os.close(stdout)


def _measured(args: Namespace, loaded: Loaded, threat: dict[str, Any], is_curve: bool) -> Report | RobustnessCurve:
    names = loaded.split.class_names
    options = given(args, *_PASSED_ON) | threat
    options |= {"class_names": names, "verbose": not args.quiet}
    options["name"] = args.name or (Path(args.weights).name if args.weights else args.model)
    if args.flip_from:
        options["flip_from"] = list(map(Classes.or_numbers(names, loaded.classifier.nb_classes).index, args.flip_from))
    if args.eps:
        options["eps"] = sorted(set(args.eps)) if is_curve else args.eps[0]
    subject = loaded.classifier, loaded.x, None if isinstance(loaded.x, Photos) else loaded.split.y
    if not is_curve:
        return evaluate(*subject, **options)
    return robustness_curve(*subject, multiples=args.multiples, **options)


def _gate(args: Namespace, is_curve: bool) -> Gate | None:
    floors = {"robust": args.fail_under, "clean": args.fail_under_clean, "worst_class": args.fail_under_worst_class}
    if all(floor is None for floor in floors.values()) and not (args.baseline or args.max_drop):
        return None
    baseline = None
    if args.baseline:
        baseline = RobustnessCurve.load(args.baseline).reports[-1] if is_curve else Report.load(args.baseline)
    return Gate(**floors, baseline=baseline, **given(args, "max_drop", "accept"))


def _named(report: Report, args: Namespace, loaded: Loaded) -> Report:
    """With the files' own names, where the library saw only positions."""
    provenance = report.provenance | {"data": args.data, "model": " ".join(filter(None, [args.model, args.weights]))}
    provenance["preprocessing"] = "; then ".join(filter(None, [loaded.resizing, provenance["preprocessing"]]))
    ids = report.ids if loaded.split.ids is None else loaded.split.ids[report.ids.astype(int)]
    return replace(report, ids=ids, provenance=provenance)
