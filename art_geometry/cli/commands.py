"""What each command does."""

from __future__ import annotations

import ast
import json
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import nn

import art_geometry
from art_geometry.loading import data, models
from art_geometry.loading.pixels import as_model_inputs
from art_geometry.reporting.report import Report
from art_geometry.reporting.tables import Table
from art_geometry.runtime import ranks
from art_geometry.runtime.randomness import seeded


class Result(NamedTuple):
    """`save` writes the output files, once the result has been printed."""

    text: str
    content: Any
    failure: str = ""
    save: Callable[[], None] = lambda: None


def run(args: Namespace) -> int:
    command = {"demo": _demo, "evaluate": _evaluate, "train": _train, "reproduce": _reproduce}[args.command]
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
    _check_outputs(args, args.report, args.html)
    with seeded(args.seed):
        _, classifier, x, split = _load(args, "test", None)
    if split.class_names is not None and len(split.class_names) != classifier.nb_classes:
        raise ValueError(
            f"The data has {len(split.class_names)} classes and the model {classifier.nb_classes}. List all of the "
            "model's, in its order, with --classes."
        )
    shared = ("norm", "protocol", "seed", "batch_size", "checkpoint", "mixed_precision")
    options: dict[str, Any] = _given(args, *shared) | {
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


def _train(args: Namespace) -> Result:
    _check_outputs(args, args.out)
    make_trainer = _trainer(args)
    with seeded(args.seed):
        model, classifier, x, split = _load(args, "train", args.lr)
        trainer = make_trainer(classifier)
        options = _given(args, "batch_size", "checkpoint", "mixed_precision")
        trainer.fit(x, split.y, nb_epochs=args.epochs, verbose=not args.quiet, **options)
    keys = ("epoch", "loss", "penalty", "accuracy", "seconds")
    table = Table([key.capitalize() for key in keys], [[f"{row[key]:.4g}" for key in keys] for row in trainer.history])
    save = partial(models.save_weights, model, args.out, overwrite=args.force)
    return Result(
        f"{table.text()}\n\nWeights: {args.out}", {"weights": args.out, "history": trainer.history}, save=save
    )


def _reproduce(args: Namespace) -> Result:
    from art_geometry.recipes.reproduce import reproduce
    from art_geometry.recipes.runs import Options

    args.verbose = not args.quiet
    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    table = reproduce(args.experiment, options, args.rows, args.seed, args.data_set)
    return Result(table.text(), [dict(zip(table.header, row, strict=True)) for row in table.rows])


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _load(
    args: Namespace, split: str, learning_rate: float | None
) -> tuple[nn.Module, PyTorchClassifier, np.ndarray, data.Split]:
    for name in ("clip", "data_range"):
        if (bounds := getattr(args, name)) and bounds[0] >= bounds[1]:
            raise ValueError(f"--{name.replace('_', '-')} needs LOW under HIGH.")
    model = models.build(args.model)
    if args.weights:
        models.load_weights(model, args.weights)
    raw = data.read(
        args.data, split, root=args.data_root, points=args.points, seed=args.seed, keys=args.keys, classes=args.classes
    )
    x, clip = as_model_inputs(
        raw, input_shape=args.input_shape, layout=args.layout, data_range=args.data_range, clip=args.clip
    )
    classifier = models.wrap(
        model, x, clip=clip, learning_rate=learning_rate, mean=args.mean, std=args.std, device=args.device
    )
    return model, classifier, x, raw


def _trainer(args: Namespace) -> Callable[[PyTorchClassifier], art_geometry.Trainer]:
    if (args.eps is None) == (args.method in ("atrm", "pgd", "vat")):
        raise ValueError(f"--method {args.method} {'needs' if args.eps is None else 'takes no'} --eps.")
    threat = {"eps": args.eps, "norm": args.norm}
    trainers: dict[str, Callable[..., art_geometry.Trainer]] = {
        "isometry": art_geometry.PartialIsometryTrainer,
        "atrm": partial(art_geometry.ATRMTrainer, **threat),
        "pgd": partial(art_geometry.ATRMTrainer, metric="euclidean", max_iter=10, **threat),
        "jacobian": art_geometry.JacobianTrainer,
        "fisher": art_geometry.FisherInformationTrainer,
        "distillation": art_geometry.DistillationTrainer,
        "vat": partial(art_geometry.VATTrainer, eps=args.eps),
        "plain": art_geometry.Trainer,
    }
    return partial(trainers[args.method], **dict(map(_keyword, args.set)))


def _keyword(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise ValueError(f"--set takes KEY=VALUE, got {assignment!r}.")
    try:
        return key, ast.literal_eval(text.capitalize() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return key, text


def _check_outputs(args: Namespace, *outputs: str | None) -> None:
    """Before the work, so that none of it is lost."""
    paths = [Path(output).resolve() for output in outputs if output]
    inputs = (args.data, args.weights, args.model.rpartition(":")[0])
    read = {Path(name).resolve() for name in inputs if name}
    written = [*paths, *([Path(args.checkpoint).resolve()] if args.checkpoint else [])]
    if len(set(written) - read) < len(written):
        raise ValueError("Each output needs a file of its own, apart from the model, weights, data and checkpoint.")
    for path in paths:
        if path.is_dir() or (path.exists() and not args.force):
            raise FileExistsError(f"{path} exists. Choose another name, or pass --force to replace a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def _summary(report: Report) -> dict[str, Any]:
    names = ("name", "protocol", "eps", "clean_accuracy", "clean_interval", "robust_accuracy", "robust_interval")
    names += ("per_class", "attacks", "audit", "warnings", "seconds", "settings", "versions")  # type: ignore[assignment]
    extra = {"norm": "inf" if report.norm == np.inf else report.norm, "points": len(report.labels)}
    return {name: getattr(report, name) for name in names} | extra
