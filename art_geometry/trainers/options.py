"""The options of a training run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from art_geometry.runtime.arguments import require_choice, require_integer
from art_geometry.runtime.files import PathLike

Record = dict[str, float]


@dataclass(frozen=True)
class FitOptions:
    """The keywords of `fit` and `fit_generator`; `fit` describes them and holds their defaults."""

    validation_data: Any
    validation_eps: Any
    validation_norm: Any
    keep_best: bool
    nb_epochs: int
    scheduler: Any
    scheduler_interval: str
    freeze_batchnorm: bool
    mixed_precision: bool
    checkpoint: PathLike | None
    callback: Callable[[Record], Any] | None
    verbose: bool

    def check(self, optimizer: Any) -> None:
        require_integer("nb_epochs", self.nb_epochs)
        require_choice("scheduler_interval", self.scheduler_interval, ("epoch", "batch"))
        if self.scheduler is not None and getattr(self.scheduler, "optimizer", None) is not optimizer:
            raise ValueError("scheduler must be a torch scheduler on classifier.optimizer.")
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.scheduler_interval != "epoch":
            raise ValueError("ReduceLROnPlateau needs scheduler_interval='epoch'.")
        if self.validation_data is None and (self.keep_best or self.validation_eps is not None):
            raise ValueError("keep_best and validation_eps need validation_data.")
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be a function of one epoch's record, got {self.callback!r}.")
