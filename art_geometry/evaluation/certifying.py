"""`certify`."""

import time
from contextlib import ExitStack
from dataclasses import astuple
from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.adapter.arrays import check_inputs
from art_geometry.adapter.capabilities import require_independent_rows
from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.keywords import refuse_unknown
from art_geometry.adapter.network import opened
from art_geometry.adapter.schema import is_named
from art_geometry.adapter.threats import non_negative, parse_norm
from art_geometry.certificates.sequential import SequentialTest
from art_geometry.certificates.smoothing import Smoothing, base_classifier, is_smoothed
from art_geometry.evaluation.api import evaluate, split_keywords
from art_geometry.evaluation.batchwise import batchwise
from art_geometry.evaluation.feed import Feed
from art_geometry.evaluation.resuming import model_identity
from art_geometry.evaluation.run import Options
from art_geometry.evaluation.saved_batches import Entry, SavedBatches
from art_geometry.reporting.certificates import Certificates, Verdict
from art_geometry.reporting.report import Outcome
from art_geometry.runtime import ranks
from art_geometry.runtime.checkpoints import Checkpoint
from art_geometry.runtime.randomness import seeded

_ALPHA, _MAX_DRAWS, _SMOOTHED_TOGETHER = 0.001, 300_000, 50
_SMOOTHING_CHECKPOINT_VERSION = 1
_FOR_BOTH = (
    *("flip_from", "clip_values", "preprocessing", "batch_size", "seed", "checkpoint"),
    *("name", "class_names", "outputs", "threshold", "verbose"),
)
_FOR_EXACT = ("mask", "constraints", "time_limit", "keep_examples")


def certify(
    classifier: PyTorchClassifier | nn.Module,
    x: Any,
    y: Any = None,
    *,
    eps: Any,
    norm: float | str | None = None,
    sigma: float | None = None,
    alpha: float | None = None,
    max_draws: int | None = None,
    **options: Any,
) -> Certificates:
    """Prove that no allowed change can make a point wrong. The share of such points is a lower bound on robustness.

    With `sigma`, or for ART's `PyTorchRandomizedSmoothing`, the proof is statistical, in L2, and about the smoothed
    classifier. Without, it is exact, in L-infinity, and for small dense ReLU networks.

    Args:
        classifier: As in `evaluate`, or one of ART's smoothed classifiers.
        x: As in `evaluate`.
        y: As in `evaluate`.
        eps: With `sigma`, an L2 radius in raw input units, or a list of them. Without, as in `evaluate`.
        norm: None is the method's own norm. Any other norm is refused.
        sigma: The standard deviation of the Gaussian noise, in raw input units. ART's classifier has its own.
        alpha: The chance, for each point, of a false smoothing certificate. None is 0.001, or ART's classifier's own.
        max_draws: The most noisy copies of one point, after which it is undecided. None is 300,000.
        options: `evaluate`'s `flip_from`, `clip_values`, `preprocessing`, `batch_size`, `seed`, `checkpoint`, `name`,
            `class_names`, `outputs`, `threshold` and `verbose`. Without `sigma`, also its `mask`, `constraints`,
            `time_limit` and `keep_examples`.
    """
    if is_smoothed(classifier):
        own = classifier.get_params()  # type: ignore[operator]
        if sigma not in (None, own["scale"]):
            raise ValueError(f"This smoothed classifier's scale is {own['scale']}, not {sigma}. Leave sigma out.")
        classifier, sigma, alpha = base_classifier(classifier), own["scale"], own["alpha"] if alpha is None else alpha

    if sigma is None:
        if alpha is not None or max_draws is not None:
            raise ValueError("alpha and max_draws are for smoothing. Pass sigma too.")
        refuse_unknown(options, (*_FOR_BOTH, *_FOR_EXACT), "certify")
        return _exactly(classifier, x, y, eps=eps, norm=np.inf if norm is None else norm, **options)

    refuse_unknown(options, _FOR_BOTH, "certify with sigma")
    if norm is not None and parse_norm(norm) != 2:
        raise ValueError(f"Smoothing certifies an L2 radius, not one in the norm {norm}. Pass norm=2.")
    if is_named(eps) or np.ndim(eps) > 1:
        raise ValueError("With sigma, eps is one L2 radius or a list of them, and cannot differ by feature.")
    radii = np.atleast_1d(non_negative(eps, "eps")).astype(np.float64)
    test = SequentialTest(
        radii, sigma, _ALPHA if alpha is None else alpha, _MAX_DRAWS if max_draws is None else max_draws
    )
    data, given = split_keywords({"batch_size": _SMOOTHED_TOGETHER} | options)
    return _by_smoothing(Feed(classifier, x, y, data), test, given, one_radius=np.ndim(eps) == 0)


