"""Warnings for a run whose training figures look better than the model is."""

import math
import warnings
from collections.abc import Iterable, Iterator
from enum import Enum, auto

import numpy as np

from art_geometry.runtime import ranks
from art_geometry.trainers.monitor import CleanResult
from art_geometry.trainers.options import Record

_LEAST_FALL, _STANDARD_ERRORS = 0.1, 3
_LEAST_STEPS, _STEPS_TO_LEARN_A_CLASS = 200, 20  # a sound run too begins with classes that it never predicts
_ROWS_TO_SHOW_COLLAPSE, _ROWS_TO_SHOW_LOSS, _ROWS_TO_SHOW_ACCURACY = 4, 8, 100
_MOST_ACCURACY_LOST = 0.15
_MOST_CLASSES_NAMED = 10


class TrainingWarning(UserWarning):
    """The model under training is broken, or has become much worse."""


class Fault(Enum):
    COLLAPSE = auto()
    LOST_CLASS = auto()
    ROBUSTNESS_FELL = auto()
    WORSE_IN_PREDICTION = auto()


# A fall from a later best epoch is another occurrence.
type Occurrence = Fault | tuple[Fault, float]


class Alarms:
    """Reports each fault in the epoch in which it first appears, and at the end if it has come back.

    `searched` names the robust accuracies to watch, each with the number of points behind it.
    """

    def __init__(self, searched: dict[str, int], steps_per_epoch: int) -> None:
        self._searched, self._steps_per_epoch = searched, steps_per_epoch
        self._reported: set[Occurrence] = set()
        self._standing: set[Occurrence] = set()  # reported, and present ever since

    def after_epoch(self, history: list[Record], clean: CleanResult) -> None:
        trained = len(history) * self._steps_per_epoch >= max(_LEAST_STEPS, _STEPS_TO_LEARN_A_CLASS * len(clean.rows))
        faults = dict(self._falls(history)) | (dict(_missing_classes(clean)) if trained else {})
        new = {fault: message for fault, message in faults.items() if fault not in self._reported}
        self._reported |= new.keys()
        self._standing = (self._standing & faults.keys()) | new.keys()
        _warn(f"After epoch {len(history)}", new.values())

    def at_end(self, history: list[Record], clean: CleanResult) -> None:
        record, faults = history[-1], dict(self._falls(history)) | dict(_missing_classes(clean))
        worse = clean.rows.sum() >= _ROWS_TO_SHOW_ACCURACY and clean.accuracy < record["accuracy"] - _MOST_ACCURACY_LOST
        if worse and Fault.COLLAPSE not in faults:
            faults[Fault.WORSE_IN_PREDICTION] = (
                f"Training accuracy was {record['accuracy']:.0%}, but predict gets {clean.accuracy:.0%} of the clean "
                "training inputs right. BatchNorm's running statistics may lag, or fit only the perturbed inputs. "
                "Train for longer, or in adversarial training use noisy_start=True or ratio=0.5."
            )
        _warn("At the end", [message for fault, message in faults.items() if fault not in self._standing])

    def _falls(self, history: list[Record]) -> Iterator[tuple[Occurrence, str]]:
        for name, points in self._searched.items():
            if name not in history[-1]:  # a checkpoint may come from a run that did not measure it
                continue
            best = max((record for record in history if name in record), key=lambda record: record[name])
            before, now = best[name], history[-1][name]
            error = math.sqrt((before * (1 - before) + now * (1 - now)) / points)
            if before - now > max(_LEAST_FALL, _STANDARD_ERRORS * error):
                yield (
                    (Fault.ROBUSTNESS_FELL, best["epoch"]),
                    f"Robust accuracy fell to {now:.0%}, from {before:.0%} in epoch {best['epoch']} ({name}). Lower "
                    "the learning rate, give the attack more steps, or pass validation_data and keep_best=True.",
                )


def _warn(when: str, messages: Iterable[str]) -> None:
    for message in messages if ranks.is_first() else ():
        warnings.warn(f"{when}: {message}", TrainingWarning, stacklevel=7)


def _missing_classes(clean: CleanResult) -> Iterator[tuple[Occurrence, str]]:
    commonest = int(clean.predicted.argmax())
    if np.count_nonzero(clean.predicted) == 1 and clean.rows.sum() - clean.rows[commonest] >= _ROWS_TO_SHOW_COLLAPSE:
        yield (
            Fault.COLLAPSE,
            f"Training collapsed: the model predicts class {commonest} for everything, which looks robust and is "
            "useless. Lower eps, the penalty's weight or the learning rate, or train for longer.",
        )
        return
    largest = clean.share.argmax()
    # Giving up a rare class is a cheap way to robustness, and overall accuracy hardly shows it.
    given_up = (clean.share < clean.share[largest] / 2) & (clean.recall < clean.recall[largest] / 2)
    lost = np.flatnonzero((clean.rows >= _ROWS_TO_SHOW_LOSS) & ((clean.predicted == 0) | given_up))
    if len(lost):
        named = [f"class {k} ({clean.correct[k]} of {clean.rows[k]})" for k in lost[:_MOST_CLASSES_NAMED]]
        more = f" and {len(lost) - len(named)} more" if len(lost) > len(named) else ""
        yield (
            Fault.LOST_CLASS,
            f"Lost classes: the model gets few or no clean training inputs right in {', '.join(named)}{more}. Give "
            "the loss class weights, lower eps, or train for longer.",
        )
