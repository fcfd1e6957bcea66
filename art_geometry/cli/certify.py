"""The certify command."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from art_geometry.cli.inputs import check_outputs, given, load_lazily
from art_geometry.cli.result import Result
from art_geometry.evaluation.certifying import certify
from art_geometry.loading.photos import Photos
from art_geometry.runtime.files import atomic_writer
from art_geometry.runtime.randomness import seeded

_PASSED_ON = ("sigma", "alpha", "max_draws", "threshold", "seed", "batch_size", "checkpoint")
_PLOT_FORMATS = (".png", ".svg", ".pdf")
_RADII_IN_SIGMAS = (0, 0.5, 1, 1.5, 2, 2.5)


def run(args: Namespace) -> Result:
    check_outputs(args, args.report, args.plot)
    if args.plot and Path(args.plot).suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"--plot must end in one of {', '.join(_PLOT_FORMATS)}.")
    with seeded(args.seed):
        loaded = load_lazily(args, "test")

    radii = sorted(set(args.eps or (multiple * args.sigma for multiple in _RADII_IN_SIGMAS)))
    result = certify(
        loaded.classifier,
        loaded.x,
        None if isinstance(loaded.x, Photos) else loaded.split.y,
        eps=radii,
        name=args.name or (Path(args.weights).name if args.weights else args.model),
        verbose=not args.quiet,
        **given(args, *_PASSED_ON),
    )
    if loaded.split.ids is not None:
        result = replace(result, ids=loaded.split.ids)

    def save() -> None:
        if args.report:
            result.save(args.report, overwrite=args.force)
        if args.plot:
            with atomic_writer(args.plot, overwrite=args.force) as file:
                result.plot().savefig(file, format=Path(args.plot).suffix[1:].lower(), dpi=150)

    summary = {key: getattr(result, key) for key in ("name", "statement", "sigma", "alpha", "norm", "seconds")}
    summary |= {"points": len(result.labels), "eps": radii, "certified_accuracy": result.certified_accuracy.tolist()}
    return Result(str(result), summary, save=save)
