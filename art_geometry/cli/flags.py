"""The flags that several commands share."""

from __future__ import annotations

import argparse

from art_geometry.cli.values import count, norm, number


def model_and_data(command: argparse.ArgumentParser) -> None:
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


def long_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("--norm", type=norm, default="inf", help="inf (default), 2 or another p")
    command.add_argument("--checkpoint", metavar="FILE", help="save progress here, and resume from it")
    command.add_argument(
        "--mixed-precision", action=argparse.BooleanOptionalAction, help="always or never search or train in bfloat16"
    )
    command.add_argument("--force", action="store_true", help="replace output files that exist")
