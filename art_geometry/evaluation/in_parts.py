"""Evaluates the data part by part, and adds what only the whole can tell."""

import gc
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from art.estimators.classification import PyTorchClassifier
from art.preprocessing.standardisation_mean_std import StandardisationMeanStd, StandardisationMeanStdPyTorch

from art_geometry.adapter.threats import per_feature
from art_geometry.evaluation.feed import Feed
from art_geometry.evaluation.merging import merged
from art_geometry.evaluation.run import Options
from art_geometry.evaluation.sources import Part
from art_geometry.reporting.caveats import Caveat, Doubt
from art_geometry.reporting.report import Report
from art_geometry.runtime.arguments import require_integer
from art_geometry.runtime.checkpoints import digest
from art_geometry.runtime.randomness import seeded

_MISMATCH_ACCURACY = 0.1

# The reports of one part, one for each radius.
type Measure = Callable[[PyTorchClassifier, Part, Options], list[Report]]


def in_parts(feed: Feed, options: Options, measure: Measure, *, whole: bool = False) -> list[Report]:
    """With `whole`, even a loader's data is measured as one part."""
    require_integer("batch_size", options.batch_size)
    require_integer("seed", options.seed, minimum=0)
    keep = not feed.source.streamed if feed.data.keep_examples is None else feed.data.keep_examples
    parts = feed.labelled(
        None if whole else options.batch_size,
        class_names=options.class_names,
        outputs=options.outputs,
        threshold=options.threshold,
    )
    total: list[Report] = []
    with seeded(options.seed):  # a loader draws from torch's generator
        for part in parts:
            done = len(total[0].labels) if total else 0
            own = replace(options, class_names=feed.class_names)
            if done and options.checkpoint is not None:
                own = replace(own, checkpoint=f"{options.checkpoint}.from-{done}")
            reports = [
                replace(report, ids=np.array(part.ids), x_adv=report.x_adv if keep else None)
                for report in measure(feed.classifier, part, own)
            ]
            if feed.source.streamed:
                reports = [_placed(report, done) for report in reports]
            total = list(map(merged, total, reports, strict=True)) if total else reports
            del part  # before the next one is read
            if done:
                gc.collect()  # a run's objects refer to each other, and would pile up with their arrays
    provenance = _provenance(feed)
    limits = {"own_labels": feed.own_labels, "flip_from": feed.flip_from}
    return [
        replace(report, provenance=dict(provenance), threat=report.threat | limits, warnings=_warnings(report, feed))
        for report in total
    ]


def require_shared(part: Part, **arrays: object) -> None:
    """A loader's points come part by part, so no array can have a row for each."""
    for name, value in arrays.items():
        if value is not None:
            per_feature(value, f"With a loader, {name}", (1, *part.x.shape[1:]))


def _placed(report: Report, done: int) -> Report:
    """A warning counts the points of its own part."""
    where = f"(Seen among points {done} to {done + len(report.labels) - 1}.)"
    return replace(report, warnings=[Caveat(warning.kind, f"{warning.detail} {where}") for warning in report.warnings])


def _warnings(report: Report, feed: Feed) -> list[Caveat]:
    """One part can be all of one class, or miss that the model has no other answer."""
    decided = feed.decided | set(report.predicted.tolist())
    constant = len(decided) == 1 and min(decided) >= 0
    warnings = [warning for warning in report.warnings if constant or warning.kind is not Doubt.CONSTANT_PREDICTOR]
    kinds = {warning.kind for warning in warnings}
    return [*(found for found in _about_the_whole(report, feed, constant) if found.kind not in kinds), *warnings]


def _about_the_whole(report: Report, feed: Feed, constant: bool) -> Iterator[Caveat]:
    never_flips = feed.decided and len(report.labels) > 1 and report.robust.all()
    if constant and (len(report.per_class) > 1 or never_flips):
        yield Caveat(
            Doubt.CONSTANT_PREDICTOR,
            f"the model gives class {report.predicted[0]} to every point, so the figure says little about it. Check "
            "that the weights were loaded, and that the data holds points of other classes.",
        )
    classes, highest = len(report.class_names), int(report.labels.max())
    if report.clean_accuracy < _MISMATCH_ACCURACY and 2 * highest < classes - 2 and feed.flip_from is None:
        yield Caveat(
            Doubt.LABELS_MISMATCH,
            f"the labels stop at {highest}, the model has {classes} classes, and it is right on "
            f"{report.clean_accuracy:.0%}. The labels probably number folders, not the model's classes. Map them: in "
            "Python with the data set's target_transform, or on the command line with --class-map.",
        )


def _provenance(feed: Feed) -> dict[str, str]:
    steps = [] if feed.source.transform is None else [re.sub(r"\s+", " ", repr(feed.source.transform))]
    for step in feed.classifier.preprocessing_operations:
        if not isinstance(step, StandardisationMeanStd | StandardisationMeanStdPyTorch):
            steps.append(type(step).__name__)
        elif np.any(step.mean) or np.any(step.std != 1):
            mean, std = (np.array2string(np.ravel(v), precision=4, threshold=8) for v in (step.mean, step.std))
            steps.append(f"normalization by mean {mean} and deviation {std}")
    return {
        "date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "data": feed.source.description,
        "inputs_hash": feed.inputs_hash.hexdigest(),
        "weights_hash": digest(dict(feed.classifier.model.state_dict())),
        "preprocessing": "; then ".join(steps),
    }
