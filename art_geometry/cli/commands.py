"""What each command does."""

import json
import sys
import tempfile
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import fields
from functools import partial
from pathlib import Path

import art_geometry
from art_geometry.cli import certify, evaluate, train
from art_geometry.cli.inputs import check_writable
from art_geometry.cli.result import Result, summary
from art_geometry.reporting.tables import printable
from art_geometry.runtime import ranks
lazy from art_geometry.recipes.demo import demo
lazy from art_geometry.recipes.reproduce import reproduce
lazy from art_geometry.recipes.runs import Options


def run(args: Namespace) -> int:
    commands = {
        "demo": _demo,
        "evaluate": evaluate.run,
        "certify": certify.run,
        "train": train.run,
        "reproduce": _reproduce,
    }
    with ranks.torchrun_group(ranks.start_device(args.device)):
        # What a model's code or a download prints must not end up in the JSON.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"art-geometry: warning: {message}")  # type: ignore[assignment]
            result = commands[args.command](args)
        if ranks.is_first():
            try:
                print(json.dumps(result.content, indent=1) if args.json else result.text, flush=True)
            finally:
                result.save()
            if result.failure:
                print(f"art-geometry: {printable(result.failure)}", file=sys.stderr)
    return int(bool(result.failure))


def _demo(args: Namespace) -> Result:

    page = Path(args.html or Path(tempfile.mkdtemp(prefix="art-geometry-"), "demo.html")).resolve()
    check_writable(page, replace=args.force)
    reports = demo(seed=args.seed, device=args.device, epochs=args.epochs, points=args.points, verbose=not args.quiet)
    text = f"{art_geometry.compare(reports)}\n\nOpen the last model's report in a browser: {page.as_uri()}"
    save = partial(reports[-1].save_html, page, overwrite=args.force)
    return Result(text, [summary(report) for report in reports], save=save)


def _reproduce(args: Namespace) -> Result:

    args.verbose = not args.quiet
    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    table = reproduce(args.experiment, options, args.rows, args.seed, args.data_set)
    return Result(table.text(), [dict(zip(table.header, row, strict=True)) for row in table.rows])
