"""The train command. Whatever needs torch is imported lazily, so that --help does not wait for it."""

import argparse
import ast
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

lazy from art.estimators.classification import PyTorchClassifier

import art_geometry
from art_geometry.cli import flags
from art_geometry.cli.result import Result
from art_geometry.cli.values import count, number
lazy from art_geometry.adapter.schema import Schema
lazy from art_geometry.cli.inputs import check_outputs, given, load
lazy from art_geometry.loading.weights import save_weights
lazy from art_geometry.reporting.tables import Table
lazy from art_geometry.runtime.randomness import seeded

METHODS = ("isometry", "atrm", "pgd", "trades", "jacobian", "fisher", "distillation", "vat", "plain")
_ANY_NORM = ("atrm", "pgd", "trades")


def add_arguments(command: argparse.ArgumentParser) -> None:
    flags.model_and_data(command)
    add = command.add_argument
    add("--out", required=True, metavar="FILE", help="where to save the weights: .safetensors, or else a state dict")
    add("--method", choices=METHODS, default="isometry", help="default isometry; pgd takes 10 steps")
    add("--eps", type=number, help="the training radius: needed by atrm, pgd, trades and vat, optional for isometry")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="the trainer's keywords, like probes=1")
    add("--epochs", type=count, default=5, help="default 5")
    add("--batch-size", type=count, default=64, help="default 64")
    add("--lr", type=number, default=1e-3, help="Adam's learning rate (default 0.001)")
    add("--average", type=number, metavar="DECAY", help="save a running average of the weights, like 0.995")
    add("--clip-norm", type=number, metavar="LENGTH", help="shorten longer gradients to this length")
    flags.long_run(command)
    command.set_defaults(norm=None)  # so that a method which cannot use --norm can tell that it was given


def run(args: Namespace) -> Result:

    check_outputs(args, args.out)
    make_trainer = _trainer(args)
    with seeded(args.seed):
        model, classifier, x, split = load(args, "train", args.lr)
        trainer = make_trainer(classifier)
        options = given(args, "batch_size", "checkpoint", "mixed_precision", "average", "clip_norm")
        trainer.fit(x, split.y, nb_epochs=args.epochs, verbose=not args.quiet, **options)
    keys = ("epoch", "loss", "penalty", "accuracy", "clean_accuracy", "robust_accuracy", "seconds")
    rows = [[f"{record[key]:.4g}" if key in record else "" for key in keys] for record in trainer.history]
    table = Table([key.replace("_", " ").capitalize() for key in keys], rows)
    save = partial(save_weights, model, args.out, columns=Schema.of(split.x).names, overwrite=args.force)
    note = (
        "Clean and robust accuracy are from a short search on a few training points; use evaluate to judge the model."
    )
    return Result(
        f"{table.text()}\n\n{note}\nWeights: {args.out}", {"weights": args.out, "history": trainer.history}, save=save
    )


def _trainer(args: Namespace) -> Callable[[PyTorchClassifier], art_geometry.Trainer]:
    trainers: dict[str, Callable[..., art_geometry.Trainer]] = {
        "isometry": art_geometry.PartialIsometryTrainer,
        "atrm": art_geometry.ATRMTrainer,
        "pgd": partial(art_geometry.ATRMTrainer, metric="euclidean", max_iter=10),
        "trades": art_geometry.TRADESTrainer,
        "jacobian": art_geometry.JacobianTrainer,
        "fisher": art_geometry.FisherInformationTrainer,
        "distillation": art_geometry.DistillationTrainer,
        "vat": art_geometry.VATTrainer,
        "plain": art_geometry.Trainer,
    }
    return partial(trainers[args.method], **_threat(args.method, args.eps, args.norm) | dict(map(_keyword, args.set)))


def _threat(method: str, eps: float | None, norm: float | None) -> dict[str, Any]:
    """The trainer's keywords for --eps and --norm. Neither is ever ignored."""
    if eps is None:
        if method in (*_ANY_NORM, "vat"):
            raise ValueError(f"--method {method} needs --eps.")
        if norm is not None:
            raise ValueError(f"--method {method} takes no --norm{' without --eps' * (method == 'isometry')}.")
        return {}
    if method in _ANY_NORM:
        return {"eps": eps} if norm is None else {"eps": eps, "norm": norm}
    if method not in ("isometry", "vat"):
        raise ValueError(f"--method {method} takes no --eps.")
    # The default method must not take a radius meant for the default norm as an L2 length.
    if norm != 2 and (norm is not None or method == "isometry"):
        raise ValueError(f"--method {method} takes an L2 radius: pass --norm 2, or use --method atrm for another norm.")
    return {"eps": eps}


def _keyword(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise ValueError(f"--set takes KEY=VALUE, got {assignment!r}.")
    try:
        return key, ast.literal_eval(text.capitalize() if text in ("true", "false", "none") else text)
    except ValueError, SyntaxError:
        return key, text
