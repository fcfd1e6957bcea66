"""What each command does."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

import art_geometry
from art_geometry.cli import train
from art_geometry.cli.inputs import check_outputs, given, load
from art_geometry.cli.result import Result
from art_geometry.reporting.report import Report
from art_geometry.runtime import ranks
from art_geometry.runtime.randomness import seeded


def run(args: Namespace) -> int:
    command = {"demo": _demo, "evaluate": _evaluate, "train": train.run, "reproduce": _reproduce}[args.command]
    with ranks.torchrun_group(ranks.start_device(args.device)):
        with redirect_stdout(sys.stderr):  # what a model's code or a download prints must not end up in the JSON
            result = command(args)
        if ranks.is_first():
            try:
                print(json.dumps(result.content, indent=1) if args.json else result.text, flush=True)
            finally:
                result.save()
            if result.failure:
                print(f"art-geometry: {result.failure}", file=sys.stderr)
    return int(bool(result.failure))


def _demo(args: Namespace) -> Result:
    from art_geometry.recipes.demo import demo

    reports = demo(seed=args.seed, device=args.device, epochs=args.epochs, points=args.points, verbose=not args.quiet)
    return Result(str(art_geometry.compare(reports)), [_summary(report) for report in reports])


def _evaluate(args: Namespace) -> Result:
    check_outputs(args, args.report, args.html)
    with seeded(args.seed):
        _, classifier, x, split = load(args, "test", None)
    if split.class_names is not None and len(split.class_names) != classifier.nb_classes:
        raise ValueError(
            f"The data has {len(split.class_names)} classes and the model {classifier.nb_classes}. List all of the "
            "model's, in its order, with --classes."
        )
    shared = ("norm", "protocol", "seed", "batch_size", "checkpoint", "mixed_precision")
    options: dict[str, Any] = given(args, *shared) | {
        "class_names": split.class_names,
        "verbose": not args.quiet,
    }
    options["name"] = Path(args.weights).name if args.weights else args.model
    result: Report | art_geometry.RobustnessCurve
    if len(args.eps) == 1:
        result = art_geometry.evaluate(classifier, x, split.y, eps=args.eps[0], **options)
        reports = [result]
    else:
        result = art_geometry.robustness_curve(classifier, x, split.y, eps=args.eps, **options)
        reports = result.reports

    def save() -> None:
        for path, write in ((args.report, result.save), (args.html, result.save_html)):
            if path:
                write(path, overwrite=args.force)

    worst = reports[-1].robust_accuracy
    failure = f"robust accuracy {worst:.2%} is under {args.fail_under:.2%}" if worst < (args.fail_under or 0) else ""
    summaries = [_summary(report) for report in reports]
    return Result(str(result), summaries[0] if len(args.eps) == 1 else summaries, failure, save)


def _reproduce(args: Namespace) -> Result:
    from art_geometry.recipes.reproduce import reproduce
    from art_geometry.recipes.runs import Options

    args.verbose = not args.quiet
    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    table = reproduce(args.experiment, options, args.rows, args.seed, args.data_set)
    return Result(table.text(), [dict(zip(table.header, row, strict=True)) for row in table.rows])


def _summary(report: Report) -> dict[str, Any]:
    names = ("name", "protocol", "eps", "clean_accuracy", "clean_interval", "robust_accuracy", "robust_interval")
    names += ("per_class", "attacks", "audit", "warnings", "seconds", "settings", "versions")  # type: ignore[assignment]
    extra = {"norm": "inf" if report.norm == np.inf else report.norm, "points": len(report.labels)}
    return {name: getattr(report, name) for name in names} | extra
