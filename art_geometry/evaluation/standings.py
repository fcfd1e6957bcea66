"""Each point's standing at one radius, as the stages of a protocol run."""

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
from art_geometry.search.stages import Found, Points, Stage, StageKind, attempt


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
        settled: Known to be robust, from a larger radius or a proof.
        proved: Proved to be robust, or None if no proof was asked for.
        x_adv: Each broken point's example, and each other point's closest call.
        margins: For each point and rival class, the least share of its clean margin that any search has left.
        progress: After each stage that broke a point: the passes spent so far, and the points left standing.
    """

    def __init__(self, run: Run, threat: ThreatModel, settled: np.ndarray | None = None) -> None:
        self.run, self.threat, n = run, threat, len(run.x)
        self.standing = run.predicted == run.labels
        self.settled = np.zeros(n, bool) if settled is None else settled
        self.proved: np.ndarray | None = None
        self.x_adv = np.array(run.x, run.network.numpy_dtype, order="C")
        self.broken_by, self.failed = np.full(n, "", object), run.predicted < 0
        self.margins = np.ones((n, run.network.nb_classes), np.float32)
        self.margins[np.arange(n), run.labels] = np.inf
        self.progress = [(0, int(self.standing.sum()))]
        self.tallies: dict[str, Tally] = {}
        self.broken_by_kind = dict.fromkeys(StageKind, 0)

    def points(self, rows: np.ndarray) -> Points:
        return points_of(self.run.network, self.run.x, self.run.labels, self.threat, rows)

    def given(self, name: str, examples: np.ndarray) -> Stage:
        """Whatever a stage proposes is projected, so examples from any radius can be handed in as they are."""
        return Stage(name, StageKind.GIVEN, lambda _, points: Found(self.run.network.tensor(examples[points.rows])))

    def open_rows(self) -> np.ndarray:
        return np.flatnonzero(self.standing & ~self.settled)

    def passes(self) -> int:
        return sum(tally.forward_passes + tally.gradient_passes for tally in self.tallies.values())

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
        fallen = rows[~self.standing[rows]]
        if len(fallen):
            self.progress.append((self.passes(), int(self.standing.sum())))
        return fallen

    def _attack_part(self, stage: Stage, rows: np.ndarray, part: slice) -> Entry:
        run, rows = self.run, rows[part]
        start, before = time.perf_counter(), replace(run.network.passes)
        with seeded(hash((run.options.seed, run.saved.stage_number, int(rows[0]))) % 2**32):
            result = attempt(stage, run.model, self.points(rows), run.decisions.verdicts)
        kept, after = (
            result.broken | (result.pair_margins.min(1, initial=np.inf) < self.margins[rows].min(1)),
            run.network.passes,
        )
        seconds = (time.perf_counter() - start) / ranks.count()
        cost = np.array([after.forward - before.forward, after.gradient - before.gradient, seconds])
        return result._asdict() | {"points": rows, "kept": kept, "examples": result.examples[kept], "cost": cost}

    def _enter(self, stage: Stage, entry: Entry) -> None:
        rows, fallen = entry["points"], entry["points"][entry["broken"]]
        self.standing[fallen], self.broken_by[fallen] = False, stage.name
        self.x_adv[rows[entry["kept"]]] = entry["examples"]
        self.failed[rows] |= entry["failed"]
        if entry["pair_margins"].size:
            self.margins[rows] = np.fmin(self.margins[rows], entry["pair_margins"])
        self.broken_by_kind[stage.kind] += len(fallen)
        tally, (forward, gradient, seconds) = self.tallies.setdefault(stage.name, Tally()), entry["cost"].tolist()
        tally.attacked += len(rows)
        tally.broken += len(fallen)
        tally.forward_passes += int(forward)
        tally.gradient_passes += int(gradient)
        tally.seconds += seconds
