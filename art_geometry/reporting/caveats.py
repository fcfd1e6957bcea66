"""Warnings that know their kind, and print and save as plain text."""

from enum import Enum
from typing import Any


class Doubt(Enum):
    """The kinds of reason to doubt a figure, by title."""

    TRANSFER_ONLY = "Transfer only"
    CONSTANT_PREDICTOR = "Constant predictor"
    LABELS_MISMATCH = "Labels do not match"
    RANDOMIZED = "Randomized model"
    DYNAMIC = "Gradient steps at inference"
    NON_FINITE = "Non-finite values"
    EPS_SCALE = "Scale of eps"
    ZERO_GRADIENTS = "Zero gradients"
    BLACK_BOX_WINS = "Black-box beats white-box"
    NOT_CONVERGED = "Not converged"
    UNBOUNDED_FAILS = "Unbounded attack fails"


class Caveat(str):
    """The text of a warning: its title, a colon, and the `detail`, which ends with the next step."""

    kind: Doubt
    detail: str

    def __new__(cls, kind: Doubt, detail: str) -> Caveat:
        caveat = super().__new__(cls, f"{kind.value}: {detail}")
        caveat.kind, caveat.detail = kind, detail
        return caveat

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.kind, self.detail

    @classmethod
    def from_file(cls, text: str) -> Caveat:
        title, _, detail = text.partition(": ")
        return cls(Doubt(title), detail)