def _exactly(classifier: PyTorchClassifier | nn.Module, x: Any, y: Any, **options: Any) -> Certificates:
    """The fast protocol may still break a point that the solver leaves undecided."""
    report = evaluate(classifier, x, y, certify=True, protocol="fast", **options)
    assert report.proved is not None
    wrong = np.isin(report.outcome, [Outcome.BROKEN.value, Outcome.MISCLASSIFIED.value])
    return Certificates(
        name=report.name,
        norm=report.norm,
        eps=report.eps,
        ids=report.ids,
        labels=report.labels,
        outcome=np.select(
            [report.proved, wrong], [Verdict.PROVED.value, Verdict.BROKEN.value], Verdict.UNDECIDED.value
        ),
        own_labels=report.own_labels,
        seconds=report.seconds,
        uniform_eps=report.settings["uniform_eps"],
        x_adv=report.x_adv,
    )


def _by_smoothing(feed: Feed, test: SequentialTest, options: Options, *, one_radius: bool) -> Certificates:
    start, reading = time.perf_counter(), {"outputs": options.outputs, "threshold": options.threshold}
    with seeded(options.seed), ExitStack() as stack:
        (part,) = feed.labelled(None, class_names=options.class_names, **reading)  # type: ignore[arg-type]
        classifier, x, labels = feed.classifier, check_inputs(feed.classifier, part.x), part.y
        options.check(classifier)
        network = stack.enter_context(opened(classifier, x, **reading))  # type: ignore[arg-type]
        require_independent_rows(network)
        decisions = Decisions(network, x)
        smoothing = Smoothing(network, decisions, test)
        identity = {
            "model": [*model_identity(network), network.outputs.kind, network.outputs.shift],
            "data set": [x, labels],
            "protocol": ["smoothing", _SMOOTHING_CHECKPOINT_VERSION, *astuple(test), options.seed],
        }
        checkpoint = None if options.checkpoint is None else Checkpoint(options.checkpoint, identity, lambda: identity)
        behaviour = None if decisions.random_model else decisions.sample_logits
        saved = SavedBatches(checkpoint, checkpoint.load() if checkpoint else None, behaviour)
        stack.callback(saved.save)

        def vote(rows: np.ndarray) -> Entry:
            return smoothing.run(x[rows], labels[rows], seed=[options.seed, int(rows[0])])._asdict()

        entries = batchwise(vote, np.arange(len(x)), options.batch_size, saved, "smoothing", options.verbose)

    proved, refuted, draws = (
        np.concatenate([entry[key] for entry in entries]) for key in ("proved", "refuted", "draws")
    )
    outcome = np.select([proved, refuted], [Verdict.PROVED.value, Verdict.REFUTED.value], Verdict.UNDECIDED.value)
    return Certificates(
        name=type(classifier.model).__name__ if options.name is None else str(options.name),
        norm=2.0,
        eps=float(test.radii[0]) if one_radius else test.radii,
        ids=np.array(part.ids),
        labels=np.array(labels, np.int64),
        outcome=outcome[:, 0] if one_radius else outcome,
        own_labels=feed.own_labels,
        seconds=ranks.from_first(time.perf_counter() - start),
        sigma=float(test.sigma),
        alpha=float(test.alpha),
        draws=draws,
    )
