"""What our ART attacks share: checked parameters, and batches that cross to the device once."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from art.summary_writer import SummaryWriter, SummaryWriterDefault
from torch import Tensor
from tqdm.auto import tqdm

from art_geometry.adapter.arrays import check_inputs, check_labels, class_indices
from art_geometry.adapter.network import Network, check_classifier
from art_geometry.adapter.options import refuse_unknown, require_choice, require_integer
from art_geometry.adapter.outputs import check_output_options
from art_geometry.adapter.threats import non_negative, parse_norm, threat_model
from art_geometry.geometry import ThreatModel
from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.modes import frozen


class Found(NamedTuple):
    """A search's result for each row.

    Attributes:
        x_adv: Its best point.
        margin: The margin left there over the clean one: at most 0 once flipped, NaN if the search does not tell.
        failed: Whether the search met a non-finite value.
        flat: Whether every gradient was zero.
    """

    x_adv: Tensor
    margin: Tensor | None = None
    failed: Tensor | None = None
    flat: Tensor | None = None


BatchSearch = Callable[[Tensor, Tensor, slice], Found]


class Attack(EvasionAttack):
    """Subclasses check their own parameters in `_check_params` and give the search in `_prepare`."""

    attack_params = ["norm", "eps", "targeted", "batch_size", "mask", "outputs", "threshold", "verbose"]  # noqa: RUF012
    _estimator_requirements = (PyTorchClassifier,)
    _can_target = False

    norm: Any
    eps: Any
    mask: Any
    batch_size: int
    outputs: str
    threshold: float | None
    verbose: bool
    mixed_precision = False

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
            x: Inputs as an array, a memory map or a tensor.
            y: Labels in any ART form, or the targets of a targeted attack. None uses the predictions.
            **kwargs: `mask` overrides the attack's own. Other keywords are ignored, as ART requires.
        """
        x = check_inputs(self.estimator, x, allow_empty=True)
        if len(x) == 0:
            return np.empty(x.shape, np.float32)
        if y is None and self.targeted:
            raise ValueError("y must hold the target classes of a targeted attack.")
        labels = None if y is None else class_indices(check_labels(self.estimator, y, len(x)))
        network = Network(
            self.estimator, x, outputs=self.outputs, threshold=self.threshold, mixed_precision=self.mixed_precision
        )
        mask = self.mask if kwargs.get("mask") is None else kwargs["mask"]
        x_adv, failed, flat = np.empty(x.shape, network.numpy_dtype), 0, 0
        quiet = not (self.verbose and ranks.is_first())
        with frozen(network.model):
            search = self._prepare(network, x, threat_model(network, x.shape, self.norm, self.eps, mask))

            def attack(rows: slice) -> tuple[slice, Found]:
                classes = network.predict(x[rows]).clip(0) if labels is None else labels[rows]
                return rows, search(network.tensor(x[rows]), network.labels(classes), rows)

            with tqdm(total=len(x), desc=type(self).__name__, unit="point", disable=quiet, leave=False) as progress:
                for rows, found in in_chunks(attack, len(x), self._rows_per_search(network)):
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
    def _prepare(self, network: Network, x: np.ndarray, threat: ThreatModel) -> BatchSearch:
        """Refuses what the attack cannot do, and returns its search on (inputs, labels, their rows in `x`)."""

    def _rows_per_search(self, network: Network) -> int:
        return self.batch_size

    def _check_params(self) -> None:
        parse_norm(self.norm)
        non_negative(self.eps, "eps")
        if self.mask is not None:
            non_negative(self.mask, "mask")
        require_integer("batch_size", self.batch_size)
        require_choice("targeted", self.targeted, (False, True) if self._can_target else (False,))
        require_choice("verbose", self.verbose, (False, True))
        check_output_options(self.outputs, self.threshold, self.estimator.nb_classes)

    def _set_summary_writer(self, writer: Any) -> None:
        if not isinstance(writer, bool | str | SummaryWriter):
            raise ValueError(f"summary_writer must be a bool, a folder name or an ART SummaryWriter, got {writer!r}.")
        made = SummaryWriterDefault(writer) if writer and not isinstance(writer, SummaryWriter) else writer
        self._summary_writer_arg, self._summary_writer = writer, made or None  # type: ignore[assignment]
