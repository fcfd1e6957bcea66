"""The command line's grammar. It imports nothing heavy."""

import argparse

from art_geometry import __version__
from art_geometry.cli import flags, train
from art_geometry.cli.values import count, device, number, share

EXPERIMENTS = ("atrm-table1", "atrm-table2", "atrm-table3", "atrm-figure3", "iso-table1", "iso-table2", "iso-figure3")


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="art-geometry",
        description="Harden PyTorch classifiers, and measure their adversarial robustness.",
        epilog="Results go to stdout and progress to stderr. Exit codes: 0 done, 1 gate failed, 2 error.",
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose, add_arguments in (
        ("demo", "train three small models on digits and evaluate them, offline", _demo),
        ("evaluate", "measure a saved model's robust accuracy", _evaluate),
        ("certify", "prove L2 radii for a saved model, by randomized smoothing", _certify),
        ("train", "train a model with one of the methods", train.add_arguments),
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
    command.add_argument(
        "--html", metavar="FILE", help="where to save the last model's report (default: a temporary folder)"
    )
    command.add_argument("--force", action="store_true", help="replace that file if it exists")


def _evaluate(command: argparse.ArgumentParser) -> None:
    flags.model_and_data(command)
    add = command.add_argument_group("the attacker").add_argument
    add(
        "--eps",
        nargs="+",
        type=number,
        help="radius in the model's units, like 8/255; several give a curve, and none the whole curve",
    )
    add("--threat", metavar="FILE", help="JSON with a table's columns, eps, mask, clip_values and constraints")
    add("--multiples", nargs="+", type=number, metavar="N", help="a curve over these multiples of that file's eps")
    add("--grid", type=number, metavar="STEP", help="keep examples on a grid: 1/255 for 8-bit images")
    add("--flip-from", nargs="+", metavar="CLASS", help="test only the points of these classes")

    add = command.add_argument_group(
        "gate", "A check that fails, or a warning in the report, exits with 1."
    ).add_argument
    add("--fail-under", type=share, metavar="ACCURACY", help="the least robust accuracy, like 40%%")
    add("--fail-under-clean", type=share, metavar="ACCURACY", help="the least clean accuracy")
    add("--fail-under-worst-class", type=share, metavar="ACCURACY", help="the least robust accuracy of any class")
    add("--baseline", metavar="FILE", help="an earlier --report, below which accuracy must not fall")
    add("--max-drop", type=share, metavar="ACCURACY", help="the fall that is allowed (default 0)")
    add("--accept", nargs="+", metavar="TITLE", help="warnings that do not fail the gate, like 'Randomized model'")

    add = command.add_argument_group("output").add_argument
    add("--name", help="the model's name in the report")
    add("--report", metavar="FILE", help="save the full report as JSON")
    add("--keep-examples", action=argparse.BooleanOptionalAction, help="in that file (default: unless resized)")
    add("--html", metavar="FILE", help="save the report as one web page")
    add("--csv", metavar="FILE", help="save a row for each point, or of a curve, for each radius")
    add("--latex", metavar="FILE", help="save the figures as a LaTeX table")

    add = command.add_argument
    add("--protocol", help="thorough (default), standard for AutoAttack alone, or fast")
    add("--budget", type=count, metavar="PASSES", help="passes per point for the search (default: until it settles)")
    add("--certify", action="store_true", help="also prove a lower bound, for a small dense ReLU network")
    add("--time-limit", type=number, metavar="SECONDS", help="for the proof of one point (default 10)")
    flags.threshold(command)
    add("--batch-size", type=count, default=250, help="points attacked together (default 250)")
    flags.long_run(command)


def _certify(command: argparse.ArgumentParser) -> None:
    flags.model_and_data(command)
    add = command.add_argument_group(
        "smoothing", "For an exact proof in L-infinity, use evaluate --certify."
    ).add_argument
    add("--sigma", type=number, required=True, help="the noise's standard deviation, in the model's units")
    add("--eps", nargs="+", type=number, help="L2 radii (default: 0 to 2.5 sigma, in six steps)")
    add("--alpha", type=number, help="the chance that a point gets a false certificate (default 0.001)")
    add("--max-draws", type=count, metavar="N", help="the most noisy copies of one point (default 300000)")

    add = command.add_argument_group("output").add_argument
    add("--name", help="the model's name in the result")
    add("--report", metavar="FILE", help="save each point's outcome as JSON")
    add("--plot", metavar="FILE", help="save certified accuracy by radius as .png, .svg or .pdf")

    flags.threshold(command)
    command.add_argument("--batch-size", type=count, help="points tested and saved together (default 50)")
    flags.resumable(command)


def _reproduce(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("experiment", choices=EXPERIMENTS, metavar="EXPERIMENT", help=", ".join(EXPERIMENTS))
    add(
        "--schedule",
        choices=("small", "reduced", "full"),
        default="reduced",
        help="small takes minutes on a CPU, reduced (default) hours, and full needs a GPU",
    )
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
