"""`evaluate` and `robustness_curve`."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.arrays import check_inputs, check_labels, class_indices
from art_geometry.adapter.capabilities import require_gradient, require_independent_rows
from art_geometry.adapter.network import Network, check_classifier
from art_geometry.adapter.options import refuse_unknown, require_choice, require_integer
from art_geometry.adapter.threats import non_negative, parse_norm, threat_model
from art_geometry.attacks.foreign import check_attack
from art_geometry.evaluation.curve import RobustnessCurve
from art_geometry.evaluation.diagnosis import diagnose
from art_geometry.evaluation.journal import Journal
from art_geometry.evaluation.judge import Judge
from art_geometry.evaluation.ledger import Ledger, Setting
from art_geometry.evaluation.protocols import PROTOCOLS, Plan
from art_geometry.evaluation.report import Report
from art_geometry.evaluation.summary import summarize
from art_geometry.evaluation.sweep import sweep
from art_geometry.geometry import ThreatModel
from art_geometry.runtime import ranks
from art_geometry.runtime.checkpoints import Checkpoint, architecture
from art_geometry.runtime.files import PathLike
from art_geometry.runtime.modes import frozen, seeded


def evaluate(
    classifier: PyTorchClassifier,
    x: Any,
    y: Any,
    *,
    eps: float | np.ndarray,
    norm: float | str = np.inf,
    protocol: str = "standard",
    mask: np.ndarray | None = None,
    batch_size: int = 250,
    seed: int = 0,
    attacks: Sequence[EvasionAttack] = (),
    surrogate: PyTorchClassifier | None = None,
    checkpoint: PathLike | None = None,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
    outputs: str = "auto",
    threshold: float | None = None,
    mixed_precision: bool = False,
    verbose: bool = True,
    **unknown: Any,
) -> Report:
    """Measure a classifier's clean and robust accuracy.

    A point is broken only once its example has been checked against the ball, the box and `classifier.predict`.

    Args:
        classifier: The classifier, which is left as it was found.
        x: Test inputs as an array, a memory map or a tensor.
        y: Their true labels, in any ART form.
        eps: The ball's radius in raw input units: a number, or an array per sample or per feature.
        norm: `np.inf`, "inf" or any number from 1. The fast protocol takes infinity and 2.
        protocol: "standard" is AutoAttack. "fast" is a margin search that audits itself, and widens to the standard
            ensemble if it must. "transfer" runs only the surrogate's examples.
        mask: Zero on the features that an attacker cannot change.
        batch_size: Points attacked together. With `seed` it fixes the random draws; 250 is pyautoattack's default.
        seed: The attacks' seed. The global generators are left as they were.
        attacks: More untargeted ART attacks, run last. Their examples are projected into this threat model.
        surrogate: A classifier on which to craft PGD-40 examples, which are tried first.
        checkpoint: A file that is saved as the work goes on, and resumed from if it exists.
        name: The model's name in the report.
        class_names: One name per class.
        outputs: "logits", "log_probabilities" or "probabilities", where "auto" mistakes what the model returns.
        threshold: The probability of class 1 above which a binary model predicts it. None is 0.5.
        mixed_precision: Search in bfloat16. Verdicts stay in full precision, but the search is slightly coarser.
        verbose: Show progress bars.
    """
    given = locals()
    refuse_unknown(unknown, evaluate, "evaluate")
    request = _Request(**{field.name: given[field.name] for field in fields(_Request)})
    start = time.perf_counter()
    with request.opened(classifier, x, y, [eps]) as (setting, plan, (threat,)):
        ledger = Ledger(setting, threat)
        audit = plan.run(ledger)
        doubts = diagnose(ledger, protocol)
        return summarize(ledger, plan, audit, doubts, time.perf_counter() - start, name, class_names)


def robustness_curve(
    classifier: PyTorchClassifier, x: Any, y: Any, *, eps: Sequence[float] | np.ndarray, **options: Any
) -> RobustnessCurve:
    """Robust accuracy at each radius in `eps`. It never increases, and costs little more than one radius.

    A point that survives a radius is not attacked at smaller ones, and an example counts at all larger ones.
    `options` are the keywords of `evaluate`.
    """
    names = [field.name for field in fields(_Request)]
    refuse_unknown(options, names, "robustness_curve")
    radii = non_negative(eps, "eps").astype(np.float64)
    if radii.ndim != 1:
        raise ValueError(f"eps must be a list of radii, got shape {radii.shape}.")
    request = _Request(**{name: options[name] for name in names if name in options})
    with request.opened(classifier, x, y, np.unique(radii).tolist()) as (setting, plan, threats):
        return RobustnessCurve(sweep(setting, plan, threats, request.name, request.class_names))


@dataclass(frozen=True)
class _Request:
    norm: Any = np.inf
    protocol: str = "standard"
    mask: Any = None
    batch_size: int = 250
    seed: int = 0
    attacks: Sequence[EvasionAttack] = ()
    surrogate: PyTorchClassifier | None = None
    checkpoint: PathLike | None = None
    name: str | None = None
    class_names: Sequence[str] | None = None
    outputs: str = "auto"
    threshold: float | None = None
    mixed_precision: bool = False
    verbose: bool = True

    @contextmanager
    def opened(
        self, classifier: PyTorchClassifier, x: Any, y: Any, radii: list[Any]
    ) -> Iterator[tuple[Setting, Plan, list[ThreatModel]]]:
        self._check(classifier)
        x = check_inputs(classifier, x)
        labels = class_indices(check_labels(classifier, y, len(x)))
        with seeded(self.seed), frozen(classifier._model):
            network = Network(
                classifier, x, outputs=self.outputs, threshold=self.threshold, mixed_precision=self.mixed_precision
            )
            require_independent_rows(network)
            threats = [threat_model(network, x.shape, self.norm, eps, self.mask) for eps in radii]
            plan = Plan(self.protocol, list(self.attacks or ()), self._surrogate(network, x))
            journal = Journal(self._checkpoint(network, x, labels, threats))
            judge = Judge(network, x)
            predicted = ranks.from_first(judge.predictions(x))
            setting = Setting(network, judge, journal, x, labels, predicted, self.batch_size, self.seed, self.verbose)
            try:
                yield setting, plan, threats
            finally:
                journal.save()

    def _check(self, classifier: PyTorchClassifier) -> None:
        check_classifier(classifier)
        require_choice("protocol", self.protocol, PROTOCOLS)
        require_integer("batch_size", self.batch_size)
        require_integer("seed", self.seed, 0)
        if parse_norm(self.norm) not in (2, np.inf) and self.protocol == "fast":
            raise ValueError(f"protocol='fast' takes norm 2 or np.inf; use protocol='standard' for norm={self.norm}.")
        if self.protocol == "transfer" and self.surrogate is None:
            raise ValueError("protocol='transfer' needs surrogate=.")
        if not isinstance(self.attacks, list | tuple | None):
            raise TypeError("attacks must be a list of ART attacks.")
        for attack in self.attacks or ():
            check_attack(attack, "Each of attacks")
        if self.class_names is not None and len(self.class_names) != classifier.nb_classes:
            raise ValueError(f"class_names has {len(self.class_names)} names for {classifier.nb_classes} classes.")

    def _surrogate(self, network: Network, x: np.ndarray) -> Network | None:
        if self.surrogate is None:
            return None
        check_classifier(self.surrogate, "surrogate")
        check_inputs(self.surrogate, x, "x, as the surrogate's input,")
        surrogate = Network(self.surrogate, x)
        require_gradient(surrogate)
        if any(getattr(surrogate, key) != getattr(network, key) for key in ("nb_classes", "dtype", "device")):
            raise ValueError("surrogate must have the classifier's number of classes, float type and device.")
        return surrogate

    def _checkpoint(
        self, network: Network, x: np.ndarray, labels: np.ndarray, threats: list[ThreatModel]
    ) -> Checkpoint | None:
        if self.checkpoint is None:
            return None
        surrogate = None if self.surrogate is None else dict(self.surrogate.model.state_dict())
        identity = {
            "model": [architecture(network.model), dict(network.model.state_dict()), *network.behaviour(x)],
            "data set": [x, labels],
            "threat model": [[threat.norm, threat.radius, threat.box] for threat in threats],
            "protocol": [self.protocol, self.seed, self.mixed_precision, list(self.attacks or ()), surrogate],
        }
        return Checkpoint(self.checkpoint, identity)
