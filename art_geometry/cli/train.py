"""The train command. Whatever needs torch is imported late, so that --help does not wait for it."""

from __future__ import annotations

import argparse
import ast
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import art_geometry
from art_geometry.cli import flags
from art_geometry.cli.result import Result
from art_geometry.cli.values import count, number

if TYPE_CHECKING:
    from art.estimators.classification import PyTorchClassifier

METHODS = ("isometry", "atrm", "pgd", "jacobian", "fisher", "distillation", "vat", "plain")


def add_arguments(command: argparse.ArgumentParser) -> None:
    flags.model_and_data(command)
    add = command.add_argument
    add("--out", required=True, metavar="FILE", help="where to save the weights: .safetensors, or else a state dict")
    add("--method", choices=METHODS, default="isometry", help="default isometry; pgd takes 10 steps")
    add("--eps", type=number, help="the training radius of atrm, pgd and vat")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="the trainer's keywords, like probes=1")
    add("--epochs", type=count, default=5, help="default 5")
    add("--batch-size", type=count, default=64, help="default 64")
    add("--lr", type=number, default=1e-3, help="Adam's learning rate (default 0.001)")
    flags.long_run(command)


def run(args: Namespace) -> Result:
    from art_geometry.cli.inputs import check_outputs, given, load
    from art_geometry.loading import models
    from art_geometry.reporting.tables import Table
    from art_geometry.runtime.randomness import seeded

    check_outputs(args, args.out)
    make_trainer = _trainer(args)
    with seeded(args.seed):
        model, classifier, x, split = load(args, "train", args.lr)
        trainer = make_trainer(classifier)
        options = given(args, "batch_size", "checkpoint", "mixed_precision")
        trainer.fit(x, split.y, nb_epochs=args.epochs, verbose=not args.quiet, **options)
    keys = ("epoch", "loss", "penalty", "accuracy", "seconds")
    table = Table([key.capitalize() for key in keys], [[f"{row[key]:.4g}" for key in keys] for row in trainer.history])
    save = partial(models.save_weights, model, args.out, overwrite=args.force)
    return Result(
        f"{table.text()}\n\nWeights: {args.out}", {"weights": args.out, "history": trainer.history}, save=save
    )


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
