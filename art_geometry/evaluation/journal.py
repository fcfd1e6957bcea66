"""A record of finished attack batches, from which an interrupted evaluation replays its way back."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import torch

from art_geometry.runtime.checkpoints import Checkpoint

Entry = dict[str, np.ndarray]
# Each save rewrites the file, so saves are spaced to take at most about this share of the time.
_SAVING_SHARE = 0.05


class Journal:
    """Entries are filed under their stage's number. The protocols decide from the entries alone, so numbers repeat."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        saved = None if checkpoint is None else checkpoint.load()
        self._entries: dict[int, list[dict[str, Any]]] = {} if saved is None else saved["entries"]
        self._stages, self._next_save, self._unsaved = 0, 0.0, False

    def begin_stage(self) -> list[Entry]:
        """The entries that an earlier run left for the next stage."""
        self._stages += 1
        return [{key: value.numpy() for key, value in entry.items()} for entry in self._entries.get(self._stages, [])]

    def is_past_stage(self) -> bool:
        """Whether an earlier run finished this stage. Attacking more points in it would change what comes next."""
        return max(self._entries, default=0) > self._stages

    def add(self, entry: Entry) -> None:
        if self._checkpoint is not None:
            self._entries.setdefault(self._stages, []).append(
                {key: torch.tensor(value) for key, value in entry.items()}
            )
            self._unsaved = True
            if time.monotonic() >= self._next_save:
                self.save()

    def save(self) -> None:
        if self._checkpoint is not None and self._unsaved:
            start = time.monotonic()
            self._checkpoint.save({"entries": self._entries})
            self._next_save, self._unsaved = start + (time.monotonic() - start) / _SAVING_SHARE, False
