"""A record of finished attack batches, from which an interrupted evaluation replays its way back."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from art_geometry.runtime.checkpoints import Checkpoint

type Entry = dict[str, np.ndarray]
# Each save rewrites the file, so saves are spaced to take at most about this share of the time.
_SAVING_SHARE = 0.05
_MOST_LOGIT_CHANGE = 0.02  # of the largest logit, between two kinds of hardware


class SavedBatches:
    """Entries are filed under their stage's number. The protocols decide from the entries alone, so numbers repeat.

    `behaviour` holds a few logits, which tell apart two models with the same weights.

    Attributes:
        inherited: Examples by row, from a file whose stages cannot be replayed.
    """

    def __init__(
        self, checkpoint: Checkpoint | None, state: dict[str, Any] | None, behaviour: np.ndarray | None
    ) -> None:
        self._checkpoint = checkpoint
        self._state = state or {"entries": {}}
        self._entries: dict[int, list[dict[str, Any]]] = self._state["entries"]
        self.inherited = {row: example.numpy() for row, example in self._state.get("inherited", {}).items()}
        self.stage_number, self._next_save, self._unsaved = 0, 0.0, False
        if behaviour is not None:
            now = torch.tensor(behaviour).nan_to_num(nan=0, posinf=0, neginf=0)
            if (self._state.setdefault("behaviour", now) - now).abs().max() > _MOST_LOGIT_CHANGE * now.abs().max():
                raise ValueError("checkpoint was made for a different model: its weights give other logits here.")

    def predictions(self, predict: Callable[[], np.ndarray]) -> np.ndarray:
        """The clean predictions on which the entries rest. On other hardware, a near tie could fall the other way."""
        if "predicted" not in self._state:
            self._state["predicted"] = torch.from_numpy(predict())
        return self._state["predicted"].numpy()

    def begin_stage(self) -> list[Entry]:
        """The entries that an earlier run left for the next stage."""
        self.stage_number += 1
        return [
            {key: value.numpy() for key, value in entry.items()} for entry in self._entries.get(self.stage_number, [])
        ]

    def is_past_stage(self) -> bool:
        """Whether an earlier run finished this stage. Attacking more points in it would change what comes next."""
        return max(self._entries, default=0) > self.stage_number

    def add(self, entry: Entry) -> None:
        if self._checkpoint is not None:
            self._entries.setdefault(self.stage_number, []).append(
                {key: torch.tensor(value) for key, value in entry.items()}
            )
            self._unsaved = True
            if time.monotonic() >= self._next_save:
                self.save()

    def save(self) -> None:
        if self._checkpoint is not None and self._unsaved:
            start = time.monotonic()
            self._drop_replaced_examples()
            self._checkpoint.save(self._state)
            self._next_save, self._unsaved = start + (time.monotonic() - start) / _SAVING_SHARE, False

    def _drop_replaced_examples(self) -> None:
        """Only a point's latest closest call is needed, so the file does not grow with the effort spent."""
        replaced = torch.empty(0, dtype=torch.long)
        for entry in reversed([entry for entries in self._entries.values() for entry in entries]):
            kept = entry["kept"] & (entry["broken"] | ~torch.isin(entry["points"], replaced))
            if not kept.equal(entry["kept"]):
                entry["examples"], entry["kept"] = entry["examples"][kept[entry["kept"]]], kept
            replaced = torch.cat([replaced, entry["points"][kept]]).unique()
