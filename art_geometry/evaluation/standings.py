"""Each point's standing at one radius, as the stages of a protocol run."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from art_geometry.adapter.threats import points_of
from art_geometry.evaluation.run import Run
from art_geometry.evaluation.saved_batches import Entry
from art_geometry.geometry import ThreatModel
from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.randomness import seeded
from art_geometry.search.stages import Points, Stage, StageKind, attempt


@dataclass
class Tally:
    """What one stage has done so far."""

    attacked: int = 0
    broken: int = 0
    forward_passes: int = 0
    gradient_passes: int = 0
    seconds: float = 0.0


class Standings:
    """Runs stages on the points still standing, and keeps the worst case of each.

    Attributes:
        standing: Correctly classified, and not yet broken.
        settled: Known to be robust, from a larger radius.
        x_adv: Each broken point's example, and each other point's closest call.
        margin: The smallest share of its clean margin to which any search has brought each point.
        measured: Whether a gradient search has reported on each point, so that `flat` is known.
    """

    def __init__(self, run: Run, threat: ThreatModel, settled: np.ndarray | None = None) -> None:
        self.run, self.threat, n = run, threat, len(run.x)
        self.standing = run.predicted == run.labels
        self.settled = np.zeros(n, bool) if settled is None else settled
        self.x_adv = np.array(run.x, run.network.numpy_dtype, order="C")
        self.broken_by, self.margin = np.full(n, "", object), np.ones(n)
        self.failed, self.flat, self.measured = run.predicted < 0, np.zeros(n, bool), self.settled.copy()
        self.tallies: dict[str, Tally] = {}
        self.broken_by_kind = dict.fromkeys(StageKind, 0)

    def points(self, rows: np.ndarray) -> Points:
        return points_of(self.run.network, self.run.x, self.run.labels, self.threat, rows)

    def open_rows(self) -> np.ndarray:
        return np.flatnonzero(self.standing & ~self.settled)

    def nearest_first(self) -> np.ndarray:
        """The open rows, by the share of their margin that is left."""
        rows = self.open_rows()
        return rows[np.argsort(self.margin[rows], kind="stable")]

    def attack(self, stage: Stage, rows: np.ndarray | None = None, *, batch_size: int | None = None) -> np.ndarray:
        """Runs `stage` on `rows` (by default all open ones) and returns those that fell."""
        options, saved = self.run.options, self.run.saved
        remaining = rows = self.open_rows() if rows is None else rows[self.standing[rows]]
        for entry in saved.begin_stage():
            self._enter(stage, entry)
            remaining = remaining[~np.isin(remaining, entry["points"])]
        if saved.is_past_stage():
            remaining = remaining[:0]
        size = (batch_size or options.batch_size) * ranks.count()
        with ranks.progress_bar(len(remaining), stage.name, options.verbose) as progress:
            for start in range(0, len(remaining), size):
                batch = remaining[start : start + size]
                mine = batch[ranks.shard()]
                entries = list(in_chunks(partial(self._attack_part, stage, mine), len(mine), size))
                for entry in (entry for of_rank in ranks.gather(entries) for entry in of_rank):
                    self._enter(stage, entry)
                    saved.add(entry)
                progress.update(len(batch))
        return rows[~self.standing[rows]]

    def _attack_part(self, stage: Stage, rows: np.ndarray, part: slice) -> Entry:
        run, rows = self.run, rows[part]
        start, before = time.perf_counter(), replace(run.network.passes)
        with seeded(hash((run.options.seed, len(self.tallies), int(rows[0]))) % 2**32):
            result = attempt(stage, run.model, self.points(rows), run.decisions.verdicts)
        kept, after = result.broken | (result.margin < self.margin[rows]), run.network.passes
        seconds = (time.perf_counter() - start) / ranks.count()
        cost = np.array([after.forward - before.forward, after.gradient - before.gradient, seconds])
        return result._asdict() | {"points": rows, "kept": kept, "examples": result.examples[kept], "cost": cost}

    def _enter(self, stage: Stage, entry: Entry) -> None:
        rows, fallen = entry["points"], entry["points"][entry["broken"]]
        self.standing[fallen], self.broken_by[fallen] = False, stage.name
        self.x_adv[rows[entry["kept"]]] = entry["examples"]
        self.failed[rows] |= entry["failed"]
        self.flat[rows] |= entry["flat"]
        self.measured[rows] |= ~np.isnan(entry["margin"]) & (stage.kind is StageKind.GRADIENT)
        self.margin[rows] = np.fmin(self.margin[rows], entry["margin"])
        self.broken_by_kind[stage.kind] += len(fallen)
        tally, (forward, gradient, seconds) = self.tallies.setdefault(stage.name, Tally()), entry["cost"].tolist()
        tally.attacked += len(rows)
        tally.broken += len(fallen)
        tally.forward_passes += int(forward)
        tally.gradient_passes += int(gradient)
        tally.seconds += seconds
