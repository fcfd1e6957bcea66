"""What stays the same across the radii of one evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.art_attacks import check_attack
from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.network import Network, check_classifier
from art_geometry.adapter.schema import Schema
from art_geometry.certificates.dense import DenseNetwork
from art_geometry.evaluation.saved_batches import SavedBatches
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime.arguments import require_choice, require_integer, require_number
from art_geometry.runtime.files import PathLike
from art_geometry.runtime.speedups import MixedPrecision
from art_geometry.search.model import SearchModel


@dataclass(frozen=True)
class Options:
    """The keywords of `evaluate`, which describes them and holds their defaults."""

    norm: Any
    protocol: str
    budget: int | None
    certify: bool
    time_limit: float
    mask: Any
    constraints: Constraints | None
    batch_size: int
    seed: int
    attacks: Sequence[EvasionAttack]
    surrogate: PyTorchClassifier | None
    checkpoint: PathLike | None
    name: str | None
    class_names: Sequence[str] | None
    outputs: str
    threshold: float | None
    mixed_precision: MixedPrecision
    verbose: bool

    def check(self, classifier: PyTorchClassifier) -> None:
        check_classifier(classifier)
        require_integer("batch_size", self.batch_size)
        if self.budget is not None:
            require_integer("budget", self.budget)
        require_choice("certify", self.certify, (False, True))
        require_number("time_limit", self.time_limit)
        require_integer("seed", self.seed, minimum=0)
        require_choice("mixed_precision", self.mixed_precision, ("auto", False, True))
        if not isinstance(self.attacks, list | tuple | None):
            raise TypeError("attacks must be a list of ART attacks.")
        for attack in self.attacks or ():
            check_attack(attack, "Each of attacks")
        if self.class_names is not None and len(self.class_names) != classifier.nb_classes:
            raise ValueError(f"class_names has {len(self.class_names)} names for {classifier.nb_classes} classes.")


@dataclass(frozen=True)
class Run:
    """`predicted` holds the clean predictions, and searches and proofs see `network` as `model` and `dense`."""

    options: Options
    network: Network
    model: SearchModel
    surrogate: SearchModel | None
    decisions: Decisions
    saved: SavedBatches
    x: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    schema: Schema
    dense: DenseNetwork | None
