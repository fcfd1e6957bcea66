"""What our ART attacks share: checked parameters, and batches that cross to the device once."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from art.summary_writer import SummaryWriter, SummaryWriterDefault

from art_geometry.adapter.arrays import check_inputs, check_labels, class_indices
from art_geometry.adapter.keywords import refuse_unknown
from art_geometry.adapter.network import Network, check_classifier, opened
from art_geometry.adapter.outputs import check_output_options
from art_geometry.adapter.schema import NO_SCHEMA, Schema, check_constraints, lists_names
from art_geometry.adapter.threats import check_room, non_negative, parse_norm, points_of, threat_model
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime import ranks
from art_geometry.runtime.arguments import require_choice, require_integer
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.speedups import MixedPrecision, Workload
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points

type Search = Callable[[SearchModel, Points], Found]


class Attack(EvasionAttack):
    """Subclasses check their own parameters in `_check_params` and give the search in `_prepare`."""

    attack_params = [  # noqa: RUF012
        *("norm", "eps", "targeted", "batch_size", "mask", "constraints"),
        *("outputs", "threshold", "mixed_precision", "verbose"),
    ]
    _estimator_requirements = (PyTorchClassifier,)
    _can_target = False
    _passes_per_point: Any = 100  # roughly, to tell whether speed-ups are worth their check
    _chunks_itself = True
    _schema = NO_SCHEMA  # of the inputs under attack

    norm: Any
    eps: Any
    mask: Any
    constraints: Constraints | None = None
    batch_size: int
    outputs: str
    threshold: float | None
    mixed_precision: MixedPrecision
    verbose: bool

    def __init__(self, estimator: PyTorchClassifier, unknown: dict[str, Any], **params: Any) -> None:
        refuse_unknown(unknown, type(self), type(self).__name__)
        check_classifier(estimator, "estimator")
        super().__init__(estimator=estimator)
        self.set_params(**params)

    def set_params(self, **kwargs: Any) -> None:
        """Change parameters. If one is refused, all stay as they were."""
        refuse_unknown(kwargs, self.attack_params, type(self).__name__)
        before = dict(self.__dict__)
        try:
            writer = kwargs.pop("summary_writer", None)
            super().set_params(**kwargs)
            if writer is not None:
                self._set_summary_writer(writer)
        except Exception:
            self.__dict__ = before
            raise

    def generate(self, x: Any, y: Any = None, **kwargs: Any) -> np.ndarray:
        """Adversarial examples for `x`, as a new array in the model's float type.

        Args:
            x: Inputs as an array, a memory map, a tensor or a DataFrame.
            y: Labels in any ART form, or the targets of a targeted attack. None uses the predictions.
            **kwargs: `mask` overrides the attack's own. Other keywords are ignored, as ART requires.
        """
        self._schema = Schema.of(x, self.constraints)
        x = check_inputs(self.estimator, x, allow_empty=True)
        if len(x) == 0:
            return np.empty(x.shape, np.float32)
        if y is None and self.targeted:
            raise ValueError("y must hold the target classes of a targeted attack.")
        labels = None if y is None else class_indices(check_labels(self.estimator, y, len(x)))
        mask = self.mask if kwargs.get("mask") is None else kwargs["mask"]
        with opened(self.estimator, x, outputs=self.outputs, threshold=self.threshold) as network:
            threat = threat_model(network, x.shape, self.norm, self._radius(), mask, self._schema)
            self._schema.check(network, x)
            check_room(threat, self._schema)
            search = self._prepare(network, x, threat)
            labels = network.predict(x).clip(0) if labels is None else labels
            workload = Workload(per_pass=min(len(x), self.batch_size), total=len(x) * self._passes_per_point)
            model = network.for_search(workload, self.mixed_precision)

            def attack(rows: slice) -> tuple[slice, Found]:
                return rows, search(model, points_of(network, x, labels, threat, np.arange(rows.start, rows.stop)))

            size = self.batch_size if self._chunks_itself else min(self.batch_size, model.chunk_size)
            x_adv, failed, flat = np.empty(x.shape, network.numpy_dtype), 0, 0
            with ranks.progress_bar(len(x), type(self).__name__, self.verbose) as progress:
                for rows, found in in_chunks(attack, len(x), size):
                    x_adv[rows] = found.x_adv.detach().cpu().numpy()
                    failed += 0 if found.failed is None else int(found.failed.sum())
                    flat += 0 if found.flat is None else int(found.flat.sum())
                    progress.update(len(found.x_adv))
        for count, fault in ((failed, "not finite"), (flat, "zero")):
            if count:
                warnings.warn(
                    f"The gradient was {fault} on {count} of {len(x)} inputs, so surviving this attack says nothing "
                    "about them. evaluate also attacks without gradients.",
                    stacklevel=2,
                )
        if self.summary_writer is not None:
            self.summary_writer.reset()
        return x_adv

    @abstractmethod
    def _prepare(self, network: Network, x: np.ndarray, threat: ThreatModel) -> Search:
        """Refuses what the attack cannot do, and returns its search on one batch."""

    def _radius(self) -> Any:
        return self.eps

    def _check_params(self) -> None:
        parse_norm(self.norm)
        non_negative(self._radius(), "eps")
        if self.mask is not None and not lists_names(self.mask):
            non_negative(self.mask, "mask")
        check_constraints(self.constraints)
        require_integer("batch_size", self.batch_size)
        require_choice("targeted", self.targeted, (False, True) if self._can_target else (False,))
        require_choice("mixed_precision", self.mixed_precision, ("auto", False, True))
        require_choice("verbose", self.verbose, (False, True))
        check_output_options(self.outputs, self.threshold, self.estimator.nb_classes)

    def _set_summary_writer(self, writer: Any) -> None:
        if not isinstance(writer, bool | str | SummaryWriter):
            raise ValueError(f"summary_writer must be a bool, a folder name or an ART SummaryWriter, got {writer!r}.")
        made = SummaryWriterDefault(writer) if writer and not isinstance(writer, SummaryWriter) else writer
        self._summary_writer_arg, self._summary_writer = writer, made or None  # type: ignore[assignment]
