"""The options of a training run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from art_geometry.runtime.arguments import require_choice, require_integer, require_number
from art_geometry.runtime.files import PathLike

type Record = dict[str, float]


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


@dataclass(frozen=True)
class FitOptions:
    """The keywords of `fit` and `fit_generator`; `fit` describes them and holds their defaults."""

    validation_data: Any
    validation_eps: Any
    validation_norm: Any
    keep_best: bool
    patience: int | None
    average: float | None
    augment: Callable[..., Any] | None
    clip_norm: float | None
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
        if self.validation_data is None and (self.keep_best or self.patience is not None):
            raise ValueError("keep_best and patience need validation_data.")
        if self.validation_eps is None and self.validation_norm is not None:
            raise ValueError("validation_norm needs validation_eps.")
        if self.patience is not None:
            require_integer("patience", self.patience)
        if self.average is not None:
            if isinstance(self.average, bool):
                raise ValueError("average must be a decay per step, such as 0.995, or None.")
            require_number("average", self.average, positive=True, at_most=1)
        if self.clip_norm is not None:
            require_number("clip_norm", self.clip_norm, positive=True)
        if self.augment is not None and not callable(self.augment):
            raise ValueError(f"augment must be a function of a batch, got {self.augment!r}.")
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be a function of one epoch's record, got {self.callback!r}.")
