"""The flags that several commands share."""

import argparse

from art_geometry.cli.values import count, norm, number


def model_and_data(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("model").add_argument
    add("model", metavar="MODEL", help="timm:NAME, hf:NAME, torchvision:NAME, file.py:factory or module:factory")
    add("--weights", metavar="FILE", help="a state dict or a .safetensors file")
    add("--clip", nargs=2, type=number, metavar=("LOW", "HIGH"), help="the model's input range (images: 0 1)")
    add("--mean", nargs="+", type=number, help="subtracted from the inputs: one value, or one per channel")
    add("--std", nargs="+", type=number, help="divides the inputs, likewise")
    add(
        "--input-shape",
        nargs="+",
        type=count,
        metavar="N",
        help="one input's shape, like 3 224 224; photos are fitted to it",
    )
    add = command.add_argument_group("data").add_argument
    add(
        "--data",
        required=True,
        help="a folder of photos; an .npz, .npy, .pt or .csv file; mnist, fashion-mnist, cifar10 or svhn",
    )
    add("--data-root", default="data", metavar="DIR", help="where named data sets are kept (default data)")
    add("--points", type=count, metavar="N", help="use a random N points (default all)")
    add("--keys", nargs=2, metavar=("X", "Y"), help="the arrays of an .npz file, if their names are unusual")
    add("--labels", metavar="COLUMN|FILE", help="a CSV file's column of labels, or the .npy or .pt file of labels")
    add("--no-labels", action="store_true", help="test the model's own decisions")
    add("--ids", metavar="COLUMN", help="a CSV file's column that names the rows (default: line numbers)")
    add("--columns", nargs="+", metavar="COLUMN", help="the model's inputs, in its order (default: all the others)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="a CSV file's decimal mark: . (default) or ,")
    add("--layout", choices=("first", "last"), help="where the file's channels are, if the shape does not tell")
    add("--data-range", nargs=2, type=number, metavar=("LOW", "HIGH"), help="the file's black and white, if unclear")
    add("--classes", nargs="+", metavar="NAME", help="class names in the model's order (folders: alphabetical)")
    add("--class-map", metavar="FILE", help="JSON that gives folders or labels the name or index of a model's class")


def long_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("--norm", type=norm, default="inf", help="inf (default), 2 or another p")
    command.add_argument(
        "--mixed-precision", action=argparse.BooleanOptionalAction, help="always or never search or train in bfloat16"
    )
    resumable(command)


def threshold(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--threshold", type=number, metavar="P", help="the probability above which a binary model predicts class 1"
    )


def resumable(command: argparse.ArgumentParser) -> None:
    command.add_argument("--checkpoint", metavar="FILE", help="save progress here, and resume from it")
    command.add_argument("--force", action="store_true", help="replace output files that exist")
