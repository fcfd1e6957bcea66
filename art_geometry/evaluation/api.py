"""`evaluate` and `robustness_curve`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.adapter.arrays import check_inputs
from art_geometry.adapter.capabilities import require_gradient, require_independent_rows
from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.keywords import refuse_unknown
from art_geometry.adapter.network import Network, check_classifier, opened
from art_geometry.adapter.schema import Schema
from art_geometry.adapter.threats import check_room, non_negative, threat_model
from art_geometry.certificates.dense import read
from art_geometry.evaluation import allowances
from art_geometry.evaluation.distances import whole_curve
from art_geometry.evaluation.feed import DataOptions, Feed
from art_geometry.evaluation.in_parts import in_parts, require_shared
from art_geometry.evaluation.protocols import PROTOCOLS
from art_geometry.evaluation.radii import reports_by_radius
from art_geometry.evaluation.resuming import saved_batches
from art_geometry.evaluation.run import Options, Run
from art_geometry.evaluation.sources import Part
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constraints import Constraints
from art_geometry.reporting.curve import RobustnessCurve
from art_geometry.reporting.report import Report
from art_geometry.runtime import ranks
from art_geometry.runtime.arguments import require_choice
from art_geometry.runtime.files import PathLike
from art_geometry.runtime.randomness import seeded
from art_geometry.runtime.speedups import MixedPrecision, Workload

_PASSES_PER_POINT = 100  # the least that any protocol takes, roughly


def evaluate(
    classifier: PyTorchClassifier | nn.Module,
    x: Any,
    y: Any = None,
    *,
    eps: Any,
    norm: float | str = np.inf,
    protocol: str = "thorough",
    budget: int | None = None,
    certify: bool = False,
    time_limit: float = 10.0,
    mask: Any = None,
    constraints: Constraints | None = None,
    flip_from: Any = None,
    clip_values: Any = None,
    preprocessing: tuple[Any, Any] | None = None,
    keep_examples: bool | None = None,
    batch_size: int = 250,
    seed: int = 0,
    attacks: Sequence[EvasionAttack] = (),
    surrogate: PyTorchClassifier | None = None,
    checkpoint: PathLike | None = None,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
    outputs: str = "auto",
    threshold: float | None = None,
    mixed_precision: MixedPrecision = "auto",
    verbose: bool = True,
    **unknown: Any,
) -> Report:
    """Measure a classifier's clean and robust accuracy.

    A point is broken only once its example has been checked against the ball, the box and `classifier.predict`.

    Args:
        classifier: An ART classifier or an `nn.Module`, which is left as it was found.
        x: Test inputs as an array, a memory map, a tensor or a DataFrame. A `DataLoader` or a `Dataset` brings its
            labels along, and is read a few batches at a time.
        y: The true labels in any ART form, as class names, or as the name of a column. With no labels, the question is
            whether the model's own decisions can be flipped.
        eps: The ball's radius in raw input units: a number, an array per sample or per feature, or a dict or a Series
            by column name. Columns that it leaves out cannot change.
        norm: `np.inf`, "inf" or any number from 1.
        protocol: "fast" is our graded search, and "standard" is AutoAttack, for published figures. "thorough" is the
            first and then the second on its survivors. "transfer" runs only the surrogate's examples.
        budget: The passes per point for the graded search, which goes on until they are spent. None lets it stop when
            it no longer gains. Its first look, of about 30 passes, always runs.
        certify: Also prove a lower bound, for a small dense ReLU network in L-infinity. Proved points skip attacks.
        time_limit: With `certify`, the seconds that the solver may spend on one point.
        mask: Zero on the features that an attacker cannot change, or a list of the columns that it can.
        constraints: One-way, integer and one-hot columns, or a pixel grid, which every example obeys.
        flip_from: A class, or several, by name or index. Only their points are tested, such as the refused ones.
        clip_values: An `nn.Module`'s input range (low, high), or a dict of such pairs by column. None in a pair is no
            bound. It is needed unless the inputs lie in [0, 1], or are a DataFrame, which has no bounds by default.
        preprocessing: A (mean, std) by which to normalize an `nn.Module`'s inputs, after the attacker's change.
        keep_examples: Whether the report holds `x_adv`. By default it does, except for a loader or a data set.
        batch_size: Points attacked together. With `seed` it fixes the random draws; 250 is pyautoattack's default.
        seed: The attacks' seed. The global generators are left as they were.
        attacks: More untargeted ART attacks, run last. Their examples are projected into this threat model.
        surrogate: A classifier on which to craft PGD-40 examples, which are tried first.
        checkpoint: A file that is saved as the work goes on, and resumed from if it exists.
        name: The model's name in the report.
        class_names: One name per class.
        outputs: "logits", "log_probabilities" or "probabilities", where "auto" mistakes what the model returns.
        threshold: The probability of class 1 above which a binary model predicts it. None is 0.5.
        mixed_precision: "auto" runs our own gradient searches in bfloat16 where that is native, quicker and close to
            the plain gradient. True runs AutoAttack in it too. Verdicts are always in full precision.
        verbose: Show progress bars.
    """
    refuse_unknown(unknown, evaluate, "evaluate")
    options = Options(
        norm=norm,
        protocol=protocol,
        budget=budget,
        certify=certify,
        time_limit=time_limit,
        mask=mask,
        constraints=constraints,
        batch_size=batch_size,
        seed=seed,
        attacks=attacks,
        surrogate=surrogate,
        checkpoint=checkpoint,
        name=name,
        class_names=class_names,
        outputs=outputs,
        threshold=threshold,
        mixed_precision=mixed_precision,
        verbose=verbose,
    )
    data = DataOptions(
        clip_values=clip_values, preprocessing=preprocessing, flip_from=flip_from, keep_examples=keep_examples
    )
    return _at_radii(Feed(classifier, x, y, data), [eps], options, along_curve=False)[0]


def robustness_curve(
    classifier: PyTorchClassifier | nn.Module,
    x: Any,
    y: Any = None,
    *,
    eps: Any = None,
    multiples: Any = None,
    **options: Any,
) -> RobustnessCurve:
    """Robust accuracy at each radius in `eps`. It never increases, and costs little more than one radius.

    A point that survives a radius is not attacked at smaller ones, and an example counts at all larger ones.
    With no `eps`, each point's smallest change is found, which gives the whole curve; the protocol then checks it at
    five radii. With `multiples`, `eps` is an allowance per feature, and the curve runs over those multiples of it. One
    by column name has the multiples 0.25, 0.5, 1 and 2 by default. `options` are the keywords of `evaluate`.
    """
    refuse_unknown(options, list(evaluate.__kwdefaults__ or {}), "robustness_curve")
    data, given = split_keywords(options)
    if given.certify:
        raise ValueError("An exact proof is for one radius. Call evaluate(..., certify=True) at each.")
    feed = Feed(classifier, x, y, data)
    if eps is None:
        if multiples is not None or given.constraints is not None:
            raise ValueError("multiples and constraints need eps, the allowance of each feature.")
        return _whole_curve(feed, given)
    if multiples is None and not allowances.is_allowance(eps, x, y):
        return RobustnessCurve(_at_radii(feed, _ascending(eps, "eps"), given, along_curve=True))
    factors = _ascending(allowances.MULTIPLES if multiples is None else multiples, "multiples")
    reports = _at_radii(feed, [allowances.times(eps, factor) for factor in factors], given, along_curve=True)
    return RobustnessCurve(list(map(allowances.as_multiple, reports, factors, strict=True)))


def split_keywords(given: dict[str, Any]) -> tuple[DataOptions, Options]:
    """Some keywords of `evaluate`, and its defaults for the others."""
    keywords = (evaluate.__kwdefaults__ or {}) | given
    data = DataOptions(**{field.name: keywords.pop(field.name) for field in fields(DataOptions)})
    return data, Options(**keywords)


def _ascending(values: Any, name: str) -> list[float]:
    array = non_negative(values, name).astype(np.float64)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a list of numbers, got shape {array.shape}.")
    return np.unique(array).tolist()


def _at_radii(feed: Feed, radii: list[Any], options: Options, *, along_curve: bool) -> list[Report]:
    def measure(classifier: PyTorchClassifier, part: Part, options: Options) -> list[Report]:
        if feed.source.streamed:
            require_shared(part, eps=radii[-1], mask=options.mask)
        start = time.perf_counter()
        with _opened(classifier, part.x, part.y, radii, options) as (run, threats):
            return reports_by_radius(run, threats, start, along_curve=along_curve)

    return in_parts(feed, options, measure)


def _whole_curve(feed: Feed, options: Options) -> RobustnessCurve:
    lengths = []

    def measure(classifier: PyTorchClassifier, part: Part, options: Options) -> list[Report]:
        start = time.perf_counter()
        with _opened(classifier, part.x, part.y, None, options) as (run, (unit,)):
            reports, distances = whole_curve(run, unit, start)
        lengths.append(distances)
        return reports

    return RobustnessCurve(in_parts(feed, options, measure, whole=True), np.concatenate(lengths))


@contextmanager
def _opened(
    classifier: PyTorchClassifier, x: Any, labels: np.ndarray, radii: list[Any] | None, options: Options
) -> Iterator[tuple[Run, list[ThreatModel]]]:
    """The run, and the threat model of each radius; with no radii, that of radius 1."""
    options.check(classifier)
    require_choice("protocol", options.protocol, PROTOCOLS)
    PROTOCOLS[options.protocol].check(options)
    schema = Schema.of(x, options.constraints)
    x = check_inputs(classifier, x)
    workload = Workload(per_pass=min(len(x), options.batch_size), total=len(x) * _PASSES_PER_POINT, varied_sizes=True)
    with seeded(options.seed), ExitStack() as stack:
        network = stack.enter_context(opened(classifier, x, outputs=options.outputs, threshold=options.threshold))
        threats = [threat_model(network, x.shape, options.norm, eps, options.mask, schema) for eps in radii or [1.0]]
        schema.check(network, x)
        check_room(threats[-1], schema)
        require_independent_rows(network)
        surrogate = None if options.surrogate is None else _surrogate(options.surrogate, network, x, stack)
        decisions = Decisions(network, x)
        dense = read(network, decisions, threats[0].norm) if options.certify else None
        saved = saved_batches(options, network, decisions, x, labels, threats, dense, whole_curve=radii is None)
        stack.callback(saved.save)
        run = Run(
            options=options,
            network=network,
            model=network.for_search(workload, options.mixed_precision),
            surrogate=None if surrogate is None else surrogate.for_search(workload, options.mixed_precision),
            decisions=decisions,
            saved=saved,
            x=x,
            labels=labels,
            schema=schema,
            dense=dense,
            predicted=saved.predictions(lambda: ranks.from_first(decisions.predictions(x))),
        )
        yield run, threats


def _surrogate(classifier: PyTorchClassifier, network: Network, x: np.ndarray, stack: ExitStack) -> Network:
    check_classifier(classifier, "surrogate")
    check_inputs(classifier, x, "x, as the surrogate's input,")
    surrogate = stack.enter_context(opened(classifier, x))
    require_gradient(surrogate)
    if any(getattr(surrogate, key) != getattr(network, key) for key in ("nb_classes", "dtype", "device")):
        raise ValueError("surrogate must have the classifier's number of classes, float type and device.")
    return surrogate
