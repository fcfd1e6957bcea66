"""The command line's grammar. It imports nothing heavy."""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

from art_geometry import __version__

METHODS = ("isometry", "atrm", "pgd", "jacobian", "fisher", "distillation", "vat", "plain")
EXPERIMENTS = ("atrm-table1", "atrm-table2", "atrm-table3", "atrm-figure3", "iso-table1", "iso-table2", "iso-figure3")


def number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0.03 or 8/255") from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def share(text: str) -> float:
    value = float(Fraction(text[:-1]) / 100) if text.endswith("%") else number(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an accuracy such as 0.4 or 40%")
    return value


def norm(text: str) -> float:
    return float(text.lower().removeprefix("l"))


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu, cuda or cuda:N")
    return text


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="art-geometry",
        description="Harden PyTorch classifiers, and measure their adversarial robustness.",
        epilog="Results go to stdout and progress to stderr. Exit codes: 0 done, 1 below --fail-under, 2 error.",
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose, add_arguments in (
        ("demo", "train three small models on digits and evaluate them, offline", _demo),
        ("evaluate", "measure a saved model's robust accuracy", _evaluate),
        ("train", "train a model with one of the methods", _train),
        ("reproduce", "rerun a table or a figure of either paper", _reproduce),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose[0].upper() + purpose[1:] + ".")
        add_arguments(command)
        add = command.add_argument_group("general").add_argument
        add("--device", type=device, default="auto", help="auto (default), cpu, cuda or cuda:N")
        several = {"nargs": "+", "default": [0]} if name == "reproduce" else {"default": 0}
        add(
            "--seed",
            type=int,
            help="random seed (default 0)" + "; several give a mean" * (name == "reproduce"),
            **several,
        )  # type: ignore[arg-type]
        add("--json", action="store_true", help="print the result as JSON")
        add("--quiet", action="store_true", help="show no progress")
        add("--traceback", action="store_true", help="show where an error came from")
    return root


def _demo(command: argparse.ArgumentParser) -> None:
    command.add_argument("--epochs", type=count, default=50, help="training epochs (default 50)")
    command.add_argument("--points", type=count, default=300, help="test images (default 300)")


def _model_and_data(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("model").add_argument
    add("model", metavar="MODEL", help="module:factory or file.py:factory, which returns a torch.nn.Module")
    add("--weights", metavar="FILE", help="a state dict or a .safetensors file")
    add("--clip", nargs=2, type=number, metavar=("LOW", "HIGH"), help="the model's input range (images: 0 1)")
    add("--mean", nargs="+", type=number, default=[0], help="subtracted from the inputs: one value, or one per channel")
    add("--std", nargs="+", type=number, default=[1], help="divides the inputs, likewise")
    add("--input-shape", nargs="+", type=count, metavar="N", help="one input's shape (images: channels first)")
    add = command.add_argument_group("data").add_argument
    add(
        "--data",
        required=True,
        help="an .npz file, a folder per class of images, mnist, fashion-mnist, cifar10 or svhn",
    )
    add("--data-root", default="data", metavar="DIR", help="where named data sets are kept (default data)")
    add("--points", type=count, metavar="N", help="use a random N points (default all)")
    add("--keys", nargs=2, metavar=("X", "Y"), help="the arrays of an .npz file, if their names are unusual")
    add("--layout", choices=("first", "last"), help="where the file's channels are, if the shape does not tell")
    add("--data-range", nargs=2, type=number, metavar=("LOW", "HIGH"), help="the file's black and white, if unclear")
    add("--classes", nargs="+", metavar="NAME", help="class names in the model's order (folders: alphabetical)")


def _long_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("--norm", type=norm, default="inf", help="inf (default), 2 or another p")
    command.add_argument("--checkpoint", metavar="FILE", help="save progress here, and resume from it")
    command.add_argument(
        "--mixed-precision", action=argparse.BooleanOptionalAction, help="always or never search or train in bfloat16"
    )
    command.add_argument("--force", action="store_true", help="replace output files that exist")


def _evaluate(command: argparse.ArgumentParser) -> None:
    _model_and_data(command)
    add = command.add_argument
    add(
        "--eps",
        required=True,
        nargs="+",
        type=number,
        help="radius in the model's units, like 8/255; several give a curve",
    )
    add("--protocol", default="standard", help="standard AutoAttack (default), or fast")
    add("--fail-under", type=share, metavar="ACCURACY", help="exit with 1 if robust accuracy is below this, like 40%%")
    add("--report", metavar="FILE", help="save the full report as JSON")
    add("--html", metavar="FILE", help="save the report as one web page")
    add("--batch-size", type=count, default=250, help="points attacked together (default 250)")
    _long_run(command)


def _train(command: argparse.ArgumentParser) -> None:
    _model_and_data(command)
    add = command.add_argument
    add("--out", required=True, metavar="FILE", help="where to save the weights: .safetensors, or else a state dict")
    add("--method", choices=METHODS, default="isometry", help="default isometry; pgd takes 10 steps")
    add("--eps", type=number, help="the training radius of atrm, pgd and vat")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="the trainer's keywords, like probes=1")
    add("--epochs", type=count, default=5, help="default 5")
    add("--batch-size", type=count, default=64, help="default 64")
    add("--lr", type=number, default=1e-3, help="Adam's learning rate (default 0.001)")
    _long_run(command)


def _reproduce(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("experiment", choices=EXPERIMENTS, metavar="EXPERIMENT", help=", ".join(EXPERIMENTS))
    add("--schedule", choices=("reduced", "full"), default="reduced", help="reduced (default) suits a CPU")
    add(
        "--out",
        default="results",
        metavar="DIR",
        help="work in it resumes, and its tables are rebuilt (default results)",
    )
    add(
        "--rows", nargs="*", metavar="ROW", help="run only these rows, like base iso; with none, only rebuild the table"
    )
    add("--data", help="an .npz file or an image folder with train and test splits, in place of the download")
    add("--data-set", choices=("mnist", "cifar10", "svhn"), help="for atrm-figure3: only this data set")
    add("--data-root", default="data", metavar="DIR", help="where downloads are kept (default data)")
    add("--epochs", type=count, help="override the schedule's epochs")
    add("--train-points", type=count, metavar="N", help="override the number of training images")
    add("--test-points", type=count, metavar="N", help="override the number of attacked images")
    add("--no-pretrained", dest="pretrained", action="store_false", help="start DenseNet-121 from random weights")
    add("--mixed-precision", action="store_true", help="train in bfloat16")
